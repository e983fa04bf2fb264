"""Lifting: keeps an accumulator in range when a scale is applied only after it.

A global or fp32 scale has too many mantissa bits to be multiplied into 16-bit elements exactly, so
it multiplies the accumulator. But the unscaled accumulator could overflow or underflow where the
true result does not. So the scale is split. Its power of two, the "lift", is multiplied into the
elements, which is exact, and only the rest, near 1, is left for the accumulator.

The Triton, CUDA and C kernels each repeat this.
"""

import torch
from torch import Tensor

from narrowgemm.enums import ScaleType
from narrowgemm.formats.format import Format, block_sides

MOST_LIFT = 126
# FP8 and fp16 have too little range to take a lift. But that also keeps their accumulator so far
# from the ends of fp32's range that it can be scaled by 2^60 or 2^-60.
SPARE_BINADES = 60


def least_lift(format: Format) -> int:
    """The lowest exponent of a lift.

    -100 is low enough that no accumulator overflows, and high enough that the smallest lifted
    element is still a normal number. E8M0 and folded fp32 block scales span fp32's range by
    themselves, so no exponent meets both needs. Their lift goes as low as it can.
    """
    spans_range = format.scale == ScaleType.e8m0 or (
        format.scale == ScaleType.fp32 and block_sides(format)[1] == 16
    )
    return -126 if spans_range else -100


def power_of_two(scale: Tensor, least: int, most: int) -> Tensor:
    """2^floor(log2 |scale|), with the exponent clamped to [least, most]."""
    bits = scale.view(torch.int32) & 0x7F800000
    return bits.clamp((127 + least) << 23, (127 + most) << 23).view(torch.float32)


def lift_of(scale: Tensor, format: Format) -> Tensor:
    return power_of_two(scale, least_lift(format), MOST_LIFT)
