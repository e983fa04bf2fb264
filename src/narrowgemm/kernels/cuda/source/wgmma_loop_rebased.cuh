// The main loop for MX operands on FP8 tensor cores, which know nothing of block scales.
//
// A K step is 128 long, and holds four blocks of a row's weights. They are "rebased" in registers
// onto the largest of their four scales: each becomes E4M3, halved once for every binade by which
// its own scale is smaller. That is exact unless it underflows. The largest scale then multiplies
// the step's partial product, as it is added to the fp32 accumulators.
//
// The tokens were rebased by an earlier pass (passes/rebase.py), onto one scale for each row. That
// pass also permuted them along K, so that lane q of a quad can take the whole of block q.
#pragma once
#include "wgmma_weights.cuh"

namespace rebased {

// Fills the fragments of row `r` for one K step, and returns the scale that they now share.
DEVICE float rebase_row(Fragments& fragments, const WeightRows& rows, int r, int stage, int step) {
  const u32 scales = rows.scales<4>(stage, r, 4 * step), block = threadIdx.x % 4;
  const u32 two_largest = __vmaxu2(scales & 0x00FF00FF, __byte_perm(scales, 0, 0x4341));
  const u32 largest = max(two_largest & 0xFFFF, two_largest >> 16);
  const u32 halvings = largest - __byte_perm(scales, 0, 0x4440 + block);
  if constexpr (FP4_WEIGHTS) {
    const uint2 table = fp4_tables()[table_for_halvings(halvings)];
    const uint4 chunk = rows.codes(stage, r, 4 * step);
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      FOR_UNROLLED (int half = 0; half < 2; ++half)
        fragments[i][r + 2 * half] = look_up_fp4((&chunk.x)[i], half, table);
  } else {
    const u32 factor = halving_factor(halvings);
    FOR_UNROLLED (int c = 0; c < 2; ++c) {
      const uint4 chunk = rows.codes(stage, r, c);
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        fragments[2 * c + i / 2][r + i % 2 * 2] = multiply_e4m3((&chunk.x)[i], factor);
    }
  }
  return decode_e8m0(largest);
}

// A warpgroup waits for each of its wgmma groups. The tensor cores stay busy because another
// warpgroup has them while this one rebases or accumulates.
template <int WIDTH>
DEVICE void main_loop(Accumulators& acc, OperandPipelines& pipelines, const Arguments& args,
                      const Task& task) {
  // There are registers for a partial product of at most 128 tokens, so more take two rounds.
  constexpr int SUBTILE_M = WIDTH > 128 ? WIDTH / 2 : WIDTH;
  auto& [weights, tokens] = pipelines;
  float partial[SUBTILE_M / 2] = {};
  const WeightRows rows(args, task.tile, threadIdx.x % 4 * (FP4_WEIGHTS ? 1 : 2), 0);
  FOR_ROLLED (int k_blocks = task.k_blocks(); k_blocks > 0; --k_blocks, weights.advance()) {
    weights.wait_until_full();
    FOR_UNROLLED (int step = 0; step < STEPS; ++step, tokens.advance()) {
      const u64 descriptor = wgmma_descriptor(warp_uniform(pipelines.token_descriptor_start()));
      Fragments fragments;
      float scales[2];
      FOR_UNROLLED (int r = 0; r < 2; ++r)
        scales[r] = rebase_row(fragments, rows, r, weights.stage, step);
      FOR_UNROLLED (int i = 0; i < 16; ++i) fence_register(fragments[i / 4][i % 4]);
      pipelines.wait_for_tokens();
      FOR_UNROLLED (int m = 0; m < WIDTH; m += SUBTILE_M) {
        wgmma_fence();
        wgmma_step<SUBTILE_M>(partial, opaque_false(args), fragments, descriptor + m * 128 / 16,
                              32 / 16);
        wgmma_commit();
        if (step == STEPS - 1 && m == 0) pipelines.release_weights();
        wgmma_wait<0>();
        FOR_UNROLLED (float& value : partial) fence_register(value);
        if (m + SUBTILE_M == WIDTH) release_tokens(tokens.empty());
        // An explicit fmaf stays fused in batch-invariant builds, which pass --fmad=false.
        FOR_UNROLLED (int i = 0; i < SUBTILE_M / 2; ++i) {
          acc[m / 2 + i] = fmaf(partial[i], scales[i / 2 % 2], acc[m / 2 + i]);
          fence_register(acc[m / 2 + i]);
        }
      }
    }
  }
}

}  // namespace rebased
