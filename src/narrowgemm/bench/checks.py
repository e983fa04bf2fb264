"""Compares a result with float64, so that nothing wrong is ever timed."""

import torch
from torch import Tensor

from narrowgemm.errors import WrongResultError
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.passes.relative_error import RelativeError
from narrowgemm.testing.bounds import expectation
from narrowgemm.testing.closeness import mismatch

_ROWS_AT_ONCE = 2048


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
