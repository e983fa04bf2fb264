"""Holds a result against float64, so that nothing wrong is ever timed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgemm import reference
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.problem import operand_spec

_ROWS_AT_ONCE = 2048


class WrongResultError(Exception):
    """A kernel broke the precision contract."""


@dataclass
class RelativeError:
    """|actual - expected| / |expected|, over all that was added."""

    missed: float = 0.0
    total: float = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        expected = expected.double()
        self.missed += float((actual.double() - expected).square().sum())
        self.total += float(expected.square().sum())

    @property
    def value(self) -> float:
        return math.sqrt(self.missed / self.total) if self.total else 0.0


def add_quantization_error(error: RelativeError, original: Tensor, packed: ScaledTensor) -> None:
    for first in range(0, len(original), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        error.add(packed[rows].dequantize(), original[rows])


def check_product(
    error: RelativeError, result: Tensor, a: Operand, b: ScaledTensor, kernel: str
) -> None:
    """Every element of a @ b.T must be within the contract's bound."""
    factor = (a.shape[-1] + 16) * 2.0**-23
    if operand_spec(a).is_bare_fp8 and operand_spec(b).is_bare_fp8:
        factor += 2.0**-6
    tokens, rounding = reference.dequantize(a), torch.finfo(result.dtype)
    for first in range(0, len(b), _ROWS_AT_ONCE):
        columns = slice(first, first + _ROWS_AT_ONCE)
        weights = reference.dequantize(b[columns])
        expected, bound = tokens @ weights.T, factor * (tokens.abs() @ weights.abs().T)
        bound += (expected.abs() + bound).clamp(min=rounding.tiny) * rounding.eps / 2
        wrong = ~((result[:, columns] - expected).abs() <= bound)
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            raise WrongResultError(
                f"{kernel} gave {result[row, first + column].item()} at [{row}, {first + column}] "
                f"of a {b.format} product, where float64 gives {expected[row, column].item()}"
            )
        error.add(result[:, columns], expected)
