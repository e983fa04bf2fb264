"""Writes a narrow operand out in a 16-bit type that holds it exactly."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.triton.arguments import (
    Encoding,
    Parts,
    Strided,
    launching_on,
    parts,
    strided,
)
from narrowgemm.kernels.triton.lifting import epilogue_scale, lift_of
from narrowgemm.kernels.triton.tiles import address, load_values, own_tile
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.problem import OperandSpec

_ROWS, _COLUMNS = 16, 256


@triton.jit(do_not_specialize=["height"])
def widen_kernel(
    operand: Parts,
    out: Strided,
    height: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    FACTOR: tl.constexpr,
) -> None:
    matrix, wanted_rows, first = own_tile(height, length, ROWS, COLUMNS)
    rows = tl.minimum(wanted_rows, height - 1)
    lift = None
    if ENCODING.scales_accumulator and out.base.dtype.element_ty == tl.bfloat16:
        lift = lift_of(epilogue_scale(operand, matrix, rows, ENCODING), ENCODING)
    values = load_values(
        operand,
        matrix,
        rows,
        first,
        0,
        length,
        length,
        lift,
        ENCODING,
        COLUMNS,
        WHOLE,
        False,
        False,
    )
    if FACTOR != 1:
        values *= FACTOR
    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside = (wanted_rows < height) & (columns < length)
    tl.store(address(out, matrix, rows, columns), values.to(out.base.dtype.element_ty), inside)


def widen(
    operand: Operand, spec: OperandSpec, out: Tensor, native_fp8: bool, boost: int = 0
) -> None:
    """`spec` describes the operand as `out` is shaped: a matrix or a stack."""
    count, height, length = (1, *out.shape)[-3:]
    with launching_on(out.device):
        widen_kernel[(count * ceil_div(height, _ROWS) * ceil_div(length, _COLUMNS),)](
            parts(operand, spec),
            strided(out),
            height,
            length,
            Encoding.of(spec, native_fp8),
            _ROWS,
            _COLUMNS,
            length % _COLUMNS == 0,
            2.0**boost,
        )
