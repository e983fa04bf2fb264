"""What the benchmark needs of a peer."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from narrowgemm.diagnostics.specs import Kind, kind_name
from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor


class RefusalError(Exception):
    """The peer does not take this product."""


class PeerCalls(NamedTuple):
    """A call for each copy of the weights, and the rows of a result that are not padding."""

    calls: Sequence[Callable[[], Tensor]]
    rows: Tensor | slice = slice(None)


class Peer(ABC):
    name: str
    module: str
    requirements: str
    tokens: Kind
    formats: tuple[Format, ...]
    grouped_modes: tuple[str, ...]
    n_multiple: int
    k_multiple: int
    rounds_tokens = False  # to E4M3, inside its call, as `precision="fp8"` may
    # Norm-wise. It is looser than our own bound, since some peers add split-K partials in 16 bits.
    tolerance = 2.0**-6

    @property
    def offer(self) -> str:
        weights = f"{' or '.join(map(str, self.formats))} weights"
        condition = " at --precision fp8" * self.rounds_tokens
        return f"{kind_name(self.tokens)} tokens by {weights}{condition}"

    def takes(self, n: int, k: int) -> bool:
        return n % self.n_multiple == 0 and k % self.k_multiple == 0

    def stand_in(self, weights: ScaledTensor) -> ScaledTensor:
        """What it multiplies in place of `weights`: those, unless it lacks their format."""
        return weights

    @functools.cached_property
    def absence(self) -> str | None:
        """Imports the peer, or says why that fails."""
        try:
            importlib.import_module(self.module)
        except Exception as error:  # they load native code, and look for a CUDA toolkit
            return (
                f"cannot be imported ({type(error).__name__}: {error}); "
                f"install it with `pip install {self.requirements}`"
            )
        return None

    @property
    def version(self) -> str | None:
        return None if self.absence else importlib.import_module(self.module).__version__

    def builds(self, weights: ScaledTensor, tokens: Sequence[int]) -> list[Callable[[], object]]:
        """Functions that compile its kernels for these numbers of rows, safely in parallel."""
        return []

    @abstractmethod
    def prepare(self, weights: ScaledTensor) -> Any:
        """The peer's own form of a matrix or a stack. This is not timed."""

    @abstractmethod
    def enter(
        self, prepared: Sequence[Any], a: Operand, sizes: Tensor | None, mode: str
    ) -> PeerCalls:
        """`sizes` counts each expert's rows, on the device. Without it, `mode` is "dense"."""
