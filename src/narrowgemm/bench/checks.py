"""Compares a result with float64, so that nothing wrong is ever timed."""

import itertools

import torch
from torch import Tensor

from narrowgemm import reference
from narrowgemm.errors import WrongResultError
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.passes.relative_error import RelativeError
from narrowgemm.testing.bounds import expectation
from narrowgemm.testing.closeness import mismatch

_ROWS_AT_ONCE = 2048
# Norm-wise, for a product that rounds its operands to E4M3: the most that one value can move.
E4M3_ROUNDING = 2.0**-4


def check_product(
    error: RelativeError,
    result: Tensor,
    a: Operand,
    b: ScaledTensor,
    kernel: str,
    precision: str = "high",
) -> Tensor:
    """Each element of a @ b.T must be within its error bound. Returns the reference, in fp32."""
    truth = torch.empty_like(result, dtype=torch.float32)
    for first in range(0, len(b), _ROWS_AT_ONCE):
        columns = slice(first, first + _ROWS_AT_ONCE)
        expected = expectation(Call(a, b[columns], precision=precision), result.dtype)
        if fault := mismatch(result[:, columns], expected, first):
            raise WrongResultError(f"{kernel}, in a {b.format} product: {fault}")
        if not result[:, columns].isfinite().all():
            raise WrongResultError(f"{kernel} gave NaN or Inf, so its error cannot be measured")
        error.add(result[:, columns], expected.values)
        truth[:, columns] = expected.values
    return truth


def spans_of(sizes: Tensor) -> list[tuple[int, slice]]:
    """Each expert that has rows, and those rows."""
    counts = sizes.tolist()
    ends = itertools.accumulate(counts)
    return [
        (expert, slice(end - count, end))
        for expert, (count, end) in enumerate(zip(counts, ends, strict=True))
        if count
    ]


def grouped_truth(a: Operand, values: Tensor, sizes: Tensor) -> Tensor:
    """The product with a stack of plain `values`, computed in float64 and rounded to fp32."""
    x = reference.dequantize(a)
    truth = values.new_empty(len(x), values.shape[1], dtype=torch.float32)
    for expert, span in spans_of(sizes):
        truth[span] = x[span] @ values[expert].double().T
    return truth


def check_rows(result: Tensor, truth: Tensor, allowed: float, subject: str) -> float:
    """Each row's norm-wise error must be within `allowed`. Returns that of the whole."""
    missed, norms = (result - truth).norm(dim=1), truth.norm(dim=1)
    if not (worst := float((missed / norms).max())) <= allowed:
        raise WrongResultError(
            f"a row of {subject} is off by {worst:.2e}, where {allowed:.2e} is allowed"
        )
    return float(missed.norm() / norms.norm())
