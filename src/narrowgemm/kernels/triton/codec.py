"""Elements and scales to and from their bits: formats/codec.py, for tiles."""

import triton
import triton.language as tl

NAN_BITS = tl.constexpr(0x7FC00000)
INFINITY_BITS = tl.constexpr(0x7F800000)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """These order as the magnitudes do, with NaN the largest."""
    return bits_of(values) & 0x7FFFFFFF


@triton.jit
def as_fp8(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS.specials == "fnuz":
        dtype: tl.constexpr = tl.float8e4b8 if BITS.mantissa == 3 else tl.float8e5b16
    else:
        dtype: tl.constexpr = tl.float8e4nv if BITS.mantissa == 3 else tl.float8e5  # type: ignore[no-redef]
    return codes.to(dtype, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS.native:
        values = as_fp8(codes.to(tl.uint8), BITS).to(tl.float32)
    else:
        # In fp32's fields, a code reads as its value times a power of two, subnormals included.
        codes = codes.to(tl.int32)
        sign_bit: tl.constexpr = 1 << (BITS.width - 1)
        magnitude = codes & (sign_bit - 1)
        bits = magnitude << (23 - BITS.mantissa)
        if BITS.specials == "fn":
            bits = tl.where(magnitude == 0x7F, NAN_BITS, bits)
        elif BITS.specials == "ieee":
            bits = tl.where(magnitude >= 0x7C, bits | INFINITY_BITS, bits)
        elif BITS.specials == "fnuz":
            bits = tl.where(codes == 0x80, NAN_BITS, bits)
        values = float_of(bits | (codes & sign_bit) << (32 - BITS.width)) * 2.0 ** (127 - BITS.bias)
    return values


@triton.jit
def decode_scale(stored: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    if ENCODING.scale == "e8m0":
        codes = stored.to(tl.int32)
        values = float_of(codes << 23 | ((codes == 0) | (codes == 255)).to(tl.int32) << 22)
    elif ENCODING.scale == "e4m3":
        values = decode(stored, ENCODING.scale_element)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def encode(values: tl.tensor, uniform: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Saturating int32 codes: the nearest, or a stochastic choice where `uniform` is given."""
    raw = magnitude_bits(values)
    clamped = tl.minimum(raw, bits_of(tl.full((), BITS.max, tl.float32)))
    lowest: tl.constexpr = 128 - BITS.bias
    exponent = tl.maximum(clamped >> 23, lowest)
    if uniform is None:
        # Adding a number whose last place is the element's spacing rounds to nearest even.
        magic = (exponent + (23 - BITS.mantissa)) << 23
        whole = bits_of(float_of(clamped) + float_of(magic)) - magic
    else:
        steps = float_of(clamped) * float_of((254 + BITS.mantissa - exponent) << 23)
        whole = steps.to(tl.int32)
        whole += (uniform < steps - whole.to(tl.float32)).to(tl.int32)
    codes = ((exponent - lowest) << BITS.mantissa) + whole
    sign = (bits_of(values) >> 31) & (1 << (BITS.width - 1))
    if BITS.specials == "fnuz":
        sign = tl.where(codes == 0, 0, sign)
    return tl.where(raw > INFINITY_BITS, BITS.nan_code, codes | sign)


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A cast to nearest even. The interpreter's own cast to bf16 truncates."""
    if dtype == tl.bfloat16 and INTERPRETED:
        bits = bits_of(values)
        nearest = tl.where(values != values, NAN_BITS, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        rounded = nearest.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(dtype)
    return rounded


@triton.jit
def unzip(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns."""
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
