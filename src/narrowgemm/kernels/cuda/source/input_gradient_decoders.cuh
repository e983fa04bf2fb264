// From a stage of input_gradient.cu to wgmma's registers, for FP4 and for FP8.
#pragma once
#include "input_gradient_stages.cuh"

// One subtile's 64-row operand for one stage: four registers for each of four wgmma. Register
// r + 2h has row r of the thread's two, and half h of the instruction's 16 terms.
using Fragments = u32[4][4];
// Word j has 16 bits of the stage's rows 8j + 2q and 8j + 2q + 1, for lane 4g + q.
constexpr int STAGE_WORDS = STAGE_TERMS / 8;

DEVICE u32& fragment_of(Fragments& fragments, int word, int r) {
  return fragments[word / 2][word % 2 * 2 + r];
}

DEVICE void load_words(u32 (&words)[STAGE_WORDS], const Ring& ring) {
  const int lane = threadIdx.x % 32, chunk = thread_column() / CODES_PER_BYTE / 16;
  const u32 from = ring.codes() + lane * 128 + (chunk ^ lane) % 8 * 16;
  FOR_UNROLLED (int j = 0; j < STAGE_WORDS; j += 4) ldmatrix_transposed(words + j, from + j * 1024);
}

DEVICE float global_scale(const InputGradientArguments& args) {
  return B.has_global ? *args.global_scale : 1.f;
}

// A producer lane's share of one stage's FP4 block scales: those of rows 2 x lane and the next.
// Each pair of codes then takes its pair of scales in one multiply.
class Fp4Scales {
 public:
  // Outside the weights it takes zeros: a stray byte may be NaN.
  DEVICE Fp4Scales(const InputGradientArguments& args, int n, int k) : global(global_scale(args)) {
    FOR_UNROLLED (int r = 0; r < 2; ++r) {
      const int row = n + threadIdx.x % 32 * 2 + r;
      const u8* const from = args.scales + row * args.scale_row_stride + k / SCALE_BLOCK_K;
      FOR_UNROLLED (int i = 0; i < BYTES / LOAD_BYTES; ++i)
        if (row < args.n && k + i * LOAD_BYTES * SCALE_BLOCK_K < args.k)
          rows[r][i] = ((const Load*)from)[i];
      if (constexpr int AHEAD = 2 * SCALE_WARPS * STAGE_TERMS; row + AHEAD < args.n)
        prefetch_l2(from + AHEAD * args.scale_row_stride);
    }
  }

  // The pairs that one consumer thread needs are adjacent: word j of quad lane q is at 8q + j.
  DEVICE void decode_into(const Ring& ring) const {
    const u32 lift = Lift(global).scale_factor();
    const int lane = threadIdx.x % 32;
    FOR_UNROLLED (int block = 0; block < SCALE_BLOCKS; block += 2) {
      const int i = block / LOAD_BYTES, word = block % LOAD_BYTES / 4;
      const u32 bytes =
          __byte_perm(rows[0][i].words[word], rows[1][i].words[word], block % 4 ? 0x7362 : 0x5140);
      FOR_UNROLLED (int half = 0; half < 2; ++half)
        ring.scales(block + half)[lane % 4 * STAGE_WORDS + lane / 4] =
            decode_scale_pair(bytes, half, lift);
    }
  }

 private:
  static constexpr int BYTES = FP4_WEIGHTS ? SCALE_BLOCKS : 4;  // of a row
  static constexpr int LOAD_BYTES =
      PROBLEM.scale_alignment < BYTES ? PROBLEM.scale_alignment : BYTES;
  struct alignas(LOAD_BYTES) Load {
    u32 words[LOAD_BYTES / 4];
  };
  Load rows[2][BYTES / LOAD_BYTES] = {};
  float global;
};

// Block scales are multiplied into the codes, and so is the global scale's lift.
class Fp4Decoder {
 public:
  DEVICE explicit Fp4Decoder(const InputGradientArguments& args) : global(global_scale(args)) {}

  DEVICE void begin_block(const Ring&) {}
  DEVICE void rescale(float*) const {}

  DEVICE void decode(Fragments& fragments, const Ring& ring, int subtile) {
    if (subtile == 0) {
      load_words(words, ring);
      const int column = thread_column(), q = threadIdx.x % 4;
      const uint4* const from = (const uint4*)(ring.scales(column / SCALE_BLOCK_K)) + 2 * q;
      FOR_UNROLLED (int i = 0; i < 2; ++i) *(uint4*)(scales + 4 * i) = from[i];
    }
    FOR_UNROLLED (int j = 0; j < STAGE_WORDS; ++j) {
      // Pair i is column i of the quad's four. A stacked warp moves its own two to the top.
      u32 pairs[4];
      decode_fp4_word(STACKED ? words[j] << (2 - thread_column() % 4) * 4 : words[j], pairs);
      FOR_UNROLLED (int r = 0; r < 2; ++r) {
        u32 pair = pairs[(STACKED ? 2 : 2 * subtile) + r];
        if (B.scale != Type::e4m3) pair = multiply_pair(pair, bf16_powers_of_two(126));
        fragment_of(fragments, j, r) = multiply_pair(pair, scales[j]);
      }
    }
  }

