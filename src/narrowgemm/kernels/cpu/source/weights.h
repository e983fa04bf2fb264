// Dequantises weights to fp32, a "run" of 32 along K at a time. The format is fixed by macros:
//
// - BITS, of one element. FP8 also has MANTISSA_BITS, BIAS and SPECIALS, and 16 bits have IS_BF16.
// - SCALE_BYTES, which is 0 without scales; SCALE_IS_BF16; SCALE_IS_E8M0; SWIZZLED.
// - HAS_GLOBAL_SCALE.
// - ROW_SHIFT and COLUMN_SHIFT, the logarithms of the block's sides.
// - ADJACENT, if the columns of the data and of the scales are contiguous.
// - USE_AVX2, to use weights_avx2.h, which needs ADJACENT and FP4 or FP8.
// - IS_NVFP4, which one_token.h needs too.
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define FOR_UNROLLED _Pragma("GCC unroll 32") for

enum { RUN = 32, LANES = 8, VECTORS = RUN / LANES, RUN_BYTES = RUN * BITS / 8 };
enum { SPECIALS_none, SPECIALS_fn, SPECIALS_ieee, SPECIALS_fnuz };

_Static_assert(BITS == 4 || BITS == 6 || BITS == 8 || BITS == 16 || BITS == 32,
               "element_at lacks a width of element");
_Static_assert(SCALE_BYTES == 0 || SCALE_BYTES == 1 || SCALE_BYTES == 2 || SCALE_BYTES == 4,
               "scale_at lacks a width of scale");

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Strides are in bytes. For swizzled scales, `scale_row_stride` steps over 128 rows.
typedef struct {
  const uint8_t *data, *scales;
  int64_t row_stride, column_stride, scale_row_stride, scale_column_stride;
  const float* global_scales;
  int64_t global_scale_stride;  // in floats
  const float *code_values, *scale_values;
  // For each scale code, the 16 FP4 values under it as bf16: their low bytes, then their high ones.
  const uint8_t (*fp4_tables)[32];
} Weights;

typedef struct {
  const uint8_t *data, *scales;
  float lift;
} Row;

INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

INLINE float load_wide(const uint8_t* at, int bytes, int is_bf16) {
  if (bytes == 4) return *(const float*)at;
  const uint32_t bits = *(const uint16_t*)at, sign = (bits & 0x8000) << 16,
                 magnitude = (bits & 0x7FFF) << 13;
  if (is_bf16) return from_bits(bits << 16);
  return (bits & 0x7C00) == 0x7C00 ? from_bits(sign | magnitude | 0x7F800000)
                                   : from_bits(sign | magnitude) * 0x1p112f;
}

INLINE float global_scale(const Weights* w, int64_t row) {
  return HAS_GLOBAL_SCALE ? w->global_scales[row * w->global_scale_stride] : 1.f;
}

// See formats/lifting.py. Weights are fp32 here, whose subnormals let a lift go down to 2^-126.
INLINE float lift_of(float scale) {
  uint32_t bits;
  memcpy(&bits, &scale, sizeof bits);
  bits &= 0x7F800000;
  return from_bits(bits < 0x00800000 ? 0x00800000 : bits > 0x7E800000 ? 0x7E800000 : bits);
}

INLINE Row row_of(const Weights* w, int64_t row) {
  const int64_t r = row >> ROW_SHIFT;
  const int64_t offset = SWIZZLED ? r / 128 * w->scale_row_stride + r % 32 * 16 + r % 128 / 32 * 4
                                  : r * w->scale_row_stride;
  return (Row){w->data + row * w->row_stride, SCALE_BYTES ? w->scales + offset : 0,
               lift_of(global_scale(w, row))};
}

// The scale of the first or the second half of a run, which differ where blocks are 16 long.
INLINE const uint8_t* scale_address(const Weights* w, Row row, uint64_t run, int half) {
  const uint64_t column =
      COLUMN_SHIFT == 4 ? 2 * run + half : run >> (COLUMN_SHIFT > 4 ? COLUMN_SHIFT - 5 : 0);
  return row.scales + (SWIZZLED ? column / 4 * 512 + column % 4
                                : column * (ADJACENT ? SCALE_BYTES : w->scale_column_stride));
}

INLINE float scale_at(const Weights* w, Row row, uint64_t run, int half) {
  if (!SCALE_BYTES) return 1.f;
  const uint8_t* const at = scale_address(w, row, run, half);
  const float scale =
      SCALE_BYTES == 1 ? w->scale_values[*at] : load_wide(at, SCALE_BYTES, SCALE_IS_BF16);
  return HAS_GLOBAL_SCALE ? scale * row.lift : scale;
}

INLINE float element_at(const Weights* w, Row row, uint64_t run, int index) {
  const int64_t stride = ADJACENT ? (BITS + 7) / 8 : w->column_stride;
  if (BITS > 8) return load_wide(row.data + (run * RUN + index) * stride, BITS / 8, IS_BF16);
  // A row is one little-endian string of bits.
  const uint8_t* const at = row.data + (run * RUN_BYTES + index * BITS / 8) * stride;
  const int shift = index * BITS % 8, two_bytes = *at | (shift + BITS > 8 ? at[stride] << 8 : 0);
  return w->code_values[two_bytes >> shift & ((1u << BITS % 32) - 1)];
}

#if USE_AVX2
#include "weights_avx2.h"
#else
// Which of a run's weights lands in `slot`. Any order will do, since tokens are packed to match.
INLINE int weight_in_slot(int slot) { return slot; }

INLINE void dequantize_run(const Weights* w, Row row, uint64_t run, vector values[VECTORS]) {
  FOR_UNROLLED (int v = 0; v < VECTORS; ++v) {
    vector elements;
    FOR_UNROLLED (int lane = 0; lane < LANES; ++lane)
      elements[lane] = element_at(w, row, run, LANES * v + lane);
    values[v] = elements * scale_at(w, row, run, v / 2);
  }
}
#endif

// For a run that reaches outside [begin, end). There it reads nothing, and gives zeros.
static void dequantize_edge(const Weights* w, Row row, int64_t k, int64_t begin, int64_t end,
                            float* values) {
  for (int slot = 0; slot < RUN; ++slot) {
    const int index = weight_in_slot(slot), inside = k + index >= begin && k + index < end;
    values[slot] =
        inside ? element_at(w, row, k / RUN, index) * scale_at(w, row, k / RUN, index / 16) : 0.f;
  }
}
