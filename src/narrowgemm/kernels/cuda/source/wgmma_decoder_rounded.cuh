// The decoder of the rounded main loop, which puts FP4 weights on FP8 tensor cores, as
// fp4_to_e4m3.cuh describes. wgmma_decoders.cuh says what a decoder has.
//
// quantize_rows.cu has rounded the tokens to E4M3, under one scale for each row, and interleaved
// them, so that lane q of a quad takes weights 32q to 32q + 31 of each K step.
#pragma once
#include "wgmma_scales.cuh"

// FP8 tensor cores accumulate with fewer bits than fp32, and so lose more of each term the larger
// the sum has grown. So every PROMOTION_K, most of the sum is moved out of the accumulators.
//
// A second set of them, in fp32, would halve the tile. Instead the top 16 bits of each sum move,
// two to a register. The rest stays in the accumulator, so nothing is lost, and it is too small to
// harm.
class PromotedSums {
 public:
  RowReferences references;

  // Call it before each K block. No wgmma may be in flight during this, or `finish`.
  template <int WIDTH>
  DEVICE void rescale(Accumulators& acc) {
    FOR_UNROLLED (int i = 0; i < WIDTH / 2; ++i) fence_register(acc[i]);
    if (k_blocks++ == PROMOTION_K / BLOCK_K) promote<WIDTH>(acc), k_blocks = 1;
    if (references.any_in_warp_rose())
      FOR_UNROLLED (int i = 0; i < WIDTH / 4; ++i) {
        const float ratio = references.ratio(i % 2);
        acc[2 * i] *= ratio, acc[2 * i + 1] *= ratio;
        tops[i] = multiply_pair(tops[i], round_pair<Type::bf16>(ratio, ratio));
      }
    FOR_UNROLLED (int i = 0; i < WIDTH / 2; ++i) fence_register(acc[i]);
  }

  template <int WIDTH>
  DEVICE void finish(Accumulators& acc) const {
    FOR_UNROLLED (int i = 0; i < WIDTH / 2; ++i) acc[i] = sum(acc, i) * references.value(i / 2 % 2);
  }

 private:
  static constexpr int PROMOTION_K = 512;  // on which the error bound rests

  u32 tops[THREAD_ACCUMULATORS / 2] = {};  // pairs of bf16, which are both of one row
  int k_blocks = 0;                        // since the last promotion

  DEVICE float top(int i) const {
    return __uint_as_float(i % 2 ? tops[i / 2] & 0xFFFF0000 : tops[i / 2] << 16);
  }
  DEVICE float sum(const Accumulators& acc, int i) const { return acc[i] + top(i); }

  template <int WIDTH>
  DEVICE void promote(Accumulators& acc) {
    FOR_UNROLLED (int i = 0; i < WIDTH / 2; i += 2) {
      const float first = sum(acc, i), second = sum(acc, i + 1);
      tops[i / 2] = round_pair<Type::bf16>(first, second);
      acc[i] = first - top(i), acc[i + 1] = second - top(i + 1);
    }
  }
};

class RoundedDecoder : public DecoderDefaults {
 public:
  static constexpr bool RESCALES = true;
  PromotedSums running;

  DEVICE RoundedDecoder(const Arguments&, const Task&, const Rescaler&) {}

  DEVICE static WeightRows weight_rows(const Arguments& args, const WorkTile& tile) {
    return WeightRows(args, tile, quad_lane(), SPAN_SCALES * quad_lane());
  }

  DEVICE void begin_stage(const WeightRows& rows, int stage) {
    FOR_UNROLLED (int r = 0; r < 2; ++r)
      FOR_UNROLLED (int step = 0; step < 2; ++step)
        scales[r][step] = rows.scales<SPAN_SCALES>(stage, r, 4 * SPAN_SCALES * step);
    running.references.raise(scales);
  }

  DEVICE void decode_step(Fragments& fragments, const WeightRows& rows, int stage, int step) const {
    FOR_UNROLLED (int r = 0; r < 2; ++r) {
      const uint4 chunk = rows.codes(stage, r, 4 * step);
      FOR_UNROLLED (int i = 0; i < 4; ++i) {
        const uint2 table = fp4_tables()[running.references.table(r, scales[r][step], i / 2)];
        FOR_UNROLLED (int half = 0; half < 2; ++half)
          fragments[i][r + 2 * half] = look_up_fp4((&chunk.x)[i], half, table);
      }
    }
  }

 private:
  static_assert(MATH.main_loop != MainLoop::rounded || (FP4_WEIGHTS && STEPS == 2));
  static constexpr int SPAN_SCALES = ceil_div(32, SCALE_BLOCK_K);
  u32 scales[2][2];  // of each row, for each step
};
