"""Applies the scales that cannot join the elements: formats/lifting.py, for tiles."""

import triton
import triton.language as tl

from narrowgemm.formats import lifting
from narrowgemm.kernels.triton.arguments import Parts
from narrowgemm.kernels.triton.codec import INFINITY_BITS, bits_of, float_of
from narrowgemm.kernels.triton.tiles import address

MOST_LIFT = tl.constexpr(lifting.MOST_LIFT)
SPARE_BINADES = tl.constexpr(lifting.SPARE_BINADES)


@triton.jit
def epilogue_scale(
    operand: Parts, matrix: tl.tensor, rows: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """The global scale times an fp32 row or tensor scale."""
    scale = tl.full(rows.shape, 1.0, tl.float32)
    if ENCODING.scaling == "epilogue":
        scale = tl.load(address(operand.scale, matrix, rows, 0)).to(tl.float32)
    if operand.global_scale is not None:
        scale *= tl.load(address(operand.global_scale, matrix, rows, 0))
    return scale


@triton.jit
def _split(
    scale: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A power of two, and the rest."""
    bits = bits_of(scale) & INFINITY_BITS
    bits = tl.minimum(tl.maximum(bits, (127 + LEAST) << 23), (127 + MOST) << 23)
    return float_of(bits), scale * float_of((254 << 23) - bits)


@triton.jit
def lift_of(scale: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    return _split(scale, ENCODING.least_lift, MOST_LIFT)[0]


@triton.jit
def scale_sums(
    sums: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two factors whose product is the scaled sums, and which are in range wherever that is.

    The scales never meet each other, since their product need not be.
    """
    if PLAN.lifts:
        a_scale = _split(a_scale, PLAN.a.least_lift, MOST_LIFT)[1]
        b_scale = _split(b_scale, PLAN.b.least_lift, MOST_LIFT)[1]
    elif PLAN.a.scales_accumulator and PLAN.b.scales_accumulator:
        power, a_scale = _split(a_scale, -SPARE_BINADES, SPARE_BINADES)
        sums *= power
    return sums * b_scale, a_scale
