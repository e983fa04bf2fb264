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
    """Integers that compare as the magnitudes do, with NaN the largest."""
    return bits_of(values) & 0x7FFFFFFF


@triton.jit
def as_fp8(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT.specials == "fnuz":
        dtype: tl.constexpr = tl.float8e4b8 if ELEMENT.mantissa_bits == 3 else tl.float8e5b16
    else:
        dtype: tl.constexpr = tl.float8e4nv if ELEMENT.mantissa_bits == 3 else tl.float8e5  # type: ignore[no-redef]
    return codes.to(dtype, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The fp32 value of each unpacked code."""
    if ELEMENT.native:
        values = as_fp8(codes.to(tl.uint8), ELEMENT).to(tl.float32)
    else:
        # Shifted into fp32's fields, a code reads as its value times 2^(bias - 127), even if it is
        # subnormal. One multiplication corrects that.
        codes = codes.to(tl.int32)
        sign_bit: tl.constexpr = 1 << (ELEMENT.bits - 1)
        magnitude = codes & (sign_bit - 1)
        bits = magnitude << (23 - ELEMENT.mantissa_bits)
        if ELEMENT.specials == "fn":
            bits = tl.where(magnitude == 0x7F, NAN_BITS, bits)
        elif ELEMENT.specials == "ieee":
            bits = tl.where(magnitude >= 0x7C, bits | INFINITY_BITS, bits)
        elif ELEMENT.specials == "fnuz":
            bits = tl.where(codes == 0x80, NAN_BITS, bits)
        else:
            tl.static_assert(ELEMENT.specials == "none", "decode lacks a kind of special codes")
        values = float_of(bits | (codes & sign_bit) << (32 - ELEMENT.bits)) * 2.0 ** (
            127 - ELEMENT.bias
        )
    return values


@triton.jit
def decode_scale(stored: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    if ENCODING.scale == "e8m0":
        # Code 0 is 2^-127, an fp32 subnormal, and 255 is NaN: both also set the top mantissa bit.
        codes = stored.to(tl.int32)
        values = float_of(codes << 23 | ((codes == 0) | (codes == 255)).to(tl.int32) << 22)
    elif ENCODING.scale == "e4m3":
        values = decode(stored, ENCODING.e4m3)
    else:
        tl.static_assert(ENCODING.scale == "fp32", "decode_scale lacks a type of scale")
        values = stored.to(tl.float32)
    return values


@triton.jit
def _saturate(values: tl.tensor) -> tl.tensor:
    """Clamps to [0, 1]. ptxas folds this into the instruction before it, as its .sat flag."""
    return tl.minimum(tl.maximum(values, 0.0), 1.0)


@triton.jit
def _nearest_fp4(magnitudes: tl.tensor) -> tl.tensor:
    """The nearest E2M1 code of each magnitude, by floating-point instructions alone.

    The code is piecewise linear in the value: it climbs by 4 over [0, 2], by 2 over [2, 4] and by 1
    over [4, 6]. Each climb is added to 2^23, whose last place is 1, so the addition rounds it to
    nearest even. Integer instructions run at half the rate, and would bound the quantiser.
    """
    total = tl.full(magnitudes.shape, 2.0**23, tl.float32)
    for piece in tl.static_range(3):
        total = tl.fma(_saturate(tl.fma(magnitudes, 0.5, -1.0 * piece)), 4.0 / 2**piece, total)
    return bits_of(total) - bits_of(tl.full((), 2.0**23, tl.float32))


@triton.jit
def stochastic_fp4(values: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """`encode_numbers` for E2M1, in PTX, with a third of the instructions.

    The code is the ceiling of the climbs of `_nearest_fp4` less the noise. That is exact if every
    step rounds up: no step then passes an integer, and at most one climb is not whole. The last
    adds 1.5 * 2^23, whose last place is 1.
    """
    total = tl.inline_asm_elementwise(
        """{
            .reg .f32 climb, total;
            fma.rp.sat.f32 climb, $1, 0.5, -2.0;
            sub.rp.f32 total, climb, $2;
            fma.rp.sat.f32 climb, $1, 0.5, -1.0;
            fma.rp.f32 total, climb, 2.0, total;
            mul.rp.sat.f32 climb, $1, 0.5;
            fma.rp.f32 total, climb, 4.0, total;
            add.rp.f32 $0, total, 12582912.0;
        }""",
        "=f,f,f",
        [tl.abs(values), uniform],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )
    return bits_of(total) & 7 | bits_of(values) >> 28 & 8


@triton.jit
def _magnitude_codes(magnitudes: tl.tensor, uniform: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    clamped = tl.minimum(magnitudes, ELEMENT.max)
    lowest: tl.constexpr = (
        128 - ELEMENT.bias
    ) << 23  # subnormals are spaced like the lowest binade
    binade = tl.maximum(bits_of(clamped) & INFINITY_BITS, lowest)
    shift: tl.constexpr = 23 - ELEMENT.mantissa_bits
    if uniform is None:
        # Adding a number whose last place is the element's spacing rounds to nearest even, and
        # leaves the mantissa in the low bits. That number's own low byte is -(lowest >> shift),
        # which saves subtracting it from the exponent field. It is even, so ties are unaffected.
        magic: tl.constexpr = (2**23 + (-(lowest >> shift) & 0xFF)) / 2**ELEMENT.mantissa_bits
        codes = bits_of(tl.fma(float_of(binade), magic, clamped)) + (binade >> shift)
    else:
        steps = clamped * float_of((254 + ELEMENT.mantissa_bits - (binade >> 23)) << 23)
        whole = steps.to(tl.int32)
        whole += (uniform < steps - whole.to(tl.float32)).to(tl.int32)
        codes = ((binade - lowest) >> shift) + whole
    return codes & ((1 << (ELEMENT.bits - 1)) - 1)


@triton.jit
def encode_numbers(values: tl.tensor, uniform: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """As `encode`, but NaN gets any code."""
    if ELEMENT.bits == 4 and uniform is None:
        codes = _nearest_fp4(tl.abs(values))
    else:
        codes = _magnitude_codes(tl.abs(values), uniform, ELEMENT)
    sign = (bits_of(values) >> (32 - ELEMENT.bits)) & (1 << (ELEMENT.bits - 1))
    if ELEMENT.specials == "fnuz":
        sign = tl.where(codes == 0, 0, sign)
    return codes | sign


@triton.jit
def cast_to_fp8(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """`encode_numbers` by one instruction, from sm_90 on. On sm_89, Triton would round twice.

    Store the result as it is. If arithmetic follows, ptxas 12.8 miscompiles it: every other byte
    is read from a register before that is written.
    """
    dtype: tl.constexpr = tl.float8e4nv if ELEMENT.mantissa_bits == 3 else tl.float8e5
    return values.to(dtype).to(tl.uint8, bitcast=True)


@triton.jit
def encode(values: tl.tensor, uniform: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Saturating int32 codes: the nearest, or a stochastic choice where `uniform` is given."""
    return tl.where(values != values, ELEMENT.nan_code, encode_numbers(values, uniform, ELEMENT))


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
