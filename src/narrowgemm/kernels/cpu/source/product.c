// out[M, N] = tokens[M, K] x weights[N, K]^T, in fp32, on torch's threads.
//
// Weights are dequantised in runs of 32 along K (weights.h). There are three main loops:
//
// - few_tokens.h multiplies each run as it is dequantised, in registers.
// - many_tokens.h dequantises a panel of weights into the cache, and runs a GEMM microkernel on it.
// - one_token.h is a special case of the first, for M = 1 and NVFP4.
//
// Each sums in its own order. Under BATCH_INVARIANT, invariant.h takes the place of all three.
// Threads divide N, so one thread accumulates each result, in an order that never changes.
#include "weights.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

// Up to FEW_TOKENS take few_tokens.h, in batches of BATCH that share each dequantised run. A chunk
// of a batch, BATCH_FLOATS in all, stays in L1 while BATCH_ROWS rows of weights pass over it.
enum { FEW_TOKENS = 12, BATCH = 4, BATCH_FLOATS = 4096, BATCH_ROWS = 16 };
// The microkernel's tile is a strip of tokens by a strip of rows: twelve vectors of accumulators. A
// panel of dequantised weights stays in L2.
enum { STRIP_TOKENS = 2 * LANES, STRIP_ROWS = 6 };
enum { PANEL_ROWS = 16 * STRIP_ROWS, PANEL_K = 256, PANEL_TOKENS = 256 };

typedef void Task(int64_t begin, int64_t end, void* context);
typedef int32_t ParallelFor(int64_t begin, int64_t end, int64_t grain, Task* task, void* context);

// Strides here are in floats. `packed` has room for the tokens, padded to whole strips and runs.
typedef struct {
  Weights weights;
  const float* tokens;
  float *packed, *out;
  int64_t token_stride, out_stride;
  int64_t m, n, k_begin, k_end;
} ProductArguments;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t first_k(const ProductArguments* p) { return p->k_begin / RUN * RUN; }
INLINE int64_t padded_k(const ProductArguments* p) {
  return ceil_div(p->k_end, RUN) * RUN - first_k(p);
}
INLINE int is_whole(const ProductArguments* p, int64_t k) {
  return k >= p->k_begin && k + RUN <= p->k_end;
}

INLINE float add_lanes(vector s) {
  return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

// The weights were dequantised times their lift, so only the rest of the global scale remains.
INLINE void store_result(const ProductArguments* p, int64_t token, int64_t row, float acc) {
  // An empty sum is zero even under a NaN scale.
  const float scale = p->k_begin < p->k_end ? global_scale(&p->weights, row) : 1.f;
  p->out[token * p->out_stride + row] = acc * (scale / lift_of(scale));
}

// Copies a run of one token, in the order of `weight_in_slot`, to floats that are `step` apart.
// Columns outside [k_begin, k_end), and tokens past M, become zeros.
INLINE void pack_run(const ProductArguments* p, int64_t token, int64_t k, float* to, int step) {
  const float* const from = p->tokens + token * p->token_stride + k;
  if (token < p->m && is_whole(p, k)) {
    FOR_UNROLLED (int slot = 0; slot < RUN; ++slot) to[slot * step] = from[weight_in_slot(slot)];
    return;
  }
  for (int slot = 0; slot < RUN; ++slot) {
    const int64_t at = k + weight_in_slot(slot);
    to[slot * step] = token < p->m && at >= p->k_begin && at < p->k_end ? from[at - k] : 0.f;
  }
}

#ifdef BATCH_INVARIANT
#include "invariant.h"
#else
#include "few_tokens.h"
#include "many_tokens.h"
#if IS_NVFP4 && USE_AVX2 && !SWIZZLED
#define HAS_ONE_TOKEN
#include "one_token.h"
#endif
#endif

EXPORT int32_t narrowgemm_product(ProductArguments* p, ParallelFor* parallel_for) {
  // Waking a thread is worth it from about this many multiply-adds.
  const int64_t grain_rows = ceil_div(1 << 16, p->m * padded_k(p) + 1);
#ifdef BATCH_INVARIANT
  const int32_t status = parallel_for(0, ceil_div(p->m, TILE_TOKENS), 4, pack_tiles, p);
  return status ? status : parallel_for(0, p->n, grain_rows, multiply_invariant, p);
#else
#ifdef HAS_ONE_TOKEN
  if (suits_one_token(p)) {
    pack_spans(p);
    return parallel_for(0, p->n, grain_rows, multiply_one, p);
  }
#endif
  if (p->m <= FEW_TOKENS) {
    pack_batches(p);
    return parallel_for(0, p->n, grain_rows, multiply_few, p);
  }
  const int32_t status = parallel_for(0, ceil_div(p->m, STRIP_TOKENS), 1, pack_strips, p);
  return status ? status : parallel_for(0, p->n, grain_rows, multiply_many, p);
#endif
}

#include "linear.h"
