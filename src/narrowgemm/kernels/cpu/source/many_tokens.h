// Many tokens: outer products. Tokens lie across the lanes, so weights need no transposing: each is
// broadcast from the panel where it was dequantised.

// Packed as [strip][k][token of the strip].
static void pack_strips(int64_t begin, int64_t end, void* context) {
  const ProductArguments* const p = context;
  for (int64_t first = begin * STRIP_TOKENS; first < end * STRIP_TOKENS; first += STRIP_TOKENS)
    for (int64_t k = 0; k < padded_k(p); k += RUN)
      for (int t = 0; t < STRIP_TOKENS; ++t)
        pack_run(p, first + t, first_k(p) + k,
                 p->packed + first * padded_k(p) + k * STRIP_TOKENS + t, STRIP_TOKENS);
}

// Rows past `rows` fill the last strip with zeros.
static void dequantize_panel(const ProductArguments* p, int64_t first_row, int64_t rows, int64_t k,
                             int64_t block_k, float (*panel)[PANEL_K]) {
  const Weights w = p->weights;
  for (int64_t r = 0; r < rows; ++r) {
    const Row row = row_of(&w, first_row + r);
    if (SCALE_BYTES) __builtin_prefetch(scale_address(&w, row, (k + PANEL_K) / RUN, 0), 0, 2);
    for (int64_t at = 0; at < block_k; at += RUN) {
      __builtin_prefetch(row.data + (uint64_t)(k + at + PANEL_K) * BITS / 8, 0, 2);
      if (is_whole(p, k + at))
        dequantize_run(&w, row, (uint64_t)(k + at) / RUN, (vector*)&panel[r][at]);
      else dequantize_edge(&p->weights, row, k + at, p->k_begin, p->k_end, &panel[r][at]);
    }
  }
  for (int64_t r = rows; r % STRIP_ROWS; ++r) memset(panel[r], 0, sizeof panel[r]);
}

// The microkernel. It needs 15 of AVX2's 16 registers, and spills if it is inlined or unrolled.
static __attribute__((noinline)) void multiply_strip(float (*weights)[PANEL_K],
                                                     const vector* tokens, int64_t block_k,
                                                     vector (*totals)[2]) {
  vector acc[STRIP_ROWS][2] = {0};
  for (int64_t k = 0; k < block_k; ++k)
    FOR_UNROLLED (int r = 0; r < STRIP_ROWS; ++r)
      FOR_UNROLLED (int half = 0; half < 2; ++half)
        acc[r][half] += tokens[2 * k + half] * weights[r][k];
  FOR_UNROLLED (int r = 0; r < STRIP_ROWS; ++r)
    FOR_UNROLLED (int half = 0; half < 2; ++half) totals[r][half] += acc[r][half];
}

static void multiply_panel(const ProductArguments* p, int64_t first_row, int64_t rows,
                           int64_t first_token, int64_t tokens) {
  _Alignas(64) float panel[PANEL_ROWS][PANEL_K];
  _Alignas(64) vector totals[PANEL_TOKENS / STRIP_TOKENS][PANEL_ROWS][2];
  const int64_t strips = ceil_div(tokens, STRIP_TOKENS), length = padded_k(p);
  // With one strip of tokens, each weight is used once, so only as many as fit L1 are dequantised.
  const int64_t step = strips == 1 ? STRIP_ROWS : PANEL_ROWS;
  memset(totals, 0, strips * sizeof totals[0]);
  for (int64_t k = 0; k < length; k += PANEL_K)
    for (int64_t top = 0; top < rows; top += step) {
      const int64_t block_k = smaller(PANEL_K, length - k), height = smaller(step, rows - top);
      dequantize_panel(p, first_row + top, height, first_k(p) + k, block_k, panel);
      for (int64_t strip = 0; strip < strips; ++strip) {
        const float* const packed =
            p->packed + (first_token + strip * STRIP_TOKENS) * length + k * STRIP_TOKENS;
        for (int64_t r = 0; r < height; r += STRIP_ROWS)
          multiply_strip(panel + r, (const vector*)packed, block_k, totals[strip] + top + r);
      }
    }
  for (int64_t t = 0; t < tokens; ++t)
    for (int64_t r = 0; r < rows; ++r)
      store_result(p, first_token + t, first_row + r,
                   totals[t / STRIP_TOKENS][r][t / LANES % 2][t % LANES]);
}

static void multiply_many(int64_t begin, int64_t end, void* context) {
  const ProductArguments* const p = context;
  for (int64_t token = 0; token < p->m; token += PANEL_TOKENS)
    for (int64_t row = begin; row < end; row += PANEL_ROWS)
      multiply_panel(p, row, smaller(PANEL_ROWS, end - row), token,
                     smaller(PANEL_TOKENS, p->m - token));
}
