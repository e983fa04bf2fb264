// Few tokens: dot products along K, against weights that never leave the registers.

// Packed as [batch][run][token of the batch][slot].
static void pack_batches(const ProductArguments* p) {
  for (int64_t token = 0; token < p->m; ++token) {
    const int64_t first = token / BATCH * BATCH, size = smaller(BATCH, p->m - first);
    float* const to = p->packed + first * padded_k(p) + (token - first) * RUN;
    for (int64_t k = 0; k < padded_k(p); k += RUN)
      pack_run(p, token, first_k(p) + k, to + k * size, 1);
  }
}

// Each token has several independent accumulators, to hide the latency of an FMA.
INLINE void add_run(vector acc[BATCH][VECTORS], const vector weights[VECTORS], const vector* tokens,
                    const int size) {
  FOR_UNROLLED (int v = 0; v < VECTORS; ++v)
    FOR_UNROLLED (int t = 0; t < size; ++t)
      acc[t][size > 2 ? v % 2 : v] += weights[v] * tokens[t * VECTORS + v];
}

// Adds columns [k, end) of one row, times a batch of `size` tokens, to `totals`.
INLINE void add_row(const ProductArguments* p, int64_t row_index, const float* batch, int64_t k,
                    int64_t end, float* totals, const int size) {
  const Weights w = p->weights;
  const Row row = row_of(&w, row_index);
  const vector* tokens = (const vector*)(batch + (k - first_k(p)) * size);
  const int64_t whole_end = smaller(end, p->k_end / RUN * RUN);
  vector acc[BATCH][VECTORS] = {0};
  while (k < end) {
    if (is_whole(p, k)) {
      for (uint64_t run = k / RUN, last = whole_end / RUN; run < last;
           ++run, tokens += size * VECTORS) {
        vector weights[VECTORS];
        __builtin_prefetch(row.data + 2 * w.row_stride + run * RUN_BYTES);
        dequantize_run(&w, row, run, weights);
        add_run(acc, weights, tokens, size);
      }
      k = whole_end;
    } else {
      vector edge[VECTORS];
      dequantize_edge(&p->weights, row, k, p->k_begin, p->k_end, (float*)edge);
      add_run(acc, edge, tokens, size);
      k += RUN, tokens += size * VECTORS;
    }
  }
  FOR_UNROLLED (int t = 0; t < size; ++t)
    totals[t] += add_lanes((acc[t][0] + acc[t][1]) + (acc[t][2] + acc[t][3]));
}

static void multiply_few(int64_t begin, int64_t end, void* context) {
  const ProductArguments* const p = context;
  const int64_t k_end = first_k(p) + padded_k(p),
                chunk = BATCH_FLOATS / smaller(p->m, BATCH) / RUN * RUN;
  for (int64_t first = begin; first < end; first += BATCH_ROWS) {
    const int64_t rows = smaller(BATCH_ROWS, end - first);
    float totals[BATCH_ROWS][FEW_TOKENS] = {0};
    for (int64_t token = 0; token < p->m; token += BATCH)
      for (int64_t k = first_k(p); k < k_end; k += chunk)
        for (int64_t r = 0; r < rows; ++r) {
          const float* const batch = p->packed + token * padded_k(p);
          const int64_t stop = smaller(k + chunk, k_end);
          switch (p->m - token) {  // a constant size keeps the accumulators in registers
            case 1: add_row(p, first + r, batch, k, stop, &totals[r][token], 1); break;
            case 2: add_row(p, first + r, batch, k, stop, &totals[r][token], 2); break;
            case 3: add_row(p, first + r, batch, k, stop, &totals[r][token], 3); break;
            default: add_row(p, first + r, batch, k, stop, &totals[r][token], BATCH);
          }
        }
    for (int64_t token = 0; token < p->m; ++token)
      for (int64_t r = 0; r < rows; ++r) store_result(p, token, first + r, totals[r][token]);
  }
}
