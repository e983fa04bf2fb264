// FP4 and FP8 weights and their scales to pairs of 16-bit floats, exactly, for either kernel
// family.
//
// An E2M1 code (s ee m) is moved, not converted: its bits go where they read as the same number
// times a power of two, subnormals included. Multiplying by the scale repays most of that power,
// and the epilogue the remainder.
//
//   bf16   s000000e em000000   value x 2^-126
//   fp16   s000eem0 00000000   value x 2^-14
#pragma once
#include "types.cuh"

constexpr bool IS_BF16 = MATH_TYPE != Type::fp16, IS_FP4 = B.element.bits == 4;
constexpr bool FOLDS_SCALES = B.scaling == Scaling::folded;
constexpr int BLOCK = B.scale == Type::e4m3 ? 16 : B.scaling == Scaling::per_k_block ? 128 : 32;
static_assert(IS_BF16 || B.scale != Type::e8m0, "fp16 cannot hold the range of E8M0");

DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 multiply(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (IS_BF16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return multiply_add(a, b, 0x80008000);
#endif
}

// Bits of `set` where `mask` is set, and of `clear` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

// Unlike __byte_perm, a nibble with its top bit set gives eight copies of its byte's sign.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 pick) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(pick));
  return low;
}

// Written as a move so that the assembler folds it into the multiply that follows.
DEVICE u32 half_twice(u32 pair, int half) {
  u32 both;
  if (half)
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(both) : "r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(both) : "r"(pair));
  return both;
}

__host__ __device__ constexpr u32 bf16_powers_of_two(int exponent) {
  return (127 + exponent) * 0x00800080u;
}

// The exponent of a global scale's lift: see formats/lifting.py.
DEVICE int lift_exponent(float scale, int least, int most) {
  return min(max((__float_as_int(scale) >> 23 & 255) - 127, least), most);
}

// Weights are decoded times 2^exponent, as near to their global scale as the math type allows.
struct Lift {
  // An E4M3 scale carries what its code lacks too, and 448 leaves room for all but seven binades.
  static constexpr int MOST = B.scale == Type::e4m3 ? -7 : 126;
  int exponent;

  DEVICE explicit Lift(float global_scale)
      : exponent(IS_BF16 ? lift_exponent(global_scale, B.least_lift, MOST) : MOST) {}
  DEVICE u32 for_scales() const {
    return bf16_powers_of_two(exponent + (B.scale == Type::e4m3 ? 126 : 0));
  }
};

// What `move_fp8` takes for bytes 2i and 2i + 1: each, and then its sign.
DEVICE u32 pick_pair(int i) { return 0x9180 + 0x2222 * i; }

// Two FP8 codes among eight bytes, moved like FP4's: their value times 2^(bias - 127) in bf16, or
// 2^(bias - 15) in fp16. Codes that are not numbers get an exponent of all ones.
template <int MANTISSA_BITS>
DEVICE u32 move_fp8(u32 low, u32 high, u32 pick) {
  constexpr int SHIFT = (IS_BF16 ? 7 : 10) - MANTISSA_BITS;
  constexpr u32 LEAST_SPECIAL = (MANTISSA_BITS == 3 ? 0x007F007F : 0x007C007C) << SHIFT;
  const u32 moved = permute_bytes(low, high, pick) << SHIFT & (0x007F007F << SHIFT | 0x80008000);
  if constexpr (SHIFT == 8) return moved;  // E5M2 is the top of fp16
  u32 is_special;
  asm("{.reg .b32 a; abs.f16x2 a, %1; set.ge.u32.f16x2 %0, a, %2;}"
      : "=r"(is_special)
      : "r"(moved), "r"(LEAST_SPECIAL));
  return moved | is_special & (IS_BF16 ? 0x7F807F80 : 0x7C007C00);
}

// The two scale bytes in half `half` of `bytes`, as the pair that `apply_scale` takes halves of.
DEVICE u32 widen_scales(u32 bytes, int half, u32 lift) {
  if constexpr (B.scale == Type::e8m0) {
    u32 pair = __byte_perm(bytes, 0, half ? 0x4342 : 0x4140) << 7;
    asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x00400040));  // code 0 is a subnormal, 2^-127
    pair = multiply_add(pair, 0, pair);                            // code 255: Inf x 0 is NaN
    return B.has_global ? multiply(pair, lift) : pair;
  } else {
    const u32 moved = move_fp8<3>(bytes, 0, pick_pair(half));
    if constexpr (IS_BF16) return multiply(multiply(moved, bf16_powers_of_two(120)), lift);
    else return multiply(moved, 0x78007800);
  }
}

// The binades that a move takes. An E4M3 scale carries them back. An E8M0 one has room for that
// only up to 2, as nearly all are; otherwise they cost a multiply of their own. Having both ways
// doubles a loop's code, which the short launches of narrow tiles do not earn back.
constexpr int LACKING = (IS_BF16 ? 127 : 15) - B.element.bias + WEIGHT_BOOST;
constexpr bool MAY_CARRY = IS_FP4 && B.scale == Type::e8m0;

template <int COUNT>
DEVICE bool warp_has_room(const u32 (&scales)[COUNT]) {
  u32 above_two = 0;
  FOR_UNROLLED (const u32 pair : scales) above_two |= pair + 0x3FFF3FFF;
  return !__ballot_sync(WHOLE_WARP, above_two & 0x80008000);
}

// Takes a pair as it was moved. CARRY needs `warp_has_room`.
template <bool CARRY = false>
DEVICE u32 apply_scale(u32 pair, u32 scales, int half) {
  if constexpr (CARRY) scales = multiply(scales, bf16_powers_of_two(LACKING));
  else if constexpr (B.scale != Type::e4m3 && LACKING)
    pair = multiply(pair, IS_BF16 ? bf16_powers_of_two(LACKING) : (15 + LACKING) * 0x04000400u);
  return FOLDS_SCALES ? multiply(pair, half_twice(scales, half)) : pair;
}

// Nibbles i and i + 4 of a word become pair i. Each select places two nibbles of each half.
DEVICE void decode_word(u32 word, u32 (&pairs)[4]) {
  if constexpr (IS_BF16) {
    const u32 low = select_bits(0x88008800, word << 8, word << 2);
    const u32 high = select_bits(0x88008800, word, word >> 6);
    pairs[0] = low << 4, pairs[1] = low, pairs[2] = high << 4, pairs[3] = high;
  } else {
    const u32 even = select_bits(0x80808080, word << 4, word << 1);
    const u32 odd = select_bits(0x80808080, word, word >> 3);
    pairs[0] = even << 8, pairs[1] = odd << 8, pairs[2] = even, pairs[3] = odd;
  }
  FOR_UNROLLED (u32& pair : pairs) pair &= IS_BF16 ? 0x81C081C0 : 0x8E008E00;
}

// For activations in their own order: byte `byte` of each word of `run`, arranged so that
// `decode_word` gives the two codes of word i's byte as pair i.
DEVICE u32 gather_bytes(uint4 run, int byte) {
  const u32 pick = 0x40 + 0x11 * byte;
  const u32 bytes =
      __byte_perm(__byte_perm(run.x, run.z, pick), __byte_perm(run.y, run.w, pick), 0x5410);
  const u32 swapped = (bytes ^ bytes >> 12) & 0x0000F0F0;
  return bytes ^ swapped ^ swapped << 12;
}
