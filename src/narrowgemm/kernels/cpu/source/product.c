// sums[M, N] = tokens[M, K] x weights[N, K]^T, in fp32, on torch's threads.
//
// Few tokens meet each run of weights as it is decoded. For many, a panel of weights is decoded
// into the cache first. Either way one thread adds up a sum, in an order that never changes.
#include "weights.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

// Few tokens: how many share a decoded run, how much of them stays in L1, and for how many rows.
enum { FEW_TOKENS = 12, GROUP = 4, GROUP_FLOATS = 4096, GROUP_ROWS = 16 };
// Many: a strip is twelve vectors of sums, and a panel stays in L2.
enum { STRIP_TOKENS = 2 * LANES, STRIP_ROWS = 6 };
enum { PANEL_ROWS = 16 * STRIP_ROWS, PANEL_K = 256, PANEL_TOKENS = 256 };

typedef void Task(int64_t begin, int64_t end, void* context);
typedef int32_t ParallelFor(int64_t begin, int64_t end, int64_t grain, Task* task, void* context);

// Strides here are in floats. `packed` has room for the tokens, padded to whole strips and runs.
typedef struct {
  Weights weights;
  const float* tokens;
  float *packed, *sums;
  int64_t token_stride, sum_stride;
  int64_t m, n, k_begin, k_end;
} Product;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t first_k(const Product* p) { return p->k_begin / RUN * RUN; }
INLINE int64_t padded_k(const Product* p) { return ceil_div(p->k_end, RUN) * RUN - first_k(p); }
INLINE int is_whole(const Product* p, int64_t k) { return k >= p->k_begin && k + RUN <= p->k_end; }

INLINE float add_lanes(vector s) {
  return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

// `sum` is of weights that were decoded times their lift.
INLINE void store_sum(const Product* p, int64_t token, int64_t row, float sum) {
  // An empty sum is zero even under a NaN scale.
  const float scale = p->k_begin < p->k_end ? global_scale(&p->weights, row) : 1.f;
  p->sums[token * p->sum_stride + row] = sum * (scale / lift_of(scale));
}

// Puts a run of one token in the weights' order, `step` floats apart, padded with zeros.
INLINE void pack_run(const Product* p, int64_t token, int64_t k, float* to, int step) {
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

#include "few_tokens.h"
#include "many_tokens.h"
#if IS_NVFP4 && USE_AVX2 && !SWIZZLED
#define HAS_ONE_TOKEN
#include "one_token.h"
#endif

EXPORT int32_t narrowgemm_product(Product* p, ParallelFor* parallel_for) {
  // Waking a thread is worth it from about this many multiply-adds.
  const int64_t grain_rows = ceil_div(1 << 16, p->m * padded_k(p) + 1);
#ifdef HAS_ONE_TOKEN
  if (suits_one_token(p)) {
    pack_spans(p);
    return parallel_for(0, p->n, grain_rows, multiply_one, p);
  }
#endif
  if (p->m <= FEW_TOKENS) {
    pack_groups(p);
    return parallel_for(0, p->n, grain_rows, multiply_few, p);
  }
  const int32_t status = parallel_for(0, ceil_div(p->m, STRIP_TOKENS), 1, pack_strips, p);
  return status ? status : parallel_for(0, p->n, grain_rows, multiply_many, p);
}

#include "linear.h"
