// A whole Linear layer on few tokens, in bf16 or fp32, where passes in Python would take longer
// than the product itself.
#include <stdlib.h>

// Rows of bf16 or fp32, by `bytes`, with strides in bytes.
typedef struct {
  uint8_t* data;
  int64_t bytes, row_stride, column_stride;
} Plain;

typedef struct {
  Weights weights;
  Plain tokens, bias, out;
  int64_t m, n, k;
} Linear;

INLINE uint8_t* place_in(Plain plain, int64_t row, int64_t column) {
  return plain.data + row * plain.row_stride + column * plain.column_stride;
}

INLINE float read_plain(Plain plain, int64_t row, int64_t column) {
  return load_wide(place_in(plain, row, column), plain.bytes == 4 ? 4 : 2, 1);
}

INLINE uint16_t round_to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

int32_t narrowgemm_linear(const Linear* given, ParallelFor* parallel_for) {
  const Linear l = *given;
  const int64_t room = ceil_div(l.m, STRIP_TOKENS) * STRIP_TOKENS * ceil_div(l.k, RUN) * RUN;
  float* const packed = aligned_alloc(64, ceil_div(room + l.m * (l.k + l.n), 16) * 64);
  if (!packed) return 1;
  float *const tokens = packed + room, *const sums = tokens + l.m * l.k;
  for (int64_t token = 0; token < l.m; ++token)
    for (int64_t k = 0; k < l.k; ++k) tokens[token * l.k + k] = read_plain(l.tokens, token, k);
  Product product = {l.weights, tokens, packed, sums, l.k, l.n, l.m, l.n, 0, l.k};
  const int32_t status = narrowgemm_product(&product, parallel_for);
  for (int64_t token = 0; token < l.m; ++token)
    for (int64_t row = 0; row < l.n; ++row) {
      float value = sums[token * l.n + row];
      if (l.bias.data) value += read_plain(l.bias, 0, row);
      if (l.out.bytes == 4) *(float*)place_in(l.out, token, row) = value;
      else *(uint16_t*)place_in(l.out, token, row) = round_to_bf16(value);
    }
  free(packed);
  return status;
}
