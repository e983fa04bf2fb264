"""Elements and scales to and from their bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.enums import ScaleType, Specials, unhandled
from narrowgemm.errors import require_tensor, wrong_dtype
from narrowgemm.formats.elements import (
    E4M3,
    FLOAT8_ELEMENTS,
    WIDE_DTYPES,
    Element,
    as_element,
)
from narrowgemm.formats.readable import readable


def encode(x: Tensor, element: str) -> Tensor:
    """Casts `x` to packed `uint8` codes, rounding to nearest even and saturating.

    Rows are padded with zeros to a whole byte (FP4) or three (FP6). FP4 and FP6 have no NaN,
    and store zero for it.

    Example:
        >>> codes = ng.encode(torch.tensor([0.5, -6.0, 2.4, 100.0]), "e2m1")
        >>> [hex(byte) for byte in codes.tolist()]  # the first code is in the low nibble
        ['0xf1', '0x74']
    """
    kind = as_element(element)
    require_tensor("x", x, WIDE_DTYPES)
    (x,) = readable({"x": x})
    x = x.detach().view(x.dtype)  # a view as a dtype is a plain tensor, even if `x` is `Bits`
    return pack(round_to_codes(torch.atleast_1d(x).float(), kind), kind)


def decode(codes: Tensor, element: str) -> Tensor:
    """The fp32 values of packed codes, any padding included. No scale is applied.

    Example:
        >>> ng.decode(torch.tensor([0xF1, 0x74], dtype=torch.uint8), "e2m1").tolist()
        [0.5, -6.0, 2.0, 6.0]
    """
    kind = as_element(element)
    check_packed("codes", codes, kind)
    (codes,) = readable({"codes": codes})
    return code_values(unpack(codes.view(torch.uint8), kind), kind)


def check_packed(argument: str, codes: Tensor, element: Element) -> None:
    require_tensor(argument, codes)
    dtypes = (torch.uint8,) if element.dtype is None else (torch.uint8, element.dtype)
    if codes.dtype not in dtypes:
        raise wrong_dtype(f"{argument}, for {element.name},", codes.dtype, dtypes)
    if codes.ndim == 0 or codes.shape[-1] % element.pack_bytes:
        raise ValueError(
            f"{argument} has shape {tuple(codes.shape)}; expected a last axis that is a multiple "
            f"of {element.pack_bytes}, the bytes of {element.pack_codes} {element.name} codes"
        )


def round_to_codes(
    x: Tensor, element: Element, uniform: Tensor | None = None, ceiling: Tensor | None = None
) -> Tensor:
    """One code for each fp32 value: the nearest, or a stochastic choice by `uniform` in [0, 1)."""
    return round_numbers(x, element, uniform, ceiling).masked_fill_(x.isnan(), element.nan_code)


def round_numbers(
    x: Tensor, element: Element, uniform: Tensor | None = None, ceiling: Tensor | None = None
) -> Tensor:
    """As `round_to_codes`, but NaN gets any code. It avoids masks, which are slow on a CPU.

    Magnitudes saturate at `ceiling`, which holds values of the element, or else at the largest.
    """
    magnitude = x.abs()
    binade = _saturate(magnitude, element, ceiling)
    lowest, shift = _lowest_binade(element), 23 - element.mantissa_bits
    if uniform is None:
        # Adding a number whose last place is the element's spacing rounds to nearest even.
        steps = magnitude.add_(binade.view(torch.float32), alpha=2.0**shift).view(torch.int32)
    else:
        magnitude.div_(binade.view(torch.float32)).mul_(2.0**element.mantissa_bits)
        # In units of that spacing, the fraction is the chance of rounding up.
        steps = magnitude.frac().sub_(uniform).ceil_().add_(magnitude.floor_()).int()
    codes = binade.sub_(lowest).bitwise_right_shift_(shift).add_(steps).to(torch.uint8)
    sign = (x.view(torch.int32) >> (32 - element.bits)).to(torch.uint8)
    if element.specials == Specials.fnuz:
        sign.masked_fill_(codes == 0, 0)
    return codes.bitwise_or_(sign.bitwise_and_(element.sign_bit))


def round_magnitudes(magnitude: Tensor, element: Element, ceiling: Tensor | None) -> Tensor:
    """In place, to the values of `round_to_codes`. On a CPU that is far faster than decoding."""
    if element.specials == Specials.none:
        magnitude.nan_to_num_(0.0)
    binade = _saturate(magnitude, element, ceiling).view(torch.float32)
    alpha = 2.0 ** (23 - element.mantissa_bits)
    return magnitude.add_(binade, alpha=alpha).sub_(binade, alpha=alpha)


def _saturate(magnitude: Tensor, element: Element, ceiling: Tensor | None) -> Tensor:
    """In place. Returns the bits of the power of two that sets each magnitude's spacing."""
    if ceiling is None:
        magnitude.clamp_(max=element.max)
    else:
        torch.minimum(magnitude, ceiling, out=magnitude)
    return (magnitude.view(torch.int32) & 0x7F800000).clamp_(min=_lowest_binade(element))


