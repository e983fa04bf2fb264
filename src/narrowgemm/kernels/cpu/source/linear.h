// A whole Linear layer on few tokens, in bf16 or fp32, where passes in Python would take longer
// than the product itself.
#include <stdlib.h>

#ifdef _WIN32  // whose C library has no aligned_alloc
#include <malloc.h>
#define aligned_alloc(alignment, bytes) _aligned_malloc(bytes, alignment)
#define aligned_free _aligned_free
#else
#define aligned_free free
#endif

// Rows of bf16 if `bytes` is 2, or of fp32 if it is 4. Strides are in bytes.
typedef struct {
  int64_t bytes, row_stride, column_stride;
} PlainLayout;

typedef struct {
  Weights weights;
  PlainLayout tokens, bias, out;
  int64_t m, n, k;
} LinearLayout;

typedef struct {
  LinearLayout layout;
  // Only these change from call to call.
  const uint8_t *tokens, *data, *scales;
  const float* global_scales;
  const uint8_t* bias;
  uint8_t* out;
} LinearArguments;

typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE float read_plain(PlainLayout plain, const uint8_t* row, int64_t column) {
  return load_wide(row + column * plain.column_stride, plain.bytes == 4 ? 4 : 2, 1);
}

INLINE int is_adjacent_bf16(PlainLayout plain) {
  return plain.bytes == 2 && plain.column_stride == 2;
}

INLINE void read_row(PlainLayout plain, const uint8_t* row, int64_t count, float* to) {
  int64_t i = 0;
  for (; is_adjacent_bf16(plain) && i + LANES <= count; i += LANES)
    *(words*)(to + i) = __builtin_convertvector(*(const halves*)(row + 2 * i), words) << 16;
  for (; i < count; ++i) to[i] = read_plain(plain, row, i);
}

INLINE halves round_to_bf16(const float* from) {
  const vector values = *(const vector*)from;
  const words bits = (words)values, is_nan = (words)(values != values);
  const words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector((is_nan & 0x7FC0) | (~is_nan & rounded), halves);
}

// Reads up to a vector past the row's end.
INLINE void write_row(PlainLayout plain, uint8_t* row, int64_t count, const float* from) {
  int64_t i = 0;
  for (; is_adjacent_bf16(plain) && i + LANES <= count; i += LANES)
    *(halves*)(row + 2 * i) = round_to_bf16(from + i);
  for (; i < count; ++i)
    if (plain.bytes == 4) *(float*)(row + i * plain.column_stride) = from[i];
    else *(uint16_t*)(row + i * plain.column_stride) = round_to_bf16(from + i)[0];
}

EXPORT int32_t narrowgemm_linear(const LinearArguments* call, ParallelFor* parallel_for) {
  const LinearLayout l = call->layout;
  const int64_t room = ceil_div(l.m, STRIP_TOKENS) * STRIP_TOKENS * ceil_div(l.k, RUN) * RUN;
  float* const packed = aligned_alloc(64, ceil_div(room + l.m * (l.k + l.n) + LANES, 16) * 64);
  if (!packed) return 1;
  float *const tokens = packed + room, *const acc = tokens + l.m * l.k;
  for (int64_t token = 0; token < l.m; ++token)
    read_row(l.tokens, call->tokens + token * l.tokens.row_stride, l.k, tokens + token * l.k);
  ProductArguments product = {.weights = l.weights,
                              .tokens = tokens,
                              .packed = packed,
                              .out = acc,
                              .token_stride = l.k,
                              .out_stride = l.n,
                              .m = l.m,
                              .n = l.n,
                              .k_begin = 0,
                              .k_end = l.k};
  product.weights.data = call->data;
  product.weights.scales = call->scales;
  product.weights.global_scales = call->global_scales;
  const int32_t status = narrowgemm_product(&product, parallel_for);
  for (int64_t token = 0; token < l.m; ++token) {
    float* const row = acc + token * l.n;
    for (int64_t i = 0; call->bias && i < l.n; ++i) row[i] += read_plain(l.bias, call->bias, i);
    write_row(l.out, call->out + token * l.out.row_stride, l.n, row);
  }
  aligned_free(packed);
  return status;
}
