"""The narrow floating-point types, each derived from a few fields."""

from dataclasses import dataclass
from typing import assert_never

import torch

from narrowgemm.enums import Specials
from narrowgemm.errors import require_one_of, wrong_type

WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


@dataclass(frozen=True)
class Element:
    """A narrow floating-point type. From its top bit down, a code is sign, exponent, mantissa."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    dtype: torch.dtype | None  # torch's name for it, if it has one

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        match self.specials:
            case Specials.none | Specials.fnuz:
                return self.sign_bit - 1
            case Specials.fn:
                return self.sign_bit - 2
            case Specials.ieee:
                return self.sign_bit - 1 - (1 << self.mantissa_bits)
            case _:
                assert_never(self.specials)

    @property
    def nan_code(self) -> int:
        """What NaN encodes to. Types without a NaN store zero."""
        match self.specials:
            case Specials.none:
                return 0
            case Specials.fnuz:
                return self.sign_bit
            case Specials.fn | Specials.ieee:
                return self.sign_bit - 1
            case _:
                assert_never(self.specials)

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        steps = 1 << self.mantissa_bits
        return (1 + self.max_code % steps / steps) * 2.0**self.max_exponent

    @property
    def smallest(self) -> float:
        """The least subnormal."""
        return 2.0 ** (1 - self.bias - self.mantissa_bits)

    @property
    def pack_codes(self) -> int:
        """How many codes fill a whole number of bytes."""
        return {4: 2, 6: 4, 8: 1}[self.bits]

    @property
    def pack_bytes(self) -> int:
        return self.pack_codes * self.bits // 8

    def row_bytes(self, length: int) -> int:
        return ceil_div(length, self.pack_codes) * self.pack_bytes


ELEMENTS = {
    element.name: element
    for element in (
        Element("e2m1", 2, 1, 1, Specials.none, torch.float4_e2m1fn_x2),
        Element("e2m3", 2, 3, 1, Specials.none, None),
        Element("e3m2", 3, 2, 3, Specials.none, None),
        Element("e4m3", 4, 3, 7, Specials.fn, torch.float8_e4m3fn),
        Element("e5m2", 5, 2, 15, Specials.ieee, torch.float8_e5m2),
        Element("e4m3fnuz", 4, 3, 8, Specials.fnuz, torch.float8_e4m3fnuz),
        Element("e5m2fnuz", 5, 2, 16, Specials.fnuz, torch.float8_e5m2fnuz),
    )
}
E4M3 = ELEMENTS["e4m3"]
FLOAT8_ELEMENTS = {e.dtype: e for e in ELEMENTS.values() if e.bits == 8 and e.dtype is not None}
PLAIN_DTYPES = (*WIDE_DTYPES, *FLOAT8_ELEMENTS)


def as_element(name: str) -> Element:
    if not isinstance(name, str):
        raise wrong_type("element", name, "a name such as 'e2m1'")
    require_one_of("element", name.lower(), ELEMENTS)
    return ELEMENTS[name.lower()]