  DEVICE void finish(Factors& factors) const {
    const float rest = B.has_global ? global * power_of_two(-Lift(global).exponent) : 1.f;
    FOR_UNROLLED (auto& subtile : factors) subtile[0] = subtile[1] = rest;
  }

 private:
  float global;
  u32 words[STAGE_WORDS];
  alignas(16) u32 scales[STAGE_WORDS];
};

// E4M3 has one fp32 scale for each 128 x 128, which is one for a warpgroup's two stages. The codes
// take its power of two, and its mantissa is a running scale: see wgmma_running_scale.cuh.
struct alignas(16) SplitScale {
  float mantissa;
  float ratio;  // of the mantissa of the block before, to this one
  // A placed code is its value x 2^-120. One bf16 pair can undo that, and apply the power of two,
  // only for a scale below 2^8. `excess` counts the binades beyond, where it is positive.
  u32 factor;
  int excess;
};

// A producer lane's share of one stage's FP8 scales: that of block `lane` of the tile's columns.
class Fp8Scales {
 public:
  DEVICE Fp8Scales(const InputGradientArguments& args, int n, int k) {
    constexpr Type TYPE = FP4_WEIGHTS ? Type::fp32 : B.scale;  // FP4 builds must compile this too
    const int column = min(k + int(threadIdx.x % SCALE_BLOCKS) * 128, args.k - 1) / 128;
    const u8* const row = args.scales + n / BLOCK_TERMS * args.scale_row_stride;
    scale = load_float<TYPE>(row, column);
    scale_before = n < BLOCK_TERMS ? 1.f : load_float<TYPE>(row - args.scale_row_stride, column);
  }

  DEVICE void decode_into(const Ring& ring) const {
    const auto [mantissa, exponent] = parts_of(scale);
    if (threadIdx.x % 32 < SCALE_BLOCKS)
      *(SplitScale*)ring.scales(threadIdx.x % 32) = {
          .mantissa = mantissa,
          .ratio = quotient(parts_of(scale_before).mantissa, mantissa),
          .factor = scale == 0.f ? 0 : bf16_powers_of_two(120 + min(exponent, 7)),
          .excess = exponent - 7};
  }

 private:
  float scale, scale_before;

  struct Parts {
    float mantissa;  // from 1 to 2 in size, even for zero; NaN unless the scale is finite
    int exponent;
  };

  DEVICE static Parts parts_of(float scale) {
    const bool is_tiny = fabsf(scale) < 0x1p-64f;
    const u32 bits = __float_as_uint(is_tiny ? scale * 0x1p64f : scale);  // never subnormal
    return {__uint_as_float(is_finite(scale) ? bits & 0x807FFFFF | 0x3F800000 : NAN_BITS),
            int(bits >> 23 & 255) - 127 - (is_tiny ? 64 : 0)};
  }
};

class Fp8Decoder {
 public:
  DEVICE explicit Fp8Decoder(const InputGradientArguments&) {}

  DEVICE void begin_block(const Ring& ring) {
    scale = *(const SplitScale*)ring.scales(thread_column() / 128);
    scale.excess = warp_uniform(scale.excess);
  }

  DEVICE void rescale(float* acc) const {
    FOR_UNROLLED (int i = 0; i < WIDTH / 2; ++i) {
      fence_register(acc[i]);
      fence_register(acc[i] *= scale.ratio);
    }
  }

  DEVICE void decode(Fragments& fragments, const Ring& ring, int) {
    u32 words[STAGE_WORDS];
    load_words(words, ring);
    FOR_UNROLLED (int j = 0; j < STAGE_WORDS; ++j) {
      nan_marks |= (words[j] & 0x7F7F7F7F) + 0x01010101;
      FOR_UNROLLED (int r = 0; r < 2; ++r)
        fragment_of(fragments, j, r) =
            multiply_pair(place_fp8_pair<3>(words[j], 0, 0xA280 + 0x1111 * r), scale.factor);
    }
    if (scale.excess > 0)
      FOR_UNROLLED (auto& instruction : fragments)
        FOR_UNROLLED (u32& pair : instruction)
          pair = multiply_pair(pair, bf16_powers_of_two(scale.excess));
  }

  // A NaN code was multiplied as a number. It takes part in every token's result for its column.
  DEVICE void finish(Factors& factors) const {
    u32 marks = nan_marks;
    FOR_UNROLLED (int distance = 1; distance < 4; distance *= 2)
      marks |= __shfl_xor_sync(WHOLE_WARP, marks, distance);
    FOR_UNROLLED (auto& subtile : factors)
      FOR_UNROLLED (int r = 0; r < 2; ++r)
        subtile[r] = marks & 0x00800080 << 8 * r ? __uint_as_float(NAN_BITS) : scale.mantissa;
  }

 private:
  SplitScale scale;
  u32 nan_marks = 0;  // a byte's top bit is set once that byte of a word has been NaN
};

using StageScales = Select<FP4_WEIGHTS, Fp4Scales, Fp8Scales>;
using Decoder = Select<FP4_WEIGHTS, Fp4Decoder, Fp8Decoder>;
