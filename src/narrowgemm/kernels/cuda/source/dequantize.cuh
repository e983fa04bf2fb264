// Dequantises FP4, FP6 and FP8 weights to pairs of 16-bit floats, exactly, in registers. Every
// kernel that multiplies on 16-bit tensor cores is built from these functions.
//
// Most cards cannot convert these formats. So a code's bits are shifted to where a 16-bit float
// reads them as the same number times a fixed power of two, subnormals included. E2M1's bits,
// `s ee m`, become:
//
//   bf16   s000000e em000000   value x 2^-126
//   fp16   s000eem0 00000000   value x 2^-14
//
// That power is the difference of the two types' exponent biases. `apply_scale` then multiplies by
// the block scale, and cancels the power in the same multiply where it can.
//
// A "pair" is two 16-bit floats in one register, as tensor cores take them.
#pragma once
#include "config.cuh"

constexpr bool MMA_IN_BF16 = MATH.mma_type != Type::fp16;
constexpr bool FP4_WEIGHTS = B.element.bits == 4;
constexpr bool E4M3_WEIGHTS = B.element.bits == 8 && B.element.mantissa_bits == 3;
// fp16 cannot hold the range of E8M0. So the weights take only each scale's ratio to the largest in
// a stretch of their row, and that largest scale multiplies the accumulators.
constexpr bool RELATIVE_SCALES = !MMA_IN_BF16 && B.scale == Type::e8m0;

