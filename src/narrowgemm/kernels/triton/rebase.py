"""passes/rebase.py as one kernel, with one program for each row.

A row is read once for its amax and then needed again for its codes. Its first TILE_COLUMNS values
stay in registers in between, and any more are loaded a second time.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.hardware.target import Target, architecture_of
from narrowgemm.kernels.triton.arguments import Encoding, OperandViews, launching_on, operand_views
from narrowgemm.kernels.triton.codec import (
    INFINITY_BITS,
    NAN_BITS,
    cast_to_fp8,
    encode,
    float_of,
    magnitude_bits,
)
from narrowgemm.kernels.triton.tiles import TileCoords, load_values
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import OperandSpec

_TILE_COLUMNS, _COLUMNS_PER_WARP = 8192, 1024


@triton.jit
def _load(
    operand: OperandViews,
    height: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    index = tl.program_id(0).to(tl.int64)
    tile = TileCoords(index // height, tl.full((1, 1), index % height, tl.int64), first, length)
    return load_values(operand, tile, 0, length, ENCODING, TILE_COLUMNS, EVEN)


@triton.jit
def _store(
    row: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    padded_k: tl.tensor,
    ENCODING: tl.constexpr,
    INTERLEAVES: tl.constexpr,
) -> None:
    width: tl.constexpr = values.shape[1]
    if ENCODING.e4m3.native:
        codes = cast_to_fp8(values, ENCODING.e4m3)
    else:
        codes = encode(values, None, ENCODING.e4m3).to(tl.uint8)
    if INTERLEAVES:
        codes = tl.permute(tl.reshape(codes, (width // 128, 4, 8, 4)), (0, 2, 1, 3))
    columns = first + tl.arange(0, width)
    tl.store(row + columns, tl.reshape(codes, (width,)), columns < padded_k)


@triton.jit(do_not_specialize=["height"])
def rebase_kernel(
    operand: OperandViews,
    out: tl.tensor,
    capped: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    padded_k: tl.tensor,
    CAP: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
    IS_LONG: tl.constexpr,
    INTERLEAVES: tl.constexpr,
) -> None:
    kept = _load(operand, height, tl.zeros((), tl.int32), length, ENCODING, TILE_COLUMNS, EVEN)
    amax = tl.max(magnitude_bits(kept))
    if IS_LONG:
        for first in range(TILE_COLUMNS, length, TILE_COLUMNS):
            values = _load(operand, height, first, length, ENCODING, TILE_COLUMNS, EVEN)
            amax = tl.maximum(amax, tl.max(magnitude_bits(values)))
    # The least power of two that brings the amax down to 448, which is 1.75 * 2^8.
    exponent = tl.minimum(tl.maximum((amax + 0x1FFFFF >> 23) - 8, 1), 247)
    index, factor = tl.program_id(0).to(tl.int64), float_of(254 - exponent << 23)
    scale = float_of(tl.where(amax >= INFINITY_BITS, NAN_BITS, exponent << 23))
    scales = (out + tl.num_programs(0).to(tl.int64) * padded_k).to(tl.pointer_type(tl.float32))
    tl.store(scales + index, scale)
    if capped is not None:
        tl.store(capped + index, tl.where(scale > CAP, CAP, scale))
    _store(out + index * padded_k, kept * factor, 0, padded_k, ENCODING, INTERLEAVES)
    if IS_LONG:
        for first in range(TILE_COLUMNS, length, TILE_COLUMNS):
            values = _load(operand, height, first, length, ENCODING, TILE_COLUMNS, EVEN)
            _store(out + index * padded_k, values * factor, first, padded_k, ENCODING, INTERLEAVES)


def rebase(
    operand: ScaledTensor,
    spec: OperandSpec,
    out: Tensor,
    capped: Tensor | None,
    cap: float,
    padded_k: int,
    interleaves: bool,
) -> None:
    height, length = operand.shape[-2:]
    columns = min(_TILE_COLUMNS, triton.next_power_of_2(padded_k))
    with launching_on(out.device):
        rebase_kernel[(math.prod(operand.shape[:-1]),)](
            operand=operand_views(operand, spec),
            out=out,
            capped=capped,
            height=height,
            length=length,
            padded_k=padded_k,
            CAP=cap,
            ENCODING=Encoding.of(spec, architecture_of(Target.of(out.device)).converts_fp8),
            TILE_COLUMNS=columns,
            EVEN=length % columns == 0,
            IS_LONG=length > columns,
            INTERLEAVES=interleaves,
            num_warps=max(1, columns // _COLUMNS_PER_WARP),
        )
