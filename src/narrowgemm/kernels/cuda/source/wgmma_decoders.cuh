// The decoders of the dequantized main loop, one for each width of weights and order of tokens. A
// decoder turns a weight stage into wgmma fragments, one K step at a time. Each has:
//
//   weight_rows(args, tile)                     where in a stage the thread reads
//   Decoder(args, tile, rescaler)               made once for a tile
//   begin_stage(rows, stage)                    called when a weight stage is full
//   decode_step(fragments, rows, stage, step)   called for each of its STEPS, in order
//   LAST_READING_STEP                           after which it no longer needs the stage
//   STEP_STRIDE, INSTRUCTION_STRIDE             bytes between the tokens that match its fragments
#pragma once
#include "wgmma_weights.cuh"

// What all decoders keep: PAIRS pairs of block scales, for each of the thread's two rows.
template <int PAIRS>
class DecoderBase {
 public:
  static constexpr int LAST_READING_STEP = STEPS - 1;
  static constexpr int STEP_STRIDE = STEP_BYTES, INSTRUCTION_STRIDE = 32;

  DEVICE DecoderBase(const Arguments& args, const WorkTile& tile, const Rescaler& rescaler) {
    FOR_UNROLLED (int r = 0; r <= SCALE_PER_WEIGHT_ROW; ++r) {
      lifts[r] = rescaler.lift(args, tile, weight_row(args, tile, fragment_row(r)));
      if constexpr (B.has_global) lifts[r] = keep_in_register(lifts[r]);
    }
  }

  DEVICE void begin_stage(const WeightRows& rows, int stage) {
    FOR_UNROLLED (int r = 0; r < 2; ++r) {
      const u32 bytes = FOLDS_SCALES ? rows.scales<2 * PAIRS>(stage, r) : 0;
      FOR_UNROLLED (int i = 0; i < PAIRS; ++i)
        scales[r][i] = decode_scale_pair(bytes, i, lifts[SCALE_PER_WEIGHT_ROW * r]);
    }
  }

 protected:
  u32 scales[2][PAIRS];

 private:
  u32 lifts[2];
};

// With FP4, lane q of a quad decodes the scales of quarter q of a K block, which is 64 weights.
constexpr int QUARTER_SCALE_PAIRS = ceil_div(64, 2 * SCALE_BLOCK_K);

DEVICE int quad_lane() { return threadIdx.x % 4; }

// FP4 weights, for tokens in their natural order. wgmma then wants codes 2q and 2q + 1 of every
// eight from lane q, which are byte q of every word:
//
//   a word of codes   | lane 0 | lane 1 | lane 2 | lane 3 |
//
// So every lane loads the whole row, and picks its bytes out. That takes more instructions than the
// permuted order does, but a wide wgmma lasts long enough to hide them.
class NaturalFp4Decoder : public DecoderBase<QUARTER_SCALE_PAIRS> {
 public:
  using DecoderBase::DecoderBase;

  DEVICE static WeightRows weight_rows(const Arguments& args, const WorkTile& tile) {
    return WeightRows(args, tile, 0, 2 * QUARTER_SCALE_PAIRS * quad_lane());
  }

  DEVICE void decode_step(Fragments& fragments, const WeightRows& rows, int stage, int step) const {
    FOR_UNROLLED (int r = 0; r < 2; ++r) {
      u32 step_scales[QUARTER_SCALE_PAIRS];  // a step is a quarter, so lane `step` has them
      FOR_UNROLLED (int i = 0; i < QUARTER_SCALE_PAIRS; ++i)
        step_scales[i] = __shfl_sync(WHOLE_WARP, scales[r][i], step, 4);
      FOR_UNROLLED (int chunk = 0; chunk < 2; ++chunk) {
        u32 pairs[4];
        decode_fp4_word(collect_fp4_bytes(rows.codes(stage, r, 2 * step + chunk), quad_lane()),
                        pairs);
        FOR_UNROLLED (int i = 0; i < 4; ++i) {
          const int block = (32 * chunk + 8 * i) / SCALE_BLOCK_K;
          fragments[2 * chunk + i / 2][r + i % 2 * 2] =
              apply_scale(pairs[i], step_scales[block / 2], block % 2);
        }
      }
    }
  }
};

