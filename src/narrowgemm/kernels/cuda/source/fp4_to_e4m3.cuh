// Turns FP4 weights into E4M3, for FP8 tensor cores, which know nothing of block scales.
//
// A block's scale is multiplied into its weights, relative to a "reference": a power of two near
// the largest scale around, which later multiplies the accumulators. FP4 has only eight magnitudes,
// so each relative scale has a table of their eight products as E4M3 bytes, and a byte permute
// looks four weights up at once. A kernel keeps the FP4_TABLES tables in shared memory.
#pragma once
#include "dequantize.cuh"
#include "operand.cuh"

DEVICE u32 multiply_fp16(u32 pair, u32 factors) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// Four E4M3 codes times `factor`, which is a pair of equal fp16, rounded to E4M3.
DEVICE u32 multiply_e4m3(u32 codes, u32 factor) {
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %1; cvt.rn.satfinite.e4m3x2.f16x2 h, %2; "
      "mov.b32 %0, {l, h};}"
      : "=r"(codes)
      : "r"(multiply_fp16(widen_e4m3(codes), factor)),
        "r"(multiply_fp16(widen_e4m3(codes >> 16), factor)));
  return codes;
}

// 2^-halvings, as a factor for `multiply_e4m3`.
DEVICE u32 halving_factor(int halvings) {
  const float factor = power_of_two(-min(halvings, 31));
  return round_pair<Type::fp16>(factor, factor);
}

// Under E8M0 scales, table h holds the magnitudes times 2^(6 - h), which is exact up to h = 14.
// From h = 19 on they all round to zero, so that table serves for any more halvings too.
//
// Under E4M3 scales, a table's index is the top nine bits of an fp16 below 64, which hold all of an
// E4M3's sign and mantissa. The table holds the magnitudes times that number, rounded.
constexpr bool TABLES_BY_MANTISSA = MATH.main_loop == MainLoop::rounded && B.scale == Type::e4m3;
constexpr int FP4_TABLES = TABLES_BY_MANTISSA ? 512 : 20;
static_assert(MATH.mma_type != Type::narrow || !FP4_WEIGHTS || MATH.weight_boost == 6);

// All of a block's threads call this, before a barrier.
DEVICE void fill_fp4_tables(uint2* tables) {
  FOR_ROLLED (int i = threadIdx.x; i < FP4_TABLES; i += blockDim.x) {
    const u32 factor = TABLES_BY_MANTISSA ? multiply_fp16(i * 0x00800080u, fp16_powers_of_two(-6))
                                          : halving_factor(i);
    // The bytes are 0, 0.5, 1, 1.5 and 2, 3, 4, 6, times 2^6: the most that E4M3 has room for.
    tables[i] = {multiply_e4m3(0x6C686000, factor), multiply_e4m3(0x7C787470, factor)};
  }
}

DEVICE u32 table_for_halvings(u32 halvings) { return min(halvings, FP4_TABLES - 1); }

// Codes 4 x half to 4 x half + 3 of a word of FP4, as E4M3. Their magnitudes are the selector of
// the byte permute. A table's bytes are negative if its scale is, hence the XOR.
//
// A `sixteen` that the compiler cannot see through moves a shift off the busiest pipe.
DEVICE u32 look_up_fp4(u32 word, int half, uint2 table, u32 sixteen = 16) {
  const u32 signs = __byte_perm(word * sixteen, word, half ? 0x7362 : 0x5140);
  return permute_bytes(table.x, table.y, (word & 0x77777777) >> 16 * half) ^ signs & 0x80808080;
}

constexpr u32 HEADROOM = MATH.main_loop == MainLoop::rounded ? 2 : 0;  // see RowReferences

// The references of a thread's two rows of weights. Each is a power of two from that of its row's
// largest scale so far to HEADROOM binades above. It only grows, and with room seldom does. But
// small weights then lose that many binades, which the rebased loop's bound does not allow.
//
// A lane passes the scales of a "span" of 32 weights in the low bytes of a word: one E8M0, or two
// E4M3. The lanes of a quad must have the same rows, and the warp must call `raise` together.
class RowReferences {
 public:
  // Takes in two more spans of each row. `ratio` then says how the references changed.
  DEVICE void raise(const u32 (&scales)[2][2]) {
    u32 largest = largest_in_lane(scales);
    FOR_UNROLLED (int lanes = 1; lanes < 4; lanes *= 2)
      largest = __vmaxu2(largest, __shfl_xor_sync(WHOLE_WARP, largest, lanes));
    // E8M0 ends at 254, and 255 is its NaN.
    const u32 wanted = __vmaxu2(largest, __vminu2(largest + HEADROOM * BOTH, 254 * BOTH));
    previous = exponents, exponents = __vmaxu2(exponents, wanted);
  }

  DEVICE bool would_rise_in_warp(const u32 (&scales)[2][2]) const {
    return __ballot_sync(WHOLE_WARP, __vmaxu2(largest_in_lane(scales), exponents) != exponents);
  }

  // What the last `raise` requires row r's accumulators to be multiplied by.
  DEVICE float ratio(int r) const {
    return power_of_two(max(of_row(previous, r) - of_row(exponents, r), -126));
  }

  // The table for half `half` of a span of row r.
  DEVICE u32 table(int r, u32 scales, int half) const {
    if constexpr (!TABLES_BY_MANTISSA) return table_for_halvings(of_row(exponents, r) - scales);
    // 2^(12 - exponent) takes the largest scale into [8, 64).
    const u32 factors = broadcast_half((15 + 12) * 0x10001 - exponents << 10, r);
    return multiply_fp16(widen_e4m3(scales), factors) >> 16 * half + 7 & 511;
  }

  // What multiplies row r's accumulators in the end. That leaves them 2^6 too large.
  DEVICE float value(int r) const {
    return TABLES_BY_MANTISSA ? power_of_two(of_row(exponents, r) - 6)
                              : decode_e8m0(of_row(exponents, r));
  }

 private:
  static constexpr u32 BOTH = 0x10001;

  // The scales' exponent fields, with row r in half r.
  u32 exponents = 0, previous;

  DEVICE static u32 largest_in_lane(const u32 (&scales)[2][2]) {
    u32 largest = 0;
    FOR_UNROLLED (int span = 0; span < 2; ++span) {
      const u32 both_rows = __byte_perm(scales[0][span], scales[1][span], 0x5410);
      if constexpr (TABLES_BY_MANTISSA)
        largest =
            __vmaxu2(largest, __vmaxu2(both_rows >> 3 & 0x000F000F, both_rows >> 11 & 0x000F000F));
      else largest = __vmaxu2(largest, both_rows);
    }
    return largest;
  }

  DEVICE static int of_row(u32 both, int r) { return both >> 16 * r & 0xFFFF; }
};