// Whether the weights have one-byte block scales, which are multiplied into them.
constexpr bool FOLDS_SCALES = B.scaling == Scaling::folded;
// Weights along K that share a block scale. Where a whole row does, any length will serve.
constexpr int SCALE_BLOCK_K = B.block_columns ? B.block_columns : 32;

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (MMA_IN_BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 multiply_pair(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (MMA_IN_BF16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return fma_pair(a, b, 0x80008000);  // there is no bf16 multiply; adding -0 changes nothing
#endif
}

// Bits of `set` where `mask` is set, and of `clear` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

// Like __byte_perm, but a selector nibble with its top bit set gives its byte's sign, eight times.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// One half of a pair, in both halves. ptxas folds this form into the multiply that follows.
DEVICE u32 broadcast_half(u32 pair, int half) {
  u32 both;
  if (half)
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(both) : "r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(both) : "r"(pair));
  return both;
}

// Pairs with 2^exponent in both halves.
__host__ __device__ constexpr u32 bf16_powers_of_two(int exponent) {
  return (127 + exponent) * 0x00800080u;
}
__host__ __device__ constexpr u32 fp16_powers_of_two(int exponent) {
  return (15 + exponent) * 0x04000400u;
}

// Eight FP4 codes to four unscaled pairs. Pair i is codes i and i + 4, since those already lie 16
// bits apart. Each select places the sign and the magnitude of four codes.
DEVICE void decode_fp4_word(u32 word, u32 (&pairs)[4]) {
  if constexpr (MMA_IN_BF16) {
    const u32 low = select_bits(0x88008800, word << 8, word << 2);
    const u32 high = select_bits(0x88008800, word, word >> 6);
    pairs[0] = low << 4, pairs[1] = low, pairs[2] = high << 4, pairs[3] = high;
  } else {
    const u32 even = select_bits(0x80808080, word << 4, word << 1);
    const u32 odd = select_bits(0x80808080, word, word >> 3);
    pairs[0] = even << 8, pairs[1] = odd << 8, pairs[2] = even, pairs[3] = odd;
  }
  FOR_UNROLLED (u32& pair : pairs) pair &= MMA_IN_BF16 ? 0x81C081C0 : 0x8E008E00;
}

// The two FP4 codes in byte `byte` of a word, as an unscaled pair. With each code at the top of a
// byte, a byte permute moves it to its half and extends its sign.
DEVICE u32 decode_fp4_byte(u32 word, int byte) {
  return permute_bytes(word << 4, word, 0xC480 + 0x1111 * byte) << (MMA_IN_BF16 ? 2 : 5) &
         (MMA_IN_BF16 ? 0x81C081C0 : 0x8E008E00);
}

// As `decode_fp4_word`, for two instructions more, where pair i is codes 2i and 2i + 1.
DEVICE void decode_fp4_word_in_order(u32 word, u32 (&pairs)[4]) {
  FOR_UNROLLED (int i = 0; i < 4; ++i) pairs[i] = decode_fp4_byte(word, i);
}

// The selector that gives `decode_fp8_pair` bytes 2i and 2i + 1, each extended by its sign.
DEVICE u32 fp8_pair_selector(int i) { return 0x9180 + 0x2222 * i; }

// The bit of a 16-bit float at which a code must start, for its mantissa to line up.
__host__ __device__ constexpr int code_shift(int mantissa_bits) {
  return (MMA_IN_BF16 ? 7 : 10) - mantissa_bits;
}

// The first step of `decode_fp8_pair`, which is enough for finite codes.
template <int MANTISSA_BITS>
DEVICE u32 place_fp8_pair(u32 low, u32 high, u32 selector) {
  constexpr int SHIFT = code_shift(MANTISSA_BITS);
  return permute_bytes(low, high, selector) << SHIFT & (0x007F007Fu << SHIFT | 0x80008000);
}

// All ones, which is a NaN, in each half of such a pair that holds a code for Inf or NaN. Else 0.
template <int MANTISSA_BITS>
DEVICE u32 special_halves(u32 pair) {
  constexpr u32 LEAST_SPECIAL = (MANTISSA_BITS == 3 ? 0x007F007Fu : 0x007C007Cu)
                                << code_shift(MANTISSA_BITS);
  u32 is_special;
  asm("{.reg .b32 a; abs.f16x2 a, %1; set.ge.u32.f16x2 %0, a, %2;}"
      : "=r"(is_special)
      : "r"(pair), "r"(LEAST_SPECIAL));
  return is_special;
}

// Two FP8 codes among eight bytes to an unscaled pair: their values times 2^(bias - 127) in bf16,
// or 2^(bias - 15) in fp16. Codes for Inf and NaN get an exponent of all ones.
template <int MANTISSA_BITS>
DEVICE u32 decode_fp8_pair(u32 low, u32 high, u32 selector) {
  const u32 pair = place_fp8_pair<MANTISSA_BITS>(low, high, selector);
  if constexpr (code_shift(MANTISSA_BITS) == 8) return pair;  // E5M2 is the top byte of fp16
  return pair | special_halves<MANTISSA_BITS>(pair) & (MMA_IN_BF16 ? 0x7F807F80 : 0x7C007C00);
}

// E4M3 codes 2i and 2i + 1 of these eight, as for `decode_fp8_pair`, times `factors`. The multiply
// also adds NaN where it belongs, at no cost.
DEVICE u32 e4m3_pair_times(u32 low, u32 high, int i, u32 factors) {
  const u32 finite = place_fp8_pair<3>(low, high, fp8_pair_selector(i));
  return fma_pair(finite, factors, special_halves<3>(finite));
}

// Takes a pair with an FP6 code in each half, from bit SHIFT on, and zeros elsewhere. Adding ones
// from each sign upwards carries it to the top bit.
template <int SHIFT>
DEVICE u32 move_fp6_signs(u32 codes) {
  return codes + (0x8000 - (32 << SHIFT)) * 0x10001u & (0x001F001Fu << SHIFT | 0x80008000);
}

// Two adjacent FP6 codes, from bit `first` of these eight bytes on, to an unscaled pair like that
// of FP8. As in `decode_fp4_byte`, each code is first shifted to the top of a byte.
template <int MANTISSA_BITS>
DEVICE u32 decode_fp6_pair(u32 low, u32 high, int first) {
  constexpr int SHIFT = code_shift(MANTISSA_BITS);
  const u32 at_top = (u64(high) << 32 | low) << (64 - 12 - first) >> 32;
  return permute_bytes(at_top << 6, at_top, 0xF7B3) << (SHIFT - 2) &
         (0x001F001Fu << SHIFT | 0x80008000);
}

// Eight FP6 codes, from byte `first` of these eight on, to four unscaled pairs. As for FP4, pair i
// is codes i and i + 4, since those lie at the same bit of their bytes.
template <int MANTISSA_BITS>
DEVICE void decode_fp6_octet(u32 low, u32 high, int first, u32 (&pairs)[4]) {
  constexpr int SHIFT = code_shift(MANTISSA_BITS);
  FOR_UNROLLED (int i = 0; i < 4; ++i) {
    const int bit = 6 * i - 8 * (i / 2);  // in each half of `two`
    const u32 two = permute_bytes(low, high, 0x4310 + 0x1111 * (first + i / 2));
    const u32 codes = two & 0x003F003Fu << bit;
    pairs[i] = move_fp6_signs<SHIFT>(bit < SHIFT ? codes << (SHIFT - bit) : codes >> (bit - SHIFT));
  }
}

// The exponent of `scale`, clamped: see formats/lifting.py.
DEVICE int lift_exponent(float scale, int least, int most) {
  return min(max((__float_as_int(scale) >> 23 & 255) - 127, least), most);
}

// FP4 weights are dequantised times 2^exponent, as near to their global scale as the 16-bit type
// allows. Accumulators then have about the size of the true result, and leave fp32's range only
// where it does. rescale.cuh applies the rest of the global scale.
struct Lift {
  // An E4M3 block scale also cancels the codes' 2^-126, and 448 x 2^(126 - 7) is all that fits.
  static constexpr int MOST = B.scale == Type::e4m3 ? -7 : 126;
  int exponent;

  DEVICE explicit Lift(float global_scale)
      : exponent(MMA_IN_BF16 ? lift_exponent(global_scale, B.least_lift, MOST) : MOST) {}

  // What `decode_scale_pair` multiplies block scales by.
  DEVICE u32 scale_factor() const {
    return bf16_powers_of_two(exponent + (B.scale == Type::e4m3 ? 126 : 0));
  }
};

// The two block scales in half `half` of `bytes`, as a pair for `apply_scale`. `lift` is from
// `Lift::scale_factor`. Without folded scales, or with relative ones, the pair is not to be used.
template <Type SCALE = B.scale>
DEVICE u32 decode_scale_pair(u32 bytes, int half, u32 lift) {
  if constexpr (!FOLDS_SCALES || RELATIVE_SCALES) {
    return 0;
  } else if constexpr (SCALE == Type::e8m0) {
    u32 pair = __byte_perm(bytes, 0, half ? 0x4342 : 0x4140) << 7;
    asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x00400040));  // code 0 is a subnormal, 2^-127
    pair = fma_pair(pair, 0, pair);                                // code 255: Inf x 0 is NaN
    return B.has_global ? multiply_pair(pair, lift) : pair;
  } else if constexpr (SCALE == Type::e4m3) {
    if constexpr (MMA_IN_BF16)
      return multiply_pair(e4m3_pair_times(bytes, 0, half, bf16_powers_of_two(120)), lift);
    // 2^8 for the scale's own bias, 2^14 for the codes', and the fixed lift of 2^-7.
    else return e4m3_pair_times(bytes, 0, half, fp16_powers_of_two(15));
  } else {
    static_assert(UNHANDLED<SCALE>);
  }
}

