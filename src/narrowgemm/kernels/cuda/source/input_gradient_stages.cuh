// The arguments of input_gradient.cu, and its pipeline in shared memory:
//
//   | codes, dy | codes, dy | ... | scales | scales | ... | barriers |
//
// Codes and dy are in rows of 128 bytes, under the swizzle that TMA writes: the 16-byte chunk c of
// row r lies at chunk c ^ (r % 8).
#pragma once
#include "dequantize.cuh"
#include "wgmma_stream_k.cuh"

// The kernel's parameter. input_gradient.py packs it.
struct InputGradientArguments {
  TensorMap code_map, dy_map;
  const u8* scales;
  const float* global_scale;
  u16* dx;               // contiguous
  i64 scale_row_stride;  // in bytes
  StreamK stream_k;
  int m, n, k;
};

// A block's share of the tile of dx whose corner is at `row` and `column`. The other fields have
// the names that `StreamK` knows, though the sum runs over N. They count blocks of BLOCK_TERMS.
struct Task {
  int row, column;
  int k_block_begin, k_block_end, slot;
};

constexpr int SPLIT = INPUT_GRADIENT.split, STAGES = INPUT_GRADIENT.stages;
constexpr int CONSUMER_THREADS = 256, SUBTILES = 2;
constexpr int TILE_ROWS = INPUT_GRADIENT.rows, TILE_COLUMNS = INPUT_GRADIENT.columns;
constexpr bool STACKED = TILE_COLUMNS == 128;
static_assert(STACKED || FP4_WEIGHTS, "FP8 takes too long to decode for each subtile");
constexpr int WIDTH = STACKED ? TILE_ROWS / SUBTILES : TILE_ROWS;  // the tokens of a subtile
// A trip of the main loop takes two stages: in FP8, the rows of weights that share a scale.
constexpr int STAGE_TERMS = 64, BLOCK_TERMS = 128;

using Accumulators = float[SUBTILES * WIDTH / 2];
// What a thread's sums must still be multiplied by, for each subtile and each of its two columns.
using Factors = float[SUBTILES][2];

// The first of a consumer thread's two columns in subtile 0. ldmatrix reads 16 bytes of each row,
// of which each quad of lanes gets two. In FP4 those serve two subtiles, or if stacked, two warps.
DEVICE int thread_column() {
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
  const int group = STACKED ? warp : SUBTILES * warp;  // of 16 columns
  return FP4_WEIGHTS ? group / 2 * 32 + 4 * quad + group % 2 * 2 : group * 16 + 2 * quad;
}

// One TMA load takes 128 bytes of each row of codes. A stacked FP4 tile reads only the first half.
constexpr int CODES_PER_BYTE = 8 / B.element.bits;
constexpr int CODE_BYTES = STAGE_TERMS * 128, DY_BYTES = TILE_ROWS * 128;
// Producer warps decode the scales, into 128 bytes for each block of the tile's columns.
constexpr int SCALE_BLOCKS = TILE_COLUMNS / SCALE_BLOCK_K, SCALE_WARPS = 3;

constexpr int SCALE_OFFSET = STAGES * (CODE_BYTES + DY_BYTES);
constexpr int BARRIER_OFFSET = SCALE_OFFSET + STAGES * SCALE_BLOCKS * 128;
static_assert(BARRIER_OFFSET + STAGES * 16 <= INPUT_GRADIENT.shared_bytes);
static_assert(STAGES >= SCALE_WARPS, "or a warp could mistake an earlier lap for its own");

extern __shared__ __align__(1024) u8 shared[];

DEVICE u32 shared_address(int offset) { return __cvta_generic_to_shared(shared) + offset; }

// One thread's position in the ring of stages. `phase` is the parity of the laps made so far.
struct Ring {
  int stage = 0, phase = 0;

  // A stage is filled by TMA, and by a warp's scales. Every consumer thread reads it.
  DEVICE static void init() {
    FOR_UNROLLED (int stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(Ring{stage}.full(), 1 + 32);
      mbarrier_init(Ring{stage}.empty(), CONSUMER_THREADS);
    }
    fence_mbarrier_init();
  }

  DEVICE u32 codes() const { return shared_address(stage * (CODE_BYTES + DY_BYTES)); }
  DEVICE u32 dy() const { return codes() + CODE_BYTES; }
  DEVICE u32* scales(int block) const {
    return (u32*)(shared + SCALE_OFFSET + (stage * SCALE_BLOCKS + block) * 128);
  }
  DEVICE u32 full() const { return shared_address(BARRIER_OFFSET + stage * 16); }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE void wait_until_full() const { mbarrier_wait(full(), phase); }
  // On the first lap this returns at once, since a new mbarrier counts parity 1 as complete.
  DEVICE void wait_until_empty() const { mbarrier_wait(empty(), phase ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};
