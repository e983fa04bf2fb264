// One token times NVFP4, with AVX2: what generating text spends its time on.
//
// A register of codes, a "span", holds 64 weights. Each 32-bit lane has eight, all from one block.
// A byte shuffle turns codes into integers, and a lane's eight products are added up before they
// are multiplied by its scale. Four rows, the "streams", are processed together, to share the
// token's loads and to hide each other's latency.

enum { SPAN = 64, STREAMS = 4, CHUNK_SPANS = 64 };
enum { AHEAD = 1024 };  // bytes of codes between a prefetch and their use

// Elements are decoded times 2^25 and scales times 2^-8, with no lift. So the accumulator is 2^17
// too large, and a token with values above this takes few_tokens.h, lest it overflow.
#define LARGEST_TOKEN 0x1p60f
#define RESULT_FACTOR 0x1p-17

static int suits_one_token(const ProductArguments* p) {
  if (p->m != 1 || p->k_begin != 0 || p->k_end == 0 || p->k_end % SPAN) return 0;
  int fits = 1;
  for (int64_t k = 0; k < p->k_end; ++k) fits &= __builtin_fabsf(p->tokens[k]) <= LARGEST_TOKEN;
  return fits;
}

// Reorders the token so that vector v of a span lines up with nibble v / 4 of byte v % 4 of each
// lane.
static void pack_spans(const ProductArguments* p) {
  for (int64_t k = 0; k < p->k_end; k += SPAN)
    FOR_UNROLLED (int v = 0; v < SPAN / LANES; ++v)
      FOR_UNROLLED (int lane = 0; lane < LANES; ++lane)
        p->packed[k + v * LANES + lane] = p->tokens[k + 8 * lane + v % 4 * 2 + v / 4];
}

INLINE void widen_scales(const ProductArguments* p, const uint8_t* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    const __m256i halves = as_fp16(_mm_loadu_si128((const __m128i*)(from + i)), 3, SPECIALS_fn);
    _mm256_store_ps(to + i, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
    _mm256_store_ps(to + i + LANES, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
  }
  for (; i < count; ++i) to[i] = p->weights.scale_values[from[i]] * 0x1p-8f;
}

// Moves byte `byte` of each lane to its top, where it reads as a signed integer times 2^24.
INLINE __m256i on_top(__m256i bytes, int byte) {
  if (byte == 0) return _mm256_slli_epi32(bytes, 24);
  if (byte == 3) return _mm256_and_si256(bytes, _mm256_set1_epi32(0xFF000000));
  const int pick = byte << 24 | 0x808080, next = 4 << 24;
  return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(_mm_setr_epi32(
                                        pick, pick + next, pick + 2 * next, pick + 3 * next)));
}

INLINE void add_span(vector acc[STREAMS], const Row rows[STREAMS], int64_t span,
                     const vector* token, const float* scales) {
  const __m256i doubled = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
  vector unscaled[STREAMS];
  FOR_UNROLLED (int nibble = 0; nibble < 2; ++nibble) {
    __m256i elements[STREAMS];
    FOR_UNROLLED (int s = 0; s < STREAMS; ++s) {
      const __m256i pairs = _mm256_loadu_si256((const __m256i*)rows[s].data + span);
      elements[s] = _mm256_shuffle_epi8(
          doubled, (nibble ? _mm256_srli_epi16(pairs, 4) : pairs) & _mm256_set1_epi8(15));
    }
    FOR_UNROLLED (int byte = 0; byte < 4; ++byte)
      FOR_UNROLLED (int s = 0; s < STREAMS; ++s) {
        const vector product =
            (vector)_mm256_cvtepi32_ps(on_top(elements[s], byte)) * token[4 * nibble + byte];
        if (nibble || byte) unscaled[s] += product;
        else unscaled[s] = product;
      }
  }
  FOR_UNROLLED (int s = 0; s < STREAMS; ++s) {
    const __m256 four = _mm256_broadcast_ps((const __m128*)(scales + s * 4 * CHUNK_SPANS));
    acc[s] +=
        unscaled[s] * (vector)_mm256_permutevar_ps(four, _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
  }
}

// Each stream walks its own quarter of the rows, which the prefetcher sees as one sequence.
static void multiply_one(int64_t begin, int64_t end, void* context) {
  const ProductArguments* const p = context;
  const int64_t length = ceil_div(end - begin, STREAMS), spans = p->k_end / SPAN;
  _Alignas(32) float scales[STREAMS * 4 * CHUNK_SPANS];
  // Prefetches the starts of all the streams at once. A small matrix would spend its time on them.
  for (int offset = 0; offset < AHEAD; offset += 64)
    FOR_UNROLLED (int s = 0; s < STREAMS; ++s) {
      const Row row = row_of(&p->weights, smaller(begin + s * length, end - 1));
      __builtin_prefetch(row.data + offset);
      __builtin_prefetch(row.scales + offset / 4);
    }
  for (int64_t step = 0; step < length; ++step) {
    Row rows[STREAMS];
    FOR_UNROLLED (int s = 0; s < STREAMS; ++s)
      rows[s] = row_of(&p->weights, smaller(begin + s * length + step, end - 1));
    vector acc[STREAMS] = {0};
    for (int64_t first = 0; first < spans; first += CHUNK_SPANS) {
      const int64_t count = smaller(CHUNK_SPANS, spans - first);
      FOR_UNROLLED (int s = 0; s < STREAMS; ++s)
        widen_scales(p, rows[s].scales + 4 * first, 4 * count, scales + s * 4 * CHUNK_SPANS);
      for (int64_t span = first; span < first + count; ++span) {
        FOR_UNROLLED (int s = 0; s < STREAMS; ++s)
          __builtin_prefetch(rows[s].data + span * SPAN / 2 + AHEAD);
        __builtin_prefetch(rows[span % STREAMS].scales + 4 * (span + CHUNK_SPANS));
        add_span(acc, rows, span, (const vector*)(p->packed + span * SPAN),
                 scales + 4 * (span - first));
      }
    }
    const __m256 halves =
        _mm256_hadd_ps(_mm256_hadd_ps(acc[0], acc[1]), _mm256_hadd_ps(acc[2], acc[3]));
    const __m128 totals = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    FOR_UNROLLED (int s = 0; s < STREAMS; ++s) {
      const int64_t row = begin + s * length + step;
      // In double, where no global scale is too large or too small.
      if (row < end) p->out[row] = totals[s] * RESULT_FACTOR * global_scale(&p->weights, row);
    }
  }
}
