// One K step of one warp of multistage.cu, for each main loop.
#pragma once
#include "multistage_shared_memory.cuh"
#include "ptx.cuh"

constexpr int CHUNK_K = STEP_K / 4, CHUNK_BYTES = CHUNK_K * B.element.bits / 8;

struct alignas(CHUNK_BYTES % 16 == 0 ? 16 : CHUNK_BYTES % 8 == 0 ? 8 : 4) Codes {
  u32 words[CHUNK_BYTES / 4];
};

// Reads the thread's operands of one K step from a stage. Each address is that of its first row
// plus a constant, which the instruction then holds.
class StepReader {
 public:
  // `index` counts the warp's own steps.
  DEVICE StepReader(u32 stage, int index) : stage(stage), later_steps(index * WARPS_K) {}

  // Half `half` of the 32 bytes that match the thread's chunk. Interleaved tokens have them where
  // mma.sync expects them, in words that are 16 bytes apart.
  DEVICE uint4 tokens(int t, int half) const {
    const u32 lane = threadIdx.x % 32, row = INTERLEAVED_TOKENS ? lane % 8 : place.quad;
    const u32 piece = INTERLEAVED_TOKENS ? 4 * half + lane / 8 : 2 * place.in_quad + half;
    const u32 first = StagedTokens::offset(row, 128 * place.first_step() + 16 * piece);
    const int distance = StagedTokens::distance(later_steps, 8 * t);
    if constexpr (INTERLEAVED_TOKENS) return ldmatrix(shared_address(stage + first) + distance);
    else return read<uint4>(first, distance);
  }

  // The thread's chunk, or if that is 32 bytes long, half of it.
  template <class Part = Codes>
  DEVICE Part codes(int r, int half = 0) const {
    constexpr int STEP_BYTES = StagedCodes::STEP_BYTES,
                  STEPS_PER_PANEL = StagedCodes::PANEL_BYTES / STEP_BYTES;
    const u32 step = place.first_step() + later_steps % STEPS_PER_PANEL;
    return read<Part>(StagedCodes::offset(
                          place.n(0), STEP_BYTES * step + CHUNK_BYTES * place.in_quad + 16 * half),
                      StagedCodes::distance(later_steps / STEPS_PER_PANEL, 8 * r));
  }

  // The one or two one-byte scales of the thread's chunk.
  DEVICE u32 byte_scales(int r) const {
    const u32 k = STEP_K * place.first_step() + CHUNK_K * place.in_quad;
    return read<Select<CHUNK_K <= SCALE_BLOCK_K, u8, u16>>(
        scale_offset(MULTISTAGE.weight_scales, place.n(0), k / SCALE_BLOCK_K),
        8 * r * WEIGHT_SCALE_BYTES + STEP_K * later_steps / SCALE_BLOCK_K);
  }

  DEVICE float weight_scale(int r) const {
    return wide_scale(MULTISTAGE.weight_scales, place.n(0), 8 * r);
  }
  DEVICE float token_scale(int t, int i) const {
    return wide_scale(MULTISTAGE.token_scales, place.accumulator_m(0, 0), 8 * t + i);
  }

 private:
  const u32 stage;
  const int later_steps;
  const Place place;

  template <class T>
  DEVICE T read(u32 first, int distance) const {
    return *(const T*)(shared + stage + first + distance);
  }

  DEVICE float wide_scale(Region scales, u32 first_row, int later_rows) const {
    const u32 column = STEP_K * (place.first_step() + later_steps) / WIDE_SCALE_K;
    return read<float>(scale_offset(scales, first_row, 4 * column), later_rows * scales.stride);
  }
};

template <Type TYPE = MATH.mma_type>
DEVICE void mma(float (&acc)[4], const u32* upper_row, const u32* lower_row, const u32* token) {
  if constexpr (TYPE == Type::narrow)
    mma_m16n8k32<INTERLEAVED_TOKENS || B.element.mantissa_bits == 3,
                 INTERLEAVED_TOKENS || A.element.mantissa_bits == 3>(
        acc, upper_row[0], lower_row[0], upper_row[1], lower_row[1], token[0], token[1]);
  else
    mma_m16n8k16<TYPE>(acc, upper_row[0], lower_row[0], upper_row[1], lower_row[1], token[0],
                       token[1]);
}

// Half of each of the thread's chunks, ready for the tensor cores.
using Fragments = u32[WEIGHT_ROWS][4];