// A decoded code must be multiplied by 2^BIAS_GAP. E4M3 scales always include that factor. An E8M0
// scale can include it only if the scale is at most 2, as nearly all are, or it would overflow;
// otherwise the factor costs every pair a second multiply. A kernel may test for the cheap case at
// run time, but that doubles its loop's code, which pays only with a large BLOCK_N.
constexpr int BIAS_GAP = (MMA_IN_BF16 ? 127 : 15) - B.element.bias + MATH.weight_boost;
constexpr bool HAS_SMALL_SCALE_PATH = B.scale == Type::e8m0 && MMA_IN_BF16;

// Under RELATIVE_SCALES, the largest scale becomes 2^15, fp16's largest power of two. A block stays
// exact down to this many binades below it, where the lowest bit of a code reaches 2^-24. If one
// lies further down and is not all zeros, the epilogue must recompute the row's results.
constexpr int RELATIVE_BINADES = 25 - B.element.mantissa_bits;
static_assert(!RELATIVE_SCALES || (BIAS_GAP == 15 && B.element.bias <= 7 && !B.has_global));

// Two E8M0 codes, one in each half of `codes`, as a pair for `apply_scale`. It includes BIAS_GAP.
DEVICE u32 relative_scale_pair(u32 codes, u32 largest) {
  const u32 both = largest * 0x10001;
  return __vmaxu2(codes + (15 + BIAS_GAP) * 0x10001, both) - both << 10;
}

