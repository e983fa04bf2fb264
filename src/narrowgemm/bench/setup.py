"""The settings of a benchmark, and the jobs that it is divided into."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.bench.ceilings import Ceilings, measure_ceilings
from narrowgemm.bench.peers.base import Peer
from narrowgemm.bench.rows import Row
from narrowgemm.bench.timing import CALLS_PER_GRAPH, SETTLE_SECONDS, Sampler, medians
from narrowgemm.formats.format import Format
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.ops.quantization import quantize
from narrowgemm.testing.bounds import may_use_fp8_cores

Shape = tuple[int, int]  # N, K


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype  # of the tokens, and of the plain product
    formats: Sequence[Format]
    activations: Format | None
    backend: str | None
    seconds: float  # of timing, for each row
    precision: str = "high"
    peers: Sequence[Peer] = ()
    settle_seconds: float = SETTLE_SECONDS  # for which a GPU rests before each row
    batch_invariant: bool = False  # if so, the default is timed beside it
    calls_per_graph: int = CALLS_PER_GRAPH  # at least
    least_rounds: int | None = None  # of timing, if not the usual number
    peaks: Ceilings | None = None  # if given, they are not measured

    @property
    def options(self) -> dict[str, Any]:
        """For `gemm`, `grouped_gemm` and `explain`."""
        return {"out_dtype": self.dtype, "precision": self.precision, "backend": self.backend}

    @property
    def activations_name(self) -> str:
        return str(self.activations or self.dtype).removeprefix("torch.")

    @cached_property
    def ceilings(self) -> Ceilings:
        return self.peaks or measure_ceilings(self.device, self.dtype)

    def medians(self, samplers: Sequence[Sampler]) -> list[float]:
        return medians(samplers, self.device, self.seconds, self.settle_seconds, self.least_rounds)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def tokens_from(self, x: Tensor) -> Operand:
        return x if self.activations is None else quantize(x, self.activations)

    def may_use_fp8_cores(self, a: Operand, b: Operand) -> bool:
        return may_use_fp8_cores(Call(a, b, precision=self.precision))

    def limit(self, a: Operand, b: Operand, other_bytes: float, operations: float) -> float:
        """The roofline in microseconds, for `operations` that move `a` and `other_bytes` more."""
        fp8_cores = self.may_use_fp8_cores(a, b)
        return self.ceilings.least_microseconds(a.nbytes + other_bytes, operations, fp8_cores)


class BenchJob(NamedTuple):
    """Rows that share their weights. Nothing happens until `run` is iterated."""

    label: str
    row_count: int
    run: Callable[[], Iterator[Row]]
