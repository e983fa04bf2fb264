// `dequantize_run` for FP4 and FP8, with AVX2 and F16C.
#include <immintrin.h>

// Shifted into fp16's fields, an FP8 code reads as its value times 2^(bias - 15). NaN needs a fix,
// unless the type's special codes are IEEE's.
INLINE __m256i as_fp16(__m128i codes, int mantissa_bits, int specials) {
  const __m256i extended = _mm256_cvtepi8_epi16(codes);
  __m256i halves = _mm256_slli_epi16(extended, 10 - mantissa_bits);
  if (mantissa_bits == 3) halves &= _mm256_set1_epi16((short)0xBFFF);
  if (specials == SPECIALS_fn)
    halves |= _mm256_cmpeq_epi16(halves & _mm256_set1_epi16(0x3F80), _mm256_set1_epi16(0x3F80));
  if (specials == SPECIALS_fnuz) halves |= _mm256_cmpeq_epi16(extended, _mm256_set1_epi16(-128));
  return halves;
}

#if BITS == 4

// Whether to look codes up already scaled. Not under both E8M0 and a global scale: an entry could
// overflow before the global scale brings it back.
enum { SCALED_TABLES = SCALE_BYTES == 1 && !(SCALE_IS_E8M0 && HAS_GLOBAL_SCALE) };
enum { UNIT_TABLE = SCALE_IS_E8M0 ? 127 : 0 };

// The order that the unpacking below leaves: vector v has the even or the odd weights among the
// first or the last eight of each half of the run.
INLINE int weight_in_slot(int slot) {
  const int v = slot / LANES, lane = slot % LANES;
  return lane / 4 * 16 + v / 2 * 8 + lane % 4 * 2 + v % 2;
}

INLINE __m256i load_halves(const uint8_t* low, const uint8_t* high) {
  if (COLUMN_SHIFT > 4 || !SCALED_TABLES)
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)low));
  return _mm256_loadu2_m128i((const __m128i*)high, (const __m128i*)low);
}

// A byte shuffle looks 16 codes up in each half of a register, and each half can have the table of
// its own block's scale. So weights come out scaled and exact, NaN and subnormals included.
INLINE void dequantize_run(const Weights* w, Row row, uint64_t run, vector values[VECTORS]) {
  const uint8_t* const first =
      w->fp4_tables[SCALED_TABLES ? *scale_address(w, row, run, 0) : UNIT_TABLE];
  const uint8_t* const second =
      w->fp4_tables[SCALED_TABLES ? *scale_address(w, row, run, 1) : UNIT_TABLE];
  const __m256i pairs =
      _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i*)(row.data + run * RUN_BYTES)));
  const __m256i codes = (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
  const __m256i low = _mm256_shuffle_epi8(load_halves(first, second), codes);
  const __m256i high = _mm256_shuffle_epi8(load_halves(first + 16, second + 16), codes);
  const __m256i bf16[2] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
  FOR_UNROLLED (int v = 0; v < VECTORS; ++v) {
    values[v] = (vector)(v % 2 ? _mm256_and_si256(bf16[v / 2], _mm256_set1_epi32(0xFFFF0000))
                               : _mm256_slli_epi32(bf16[v / 2], 16));
    if (!SCALED_TABLES)
      values[v] *= (vector)_mm256_set_m128(_mm_set1_ps(scale_at(w, row, run, 1)),
                                           _mm_set1_ps(scale_at(w, row, run, 0)));
    else if (HAS_GLOBAL_SCALE) values[v] *= row.lift;
  }
}

#else

_Static_assert(BITS == 8, "AVX2 decodes only FP4 and FP8");
_Static_assert(SPECIALS == SPECIALS_fn || SPECIALS == SPECIALS_ieee || SPECIALS == SPECIALS_fnuz,
               "as_fp16 lacks a kind of special codes");

INLINE int weight_in_slot(int slot) { return slot; }

INLINE void dequantize_run(const Weights* w, Row row, uint64_t run, vector values[VECTORS]) {
  FOR_UNROLLED (int half = 0; half < 2; ++half) {
    const __m256i halves =
        as_fp16(_mm_loadu_si128((const __m128i*)(row.data + run * RUN_BYTES + 16 * half)),
                MANTISSA_BITS, SPECIALS);
    const float scale = scale_at(w, row, run, half), rebias = from_bits((127 + 15 - BIAS) << 23);
    // In this order, since `rebias` times the largest scales would overflow.
    values[2 * half] = (vector)_mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * rebias * scale;
    values[2 * half + 1] =
        (vector)_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * rebias * scale;
  }
}

#endif
