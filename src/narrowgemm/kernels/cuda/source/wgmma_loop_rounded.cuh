// The rounded main loop, which puts FP4 weights on FP8 tensor cores, as fp4_to_e4m3.cuh describes.
//
// quantize_rows.cu has rounded the tokens to E4M3, under one scale for each row, and interleaved
// them, so that lane q of a quad takes a "span" of each K step: weights 32q to 32q + 31.
#pragma once
#include "wgmma_promoted_sums.cuh"
#include "wgmma_weights.cuh"

namespace rounded {

constexpr int PROMOTION_K = 1024;  // on which the error bound rests
constexpr int SPAN_SCALES = ceil_div(32, SCALE_BLOCK_K);
static_assert(MATH.main_loop != MainLoop::rounded || (FP4_WEIGHTS && STEPS == 2));

// The scales of a thread's spans of one K block: of each row, for each step.
using SpanScales = u32[2][2];

DEVICE void load_scales(SpanScales& scales, const WeightRows& rows, int stage) {
  FOR_UNROLLED (int r = 0; r < 2; ++r)
    FOR_UNROLLED (int step = 0; step < 2; ++step)
      scales[r][step] = rows.scales<SPAN_SCALES>(stage, r, 4 * SPAN_SCALES * step);
}

// A thread's span of each row, for one K step, with the tables for its scales.
struct Spans {
  uint4 codes[2];
  uint2 tables[2][SPAN_SCALES];

  DEVICE void load(const WeightRows& rows, const SpanScales& scales,
                   const RowReferences& references, int stage, int step) {
    FOR_UNROLLED (int r = 0; r < 2; ++r) {
      codes[r] = rows.codes(stage, r, 4 * step);
      FOR_UNROLLED (int i = 0; i < SPAN_SCALES; ++i)
        tables[r][i] = fp4_tables()[references.table(r, scales[r][step], i)];
    }
  }

  DEVICE void decode(Fragments& fragments, u32 sixteen) const {
    FOR_UNROLLED (int r = 0; r < 2; ++r)
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        FOR_UNROLLED (int half = 0; half < 2; ++half)
          fragments[i][r + 2 * half] =
              look_up_fp4((&codes[r].x)[i], half, tables[r][i * SPAN_SCALES / 4], sixteen);
    FOR_UNROLLED (int i = 0; i < 16; ++i) fence_register(fragments[i / 4][i % 4]);
  }
};

// A step takes the tensor cores half as long as in the dequantized loop, which is too short to hide
// much. So each step's spans are loaded a step ahead, and a warpgroup waits for all its wgmma only
// to promote, or if a reference has risen. A wait for a barrier also waits for the loads before it,
// so those come after.
template <int WIDTH>
DEVICE void main_loop(Accumulators& acc, OperandPipelines& pipelines, const Arguments& args,
                      const Task& task, const Rescaler& rescaler, const ResultPipeline& results) {
  WeightPipeline& weights = pipelines.weights;
  const WeightRows rows(args, task.tile, quad_lane(), SPAN_SCALES * quad_lane());
  int k_blocks = task.k_blocks();
  // If a path skipped the loop and still reached the last wait, ptxas would serialise every wgmma.
  if (k_blocks <= 0) return;
  PromotedSums<WIDTH> sums;
  RowReferences references;
  SpanScales scales;
  Spans spans;
  weights.wait_until_full();
  load_scales(scales, rows, weights.stage);
  references.raise(scales);
  spans.load(rows, scales, references, weights.stage, 0);

  const u32 sixteen = warp_uniform(16 + opaque_false(args));
  Fragments fragments[2];
  u32 to_release = 0;  // the empty barrier of the last token stage whose wgmma have all been issued
  const auto multiply = [&](int step, bool accumulates) {
    const u64 descriptor = wgmma_descriptor(warp_uniform(pipelines.token_descriptor_start()));
    wgmma_fence();
    wgmma_step<WIDTH>(acc, accumulates, fragments[step], descriptor, 32 / 16);
    wgmma_commit();
    wgmma_wait<1>();
    if (step || to_release) release_tokens(to_release);
    to_release = pipelines.tokens.empty(), pipelines.tokens.advance();
  };
  FOR_ROLLED (int unpromoted = 0;;) {  // which counts K blocks
    spans.decode(fragments[0], sixteen);
    if (unpromoted == PROMOTION_K / BLOCK_K)
      wgmma_wait<0>(), sums.add(acc, results), unpromoted = 0;
    pipelines.wait_for_tokens();
    spans.load(rows, scales, references, weights.stage, 1);
    multiply(0, unpromoted++);

    pipelines.release_weights(), weights.advance();
    pipelines.wait_for_tokens();
    if (--k_blocks) weights.wait_until_full(), load_scales(scales, rows, weights.stage);
    spans.decode(fragments[1], sixteen);
    const bool rises = references.would_rise_in_warp(scales);
    if (rises) references.raise(scales);
    if (k_blocks) spans.load(rows, scales, references, weights.stage, 0);
    multiply(1, true);
    if (!k_blocks) break;
    if (rises) wgmma_wait<0>(), sums.rescale(acc, references);
  }
  const CachedScales cached(args, task.tile, rescaler);
  wgmma_wait<0>();
  release_tokens(to_release);
  sums.finish(acc, references);
  cached.keep(args, acc);
}

}  // namespace rounded
