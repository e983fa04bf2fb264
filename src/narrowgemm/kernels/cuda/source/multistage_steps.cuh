// One K step of one warp of multistage.cu, for each main loop. In mma.sync, weights take the side
// of 16 and tokens the side of 8.
#pragma once
#include "multistage_shared_memory.cuh"
#include "ptx.cuh"

// A thread multiplies so many rows of the weights, and holds results for twice so many tokens.
constexpr int WEIGHT_ROWS = BLOCK_N / WARPS_N / 8, TOKEN_ROWS = BLOCK_M / WARPS_M / 8;
constexpr int CHUNK_K = STEP_K / 4, CHUNK_BYTES = CHUNK_K * B.element.bits / 8;

// Four for each instruction's 16 weight rows by 8 tokens.
using Accumulators = float[WEIGHT_ROWS / 2][TOKEN_ROWS][4];
// With those of a partial product.
constexpr int THREAD_ACCUMULATORS =
    sizeof(Accumulators) / 4 * (HAS_PARTIAL || MATH.mma_type == Type::narrow ? 2 : 1);

struct alignas(CHUNK_BYTES % 16 == 0 ? 16 : CHUNK_BYTES % 8 == 0 ? 8 : 4) Codes {
  u32 words[CHUNK_BYTES / 4];
};

// A thread's place in the tile. Warps along M take eight tokens each in turn, so that all of them
// have equally less to do in a tile with few tokens.
struct Place {
  u32 warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;

