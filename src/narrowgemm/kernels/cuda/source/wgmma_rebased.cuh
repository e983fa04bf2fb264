// The main loop for MX operands on FP8 tensor cores. Weights become E4M3 in registers, under the
// largest scale of their four blocks, which then multiplies the sums of those 128.
//
// Lane q of a quad owns block q of each step; the pass that rebased the tokens ordered them to
// suit.
#pragma once
#include "wgmma_rows.cuh"

using Fragments = u32[4][4];  // a step: four instructions of four registers

DEVICE u32 round_to_e4m3(u32 low_halves, u32 high_halves) {
  u32 codes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %1; cvt.rn.satfinite.e4m3x2.f16x2 h, %2; "
      "mov.b32 %0, {l, h};}"
      : "=r"(codes)
      : "r"(low_halves), "r"(high_halves));
  return codes;
}

// Four E4M3 codes, times the pair of fp16 in `factor`.
DEVICE u32 scale_codes(u32 codes, u32 factor) {
  u32 low, high;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; "
      "mul.rn.f16x2 %0, %0, %3; mul.rn.f16x2 %1, %1, %3;}"
      : "=&r"(low), "=&r"(high)
      : "r"(codes), "r"(factor));
  return round_to_e4m3(low, high);
}

DEVICE u32 halving(int times) {
  const float factor = power_of_two(-min(times, 31));
  return round_pair<Type::fp16>(factor, factor);
}

// FP4's eight magnitudes as E4M3, times 2^WEIGHT_BOOST, for each number of halvings that leaves
// any.
DEVICE uint2& table(u32 drop) { return ((uint2*)(shared + TABLES_AT))[min(drop, TABLES - 1)]; }

DEVICE void fill_tables() {
  static_assert(!IS_FP4 || WEIGHT_BOOST == 6, "6 x 2^6 is the most that fits");
  const u32 factor = halving(threadIdx.x);
  if (IS_FP4 && threadIdx.x < TABLES)
    table(threadIdx.x) = {scale_codes(0x6C686000, factor), scale_codes(0x7C787470, factor)};
}

// Returns the scale of the step.
DEVICE float rebase(Fragments& fragments, const OwnRows& rows, int lower, int stage, int step) {
  const u32 scales = rows.scales<4>(stage, lower, 4 * step), block = threadIdx.x % 4;
  const u32 pair = __vmaxu2(scales & 0x00FF00FF, __byte_perm(scales, 0, 0x4341));
  const u32 largest = max(pair & 0xFFFF, pair >> 16);
  const u32 drop = largest - __byte_perm(scales, 0, 0x4440 + block);
  if constexpr (IS_FP4) {
    const auto [low, high] = uint2(table(drop));
    const uint4 run = rows.codes(stage, lower, 4 * step);
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      const u32 word = (&run.x)[i], magnitudes = word & 0x77777777;
      FOR_UNROLLED (int half = 0; half < 2; ++half) {
        const u32 signs = __byte_perm(word << 4, word, half ? 0x7362 : 0x5140);
        fragments[i][lower + 2 * half] =
            permute_bytes(low, high, magnitudes >> 16 * half) | signs & 0x80808080;
      }
    }
  } else {
    const u32 factor = halving(drop);
    FOR_UNROLLED (int chunk = 0; chunk < 2; ++chunk) {
      const uint4 run = rows.codes(stage, lower, chunk);
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        fragments[2 * chunk + i / 2][lower + i % 2 * 2] = scale_codes((&run.x)[i], factor);
    }
  }
  return e8m0_value(largest);
}

// While one warpgroup rebases or adds up, another has the tensor cores.
template <int WIDTH>
DEVICE void multiply_stages(float (&sums)[SUMS], Rings& rings, const Arguments& args,
                            const Task& task, const Product&) {
  constexpr int PART = WIDTH > 128 ? WIDTH / 2 : WIDTH;  // what the spare registers hold
  auto& [weights, tokens] = rings;
  float partial[PART / 2] = {};
  const OwnRows rows(args, task.work, threadIdx.x % 4 * (IS_FP4 ? 1 : 2), 0);
  FOR_ROLLED (int stages = task.stages(); stages > 0; --stages, weights.advance()) {
    wait(weights.full(), weights.phase);
    FOR_UNROLLED (int step = 0; step < STEPS; ++step, tokens.advance()) {
      const u64 descriptor = wgmma_descriptor(uniform(rings.token_place()));
      Fragments fragments;
      float scales[2];
      FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
        scales[lower] = rebase(fragments, rows, lower, weights.stage, step);
      FOR_UNROLLED (int i = 0; i < 16; ++i) pin(fragments[i / 4][i % 4]);
      rings.wait_for_tokens();
      FOR_UNROLLED (int first = 0; first < WIDTH; first += PART) {
        wgmma_fence();
        wgmma_four<PART>(partial, never(args), fragments, descriptor + first * 128 / 16, 32 / 16);
        wgmma_commit();
        if (step == STEPS - 1 && first == 0) rings.release_weights();
        wgmma_wait<0>();
        FOR_UNROLLED (float& sum : partial) pin(sum);
        if (first + PART == WIDTH) release_tokens(tokens.empty());
        FOR_UNROLLED (int i = 0; i < PART / 2; ++i) {
          sums[first / 2 + i] += partial[i] * scales[i / 2 % 2];
          pin(sums[first / 2 + i]);
        }
      }
    }
  }
}