def _lowest_binade(element: Element) -> int:
    """As fp32's bits. Subnormals are spaced like it."""
    return (128 - element.bias) << 23


def code_values(codes: Tensor, element: Element) -> Tensor:
    """The fp32 value of each unpacked code."""
    if element.bits == 8:
        assert element.dtype is not None
        return codes.view(element.dtype).float()
    # Moved into E4M3's fields, an FP4 or FP6 code reads as its value but for the bias.
    magnitude = (codes & (element.sign_bit - 1)) << (3 - element.mantissa_bits)
    sign = (codes & element.sign_bit) << (8 - element.bits)
    return (sign | magnitude).view(torch.float8_e4m3fn).float() * 2.0 ** (E4M3.bias - element.bias)


def scale_values(scale: Tensor, scale_type: str) -> Tensor:
    """The fp32 value of each stored scale."""
    match scale_type:
        case ScaleType.fp32:
            return scale.float()
        case ScaleType.e4m3:
            return code_values(scale.view(torch.uint8), E4M3)
        case ScaleType.e8m0:
            codes = scale.view(torch.uint8).int()
            # Code 0 is 2^-127, an fp32 subnormal, and 255 is NaN: both set the top mantissa bit.
            top_mantissa_bit = ((codes == 0) | (codes == 255)).int() << 22
            return ((codes << 23) | top_mantissa_bit).view(torch.float32)
    raise unhandled(scale_type)


def unit_scale(scale_type: str, like: Tensor) -> Tensor:
    """Stored scales that mean 1."""
    match scale_type:
        case ScaleType.fp32:
            return torch.ones_like(like, dtype=torch.float32)
        case ScaleType.e4m3:
            return torch.full_like(like, 0x38, dtype=torch.uint8)
        case ScaleType.e8m0:
            return torch.full_like(like, 127, dtype=torch.uint8)
    raise unhandled(scale_type)


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds fp32 values to `dtype`. FP8 saturates, which torch's own casts do not all do."""
    if dtype in FLOAT8_ELEMENTS:
        return round_to_codes(x, FLOAT8_ELEMENTS[dtype]).view(dtype)
    return x.to(dtype)


def pack(codes: Tensor, element: Element) -> Tensor:
    """Packs codes along the last axis, the first in the lowest bits."""
    if element.bits == 8:
        return codes
    padded = F.pad(codes, (0, -codes.shape[-1] % element.pack_codes))
    parts = [padded[..., i :: element.pack_codes] for i in range(element.pack_codes)]
    if element.bits == 4:
        return parts[0] | parts[1] << 4
    packed = [parts[i] >> 2 * i | parts[i + 1] << 6 - 2 * i for i in range(3)]
    return torch.stack(packed, -1).flatten(-2)


def unpack(data: Tensor, element: Element) -> Tensor:
    if element.bits == 8:
        return data
    if element.bits == 4:
        parts = [data & 15, data >> 4]
    else:
        low, middle, high = data[..., 0::3], data[..., 1::3], data[..., 2::3]
        parts = [low & 63, (low >> 6 | middle << 2) & 63, (middle >> 4 | high << 4) & 63, high >> 2]
    return torch.stack(parts, -1).flatten(-2)
