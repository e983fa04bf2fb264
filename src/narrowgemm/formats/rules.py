"""Scale rules: which scale a block gets, given its largest magnitude.

The order of the fp32 operations is part of each rule. The GPU's quantisers repeat it step for step,
which is why their bytes equal these.

A finite value must dequantise to one that is finite in the dtype it came from, although both its
scale and its element may round up. One of two measures sees to that, and neither touches a block
that would have been finite without it:

- The amax rule maps a block's amax to the largest element, so it is enough to cap the scale. See
  `scale_demand`.
- Under a power-of-two scale, or one found by a search, the amax may map to any element, so the
  elements are capped instead. See `element_ceiling`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.errors import require_one_of
from narrowgemm.formats.codec import round_to_codes, scale_values
from narrowgemm.formats.elements import E4M3, Element
from narrowgemm.formats.format import Format, element_of

FLOAT_MAX = torch.finfo(torch.float32).max
# An fp32 scale is rounded twice on its way from an amax. One that is nearer than this to FLOAT_MAX
# could come back as Inf.
LARGEST_AMAX = 2.0**128 * (1 - 2.0**-19)
# Squared errors, relative to the amax, are summed as integers in units of 1 / ERROR_UNITS, so that
# the sum does not depend on its order.
ERROR_UNITS = 2.0**34
# One step of a search moves an fp32 scale as far as it moves an E4M3 one: an eighth of a binade.
FP32_STEP = 1 << 20
# E8M0 tries the first two. Seven steps up are nearly a doubling.
SEARCH_STEPS = (-1, 1, -2, 2, 3, 4, 5, 6, 7)


@dataclass(frozen=True)
class Rule:
    """`base` gives a first scale. A search also tries those `steps` codes away, in order."""

    base: str
    steps: tuple[int, ...] = ()
    four_over_six: bool = False

    @property
    def searches(self) -> bool:
        return self.four_over_six or bool(self.steps)


class Scales(NamedTuple):
    stored: Tensor
    encode: Tensor  # multiplies values on their way to codes
    decode: Tensor  # multiplies elements on their way back


def rules_for(format: Format) -> dict[str, Rule]:
    """The rules that suit a format, the default first."""
    if format.scale == "e8m0":
        default = "rceil" if element_of(format).bits == 8 else "even"
        named = {name: Rule(name) for name in (default, "floor", "ceil", "rceil", "even")}
        return {**named, "mse": Rule(default, SEARCH_STEPS[:2])}
    rules = {"amax": Rule("amax"), "mse": Rule("amax", SEARCH_STEPS)}
    if (format.element, format.scale) == ("e2m1", "e4m3"):
        rules["four_over_six"] = Rule("amax", four_over_six=True)
    return rules


def as_rule(name: str | None, format: Format) -> Rule:
    rules = rules_for(format)
    if name is None:
        return next(iter(rules.values()))
    require_one_of(f"scale_rule, for {format},", name, rules)
    return rules[name]


def output_rule(format: Format) -> str:
    """The rule of a product's block-scaled result. E8M0 rounds up, so that nothing clips."""
    return "rceil" if format.scale == "e8m0" else "amax"


def global_range(format: Format, rule: Rule) -> float:
    """What a dynamic global scale maps the amax to. Four-over-six leaves room for its 1.5."""
    return element_of(format).max * (256.0 if rule.four_over_six else E4M3.max)


def divide(numerator: float, denominator: Tensor) -> Tensor:
    """Correctly rounded and finite. torch's `number / tensor` multiplies by a reciprocal."""
    return (torch.full_like(denominator, numerator) / denominator).clamp(max=FLOAT_MAX)


def stretch_to(limit: float, amax: Tensor) -> Tensor:
    """The multiplier that takes `amax` to `limit`: 1 for zero, NaN where it is not finite."""
    stretch = divide(limit, amax.clamp(max=LARGEST_AMAX)).masked_fill(amax == 0, 1.0)
    return stretch.masked_fill(~amax.isfinite(), torch.nan)


