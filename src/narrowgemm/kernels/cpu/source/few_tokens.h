// Few tokens: dot products along K, against weights that never leave the registers.

// Packed as [group][run][token of the group][slot].
static void pack_groups(const Product* p) {
  for (int64_t token = 0; token < p->m; ++token) {
    const int64_t first = token / GROUP * GROUP, size = smaller(GROUP, p->m - first);
    float* const to = p->packed + first * padded_k(p) + (token - first) * RUN;
    for (int64_t k = 0; k < padded_k(p); k += RUN)
      pack_run(p, token, first_k(p) + k, to + k * size, 1);
  }
}

// Each token has several chains of sums, to hide the latency of an add.
INLINE void add_run(vector sums[GROUP][VECTORS], const vector weights[VECTORS],
                    const vector* tokens, const int size) {
  FOR_UNROLLED (int v = 0; v < VECTORS; ++v)
    FOR_UNROLLED (int t = 0; t < size; ++t)
      sums[t][size > 2 ? v % 2 : v] += weights[v] * tokens[t * VECTORS + v];
}

// Adds columns [k, end) of one row, times a group of `size` tokens, to `totals`.
INLINE void add_row(const Product* p, int64_t row_index, const float* group, int64_t k, int64_t end,
                    float* totals, const int size) {
  const Weights w = p->weights;
  const Row row = row_of(&w, row_index);
  const vector* tokens = (const vector*)(group + (k - first_k(p)) * size);
  const int64_t whole_end = smaller(end, p->k_end / RUN * RUN);
  vector sums[GROUP][VECTORS] = {0};
  while (k < end) {
    if (is_whole(p, k)) {
      for (uint64_t run = k / RUN, last = whole_end / RUN; run < last;
           ++run, tokens += size * VECTORS) {
        vector weights[VECTORS];
        __builtin_prefetch(row.data + 2 * w.row_stride + run * RUN_BYTES);
        decode_run(&w, row, run, weights);
        add_run(sums, weights, tokens, size);
      }
      k = whole_end;
    } else {
      vector edge[VECTORS];
      decode_edge(&p->weights, row, k, p->k_begin, p->k_end, (float*)edge);
      add_run(sums, edge, tokens, size);
      k += RUN, tokens += size * VECTORS;
    }
  }
  FOR_UNROLLED (int t = 0; t < size; ++t)
    totals[t] += add_lanes((sums[t][0] + sums[t][1]) + (sums[t][2] + sums[t][3]));
}

static void multiply_few(int64_t begin, int64_t end, void* context) {
  const Product* const p = context;
  const int64_t k_end = first_k(p) + padded_k(p),
                chunk = GROUP_FLOATS / smaller(p->m, GROUP) / RUN * RUN;
  for (int64_t first = begin; first < end; first += GROUP_ROWS) {
    const int64_t rows = smaller(GROUP_ROWS, end - first);
    float totals[GROUP_ROWS][FEW_TOKENS] = {0};
    for (int64_t token = 0; token < p->m; token += GROUP)
      for (int64_t k = first_k(p); k < k_end; k += chunk)
        for (int64_t r = 0; r < rows; ++r) {
          const float* const group = p->packed + token * padded_k(p);
          const int64_t stop = smaller(k + chunk, k_end);
          switch (p->m - token) {  // a constant size keeps the sums in registers
            case 1: add_row(p, first + r, group, k, stop, &totals[r][token], 1); break;
            case 2: add_row(p, first + r, group, k, stop, &totals[r][token], 2); break;
            case 3: add_row(p, first + r, group, k, stop, &totals[r][token], 3); break;
            default: add_row(p, first + r, group, k, stop, &totals[r][token], GROUP);
          }
        }
    for (int64_t token = 0; token < p->m; ++token)
      for (int64_t r = 0; r < rows; ++r) store_sum(p, token, first + r, totals[r][token]);
  }
}
