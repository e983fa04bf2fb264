"""The main loop on block-scaled MMA instructions, which take codes and scales as stored."""

import triton
import triton.language as tl

from narrowgemm.kernels.triton.codec import as_fp8, decode
from narrowgemm.kernels.triton.mainloop import OperandRows
from narrowgemm.kernels.triton.scheduler import WorkTile
from narrowgemm.kernels.triton.tiles import TileCoords, load_packed_fp4, load_scales, load_values


@triton.jit
def _elements(
    operand: OperandRows,
    work: WorkTile,
    first: tl.tensor,
    k: tl.tensor,
    ENCODING: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """BLOCK_K columns as packed FP4, or else as FP8. E4M3 holds every FP4 and FP6 value."""
    tile = TileCoords(work.group, operand.rows, first, k)
    mask_k: tl.constexpr = CONFIG.layout == "k_grouped"
    if ENCODING.element.bits == 4 and CONFIG.dot == "block_scaled":
        elements = load_packed_fp4(operand.views.data, tile, CONFIG.block_k, CONFIG.even_k)
        if mask_k or not CONFIG.even_k:
            even = first + 2 * tl.arange(0, CONFIG.block_k // 2)[None, :]
            low = tl.where((even >= work.k_begin) & (even < work.k_end), 0x0F, 0)
            high = tl.where((even + 1 >= work.k_begin) & (even + 1 < work.k_end), 0xF0, 0)
            elements &= (low | high).to(tl.uint8)
    else:
        codes = load_values(
            operand.views,
            tile,
            work.k_begin,
            work.k_end,
            ENCODING,
            WIDTH=CONFIG.block_k,
            EVEN=CONFIG.even_k,
            MASK_K=mask_k,
            AS_CODES=True,
        )
        if ENCODING.element.bits == 8:
            elements = as_fp8(codes, ENCODING.element)
        else:
            elements = decode(codes, ENCODING.element).to(tl.float8e4nv)
    return elements


@triton.jit
def _scales(
    operand: OperandRows,
    work: WorkTile,
    first: tl.tensor,
    ENCODING: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    stored = load_scales(
        operand.views.scale,
        TileCoords(work.group, operand.rows, first, 0),
        work.k_begin,
        work.k_end,
        ENCODING,
        WIDTH=CONFIG.block_k,
        EVEN=CONFIG.even_k and CONFIG.layout != "k_grouped",
    )
    if ENCODING.scale == "e4m3":
        stored = as_fp8(stored, ENCODING.e4m3)
    else:
        tl.static_assert(ENCODING.scale == "e8m0", "the instructions take no other type of scale")
    return stored


@triton.constexpr_function
def _type_name(dtype: tl.dtype) -> tl.constexpr:
    return tl.constexpr("e4m3" if dtype.is_fp8e4nv() else "e5m2" if dtype.is_fp8e5() else "e2m1")


@triton.jit
def multiply_scaled(
    a: OperandRows, b: OperandRows, work: WorkTile, k: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """As `mainloop.multiply`."""
    accumulator = tl.zeros((CONFIG.block_n, CONFIG.block_m), tl.float32)
    k_blocks = tl.where(work.k_begin < work.k_end, tl.cdiv(work.k_end, CONFIG.block_k), 0)
    for k_block in tl.range(work.k_begin // CONFIG.block_k, k_blocks, num_stages=CONFIG.stages):
        first = k_block * CONFIG.block_k
        a_tile = _elements(a, work, first, k, CONFIG.a, CONFIG)
        b_tile = _elements(b, work, first, k, CONFIG.b, CONFIG)
        accumulator = tl.dot_scaled(
            b_tile,
            _scales(b, work, first, CONFIG.b, CONFIG),
            _type_name(b_tile.dtype),
            tl.trans(a_tile),
            _scales(a, work, first, CONFIG.a, CONFIG),
            _type_name(a_tile.dtype),
            accumulator,
        )
    return tl.trans(accumulator)
