// Batch invariance: dot products along K, in one order for any number of tokens.
//
// Each result has one vector of accumulators, which takes a chunk of K in order. Its lanes are then
// added up, and the chunks' sums are added in order. The size of a tile only decides which results
// are computed side by side. This is compiled without contraction, so that the compiler cannot
// fuse a multiplication and an addition for one size of tile and not for another.
#ifdef __FMA__
#include <immintrin.h>
#endif

// The microkernel's tile is twelve vectors of accumulators. Its rows' chunks stay in L1, and a
// block of tokens stays in L2.
enum { CHUNK = 1024, TILE_ROWS = 3, TILE_TOKENS = 4, BLOCK_ROWS = 16 * TILE_ROWS };
enum { BLOCK_TOKENS = 16 * TILE_TOKENS };

INLINE vector multiply_add(vector a, vector b, vector c) {
#if defined(__FMA__)
  return (vector)_mm256_fmadd_ps(a, b, c);
#elif defined(__ARM_FEATURE_FMA)
  FOR_UNROLLED (int lane = 0; lane < LANES; ++lane)
    c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

// Packed as [tile][run][token of the tile][slot].
static void pack_tiles(int64_t begin, int64_t end, void* context) {
  const ProductArguments* const p = context;
  for (int64_t first = begin * TILE_TOKENS; first < end * TILE_TOKENS; first += TILE_TOKENS) {
    const int64_t size = smaller(TILE_TOKENS, p->m - first);
    for (int64_t k = 0; k < padded_k(p); k += RUN)
      for (int64_t t = 0; t < size; ++t)
        pack_run(p, first + t, first_k(p) + k, p->packed + first * padded_k(p) + k * size + t * RUN,
                 1);
  }
}

INLINE void dequantize_any_run(const ProductArguments* p, const Weights* w, Row row, int64_t k,
                               vector values[VECTORS]) {
  if (is_whole(p, k)) {
    __builtin_prefetch(row.data + TILE_ROWS * w->row_stride + (uint64_t)k * BITS / 8);
    dequantize_run(w, row, (uint64_t)k / RUN, values);
  } else {
    vector edge[VECTORS];  // apart from `values`, which can then stay in registers
    dequantize_edge(&p->weights, row, k, p->k_begin, p->k_end, (float*)edge);
    FOR_UNROLLED (int v = 0; v < VECTORS; ++v) values[v] = edge[v];
  }
}

INLINE void add_to_totals(vector acc[TILE_ROWS][TILE_TOKENS], float (*totals)[BLOCK_TOKENS],
                          int64_t token, const int size) {
  FOR_UNROLLED (int r = 0; r < TILE_ROWS; ++r)
    FOR_UNROLLED (int t = 0; t < size; ++t) totals[r][token + t] += add_lanes(acc[r][t]);
}

// One chunk of a tile of `size` tokens, which are all there are: weights never leave the registers.
INLINE void add_from_codes(const ProductArguments* p, const Row rows[TILE_ROWS], int64_t k,
                           int64_t length, float (*totals)[BLOCK_TOKENS], const int size) {
  const Weights w = p->weights;
  const vector* tokens = (const vector*)(p->packed + k * size);
  vector acc[TILE_ROWS][TILE_TOKENS] = {0};
  for (int64_t at = 0; at < length; at += RUN, tokens += size * VECTORS)
    FOR_UNROLLED (int r = 0; r < TILE_ROWS; ++r) {
      vector weights[VECTORS];
      dequantize_any_run(p, &w, rows[r], first_k(p) + k + at, weights);
      FOR_UNROLLED (int v = 0; v < VECTORS; ++v)
        FOR_UNROLLED (int t = 0; t < size; ++t)
          acc[r][t] = multiply_add(weights[v], tokens[t * VECTORS + v], acc[r][t]);
    }
  add_to_totals(acc, totals, 0, size);
}

// The same from dequantised weights, [run][row][slot], which several tiles of tokens share.
INLINE void add_from_panel(const vector* weights, const vector* tokens, int64_t length,
                           float (*totals)[BLOCK_TOKENS], int64_t token, const int size) {
  vector acc[TILE_ROWS][TILE_TOKENS] = {0};
  for (int64_t at = 0; at < length; at += RUN) {
    FOR_UNROLLED (int v = 0; v < VECTORS; ++v)
      FOR_UNROLLED (int t = 0; t < size; ++t)
        FOR_UNROLLED (int r = 0; r < TILE_ROWS; ++r)
          acc[r][t] = multiply_add(weights[r * VECTORS + v], tokens[t * VECTORS + v], acc[r][t]);
    weights += TILE_ROWS * VECTORS, tokens += size * VECTORS;
  }
  add_to_totals(acc, totals, token, size);
}

// Adds `length` columns from column `k` of some rows, times a block of tokens, to `totals`.
static void add_chunk(const ProductArguments* p, const Row rows[TILE_ROWS], int64_t first_token,
                      int64_t k, int64_t length, float (*totals)[BLOCK_TOKENS]) {
  switch (p->m) {  // a constant size keeps the accumulators in registers
    case 1: add_from_codes(p, rows, k, length, totals, 1); return;
    case 2: add_from_codes(p, rows, k, length, totals, 2); return;
    case 3: add_from_codes(p, rows, k, length, totals, 3); return;
  }
  const Weights w = p->weights;
  _Alignas(64) vector panel[CHUNK / RUN][TILE_ROWS][VECTORS];
  for (int r = 0; r < TILE_ROWS; ++r)
    for (int64_t at = 0; at < length; at += RUN)
      dequantize_any_run(p, &w, rows[r], first_k(p) + k + at, panel[at / RUN][r]);
  for (int64_t t = 0; t < smaller(BLOCK_TOKENS, p->m - first_token); t += TILE_TOKENS) {
    const int64_t first = first_token + t, size = smaller(TILE_TOKENS, p->m - first);
    const vector* const tokens = (const vector*)(p->packed + first * padded_k(p) + k * size);
    switch (size) {
      case 1: add_from_panel(panel[0][0], tokens, length, totals, t, 1); break;
      case 2: add_from_panel(panel[0][0], tokens, length, totals, t, 2); break;
      case 3: add_from_panel(panel[0][0], tokens, length, totals, t, 3); break;
      default: add_from_panel(panel[0][0], tokens, length, totals, t, TILE_TOKENS);
    }
  }
}

static void multiply_block(const ProductArguments* p, int64_t first_row, int64_t height,
                           int64_t first_token) {
  float totals[BLOCK_ROWS][BLOCK_TOKENS] = {0};
  for (int64_t k = 0; k < padded_k(p); k += CHUNK)
    for (int64_t top = 0; top < height; top += TILE_ROWS) {
      Row rows[TILE_ROWS];  // the last row fills any spare places
      for (int r = 0; r < TILE_ROWS; ++r)
        rows[r] = row_of(&p->weights, first_row + smaller(top + r, height - 1));
      add_chunk(p, rows, first_token, k, smaller(CHUNK, padded_k(p) - k), totals + top);
    }
  for (int64_t t = 0; t < smaller(BLOCK_TOKENS, p->m - first_token); ++t)
    for (int64_t r = 0; r < height; ++r)
      store_result(p, first_token + t, first_row + r, totals[r][t]);
}

static void multiply_invariant(int64_t begin, int64_t end, void* context) {
  const ProductArguments* const p = context;
  for (int64_t token = 0; token < p->m; token += BLOCK_TOKENS)
    for (int64_t row = begin; row < end; row += BLOCK_ROWS)
      multiply_block(p, row, smaller(BLOCK_ROWS, end - row), token);
}