// FP4 weights, for tokens that token_order.cuh has permuted. Each lane decodes whole words, from a
// quarter of the row that is its own, and two of those words in each step:
//
//   a row of codes   | lane 0          | lane 1          | lane 2          | lane 3          |
//   steps            | 0   1   2   3   | 0   1   2   3   | 0   1   2   3   | 0   1   2   3   |
class PermutedFp4Decoder : public DecoderBase<QUARTER_SCALE_PAIRS> {
 public:
  // The second chunk is loaded in step 1, and step 2 is the first to wait for it.
  static constexpr int LAST_READING_STEP = 2;
  // Permuting in place leaves the tokens of instruction i in the stage's quarter i, with the steps
  // side by side there. prepermute.cu writes the usual layout.
  static constexpr int STEP_STRIDE = PERMUTES_IN_PLACE ? 32 : STEP_BYTES;
  static constexpr int INSTRUCTION_STRIDE = PERMUTES_IN_PLACE ? STEP_BYTES : 32;

  using DecoderBase::DecoderBase;

  DEVICE static WeightRows weight_rows(const Arguments& args, const WorkTile& tile) {
    return WeightRows(args, tile, 2 * quad_lane(), 2 * QUARTER_SCALE_PAIRS * quad_lane());
  }

  DEVICE void begin_stage(const WeightRows& rows, int stage) {
    DecoderBase::begin_stage(rows, stage);
    has_small_scales = TESTS_SCALES && warp_has_small_scales({scales[0][0], scales[1][0]});
    load_chunks(rows, stage, 0);
  }

  DEVICE void decode_step(Fragments& fragments, const WeightRows& rows, int stage, int step) {
    if (has_small_scales) decode_words<TESTS_SCALES>(fragments, step);
    else decode_words<false>(fragments, step);
    if (step == 1)
      load_chunks(rows, stage, 1);  // early, so that they arrive while wgmma is awaited
  }

 private:
  static constexpr bool TESTS_SCALES = HAS_SMALL_SCALE_PATH && BLOCK_N >= 128;
  uint4 chunks[2];  // of each row, for two steps
  bool has_small_scales;

  DEVICE void load_chunks(const WeightRows& rows, int stage, int chunk) {
    FOR_UNROLLED (int r = 0; r < 2; ++r) chunks[r] = rows.codes(stage, r, chunk);
  }

  template <bool SMALL_SCALES>
  DEVICE void decode_words(Fragments& fragments, int step) const {
    const int block = 16 * step / SCALE_BLOCK_K;
    FOR_UNROLLED (int r = 0; r < 2; ++r)
      FOR_UNROLLED (int word = 0; word < 2; ++word) {
        u32 pairs[4];
        decode_fp4_word((&chunks[r].x)[step % 2 * 2 + word], pairs);
        FOR_UNROLLED (int i = 0; i < 4; ++i)
          fragments[i][r + 2 * word] =
              apply_scale<SMALL_SCALES>(pairs[i], scales[r][block / 2], block % 2);
      }
  }
};

// FP8 weights, for tokens in their natural order. Lane q picks bytes 2q and 2q + 1 of every eight.
// Every lane decodes all of the row's scales, which are a pair for each step.
class NaturalFp8Decoder : public DecoderBase<STEPS> {
 public:
  using DecoderBase::DecoderBase;

  DEVICE static WeightRows weight_rows(const Arguments& args, const WorkTile& tile) {
    return WeightRows(args, tile, 0, 0);
  }

  DEVICE void decode_step(Fragments& fragments, const WeightRows& rows, int stage, int step) const {
    FOR_UNROLLED (int r = 0; r < 2; ++r)
      FOR_UNROLLED (int i = 0; i < 4; ++i) {
        const uint4 chunk = rows.codes(stage, r, 4 * step + i);
        FOR_UNROLLED (int half = 0; half < 2; ++half) {
          const u32 pair = decode_fp8_pair<B.element.mantissa_bits>(
              (&chunk.x)[2 * half], (&chunk.x)[2 * half + 1], fp8_pair_selector(quad_lane()));
          fragments[i][r + 2 * half] = apply_scale(pair, scales[r][step], i / 2);
        }
      }
  }
};

// Which decoder serves weights of so many bits. A combination that is not listed fails to compile.
template <int BITS, TokenOrder ORDER>
struct DecoderFor;
template <>
struct DecoderFor<4, TokenOrder::natural> {
  using type = NaturalFp4Decoder;
};
template <>
struct DecoderFor<4, TokenOrder::permuted_in_place> {
  using type = PermutedFp4Decoder;
};
template <>
struct DecoderFor<4, TokenOrder::prepermuted> {
  using type = PermutedFp4Decoder;
};
template <>
struct DecoderFor<8, TokenOrder::natural> {
  using type = NaturalFp8Decoder;
};
