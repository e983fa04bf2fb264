"""Signs that a weight's scales are not what its exporter meant."""

import torch
from torch import Tensor

from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.formats.codec import scale_values
from narrowgemm.formats.format import element_of

# A trained weight's largest value is well between these.
# A divisor taken for a multiplier puts them far outside.
_SMALLEST, _LARGEST = 1e-7, 1e3
_E4M3_NORMAL = 2.0**-6
_MOST_SUBNORMAL = 0.1  # the fraction of a weight's scales that may be subnormal


def suspicions(weight: PackedWeight) -> list[str]:
    """Reads the weight's scales, and not its codes."""
    if weight.global_scale_faults():
        return ["the global scale is not finite and above zero"]
    format = weight.scheme.format
    scales, global_scale = weight.read_scales()
    values = scale_values(scales, format.scale)
    finite = values.nan_to_num(0.0, 0.0, 0.0)

    def share(mask: Tensor, what: str, allowed: float = 0.0) -> list[str]:
        count = int(mask.count_nonzero())
        return [f"{count} of {mask.numel()} scales {what}"] * (count > allowed * mask.numel())

    found = share(~values.isfinite(), "are NaN or Inf") + share(finite < 0, "are negative")
    found += share(values == 0, "are zero")
    if format.scale == "e4m3":
        subnormal = (finite > 0) & (finite < _E4M3_NORMAL)
        found += share(subnormal, "are subnormal, and so coarse", _MOST_SUBNORMAL)
    reach = finite.abs().amax((-2, -1)).double() * element_of(format).max
    reach = reach if global_scale is None else reach * global_scale
    lowest, highest = (float(each) for each in torch.aminmax(reach))
    if highest > _LARGEST:
        found.append(f"weights reach {highest:.3g}: is a scale inverted?")
    elif 0 < lowest < _SMALLEST:
        found.append(f"no weight exceeds {lowest:.3g}: is a scale inverted?")
    if weight.input_scale_faults():
        found.append("the input scale is not finite and above zero")
    return found
