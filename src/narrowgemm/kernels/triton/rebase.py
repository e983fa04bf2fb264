"""passes/rebase.py as one kernel. A program holds the start of its row, and rereads the rest."""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.hardware.target import Target, architecture_of
from narrowgemm.kernels.triton.arguments import Encoding, Parts, launching_on, parts
from narrowgemm.kernels.triton.codec import (
    INFINITY_BITS,
    NAN_BITS,
    cast_to_fp8,
    encode,
    float_of,
    magnitude_bits,
)
from narrowgemm.kernels.triton.tiles import load_values
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import OperandSpec

_COLUMNS, _COLUMNS_PER_WARP = 8192, 1024


@triton.jit
def _load(
    operand: Parts,
    height: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    index = tl.program_id(0).to(tl.int64)
    matrix, row = index // height, tl.full((1, 1), index % height, tl.int64)
    return load_values(
        operand, matrix, row, first, 0, length, length, None, ENCODING, COLUMNS, WHOLE, False, False
    )


@triton.jit
def _store(
    row: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    depth: tl.tensor,
    ENCODING: tl.constexpr,
    INTERLEAVES: tl.constexpr,
) -> None:
    width: tl.constexpr = values.shape[1]
    if ENCODING.scale_element.native:
        codes = cast_to_fp8(values, ENCODING.scale_element)
    else:
        codes = encode(values, None, ENCODING.scale_element).to(tl.uint8)
    if INTERLEAVES:
        codes = tl.permute(tl.reshape(codes, (width // 128, 4, 8, 4)), (0, 2, 1, 3))
    columns = first + tl.arange(0, width)
    tl.store(row + columns, tl.reshape(codes, (width,)), columns < depth)


@triton.jit(do_not_specialize=["height"])
def rebase_kernel(
    operand: Parts,
    out: tl.tensor,
    capped: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    depth: tl.tensor,
    CAP: tl.constexpr,
    ENCODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    IS_LONG: tl.constexpr,
    INTERLEAVES: tl.constexpr,
) -> None:
    kept = _load(operand, height, tl.zeros((), tl.int32), length, ENCODING, COLUMNS, WHOLE)
    amax = tl.max(magnitude_bits(kept))
    if IS_LONG:
        for first in range(COLUMNS, length, COLUMNS):
            values = _load(operand, height, first, length, ENCODING, COLUMNS, WHOLE)
            amax = tl.maximum(amax, tl.max(magnitude_bits(values)))
    exponent = tl.minimum(tl.maximum((amax + 0x1FFFFF >> 23) - 8, 1), 247)
    index, factor = tl.program_id(0).to(tl.int64), float_of(254 - exponent << 23)
    scale = float_of(tl.where(amax >= INFINITY_BITS, NAN_BITS, exponent << 23))
    scales = (out + tl.num_programs(0).to(tl.int64) * depth).to(tl.pointer_type(tl.float32))
    tl.store(scales + index, scale)
    if capped is not None:
        tl.store(capped + index, tl.where(scale > CAP, CAP, scale))
    _store(out + index * depth, kept * factor, 0, depth, ENCODING, INTERLEAVES)
    if IS_LONG:
        for first in range(COLUMNS, length, COLUMNS):
            values = _load(operand, height, first, length, ENCODING, COLUMNS, WHOLE)
            _store(out + index * depth, values * factor, first, depth, ENCODING, INTERLEAVES)


def rebase(
    operand: ScaledTensor,
    spec: OperandSpec,
    out: Tensor,
    capped: Tensor | None,
    cap: float,
    depth: int,
    interleaves: bool,
) -> None:
    height, length = operand.shape[-2:]
    columns = min(_COLUMNS, triton.next_power_of_2(depth))
    with launching_on(out.device):
        rebase_kernel[(math.prod(operand.shape[:-1]),)](
            parts(operand, spec),
            out,
            capped,
            height,
            length,
            depth,
            cap,
            Encoding.of(spec, architecture_of(Target.of(out.device)).converts_fp8),
            columns,
            length % columns == 0,
            length > columns,
            interleaves,
            num_warps=max(1, columns // _COLUMNS_PER_WARP),
        )
