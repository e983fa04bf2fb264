"""Sums a tile along K, for any two operands, without rounding either.

Sums are kept as [b's rows, a's rows]: tensor cores take only their first operand from registers,
where the weights have just been decoded.
"""

import triton
import triton.language as tl

from narrowgemm.kernels.triton.arguments import Parts
from narrowgemm.kernels.triton.codec import as_fp8
from narrowgemm.kernels.triton.scheduler import Work
from narrowgemm.kernels.triton.tiles import address, load_scales, load_values

LIFT = tl.constexpr(2.0**16)
SCAN_BLOCKS = tl.constexpr(32)


@triton.jit
def _dot_operand(
    operand: Parts,
    rows: tl.tensor,
    work: Work,
    first: tl.tensor,
    k: tl.tensor,
    ENCODING: tl.constexpr,
    PLAN: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    values = load_values(
        operand,
        work.group,
        rows,
        first,
        work.k_begin,
        work.k_end,
        k,
        ENCODING,
        PLAN.block_k,
        PLAN.whole_k,
        PLAN.layout == "depth",
        PLAN.dot == "fp8",
    )
    if PART == "residue":
        values = (values - values.to(tl.bfloat16).to(tl.float32)) * LIFT
    elif PART == "partner":
        values = values.to(tl.float32) * (1 / LIFT)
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
def _step_scale(
    operand: Parts, rows: tl.tensor, work: Work, first: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    if ENCODING.scaling == "stepped":
        scale = load_scales(operand.scale, work.group, rows, first, 0, 0, ENCODING, 1, True).to(
            tl.float32
        )
    else:
        scale = tl.full(rows.shape, 1.0, tl.float32)
    return scale


@triton.jit
def _accumulate(
    sums: tl.tensor,
    a: Parts,
    b: Parts,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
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
        tokens = tl.trans(_dot_operand(a, a_rows, work, first, k, PLAN.a, PLAN, A_PART))
        weights = _dot_operand(b, b_rows, work, first, k, PLAN.b, PLAN, B_PART)
        if PLAN.promotes:
            # Each step starts afresh, and joins the sums in true fp32, scaled.
            partial = tl.dot(weights, tokens, input_precision=precision)
            partial *= tl.trans(_step_scale(a, a_rows, work, first, PLAN.a))
            sums = tl.fma(partial, _step_scale(b, b_rows, work, first, PLAN.b), sums)
        else:
            sums = tl.dot(weights, tokens, sums, input_precision=precision)
    return sums


@triton.jit
def _has_tiny_scales(
    operand: Parts, rows: tl.tensor, work: Work, ENCODING: tl.constexpr
) -> tl.tensor:
    width: tl.constexpr = (
        SCAN_BLOCKS * ENCODING.block_columns if ENCODING.block_columns else 1 << 30
    )
    least = 255
    for scan in range(work.k_begin // width, tl.cdiv(work.k_end, width)):
        stored = load_scales(
            operand.scale,
            work.group,
            rows,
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
def outer_scale(operand: Parts, rows: tl.tensor, work: Work, ENCODING: tl.constexpr) -> tl.tensor:
    scale = tl.full(rows.shape, 1.0, tl.float32)
    if ENCODING.scaling == "outer":
        scale = tl.load(address(operand.scale, work.group, rows, 0)).to(tl.float32)
    if operand.global_scale is not None:
        scale *= tl.load(address(operand.global_scale, work.group, rows, 0))
    return scale


@triton.jit
def multiply(
    a: Parts,
    b: Parts,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    work: Work,
    k: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The [a's rows, b's rows] tile of a @ b.T, but for the outer scales."""
    sums = tl.zeros((PLAN.block_n, PLAN.block_m), tl.float32)
    sums = _accumulate(sums, a, b, a_rows, b_rows, work, k, PLAN, "whole", "whole")
    # Under the very smallest E8M0 scales, FP8 has bits below bf16's range. A tile with such a scale
    # takes another pass for what was lost, lifted into range.
    if PLAN.dot == "bf16" and PLAN.a.least_exact_scale > 0:  # noqa: SIM102, decided at compile time
        if _has_tiny_scales(a, a_rows, work, PLAN.a):
            sums = _accumulate(sums, a, b, a_rows, b_rows, work, k, PLAN, "residue", "partner")
    if PLAN.dot == "bf16" and PLAN.b.least_exact_scale > 0:  # noqa: SIM102
        if _has_tiny_scales(b, b_rows, work, PLAN.b):
            sums = _accumulate(sums, a, b, a_rows, b_rows, work, k, PLAN, "partner", "residue")
    return tl.trans(sums)
