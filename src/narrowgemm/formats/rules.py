"""Scale rules: which scale a block gets, given its largest magnitude.

The order of the fp32 operations is part of each rule. The GPU's quantisers repeat it step for step,
which is why their bytes equal these.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.errors import require_one_of
from narrowgemm.formats.codec import round_to_codes, scale_values
from narrowgemm.formats.elements import E4M3
from narrowgemm.formats.format import Format, element_of

FLOAT_MAX = torch.finfo(torch.float32).max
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
    stretch = divide(limit, amax).masked_fill(amax == 0, 1.0)
    return stretch.masked_fill(~amax.isfinite(), torch.nan)


def demand(amax: Tensor, global_encode: Tensor, format: Format, rule: Rule) -> Tensor:
    """What a block asks of its scale: the scale itself, or else its amax, global scale removed."""
    if format.scale == "e4m3" or rule.base == "rceil":
        global_encode = global_encode * (1 / element_of(format).max)
    return (amax * global_encode).abs()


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
