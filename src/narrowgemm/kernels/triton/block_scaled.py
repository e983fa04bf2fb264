"""Sums a tile along K on block-scaled instructions, which take codes and scales as stored."""

import triton
import triton.language as tl

from narrowgemm.kernels.triton.codec import as_fp8, decode
from narrowgemm.kernels.triton.mainloop import Side
from narrowgemm.kernels.triton.scheduler import Work
from narrowgemm.kernels.triton.tiles import load_packed, load_scales, load_values


@triton.jit
def _elements(
    side: Side,
    work: Work,
    first: tl.tensor,
    k: tl.tensor,
    ENCODING: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Packed FP4, or else FP8. E4M3 holds every FP4 and FP6 value."""
    trim: tl.constexpr = PLAN.layout == "k_grouped"
    if ENCODING.element.width == 4 and PLAN.dot == "scaled":
        elements = load_packed(
            side.parts.data, work.group, side.rows, first, k, PLAN.block_k, PLAN.whole_k
        )
        if trim or not PLAN.whole_k:
            even = first + 2 * tl.arange(0, PLAN.block_k // 2)[None, :]
            low = tl.where((even >= work.k_begin) & (even < work.k_end), 0x0F, 0)
            high = tl.where((even + 1 >= work.k_begin) & (even + 1 < work.k_end), 0xF0, 0)
            elements &= (low | high).to(tl.uint8)
    else:
        codes = load_values(
            side.parts,
            work.group,
            side.rows,
            first,
            work.k_begin,
            work.k_end,
            k,
            None,
            ENCODING,
            PLAN.block_k,
            PLAN.whole_k,
            trim,
            True,
        )
        if ENCODING.element.width == 8:
            elements = as_fp8(codes, ENCODING.element)
        else:
            elements = decode(codes, ENCODING.element).to(tl.float8e4nv)
    return elements


@triton.jit
def _scales(
    side: Side, work: Work, first: tl.tensor, ENCODING: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    stored = load_scales(
        side.parts.scale,
        work.group,
        side.rows,
        first,
        work.k_begin,
        work.k_end,
        ENCODING,
        PLAN.block_k,
        PLAN.whole_k and PLAN.layout != "k_grouped",
    )
    return as_fp8(stored, ENCODING.scale_element) if ENCODING.scale == "e4m3" else stored


@triton.constexpr_function
def _type_name(dtype: tl.dtype) -> tl.constexpr:
    return tl.constexpr("e4m3" if dtype.is_fp8e4nv() else "e5m2" if dtype.is_fp8e5() else "e2m1")


@triton.jit
def multiply_scaled(a: Side, b: Side, work: Work, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """As `multiply`."""
    sums = tl.zeros((PLAN.block_n, PLAN.block_m), tl.float32)
    steps = tl.where(work.k_begin < work.k_end, tl.cdiv(work.k_end, PLAN.block_k), 0)
    for step in tl.range(work.k_begin // PLAN.block_k, steps, num_stages=PLAN.stages):
        first = step * PLAN.block_k
        tokens = _elements(a, work, first, k, PLAN.a, PLAN)
        weights = _elements(b, work, first, k, PLAN.b, PLAN)
        sums = tl.dot_scaled(
            weights,
            _scales(b, work, first, PLAN.b, PLAN),
            _type_name(weights.dtype),
            tl.trans(tokens),
            _scales(a, work, first, PLAN.a, PLAN),
            _type_name(tokens.dtype),
            sums,
        )
    return tl.trans(sums)