// Multiplies both halves of the chunks with the first WIDTH of the thread's TOKEN_ROWS. A wide tile
// has no registers for all of those, so the step goes in "parts" of a few, and each part reads the
// next one's. The parts also share out the other work:
//
//   prepare(half, r)        fills row r of the other half's fragments, while `half` is multiplied
//   between(part, parts)    follows each part
template <int WIDTH, class Prepare, class Between>
DEVICE void multiply_step(Accumulators& acc, const Fragments (&weights)[2],
                          const StepReader& reader, Prepare prepare, Between between) {
  constexpr int BATCHES = ceil_div(WIDTH, 4), BATCH = ceil_div(WIDTH, BATCHES);
  uint4 tokens[2][BATCH];
  const auto read_tokens = [&](int part) {
    FOR_UNROLLED (int t = 0; t < BATCH && part % BATCHES * BATCH + t < WIDTH; ++t)
      tokens[part % 2][t] = reader.tokens(part % BATCHES * BATCH + t, part / BATCHES);
  };
  read_tokens(0);
  FOR_UNROLLED (int part = 0; part < 2 * BATCHES; ++part) {
    const int half = part / BATCHES, batch = part % BATCHES, first = batch * BATCH;
    if (part + 1 < 2 * BATCHES) read_tokens(part + 1);
    FOR_UNROLLED (int i = 0; i < 4; i += 2)
      FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
        FOR_UNROLLED (int t = 0; t < BATCH && first + t < WIDTH; ++t) {
          const uint4 token = order_like_weights(tokens[part % 2][t]);
          mma(acc[w][first + t], weights[half][2 * w] + i, weights[half][2 * w + 1] + i,
              &token.x + i);
        }
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r)
      if (r * BATCHES / WEIGHT_ROWS == batch) prepare(half, r);
    between(part, 2 * BATCHES);
  }
}

// E8M0 scales of at most 2 save each pair of weights a multiplication: see HAS_SMALL_SCALE_PATH.
// With many tokens, that would not repay a second loop.
constexpr bool TESTS_SCALES = HAS_SMALL_SCALE_PATH && !B.has_global && TOKEN_LAG && TOKEN_ROWS <= 8;

// Whether all of a stage's scales are at most 1, which is the quickest to test. Every warp gets the
// same answer, so they stay at the same barriers.
DEVICE bool stage_has_small_scales(u32 stage) {
  constexpr int PIECES = BLOCK_N * WEIGHT_SCALE_BYTES / 16;
  const uint4* const pieces = (const uint4*)(shared + stage + MULTISTAGE.weight_scales.offset);
  u32 bits = 0;
  FOR_UNROLLED (int i = 0; i < PIECES; i += 32) {
    const uint4 piece = pieces[min(i + threadIdx.x % 32, PIECES - 1)];
    bits |= piece.x | piece.y | piece.z | piece.w;
  }
  return !__ballot_sync(WHOLE_WARP, bits & 0x80808080);  // 1 is code 127
}

// Each class below has `multiply<WIDTH, SMALL_SCALES>(acc, reader, between)`, which adds one K
// step's product.

// On 16-bit tensor cores. Weights are dequantised in registers, exactly.
class DequantizedStep {
 public:
  DEVICE DequantizedStep(const Arguments& args, const WorkTile& tile, const Rescaler& rescaler) {
    const auto lift = [&](int r) {
      return rescaler.lift(args, tile, weight_row(args, tile, Place().first_column() + r));
    };
    FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
      lifts[w] = __byte_perm(lift(2 * w), lift(2 * w + 1), 0x5410);
  }

  // Reads the weights that the next `multiply` will take. See TOKEN_LAG.
  template <bool SMALL_SCALES>
  DEVICE void begin(const StepReader& reader) {
    held = read(reader);
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) decode<SMALL_SCALES>(held, r, 0);
  }

  // Multiplies the reader's tokens with the held weights, and then holds the reader's.
  template <int WIDTH, bool SMALL_SCALES, class Between>
  DEVICE void multiply(Accumulators& acc, const StepReader& reader, Between between) {
    Accumulators partial = {};
    Chunks next;
    const auto prepare = [&](int half, int r) {
      decode<SMALL_SCALES>(half ? next : held, r, 1 - half);
      if (half == 0 && r == WEIGHT_ROWS - 1) next = read(reader);
    };
    multiply_step<WIDTH>(HAS_PARTIAL ? partial : acc, weights, reader, prepare, between);
    // An explicit fmaf stays fused in batch-invariant builds, which pass --fmad=false.
    FOR_UNROLLED (int w = 0; w < HAS_PARTIAL * WEIGHT_ROWS / 2; ++w)
      FOR_UNROLLED (int t = 0; t < WIDTH; ++t)
        FOR_UNROLLED (int i = 0; i < 4; ++i)
          acc[w][t][i] =
              fmaf(partial[w][t][i], __uint_as_float(held.stored[2 * w + i / 2]) * PARTIAL_BOOST,
                   acc[w][t][i]);
    held = next;
  }

 private:
  // The thread's weights of one step.
  struct Chunks {
    Codes codes[WEIGHT_ROWS];
    u32 stored[WEIGHT_ROWS], scales[WEIGHT_ROWS];
  };

  u32 lifts[WEIGHT_ROWS / 2];  // one row's in each half
  Chunks held;
  Fragments weights[2];  // between steps, the first has the first half of `held`

  DEVICE Chunks read(const StepReader& reader) const {
    Chunks chunks;
    auto& [codes, stored, scales] = chunks;
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) {
      codes[r] = reader.codes(r);
      stored[r] = FOLDS_SCALES         ? reader.byte_scales(r)
                  : WIDE_WEIGHT_SCALES ? __float_as_uint(reader.weight_scale(r))
                                       : 0;
    }
    // A chunk has one scale, so two rows share the decoding of a pair.
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; r += 2)
      scales[r] = scales[r + 1] =
          decode_scale_pair(stored[r] + (stored[r + 1] << 8), 0, lifts[r / 2]);
    if constexpr (RELATIVE_SCALES) relate_scales(scales, stored, codes);
    return chunks;
  }

  template <bool SMALL_SCALES>
  DEVICE void decode(const Chunks& chunks, int r, int half) {
    dequantize_octet<SMALL_SCALES>(chunks.codes[r], half, chunks.scales[r],
                                   RELATIVE_SCALES ? 0 : r % 2, weights[half][r]);
  }
};

