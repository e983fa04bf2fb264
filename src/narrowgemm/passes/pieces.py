"""An operand as plain tensors, a few columns at a time, so that the copy stays small.

The backward pass uses this to multiply by a quantised operand along its rows.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.formats.format import block_sides
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.passes.widen import pending_scale, widen, widening_refusal
from narrowgemm.problem import operand_spec

# The most values in a piece, unless _LEAST_WIDTH columns hold more.
PIECE_VALUES = {"cpu": 1 << 22, "other": 1 << 25}
_LEAST_WIDTH = 128


class Piece(NamedTuple):
    """The columns from `first` on are (values + remainders) x scale."""

    first: int
    values: Tensor
    remainders: tuple[Tensor, ...] = ()  # the smallest first
    scale: Tensor | None = None  # one, or one per matrix


def plain_pieces(operand: Operand, dtype: torch.dtype, keeps_matrices: bool) -> Iterator[Piece]:
    """The operand's pieces, in types that suit a product with a tensor of `dtype`.

    `keeps_matrices` says that the product can apply a different `scale` to each matrix of a stack.
    """
    if isinstance(operand, Tensor):
        yield Piece(0, operand)
        return
    operand, length = operand.with_scale_layout("linear"), operand.shape[-1]
    unit = max(_LEAST_WIDTH, block_sides(operand.format)[1])
    budget = PIECE_VALUES.get(operand.device.type, PIECE_VALUES["other"])
    step = unit * max(1, budget // (unit * max(1, math.prod(operand.shape[:-1]))))
    for first in range(0, length, step):
        columns = operand.narrow(-1, first, min(step, length - first))
        yield _piece(first, columns, dtype, keeps_matrices)


def _piece(first: int, columns: ScaledTensor, dtype: torch.dtype, keeps_matrices: bool) -> Piece:
    if dtype == torch.float32 or columns.ndim not in (2, 3) or 0 in columns.shape:
        return Piece(first, columns.dequantize())
    spec = operand_spec(columns)
    wide_dtype = dtype if dtype in spec.exact_dtypes else torch.bfloat16
    if widening_refusal(spec, wide_dtype, "fast") is None:  # which loses nothing above 2^-133
        scale = pending_scale(columns, wide_dtype)
        if scale is None:
            return Piece(first, widen(columns, wide_dtype))
        if scale.numel() == 1 or (keeps_matrices and scale.shape[-2] == 1):
            return Piece(first, widen(columns, wide_dtype), scale=scale.flatten())
    # An fp32 scale that varies along the summed axis cannot be applied after the sum, so the values
    # are dequantised to fp32. Three bf16 terms hold each exactly, and still run on tensor cores.
    values = columns.dequantize()
    leading, middle = _take_top(values), _take_top(values)
    return Piece(first, leading, (values.bfloat16(), middle))


def _take_top(values: Tensor) -> Tensor:
    """Splits off each value's top 16 bits, in place. It truncates, as rounding could overflow."""
    top = (values.view(torch.int32) & -(1 << 16)).view(torch.float32)
    values -= top
    return top.bfloat16()
