"""Sums a tile along K, for any two operands, without rounding either.

Sums are kept as [b's rows, a's rows]: tensor cores take only their first operand from registers,
where the weights have just been decoded.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from narrowgemm.kernels.triton.codec import as_fp8
from narrowgemm.kernels.triton.lifting import lift_of, scale_sums
from narrowgemm.kernels.triton.scheduler import Work
from narrowgemm.kernels.triton.tiles import load_scales, load_values

RESIDUE_FACTOR = tl.constexpr(2.0**16)
SCAN_BLOCKS = tl.constexpr(32)


class Side(NamedTuple):
    """An operand, the rows of it that a tile takes, and their outer scales."""

    parts: Any
    rows: Any
    outer: Any


@triton.jit
def _dot_operand(
    side: Side,
    late_scale: tl.tensor,
    work: Work,
    first: tl.tensor,
    k: tl.tensor,
    ENCODING: tl.constexpr,
    PLAN: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    values = load_values(
        side.parts,
        work.group,
        side.rows,
        first,
        work.k_begin,
        work.k_end,
        k,
        lift_of(late_scale, ENCODING) if PLAN.lifts and ENCODING.scales_accumulator else None,
        ENCODING,
        PLAN.block_k,
        PLAN.whole_k,
        PLAN.layout == "k_grouped",
        PLAN.dot == "fp8",
    )
    if PART == "residue":
        values = (values - values.to(tl.bfloat16).to(tl.float32)) * RESIDUE_FACTOR
    elif PART == "partner":
        values = values.to(tl.float32) * (1 / RESIDUE_FACTOR)
    if PLAN.dot == "fp8":
        values = as_fp8(values, ENCODING.element)
    elif PLAN.dot == "bf16":
        values = values.to(tl.bfloat16)
    elif PLAN.dot == "fp16":
        values = values.to(tl.float16)
    else:
        values = values.to(tl.float32)
    return values


@triton.jit
def _late_scale(side: Side, work: Work, first: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    scale = side.outer
    if ENCODING.scaling == "per_k_block":
        own = load_scales(side.parts.scale, work.group, side.rows, first, 0, 0, ENCODING, 1, True)
        scale *= own.to(tl.float32)
    return scale


@triton.jit
def _accumulate(
    sums: tl.tensor,
    a: Side,
    b: Side,
    work: Work,
    k: tl.tensor,
    PLAN: tl.constexpr,
    A_PART: tl.constexpr,
    B_PART: tl.constexpr,
) -> tl.tensor:
    precision: tl.constexpr = "tf32" if PLAN.dot == "tf32" else "ieee"
    steps = tl.where(work.k_begin < work.k_end, tl.cdiv(work.k_end, PLAN.block_k), 0)
    stages: tl.constexpr = PLAN.stages if A_PART == "whole" else 1
    for step in tl.range(work.k_begin // PLAN.block_k, steps, num_stages=stages):
        first = step * PLAN.block_k
        a_scale, b_scale = _late_scale(a, work, first, PLAN.a), _late_scale(b, work, first, PLAN.b)
        tokens = tl.trans(_dot_operand(a, a_scale, work, first, k, PLAN.a, PLAN, A_PART))
        weights = _dot_operand(b, b_scale, work, first, k, PLAN.b, PLAN, B_PART)
        if PLAN.promotes:
            # Each step starts afresh, and joins the sums in true fp32. Triton would turn a plain
            # addition back into the product's own.
            partial, factor = tl.dot(weights, tokens, input_precision=precision), 1.0
            if PLAN.stepped:
                partial, factor = scale_sums(partial, tl.trans(a_scale), b_scale, PLAN)
            sums = tl.fma(partial, factor, sums)
        else:
            sums = tl.dot(weights, tokens, sums, input_precision=precision)
    return sums


@triton.jit
def _has_tiny_scales(side: Side, work: Work, ENCODING: tl.constexpr) -> tl.tensor:
    width: tl.constexpr = (
        SCAN_BLOCKS * ENCODING.block_columns if ENCODING.block_columns else 1 << 30
    )
    least = 255
    for scan in range(work.k_begin // width, tl.cdiv(work.k_end, width)):
        stored = load_scales(
            side.parts.scale,
            work.group,
            side.rows,
            scan * width,
            work.k_begin,
            work.k_end,
            ENCODING,
            width,
            False,
        )
        least = tl.minimum(least, tl.min(stored.to(tl.int32)))
    return least < ENCODING.least_exact_scale


@triton.jit
def multiply(a: Side, b: Side, work: Work, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The [a's rows, b's rows] tile of a @ b.T. Unless it is stepped, it lacks `scale_sums`."""
    sums = tl.zeros((PLAN.block_n, PLAN.block_m), tl.float32)
    sums = _accumulate(sums, a, b, work, k, PLAN, "whole", "whole")
    # Under the very smallest E8M0 scales, FP8 has bits below bf16's range. A tile with such a scale
    # takes another pass for what was lost, brought into range.
    if PLAN.dot == "bf16" and PLAN.a.least_exact_scale > 0:  # noqa: SIM102, decided at compile time
        if _has_tiny_scales(a, work, PLAN.a):
            sums = _accumulate(sums, a, b, work, k, PLAN, "residue", "partner")
    if PLAN.dot == "bf16" and PLAN.b.least_exact_scale > 0:  # noqa: SIM102
        if _has_tiny_scales(b, work, PLAN.b):
            sums = _accumulate(sums, a, b, work, k, PLAN, "partner", "residue")
    return tl.trans(sums)