// Word `index` of a row of codes, without their signs. It is 0 if they are all +0 or -0.
DEVICE u32 magnitudes_in(u32 word, int index) {
  constexpr int BITS = B.element.bits;
  constexpr u64 SIGNS = ((1ull << 48) - 1) / ((1 << BITS) - 1) << (BITS - 1);
  return word & ~u32(SIGNS >> 32 * index % BITS);
}

// Whether every scale of every lane is at most 2.
template <int COUNT>
DEVICE bool warp_has_small_scales(const u32 (&scales)[COUNT]) {
  u32 above_two = 0;  // 2 is 0x4000, so anything larger carries into the sign bit
  FOR_UNROLLED (const u32 pair : scales) above_two |= pair + 0x3FFF3FFF;
  return !__ballot_sync(WHOLE_WARP, above_two & 0x80008000);
}

// An unscaled pair times the scale in half `half` of `scales`. SMALL_SCALES is the cheap case, for
// when `warp_has_small_scales`: its extra multiply is shared by all the pairs of a block.
template <bool SMALL_SCALES = false>
DEVICE u32 apply_scale(u32 pair, u32 scales, int half) {
  if constexpr (SMALL_SCALES) scales = multiply_pair(scales, bf16_powers_of_two(BIAS_GAP));
  else if constexpr (B.scale != Type::e4m3 && !RELATIVE_SCALES && BIAS_GAP)
    pair = multiply_pair(pair,
                         MMA_IN_BF16 ? bf16_powers_of_two(BIAS_GAP) : fp16_powers_of_two(BIAS_GAP));
  return FOLDS_SCALES ? multiply_pair(pair, broadcast_half(scales, half)) : pair;
}

// The low two E4M3 codes as a pair of fp16, from sm_89 on.
DEVICE u32 widen_e4m3(u32 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(codes)));
  return pair;
}

// That is quicker than decoding. It gives the codes' very values, which are 2^8 times those of an
// unscaled pair.
constexpr bool CONVERTS_E4M3 = E4M3_WEIGHTS && !MMA_IN_BF16 && __CUDA_ARCH__ >= 890;
DEVICE u32 convert_e4m3_pair(u32 low, u32 high, int i) {
  return widen_e4m3(permute_bytes(low, high, 0x10 + 0x22 * i));
}

// What `decode_fp8_pair` and then `apply_scale` would give, in fewer instructions for E4M3.
template <bool SMALL_SCALES>
DEVICE u32 dequantize_fp8_pair(u32 low, u32 high, int i, u32 scales, int half) {
  if constexpr (!E4M3_WEIGHTS) {
    const u32 pair = decode_fp8_pair<B.element.mantissa_bits>(low, high, fp8_pair_selector(i));
    return apply_scale<SMALL_SCALES>(pair, scales, half);
  } else if constexpr (CONVERTS_E4M3) {
    static_assert(!CONVERTS_E4M3 || RELATIVE_SCALES || (BIAS_GAP == 8 && !FOLDS_SCALES));
    const u32 pair = convert_e4m3_pair(low, high, i);
    if constexpr (!RELATIVE_SCALES) return pair;
    return apply_scale(pair, multiply_pair(scales, fp16_powers_of_two(-8)), half);
  } else if constexpr (SMALL_SCALES || RELATIVE_SCALES) {
    if constexpr (SMALL_SCALES) scales = multiply_pair(scales, bf16_powers_of_two(BIAS_GAP));
    return e4m3_pair_times(low, high, i, broadcast_half(scales, half));
  } else {
    const u32 pair = e4m3_pair_times(
        low, high, i, MMA_IN_BF16 ? bf16_powers_of_two(BIAS_GAP) : fp16_powers_of_two(BIAS_GAP));
    return FOLDS_SCALES ? multiply_pair(pair, broadcast_half(scales, half)) : pair;
  }
}
