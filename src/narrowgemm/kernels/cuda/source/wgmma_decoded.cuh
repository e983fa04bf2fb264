// The main loop on 16-bit tensor cores: weights are decoded in registers, exactly.
#pragma once
#include "wgmma_rows.cuh"

// With FP4, lane q of a quad holds the scales of step q. With FP8, each lane holds them all.
constexpr int SCALE_PAIRS = IS_FP4 ? STEP_K / BLOCK / 2 : STEPS;
constexpr bool PERMUTED = PERMUTES || PREPERMUTED;
constexpr bool CARRIES = MAY_CARRY && PERMUTED && CHANNELS >= 128;
using Fragments = u32[4][4];  // a step: four instructions of four registers

DEVICE void widen_stage_scales(u32 (&pairs)[SCALE_PAIRS], const OwnRows& rows, int stage, int lower,
                               u32 lift) {
  const u32 bytes = FOLDS_SCALES ? rows.scales<2 * SCALE_PAIRS>(stage, lower) : 0;
  FOR_UNROLLED (int i = 0; i < SCALE_PAIRS; ++i) pairs[i] = widen_scales(bytes, i, lift);
}

// Tokens are permuted: the thread owns a quarter of each row, which is two runs of 16 bytes.
DEVICE void read_runs(uint4 (&runs)[2], const OwnRows& rows, int stage, int run) {
  FOR_UNROLLED (int lower = 0; lower < 2; ++lower) runs[lower] = rows.codes(stage, lower, run);
}

// Each step takes half a run.
template <bool CARRY>
DEVICE void decode_own_quarters(Fragments& fragments, const uint4 (&runs)[2], int step,
                                const u32 (&scales)[2][SCALE_PAIRS]) {
  const int block = 16 * step / BLOCK;
  FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
    FOR_UNROLLED (int word = 0; word < 2; ++word) {
      u32 pairs[4];
      decode_word((&runs[lower].x)[step % 2 * 2 + word], pairs);
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        fragments[i][lower + 2 * word] =
            apply_scale<CARRY>(pairs[i], scales[lower][block / 2], block % 2);
    }
}

// Tokens are as they came: the thread owns one byte of every word. That is dearer to decode, but
// hides behind a wide instruction.
DEVICE void decode_own_bytes(Fragments& fragments, const OwnRows& rows, int lower, int stage,
                             int step, const u32 (&own_scales)[SCALE_PAIRS]) {
  u32 scales[SCALE_PAIRS];
  FOR_UNROLLED (int i = 0; i < SCALE_PAIRS; ++i)
    scales[i] = __shfl_sync(WHOLE_WARP, own_scales[i], step, 4);
  FOR_UNROLLED (int half = 0; half < 2; ++half) {
    u32 pairs[4];
    decode_word(gather_bytes(rows.codes(stage, lower, 2 * step + half), threadIdx.x % 4), pairs);
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      const int block = (32 * half + 8 * i) / BLOCK;
      fragments[2 * half + i / 2][lower + i % 2 * 2] =
          apply_scale(pairs[i], scales[block / 2], block % 2);
    }
  }
}

// The thread owns two bytes of every eight.
DEVICE void decode_fp8(Fragments& fragments, const OwnRows& rows, int lower, int stage, int step,
                       u32 scales) {
  FOR_UNROLLED (int i = 0; i < 4; ++i) {
    const uint4 run = rows.codes(stage, lower, 4 * step + i);
    FOR_UNROLLED (int half = 0; half < 2; ++half) {
      const u32 pair = move_fp8<B.element.mantissa_bits>((&run.x)[2 * half], (&run.x)[2 * half + 1],
                                                         pick_pair(threadIdx.x % 4));
      fragments[i][lower + 2 * half] = apply_scale(pair, scales, i / 2);
    }
  }
}

// One step is decoded while the tensor cores work on the one before.
template <int WIDTH>
DEVICE void multiply_stages(float (&sums)[SUMS], Rings& rings, const Arguments& args,
                            const Task& task, const Product& product) {
  auto& [weights, tokens] = rings;
  const int quarter = threadIdx.x % 4;
  const OwnRows rows(args, task.work, PERMUTED ? 2 * quarter : 0,
                     IS_FP4 ? 2 * SCALE_PAIRS * quarter : 0);
  u32 lifts[2];
  FOR_UNROLLED (int lower = 0; lower <= SCALE_PER_CHANNEL; ++lower) {
    lifts[lower] = product.lift(args, task.work, weight_row(args, task.work, own_row(lower)));
    if constexpr (B.has_global) lifts[lower] = kept(lifts[lower]);
  }
  int stages = task.stages();
  // A path around the loop but into the last wait would serialise every wgmma.
  if (stages <= 0) return;
  Fragments fragments[2];
  u32 spent = 0;  // the token stage that the instructions in flight read last
  FOR_ROLLED (; stages > 0; --stages, weights.advance()) {
    wait(weights.full(), weights.phase);
    u32 scales[2][SCALE_PAIRS];
    uint4 runs[2];
    u64 descriptor;
    FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
      widen_stage_scales(scales[lower], rows, weights.stage, lower,
                         lifts[SCALE_PER_CHANNEL * lower]);
    const bool carries = CARRIES && warp_has_room({scales[0][0], scales[1][0]});
    if constexpr (PERMUTED) read_runs(runs, rows, weights.stage, 0);
    FOR_UNROLLED (int step = 0; step < STEPS; ++step) {
      if (step % TOKEN_STEPS == 0) descriptor = wgmma_descriptor(uniform(rings.token_place()));
      Fragments& fresh = fragments[step % 2];
      if constexpr (PERMUTED) {
        if (carries) decode_own_quarters<CARRIES>(fresh, runs, step, scales);
        else decode_own_quarters<false>(fresh, runs, step, scales);
        if (step == 1) read_runs(runs, rows, weights.stage, 1);  // early, to arrive during the wait
      } else {
        FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
          if constexpr (IS_FP4)
            decode_own_bytes(fresh, rows, lower, weights.stage, step, scales[lower]);
          else decode_fp8(fresh, rows, lower, weights.stage, step, scales[lower][step]);
      }
      FOR_UNROLLED (int i = 0; i < 16; ++i) pin(fresh[i / 4][i % 4]);
      if (step % TOKEN_STEPS == 0) rings.wait_for_tokens();
      wgmma_fence();
      // Permuted in place, a step lies across the stage's four boxes, and otherwise along one.
      constexpr int PER_STEP = PERMUTES ? 32 : STEP_BYTES,
                    PER_INSTRUCTION = PERMUTES ? STEP_BYTES : 32;
      wgmma_four<WIDTH>(sums, true, fresh, descriptor + step % TOKEN_STEPS * PER_STEP / 16,
                        PER_INSTRUCTION / 16);
      wgmma_commit();
      if (step == STEPS - 1 - PERMUTED) rings.release_weights();
      wgmma_wait<1>();
      if (step % TOKEN_STEPS == 0 && spent) release_tokens(spent);
      if (step % TOKEN_STEPS == TOKEN_STEPS - 1) spent = tokens.empty(), tokens.advance();
    }
  }
  wgmma_wait<0>();
  FOR_UNROLLED (int i = 0; i < WIDTH / 2; ++i) pin(sums[i]);
  release_tokens(spent);
}
