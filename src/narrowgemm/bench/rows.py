"""What a benchmark is told, and what it reports."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from narrowgemm.bench.timing import copies_for
from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.ops.quantization import quantize

Weights = TypeVar("Weights")


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype  # of the tokens, and of the plain product
    formats: Sequence[Format]
    activations: Format | None
    backend: str | None
    seconds: float  # of timing, for each row

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def tokens_from(self, x: Tensor) -> Operand:
        return x if self.activations is None else quantize(x, self.activations)


@dataclass(frozen=True)
class Row:
    """Errors are norm-wise: of the packed weights against the originals, and of the product against
    float64 on the packed ones. `experts` is None for a dense product."""

    name: str
    format: str
    activations: str
    experts: int | None
    m: int
    n: int
    k: int
    kernel: str
    bits_per_weight: float
    quantization_error: float
    product_error: float
    microseconds: float
    plain_microseconds: float

    @property
    def speedup(self) -> float:
        return self.plain_microseconds / self.microseconds


class Job(NamedTuple):
    """Work that shares its weights. Nothing happens until `run` is iterated."""

    label: str
    row_count: int
    run: Callable[[], Iterator[Row]]


def activations_name(setup: Setup) -> str:
    return str(setup.activations or setup.dtype).removeprefix("torch.")


def nbytes_of(weights: object) -> int:
    return sum(tensor.nbytes for tensor in pytree.tree_leaves(weights))


def rotation(distinct: Sequence[Weights]) -> list[Weights]:
    """These weights, and as many copies as it takes to outgrow every cache."""
    count = copies_for(nbytes_of(distinct[0]))
    copy = functools.partial(pytree.tree_map, torch.clone)
    return [
        *distinct[:count],
        *(copy(distinct[i % len(distinct)]) for i in range(len(distinct), count)),
    ]
