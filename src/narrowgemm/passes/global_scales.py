"""Two global scales as one fp32 factor, for a library that multiplies its accumulator by one.

Their product may leave fp32's range where the result does not, and the host cannot see them. So the
library gets the product with its exponent clamped. The excess is a power of two, nearly always 1,
and multiplies the result afterwards.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.hardware.target import runs_triton

# A sum of NVFP4 products is 0, or between 2^-20 and 2^54. Times a factor within these exponents, it
# is a normal number in bf16 and fp32. Beyond them, it is 0 or infinite in fp16, clamped or not.
_LEAST_EXPONENT, _MOST_EXPONENT = -90, 60


class JoinedScales(NamedTuple):
    factors: Tensor  # the clamped product and 1, in fp32, for a library that wants two
    excess: Tensor  # one float64


def join(a: Tensor | None, b: Tensor | None, fused: bool | None = None) -> JoinedScales:
    """Each has one element, and at most one is None. `fused` forces or forbids Triton's kernel."""
    first, *others = [scale for scale in (a, b) if scale is not None]
    if runs_triton(first.device) if fused is None else fused:
        from narrowgemm.kernels.triton import global_scales

        joined = JoinedScales(first.new_empty(2), first.new_empty(1, dtype=torch.float64))
        global_scales.join(a, b, *joined, _LEAST_EXPONENT, _MOST_EXPONENT)
        return joined
    product = first.double().reshape(1)
    if others:
        product = product * others[0].reshape(1)
    exponent = ((product.view(torch.int64) >> 52 & 2047) - 1023).where(product != 0, 0)
    beyond = exponent - exponent.clamp(_LEAST_EXPONENT, _MOST_EXPONENT)
    excess = (beyond + 1023 << 52).view(torch.float64)
    return JoinedScales(torch.cat([(product / excess).float(), first.new_ones(1)]), excess)


def apply_excess(out: Tensor, excess: Tensor, fused: bool | None = None) -> None:
    """Corrects a contiguous result in place. That is exact unless it ends below 2^-126."""
    if runs_triton(out.device) if fused is None else fused:
        from narrowgemm.kernels.triton import global_scales

        global_scales.apply_excess(out, excess)
    else:
        out.mul_(excess)