  DEVICE u32 first_step() const { return WARPS_K > 1 ? warp / (WARPS_M * WARPS_N) : 0; }
  DEVICE u32 n(int r) const { return warp % WARPS_N * (BLOCK_N / WARPS_N) + 8 * r + quad; }
  // The first of the warp's eight tokens number `t`.
  DEVICE u32 first_m(int t) const { return 8 * (warp / WARPS_N % WARPS_M + WARPS_M * t); }
  // Where accumulator i of instruction [w][t] lies.
  DEVICE u32 accumulator_m(int t, int i) const { return first_m(t) + 2 * in_quad + i % 2; }
  DEVICE u32 accumulator_n(int w, int i) const { return n(2 * w + i / 2); }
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
    const u32 first = StagedTokens::offset(place.first_step(), place.first_m(0) + row, 16 * piece);
    const int distance = StagedTokens::distance(later_steps, 8 * WARPS_M * t);
    if constexpr (INTERLEAVED_TOKENS) return ldmatrix(shared_address(stage + first) + distance);
    else return read<uint4>(first, distance);
  }

  // The thread's chunk, or if that is 32 bytes long, half of it.
  template <class Part = Codes>
  DEVICE Part codes(int r, int half = 0) const {
    return read<Part>(StagedCodes::offset(place.first_step(), place.n(0),
                                          CHUNK_BYTES * place.in_quad + 16 * half),
                      StagedCodes::distance(later_steps, 8 * r));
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
    return wide_scale(MULTISTAGE.token_scales, place.accumulator_m(0, 0), 8 * WARPS_M * t + i);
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

// Multiplies half of each chunk, ready for the tensor cores, with the first WIDTH of the thread's
// TOKEN_ROWS. Those come a few at a time, since a wide tile has no registers for all of them.
template <int WIDTH>
DEVICE void multiply_half_step(Accumulators& acc, const u32 (&weights)[WEIGHT_ROWS][4],
                               const StepReader& reader, int half) {
  constexpr int BATCH = ceil_div(WIDTH, ceil_div(WIDTH, 4));
  FOR_UNROLLED (int first = 0; first < WIDTH; first += BATCH) {
    uint4 tokens[BATCH];
    FOR_UNROLLED (int t = 0; t < BATCH && first + t < WIDTH; ++t)
      tokens[t] = order_like_weights(reader.tokens(first + t, half));
    FOR_UNROLLED (int i = 0; i < 4; i += 2)
      FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
        FOR_UNROLLED (int t = 0; t < BATCH && first + t < WIDTH; ++t)
          mma(acc[w][first + t], weights[2 * w] + i, weights[2 * w + 1] + i, &tokens[t].x + i);
  }
}

// E8M0 scales of at most 2 save each pair of weights a multiplication: see HAS_SMALL_SCALE_PATH.
constexpr bool TESTS_SCALES = HAS_SMALL_SCALE_PATH && !B.has_global;

// Whether that goes for all of a stage's scales, in the warp's rows.
DEVICE bool stage_has_small_scales(u32 stage) {
  constexpr int WORDS = BLOCK_N / WARPS_N * WEIGHT_SCALE_BYTES / 4;
  const u32* const words = (const u32*)(shared + stage + MULTISTAGE.weight_scales.offset) +
                           Place().warp % WARPS_N * WORDS;
  u32 above_two = 0;  // 2 is code 128, so a larger one has its top bit and another
  FOR_UNROLLED (int i = 0; i < WORDS; i += 32) {
    const u32 word = words[min(i + threadIdx.x % 32, WORDS - 1)];
    above_two |= (word & 0x7F7F7F7F) + 0x7F7F7F7F & word;
  }
  return !__ballot_sync(WHOLE_WARP, above_two & 0x80808080);
}

// Each class below has `multiply<WIDTH, SMALL_SCALES>(acc, reader, between)`, which adds one K
// step's product, and calls `between(half)` after each half of it.

// On 16-bit tensor cores. Weights are dequantised in registers, exactly.
class DequantizedStep {
 public:
  DEVICE DequantizedStep(const Arguments& args, const WorkTile& tile, const Rescaler& rescaler) {
    const auto lift = [&](int r) {
      return rescaler.lift(args, tile, weight_row(args, tile, Place().n(r)));
    };
    FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
      lifts[w] = __byte_perm(lift(2 * w), lift(2 * w + 1), 0x5410);
  }

  template <int WIDTH, bool SMALL_SCALES, class Between>
  DEVICE void multiply(Accumulators& acc, const StepReader& reader, Between between) const {
    Codes codes[WEIGHT_ROWS];
    u32 stored[WEIGHT_ROWS], scales[WEIGHT_ROWS];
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

    Accumulators partial = {};
    FOR_UNROLLED (int octet = 0; octet < 2; ++octet) {
      u32 weights[WEIGHT_ROWS][4];
      FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r)
        dequantize_octet<SMALL_SCALES>(codes[r], octet, scales[r], RELATIVE_SCALES ? 0 : r % 2,
                                       weights[r]);
      multiply_half_step<WIDTH>(HAS_PARTIAL ? partial : acc, weights, reader, octet);
      between(octet);
    }
    // An explicit fmaf stays fused in batch-invariant builds, which pass --fmad=false.
    FOR_UNROLLED (int w = 0; w < HAS_PARTIAL * WEIGHT_ROWS / 2; ++w)
      FOR_UNROLLED (int t = 0; t < WIDTH; ++t)
        FOR_UNROLLED (int i = 0; i < 4; ++i)
          acc[w][t][i] = fmaf(partial[w][t][i],
                              __uint_as_float(stored[2 * w + i / 2]) * PARTIAL_BOOST, acc[w][t][i]);
  }

 private:
  u32 lifts[WEIGHT_ROWS / 2];  // one row's in each half
};

// FP8 tensor cores accumulate with fewer bits than fp32, so each step's partial product is
// "promoted": multiplied by its scales, and added by ordinary FMAs. `codes(r, half)` returns half
// of a row's chunk as FP8, and `factor(r, t, i)` the scale of that row's product with a token.
template <int WIDTH, class Between, class ReadCodes, class Factor>
DEVICE void multiply_in_fp8(Accumulators& acc, const StepReader& reader, Between between,
                            ReadCodes codes, Factor factor) {
  Accumulators partial = {};
  FOR_UNROLLED (int half = 0; half < 2; ++half) {
    alignas(16) u32 weights[WEIGHT_ROWS][4];
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) *(uint4*)weights[r] = codes(r, half);
    multiply_half_step<WIDTH>(partial, weights, reader, half);
    between(half);
  }
  FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
    FOR_UNROLLED (int t = 0; t < WIDTH; ++t)
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        acc[w][t][i] = fmaf(partial[w][t][i], factor(2 * w + i / 2, t, i % 2), acc[w][t][i]);
}

// FP8 weights, as stored.
struct StoredStep {
  DEVICE StoredStep(const Arguments&, const WorkTile&, const Rescaler&) {}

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