def finite_limit(dtype: torch.dtype) -> float:
    """Just under the least value that rounds to Inf in `dtype`, with room for fp32's roundings."""
    finfo = torch.finfo(dtype)
    next_binade = 2.0 ** math.ceil(math.log2(finfo.max))
    rounds_to_inf = next_binade if dtype == torch.float32 else (finfo.max + next_binade) / 2
    return rounds_to_inf * (1 - 2.0**-21)


def caps_elements(format: Format, rule: Rule) -> bool:
    """Whether values stay finite by `element_ceiling`, and not by a cap on the scale."""
    return format.scale == "e8m0" or rule.searches


def element_ceiling(encode: Tensor, element: Element, limit: float) -> Tensor:
    """The largest element that dequantises to `limit` at most, under `Scales.encode`."""
    return _rounded_down(encode.abs() * limit, element).clamp(max=element.max)


def _rounded_down(magnitudes: Tensor, element: Element) -> Tensor:
    """To the element's spacing, among its normal numbers and its subnormals. Nothing saturates."""
    normal = magnitudes.view(torch.int32) & -(1 << (23 - element.mantissa_bits))
    subnormal = (magnitudes * (1 / element.smallest)).floor() * element.smallest
    return torch.minimum(normal.view(torch.float32), subnormal)


def scale_demand(
    amax: Tensor, global_encode: Tensor, format: Format, rule: Rule, limit: float | None
) -> Tensor:
    """What a rule rounds to get a block's scale. It is finite wherever the amax is.

    That is the amax over the global scale; and for E4M3 scales and "rceil", over the largest
    element too.

    `limit` is the `finite_limit` of the values' dtype, or None where nothing overflows.
    """
    if format.scale == "e4m3" or rule.base == "rceil":
        global_encode = global_encode * (1 / element_of(format).max)
    demand = (amax * global_encode).abs()
    if limit is None:
        return demand
    most = torch.full_like(global_encode, FLOAT_MAX)
    if not caps_elements(format, rule):
        most = (global_encode.abs() * limit).clamp(max=FLOAT_MAX)
        most = _rounded_down(most, E4M3) if format.scale == "e4m3" else most
    return torch.where((demand > most) & (amax <= FLOAT_MAX), most, demand)


def scales_for(
    demanded: Tensor,
    global_encode: Tensor,
    global_decode: Tensor,
    format: Format,
    rule: Rule,
    step: int = 0,
) -> Scales:
    """The rule's scale for each demand, moved by `step` codes. A non-finite demand gets NaN."""
    broken = ~demanded.isfinite()
    if format.scale == "fp32":
        stretch = stretch_to(element_of(format).max, demanded)
        if step:
            bits = (stretch.view(torch.int32) - step * FP32_STEP).clamp(0x00800000, 0x7F7FFFFF)
            stretch = bits.view(torch.float32)
        stored = divide(1.0, stretch).masked_fill(broken, torch.nan)
        return Scales(
            stored, (stretch * global_encode).clamp(max=FLOAT_MAX), stored * global_decode
        )
    if format.scale == "e4m3":
        codes, nan_code = round_to_codes(demanded, E4M3).int(), E4M3.nan_code
    else:
        codes, nan_code = _exponent_codes(demanded, format, rule), 255
    stored = (codes + step).clamp(0, nan_code - 1).masked_fill(broken, nan_code).to(torch.uint8)
    decode = scale_values(stored, format.scale) * global_decode
    return Scales(stored, divide(1.0, decode), decode)


def exponent_carry(format: Format, rule: Rule) -> int:
    """Added to an amax's bits, this carries into the exponent where the rule rounds up."""
    half_step = 1 << (22 - element_of(format).mantissa_bits)
    return {"floor": 0, "even": half_step}.get(rule.base, (1 << 23) - 1)


def _exponent_codes(demanded: Tensor, format: Format, rule: Rule) -> Tensor:
    bits = demanded.view(torch.int32)
    exponent = (bits + exponent_carry(format, rule)) >> 23
    if rule.base == "rceil":
        return exponent.masked_fill(bits <= 1 << 22, 0)  # 2^-127 and below are subnormal
    return (exponent - element_of(format).max_exponent).clamp(min=0)
