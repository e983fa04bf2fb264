// What a stage of multistage.cu holds, and where.
//
// A "K step" is 128 bytes of each token, and four mma.sync for each 16 weights by 8 tokens. A stage
// holds one "K block" of the tile, which is a whole number of steps for each warp along K.
#pragma once
#include "chunks.cuh"
#include "fp4_to_e4m3.cuh"

extern __shared__ __align__(128) u8 shared[];

DEVICE u32 shared_address(u32 offset) { return __cvta_generic_to_shared(shared) + offset; }

constexpr int BLOCK_K = MULTISTAGE.block_k, STAGES = MULTISTAGE.stages;
constexpr int WARPS_M = MULTISTAGE.warps_m, WARPS_N = MULTISTAGE.warps_n,
              WARPS_K = MULTISTAGE.warps_k;
constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;

constexpr int TOKEN_BITS = MATH.main_loop == MainLoop::dequantized ? 16 : 8;
constexpr int STEP_K = 128 * 8 / TOKEN_BITS, STEPS = BLOCK_K / STEP_K;
static_assert(STAGES >= 2 && BLOCK_K % 128 == 0 && STEPS % WARPS_K == 0);
static_assert(BLOCK_N % (16 * WARPS_N) == 0 && TILE.m_granularity % (8 * WARPS_M) == 0);

// Rows of values of BITS bits. A stage has all the rows of its first K step, then all those of the
// second, and so on, so that a warp reads adjacent addresses.
template <int BITS_, int ROWS_, Region REGION>
struct StagedRows {
  static constexpr int BITS = BITS_, ROWS = ROWS_, ROW_BYTES = STEP_K * BITS / 8;  // in a K step
  static_assert(REGION.count == STEPS && REGION.stride >= ROWS * ROW_BYTES);
  static_assert(REGION.offset % 128 == 0 && REGION.stride % (ROW_BYTES == 128 ? 128 : 16) == 0);

  // From the stage's start. Rows of 128 bytes would all begin in one bank, so they are swizzled.
  DEVICE static u32 offset(u32 step, u32 row, u32 byte) {
    return REGION.offset + step * REGION.stride + row * ROW_BYTES +
           (ROW_BYTES == 128 ? byte ^ row % 8 * 16 : byte);
  }
  // To the same byte, so many steps and rows on. Under the swizzle, rows come in eights.
  DEVICE static int distance(int steps, int rows) {
    return steps * REGION.stride + rows * ROW_BYTES;
  }
};
using StagedTokens = StagedRows<TOKEN_BITS, BLOCK_M, MULTISTAGE.tokens>;
using StagedCodes = StagedRows<B.element.bits, BLOCK_N, MULTISTAGE.codes>;

// A row's scales are staged as they are stored if they take one byte. "Wide" ones, for each 128 of
// K, are staged as floats, with the global scale multiplied in.
constexpr bool WIDE_WEIGHT_SCALES = B.scaling == Scaling::per_k_block;
constexpr bool WIDE_TOKEN_SCALES = MATH.main_loop == MainLoop::stored && A.data == Type::narrow;
constexpr int WIDE_SCALE_K = 128, WIDE_SCALES = BLOCK_K / WIDE_SCALE_K;
constexpr int WEIGHT_SCALE_BYTES =
    FOLDS_SCALES ? BLOCK_K / SCALE_BLOCK_K : 4 * WIDE_SCALES * WIDE_WEIGHT_SCALES;

DEVICE u32 scale_offset(Region scales, u32 row, u32 byte) {
  return scales.offset + row * scales.stride + byte;
}

__host__ __device__ constexpr int end_of(Region region) {
  return region.offset + region.count * region.stride;
}
static_assert(MULTISTAGE.weight_scales.count == BLOCK_N &&
              MULTISTAGE.weight_scales.stride == WEIGHT_SCALE_BYTES);
static_assert(MULTISTAGE.token_scales.count == BLOCK_M &&
              MULTISTAGE.token_scales.stride == 4 * WIDE_SCALES * WIDE_TOKEN_SCALES);
static_assert(end_of(MULTISTAGE.tokens) <= MULTISTAGE.codes.offset &&
              end_of(MULTISTAGE.codes) <= MULTISTAGE.weight_scales.offset &&
              end_of(MULTISTAGE.weight_scales) <= MULTISTAGE.token_scales.offset &&
              end_of(MULTISTAGE.token_scales) <= MULTISTAGE.stage_bytes);
static_assert(MULTISTAGE.stage_bytes % 128 == 0);

// The tables of fp4_to_e4m3.cuh follow the stages.
constexpr bool HAS_TABLES = INTERLEAVED_TOKENS && FP4_WEIGHTS;
static_assert(STAGES * MULTISTAGE.stage_bytes + HAS_TABLES * FP4_TABLES * sizeof(uint2) <=
              MULTISTAGE.shared_bytes);
DEVICE uint2* fp4_tables() { return (uint2*)(shared + STAGES * MULTISTAGE.stage_bytes); }

// After the main loop, the accumulators of each warp along K take the stages' place.
using PartialSums = float[WARPS_K][BLOCK_M][ACCUMULATOR_PITCH];
static_assert(sizeof(PartialSums) <= MULTISTAGE.shared_bytes);

// Below, `stage` is always a stage's offset in `shared`.
DEVICE u32 next_stage(u32 stage) {
  return stage == (STAGES - 1) * MULTISTAGE.stage_bytes ? 0 : stage + MULTISTAGE.stage_bytes;
}
