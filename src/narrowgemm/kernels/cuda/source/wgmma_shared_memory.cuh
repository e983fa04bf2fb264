// What the wgmma kernel keeps in shared memory. SHARED says where; this file checks that it fits.
//
//   | codes | tokens | scales | accumulators | (spare) | tables | tasks | barriers |
//
// Codes and tokens are in rows of 128 bytes, under the 128-byte swizzle that TMA writes and wgmma
// reads: the 16-byte chunk c of row r lies at chunk c ^ (r % 8).
//
// A row of codes covers a "K block", of BLOCK_K. A row of tokens covers a "K step", of STEP_K,
// which is four wgmma. For FP4 weights and 16-bit tokens:
//
//   a weight stage   | 256 codes                                         |  x BLOCK_N rows
//   K steps          | 64 values  | 64 values  | 64 values  | 64 values  |  x BLOCK_M rows
//
// A token stage holds one K step, or all four where that many are permuted together.
//
// A K block of FP6 is 128 codes, and fills 96 bytes. TMA still loads whole rows of 128, so each
// ends in codes of the next K block, which go unread.
#pragma once
#include "epilogue.cuh"
#include "fp4_to_e4m3.cuh"
#include "ptx.cuh"

constexpr int TOKEN_VALUE_BYTES = MATH.mma_type == Type::narrow ? 1 : 2;
constexpr int BLOCK_K = FP4_WEIGHTS ? 256 : 128, STEP_K = 128 / TOKEN_VALUE_BYTES;
constexpr int K_BLOCK_BYTES = BLOCK_K * B.element.bits / 8;  // of a row of codes
constexpr int STEPS = BLOCK_K / STEP_K;                      // in a K block
constexpr int STEP_BYTES = BLOCK_M * 128;
constexpr bool SPLITS_K = WGMMA.split_k > 1;

// Whether each row of a weight stage comes with one block scale in fp32, bf16 or fp16. The stage
// holds the aligned word in which it lies. The stored main loop reads its scales itself.
constexpr bool WIDE_SCALES =
    B.scaling == Scaling::per_k_block && MATH.main_loop == MainLoop::dequantized;
static_assert(!WIDE_SCALES || SCALE_BLOCK_K == BLOCK_K);
// Bytes of block scales in a row of a weight stage.
constexpr int ROW_SCALES = FOLDS_SCALES ? BLOCK_K / SCALE_BLOCK_K : WIDE_SCALES ? 4 : 0;
// cp.async moves aligned words. A row of scales that is not aligned to 4 bytes is copied from the
// word in which it starts, with one word more, and is read at that "skew" of 0 to 3 bytes.
constexpr bool SKEWED_SCALES = FOLDS_SCALES && PROBLEM.scale_alignment < 4;
constexpr int SCALE_PITCH = ROW_SCALES + (SKEWED_SCALES ? 4 : 0);

// A block's share of one tile.
struct Task {
  WorkTile tile;
  int k_block_begin, k_block_end;
  int width;  // 0 says that there are no more tasks
  int slot;   // under stream-K, where its accumulators go or the first to add comes from; else -1

  DEVICE int k_blocks() const { return warp_uniform(k_block_end - k_block_begin); }
};

// One for each stage of each pipeline. wgmma_pipeline.cuh explains them.
struct StageBarriers {
  u64 full, empty, processed;
};

extern __shared__ __align__(1024) u8 shared[];

DEVICE uint2* fp4_tables() { return (uint2*)(shared + SHARED.tables.offset); }

// The offset of an item from the start of `shared`.
DEVICE int offset_of(Region region, int item) { return region.offset + item * region.stride; }

// An offset as the address that PTX instructions take.
DEVICE u32 shared_address(int offset) { return __cvta_generic_to_shared(shared) + offset; }

// An offset as the `start` of a wgmma descriptor. That must not hold the top bits of an address,
// which name the block within its cluster.
DEVICE u32 descriptor_start(int offset) { return shared_address(0) % (1 << 18) / 16 + offset / 16; }

__host__ __device__ constexpr bool is_before(Region region, int offset) {
  return region.offset + region.count * region.stride <= offset;
}

// Each item is as large as what is stored in it,
static_assert(SHARED.codes.stride == BLOCK_N * 128);
static_assert(SHARED.tokens.stride == WGMMA.steps_per_token_stage * STEP_BYTES);
static_assert(SHARED.scales.stride == BLOCK_N * SCALE_PITCH);
static_assert(SHARED.scales.count == SHARED.codes.count);
static_assert(SHARED.accumulators.stride >= WGMMA.epilogue_m * ACCUMULATOR_PITCH * sizeof(float));
static_assert(SHARED.accumulators.count == WGMMA.consumers);
static_assert(SHARED.tables.stride == sizeof(uint2) && SHARED.tables.count == FP4_TABLES);
static_assert(SHARED.tasks.stride == sizeof(Task));
static_assert(SHARED.barriers.stride == sizeof(StageBarriers));
static_assert(SHARED.barriers.count ==
              SHARED.codes.count + SHARED.tokens.count + SHARED.tasks.count);
// is aligned for the swizzle, or for its widest access,
static_assert(SHARED.codes.offset % 1024 == 0 && SHARED.tokens.offset % 1024 == 0);
static_assert(SHARED.scales.offset % 16 == 0 && SHARED.accumulators.offset % 16 == 0);
static_assert(SHARED.tables.offset % 8 == 0 && SHARED.barriers.offset % 8 == 0);
// and overlaps no other. The exception is split-K: a block then has only one tile, so all of its
// accumulators can overwrite the stages.
static_assert(is_before(SHARED.codes, SHARED.tokens.offset));
static_assert(is_before(SHARED.tokens, SHARED.scales.offset));
static_assert(is_before(SHARED.scales, (SPLITS_K ? SHARED.tables : SHARED.accumulators).offset));
static_assert(is_before(SHARED.accumulators, SHARED.tables.offset));
static_assert(is_before(SHARED.tables, SHARED.tasks.offset));
static_assert(is_before(SHARED.tasks, SHARED.barriers.offset));
static_assert(is_before(SHARED.barriers, SHARED.bytes));
