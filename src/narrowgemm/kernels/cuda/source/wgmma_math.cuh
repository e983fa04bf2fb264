// The role of the wgmma kernel's math warpgroups: decode, multiply, finish.
#pragma once
#include "wgmma_finish.cuh"
#include "wgmma_widths.cuh"

// Lane q of a quad holds the scales of step q.
constexpr int SCALE_PAIRS = STEP_K / BLOCK / 2;
using Fragments = u32[4][4];  // a step: four instructions of four registers

// How a thread reads the scales of one of its channels.
struct ScaleRow {
  int skew;
  u32 lift;
};

DEVICE void read_scales(u32 (&pairs)[SCALE_PAIRS], int stage, int channel, ScaleRow row) {
  const u8* const own = shared + SCALES_AT + stage * SCALE_BYTES + channel * SCALE_PITCH +
                        row.skew + threadIdx.x % 4 * 2 * SCALE_PAIRS;
  u32 bytes = 0;
  if constexpr (SKEWED)
    FOR_UNROLLED (int i = 0; i < 2 * SCALE_PAIRS; ++i) bytes |= own[i] << 8 * i;
  else bytes = SCALE_PAIRS == 2 ? *(const u32*)own : *(const u16*)own;
  FOR_UNROLLED (int i = 0; i < SCALE_PAIRS; ++i) pairs[i] = widen_scales(bytes, i, row.lift);
}

// With the stage inside the XOR, the compiler cannot keep each chunk's offset in a register.
DEVICE uint4 read_codes(int stage, int lower, int chunk) {
  const u32 row = stage * CODE_BYTES + own_channel(0) * 128 + own_channel(0) % 8 * 16;
  return *(const uint4*)(shared + (row ^ chunk * 16) + lower * 8 * 128);
}

// Tokens are permuted: the thread owns a quarter of the row, and each step takes 16 of its weights.
DEVICE void decode_own_quarter(Fragments& fragments, int lower, uint4 run, int step,
                               const u32 (&scales)[SCALE_PAIRS]) {
  const int block = 16 * step / BLOCK;
  FOR_UNROLLED (int word = 0; word < 2; ++word) {
    u32 pairs[4];
    decode_word((&run.x)[step % 2 * 2 + word], pairs);
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      fragments[i][lower + 2 * word] = apply_scale(pairs[i], scales[block / 2], block % 2);
  }
}

// Tokens are as they came: the thread owns one byte of every word. That is dearer to decode, but
// hides behind a wide instruction.
DEVICE void decode_own_bytes(Fragments& fragments, int lower, int stage, int step,
                             const u32 (&own_scales)[SCALE_PAIRS]) {
  u32 scales[SCALE_PAIRS];
  FOR_UNROLLED (int i = 0; i < SCALE_PAIRS; ++i)
    scales[i] = __shfl_sync(WHOLE_WARP, own_scales[i], step, 4);
  FOR_UNROLLED (int half = 0; half < 2; ++half) {
    u32 pairs[4];
    decode_word(gather_bytes(read_codes(stage, lower, 2 * step + half), threadIdx.x % 4), pairs);
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      const int block = (32 * half + 8 * i) / BLOCK;
      fragments[2 * half + i / 2][lower + i % 2 * 2] =
          apply_scale(pairs[i], scales[block / 2], block % 2);
    }
  }
}

// Under multicast, every block that writes a stage must hear that it is free.
DEVICE void release_tokens(u32 barrier) {
  const int lane = threadIdx.x % 32;
  if (lane >= MULTICAST) return;
  if constexpr (MULTICAST > 1) arrive_in_block(barrier, lane);
  else arrive(barrier);
}

// One step is decoded while the tensor cores work on the one before.
template <int WIDTH>
DEVICE void multiply_stages(float (&sums)[COLUMNS / 2], WeightRing& weights, TokenRing& tokens,
                            int stages, const ScaleRow (&rows)[2]) {
  // A path around the loop but into the last wait would serialise every wgmma.
  if (stages <= 0) return;
  Fragments fragments[2];
  u32 spent = 0;  // the token stage that the instructions in flight read last
  FOR_ROLLED (; stages > 0; --stages, weights.advance()) {
    wait(weights.full(), weights.phase);
    u32 scales[2][SCALE_PAIRS];
    uint4 runs[2];
    FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
      read_scales(scales[lower], weights.stage, own_channel(lower), rows[lower]);
    FOR_UNROLLED (int step = 0; step < 4; ++step) {
      Fragments& fresh = fragments[step % 2];
      FOR_UNROLLED (int lower = 0; lower < 2; ++lower) {
        if (PERMUTED && step % 2 == 0)
          runs[lower] = read_codes(weights.stage, lower, threadIdx.x % 4 * 2 + step / 2);
        if constexpr (PERMUTED) decode_own_quarter(fresh, lower, runs[lower], step, scales[lower]);
        else decode_own_bytes(fresh, lower, weights.stage, step, scales[lower]);
      }
      FOR_UNROLLED (int i = 0; i < 16; ++i) pin(fresh[i / 4][i % 4]);
      if (step % TOKEN_STEPS == 0) {
        wait(PERMUTED ? tokens.permuted() : tokens.full(), tokens.phase);
        if constexpr (GATHERS && !PERMUTED) fence_for_async_reads();
      }
      const u64 descriptor =
          wgmma_descriptor(shared_address(TOKENS_AT + tokens.stage * TOKEN_BYTES));
      wgmma_fence();
      wgmma_four<WIDTH>(sums, fresh, descriptor + (PERMUTED ? step * 32 : 0) / 16,
                        (PERMUTED ? STEP_BYTES : 32) / 16);
      wgmma_commit();
      if (step == 3 && threadIdx.x % 32 == 0) arrive(weights.empty());
      wgmma_wait<1>();
      if (step % TOKEN_STEPS == 0 && spent) release_tokens(spent);
      if (step % TOKEN_STEPS == TOKEN_STEPS - 1) spent = tokens.empty(), tokens.advance();
    }
  }
  wgmma_wait<0>();
  FOR_UNROLLED (int i = 0; i < WIDTH / 2; ++i) pin(sums[i]);
  release_tokens(spent);
}

// Each width has a whole loop of its own. A branch inside the loop costs a tenth of its speed.
template <int WIDTH>
DEVICE void multiply_task(float (&sums)[COLUMNS / 2], WeightRing& weights, TokenRing& tokens,
                          const Task& task, const ScaleRow (&rows)[2]) {
  if constexpr (WIDTH > NARROWEST)
    if (uniform(task.width) < WIDTH)
      return multiply_task<WIDTH - WIDTH_STEP>(sums, weights, tokens, task, rows);
  multiply_stages<WIDTH>(sums, weights, tokens, task.last - task.first, rows);
}

DEVICE void multiply_tiles(const Arguments& args) {
  WeightRing weights;
  TokenRing tokens;
  for_each_task([&](const Task& task) {
    const Epilogue epilogue(args, task.work);
    ScaleRow rows[2];
    FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
      rows[lower] = {skew_of(scale_source(args, task.work, own_channel(lower))),
                     epilogue.lift(args, task.work, own_channel(lower))};
    float sums[COLUMNS / 2] = {};
    multiply_task<COLUMNS>(sums, weights, tokens, task, rows);
    const Work work = task.work;
    if constexpr (SPLITS_K) finish_split_tile(args, work, epilogue, sums);
    else finish_tile(args, work, epilogue, sums);
  });
  if constexpr (CLUSTER > 1) outlive_cluster();
}
