"""Norm-wise errors, summed in float64 a piece at a time."""

import math
from dataclasses import dataclass

from torch import Tensor

from narrowgemm.errors import WrongResultError
from narrowgemm.operands.scaled_tensor import ScaledTensor

_ROWS_AT_ONCE = 256  # a multiple of every tile's height


@dataclass
class RelativeError:
    """|actual - expected| / |expected|, over all that was added."""

    missed: float = 0.0
    total: float = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        if actual.shape != expected.shape:
            raise WrongResultError(
                f"the result has shape {tuple(actual.shape)}; expected {tuple(expected.shape)}"
            )
        expected = expected.double()
        self.missed += float((actual.double() - expected).square_().sum())
        self.total += float(expected.square().sum())

    def add_quantized(self, packed: ScaledTensor, original: Tensor) -> None:
        for first in range(0, len(original), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            self.add(packed[rows].dequantize(), original[rows])

    @property
    def value(self) -> float:
        return math.sqrt(self.missed / self.total) if self.total else 0.0