// FP8 tensor cores accumulate with fewer bits than fp32, so each step's partial product is
// "promoted": multiplied by its scales, and added by ordinary FMAs. `codes(r, half)` returns half
// of a row's chunk as FP8, and `factor(r, t, i)` the scale of that row's product with a token.
template <int WIDTH, class Between, class ReadCodes, class Factor>
DEVICE void multiply_in_fp8(Accumulators& acc, const StepReader& reader, Between between,
                            ReadCodes codes, Factor factor) {
  Accumulators partial = {};
  alignas(16) Fragments weights[2];
  FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) *(uint4*)weights[0][r] = codes(r, 0);
  const auto prepare = [&](int half, int r) {
    if (half == 0) *(uint4*)weights[1][r] = codes(r, 1);
  };
  multiply_step<WIDTH>(partial, weights, reader, prepare, between);
  FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
    FOR_UNROLLED (int t = 0; t < WIDTH; ++t)
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        acc[w][t][i] = fmaf(partial[w][t][i], factor(2 * w + i / 2, t, i % 2), acc[w][t][i]);
}

// FP8 weights, as stored.
struct StoredStep {
  DEVICE StoredStep(const Arguments&, const WorkTile&, const Rescaler&) {}
  template <bool SMALL_SCALES>
  DEVICE void begin(const StepReader&) {}

  template <int WIDTH, bool SMALL_SCALES, class Between>
  DEVICE void multiply(Accumulators& acc, const StepReader& reader, Between between) const {
    const auto codes = [&](int r, int half) { return reader.codes<uint4>(r, half); };
    // The boost comes between the scales, so that two tiny ones do not underflow. The epilogue
    // applies a weight scale that is constant along K, and the scales of rounded tokens.
    multiply_in_fp8<WIDTH>(acc, reader, between, codes, [&](int r, int t, int i) {
      return (WIDE_WEIGHT_SCALES ? reader.weight_scale(r) : 1.f) * power_of_two(MATH.boost) *
             (WIDE_TOKEN_SCALES ? reader.token_scale(t, i) : 1.f);
    });
  }
};

// For the rebased and the rounded main loop. Weights become E4M3 as fp4_to_e4m3.cuh describes, and
// a row's reference is that of the K step alone.
struct ConvertedStep {
  DEVICE ConvertedStep(const Arguments&, const WorkTile&, const Rescaler&) {}
  template <bool SMALL_SCALES>
  DEVICE void begin(const StepReader&) {}

  template <int WIDTH, bool SMALL_SCALES, class Between>
  DEVICE void multiply(Accumulators& acc, const StepReader& reader, Between between) const {
    u32 scales[WEIGHT_ROWS];
    RowReferences references[WEIGHT_ROWS / 2];
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) scales[r] = reader.byte_scales(r);
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; r += 2)
      references[r / 2].raise({{scales[r], 0}, {scales[r + 1], 0}});
    const auto codes = [&](int r, int half) {
      return convert(reader, r, half, references[r / 2].table(r % 2, scales[r], half));
    };
    multiply_in_fp8<WIDTH>(acc, reader, between, codes,
                           [&](int r, int, int) { return references[r / 2].value(r % 2); });
  }

 private:
  // Under E8M0 scales, `table` is also the number of halvings.
  DEVICE static uint4 convert(const StepReader& reader, int r, int half, u32 table) {
    const uint4 codes = reader.codes<uint4>(r, FP4_WEIGHTS ? 0 : half);
    uint4 converted;
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      (&converted.x)[i] =
          FP4_WEIGHTS ? look_up_fp4((&codes.x)[2 * half + i / 2], i % 2, fp4_tables()[table])
                      : multiply_e4m3((&codes.x)[i], halving_factor(table));
    return converted;
  }
};

// A main loop that is not listed fails to compile.
template <MainLoop LOOP>
struct StepFor;
template <>
struct StepFor<MainLoop::dequantized> {
  using type = DequantizedStep;
};
template <>
struct StepFor<MainLoop::rebased> {
  using type = ConvertedStep;
};
template <>
struct StepFor<MainLoop::rounded> {
  using type = ConvertedStep;
};
template <>
struct StepFor<MainLoop::stored> {
  using type = StoredStep;
};
using Step = StepFor<MATH.main_loop>::type;
