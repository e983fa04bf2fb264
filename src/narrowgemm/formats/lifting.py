"""Keeps sums in range when a scale is applied after them.

A global or fp32 scale has too many bits to join the elements, so it multiplies their sums. Those
could then overflow or underflow where the true ones do not. So the scale's power of two, its
"lift", does join the elements, which is exact, and only the rest waits. The kernels repeat this.
"""

import torch
from torch import Tensor

from narrowgemm.formats.format import Format, block_sides

MOST_LIFT = 126
# FP8 and fp16 elements take no lift, but their sums have this many binades to spare either way.
SPARE_BINADES = 60


def least_lift(format: Format) -> int:
    """Low enough that no sum overflows, and no lower: the least element must stay a normal number.

    Under E8M0 or fp32 block scales, which span the range by themselves, there is no such place.
    """
    spans_range = format.scale == "e8m0" or (
        format.scale == "fp32" and block_sides(format)[1] == 16
    )
    return -126 if spans_range else -100


def power_of_two(scale: Tensor, least: int, most: int) -> Tensor:
    """The greatest that is no larger than the magnitude of `scale`, with its exponent clamped."""
    bits = scale.view(torch.int32) & 0x7F800000
    return bits.clamp((127 + least) << 23, (127 + most) << 23).view(torch.float32)


def lift_of(scale: Tensor, format: Format) -> Tensor:
    return power_of_two(scale, least_lift(format), MOST_LIFT)
