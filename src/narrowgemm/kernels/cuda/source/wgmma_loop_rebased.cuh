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

DEVICE u32 round_to_e4m3(u32 low_pair, u32 high_pair) {
  u32 codes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %1; cvt.rn.satfinite.e4m3x2.f16x2 h, %2; "
      "mov.b32 %0, {l, h};}"
      : "=r"(codes)
      : "r"(low_pair), "r"(high_pair));
  return codes;
}

// Four E4M3 codes times `factor`, which is a pair of equal fp16.
DEVICE u32 multiply_e4m3(u32 codes, u32 factor) {
  u32 low, high;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; "
      "mul.rn.f16x2 %0, %0, %3; mul.rn.f16x2 %1, %1, %3;}"
      : "=&r"(low), "=&r"(high)
      : "r"(codes), "r"(factor));
  return round_to_e4m3(low, high);
}

// 2^-halvings, as a factor for `multiply_e4m3`.
DEVICE u32 halving_factor(int halvings) {
  const float factor = power_of_two(-min(halvings, 31));
  return round_pair<Type::fp16>(factor, factor);
}

// FP4 is rebased by lookup. Table h holds its eight magnitudes as E4M3 bytes, times 2^(6 - h). The
// last table is all zeros, and so serves for any more halvings too.
constexpr int TABLES = SHARED.tables.count;
static_assert(TABLES >= 20, "6 x 2^(6 - h) rounds to zero in E4M3 only from h = 19 on");
static_assert(MATH.main_loop != MainLoop::rebased || !FP4_WEIGHTS || MATH.weight_boost == 6);

DEVICE uint2& table(u32 halvings) {
  return ((uint2*)(shared + SHARED.tables.offset))[min(halvings, TABLES - 1)];
}

// The whole block calls this, before its first barrier.
DEVICE void fill_tables() {
  const u32 factor = halving_factor(threadIdx.x);
  // The bytes are 0, 0.5, 1, 1.5 and 2, 3, 4, 6, times 2^6: the most that E4M3 has room for.
  if (FP4_WEIGHTS && threadIdx.x < TABLES)
    table(threadIdx.x) = {multiply_e4m3(0x6C686000, factor), multiply_e4m3(0x7C787470, factor)};
}

// Fills the fragments of row `r` for one K step, and returns the scale that they now share.
DEVICE float rebase_row(Fragments& fragments, const WeightRows& rows, int r, int stage, int step) {
  const u32 scales = rows.scales<4>(stage, r, 4 * step), block = threadIdx.x % 4;
  const u32 two_largest = __vmaxu2(scales & 0x00FF00FF, __byte_perm(scales, 0, 0x4341));
  const u32 largest = max(two_largest & 0xFFFF, two_largest >> 16);
  const u32 halvings = largest - __byte_perm(scales, 0, 0x4440 + block);
  if constexpr (FP4_WEIGHTS) {
    const auto [low, high] = uint2(table(halvings));
    const uint4 chunk = rows.codes(stage, r, 4 * step);
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      // A byte permute looks four magnitudes up at once, with the codes as its selector.
      const u32 word = (&chunk.x)[i], magnitudes = word & 0x77777777;
      FOR_UNROLLED (int half = 0; half < 2; ++half) {
        const u32 signs = __byte_perm(word << 4, word, half ? 0x7362 : 0x5140);
        fragments[i][r + 2 * half] =
            permute_bytes(low, high, magnitudes >> 16 * half) | signs & 0x80808080;
      }
    }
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
