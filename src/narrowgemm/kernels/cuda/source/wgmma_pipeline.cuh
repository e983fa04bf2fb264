// The shared memory of the wgmma kernel, and the rings through which its warps hand stages on.
//
//   | stages of codes | stages of tokens | stages of scales | sums | tasks | barriers |
//
// A weight stage is 256 of K, in four steps of 64. A token stage is one step, or all four when it
// is permuted. Rows of codes and of tokens are 128 bytes, swizzled: the 16-byte chunk c of row r
// lies at c ^ (r % 8).
#pragma once
#include "epilogue.cuh"
#include "hopper.cuh"
#include "scheduler.cuh"

struct Launch {
  TensorMap codes, tokens;
  Arguments args;
};

constexpr int MATH_THREADS = 2 * CHANNELS;  // a warpgroup for every 64 channels
constexpr bool SPLITS_K = SPLIT > 1;
// A tile's instruction is NARROWEST to COLUMNS wide, in steps of WIDTH_STEP.
constexpr int NARROWEST = WIDTH_STEP < COLUMNS ? COLUMNS / 2 : COLUMNS;
constexpr int STAGE_K = 256, STEP_K = 64;
constexpr int TOKEN_STEPS = PERMUTED ? 4 : 1;
constexpr int PERMUTE_THREADS = 64, GATHER_THREADS = PERMUTED ? 32 : 64;

// Scale rows that are not aligned to a word are copied with the word before, and read at a skew.
constexpr int STAGE_SCALES = STAGE_K / BLOCK;
constexpr bool SKEWED = SCALE_ALIGNMENT < 4;
constexpr int SCALE_PITCH = STAGE_SCALES + (SKEWED ? 4 : 0);

constexpr int CODE_BYTES = CHANNELS * 128, SCALE_BYTES = CHANNELS * SCALE_PITCH;
constexpr int STEP_BYTES = COLUMNS * 128, TOKEN_BYTES = TOKEN_STEPS * STEP_BYTES;
constexpr int TOKENS_AT = WEIGHT_STAGES * CODE_BYTES;
constexpr int SCALES_AT = TOKENS_AT + TOKEN_STAGES * TOKEN_BYTES;
constexpr int RINGS_END = SCALES_AT + WEIGHT_STAGES * SCALE_BYTES;

// Sums pass through a small buffer in chunks, while the rings already fill for the next tile.
// With K split there is no next tile, so all the sums take the rings' place at once.
constexpr int CHUNK = SPLITS_K || COLUMNS < 32 ? COLUMNS : 32;
constexpr int SUMS_AT = SPLITS_K ? 0 : RINGS_END;

// A block's share of a tile: weight stages [first, last), and the instruction's width, which is
// zero once there are no more tiles.
struct Task {
  Work work;
  int first, last, width;
};

constexpr int TASK_STAGES = 4;
constexpr int BARRIERS_AT = SHARED_BYTES - 24 * (WEIGHT_STAGES + TOKEN_STAGES + TASK_STAGES);
constexpr int TASKS_AT = BARRIERS_AT - TASK_STAGES * sizeof(Task);
static_assert(RINGS_END <= TASKS_AT && SUMS_AT + CHUNK * SUM_PITCH * 4 <= TASKS_AT);
static_assert(MULTICAST == 1 || !(SPLITS_K || GATHERS || PERMUTED));

extern __shared__ __align__(1024) u8 shared[];

DEVICE u32 shared_address(int offset) { return __cvta_generic_to_shared(shared) + offset; }

// Each role keeps its own place in a ring. A stage goes from empty to full, to permuted if it
// holds tokens that are, and back to empty.
template <int FIRST_BARRIER, int STAGES>
struct Ring {
  int stage = 0, phase = 0;

  DEVICE u32 full() const { return shared_address(BARRIERS_AT + 24 * (FIRST_BARRIER + stage)); }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 permuted() const { return full() + 16; }
  DEVICE void wait_until_empty() const { wait(empty(), phase ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};
using WeightRing = Ring<0, WEIGHT_STAGES>;
using TokenRing = Ring<WEIGHT_STAGES, TOKEN_STAGES>;
using TaskRing = Ring<WEIGHT_STAGES + TOKEN_STAGES, TASK_STAGES>;

DEVICE void init_barriers() {
  constexpr int MATH_WARPS = MATH_THREADS / 32;
  if (threadIdx.x < WEIGHT_STAGES) {
    const WeightRing ring{int(threadIdx.x)};
    init_barrier(ring.full(), 1 + 32);  // the copy engine's codes, and each lane's scales
    init_barrier(ring.empty(), MATH_WARPS);
  } else if (threadIdx.x >= 32 && threadIdx.x < 32 + TOKEN_STAGES) {
    const TokenRing ring{int(threadIdx.x) - 32};
    init_barrier(ring.full(), GATHERS ? GATHER_THREADS : 1);
    init_barrier(ring.empty(), MATH_WARPS * MULTICAST);
    init_barrier(ring.permuted(), PERMUTE_THREADS);
  } else if (threadIdx.x >= 64 && threadIdx.x < 64 + TASK_STAGES) {
    const TaskRing ring{int(threadIdx.x) - 64};
    init_barrier(ring.full(), 1);
    init_barrier(ring.empty(), MATH_WARPS + (GATHERS ? GATHER_THREADS / 32 : 1) +
                                   (PERMUTED ? PERMUTE_THREADS / 32 : 0));
  }
}

// A cluster's blocks either split K, or share tokens by multicast.
constexpr int CLUSTER = SPLIT * MULTICAST;

DEVICE int cluster_rank() {
  int rank = 0;
  if constexpr (CLUSTER > 1) asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// One warp finds this block's tiles, posts each for the other roles, and calls `visit(task)`.
template <class Visit>
DEVICE void post_each_task(const Arguments& args, Visit visit) {
  const int rank = cluster_rank(), stages = ceil_div(args.k, STAGE_K);
  Scheduler scheduler;
  TaskRing ring;
  FOR_ROLLED (int tile = blockIdx.x / CLUSTER;; tile += gridDim.x / CLUSTER, ring.advance()) {
    Task task{{}, 0, stages, 0};
    if (scheduler.find(args, tile, SPLITS_K ? 0 : rank, task.work)) {
      if constexpr (SPLITS_K)
        task.first = stages * rank / CLUSTER, task.last = stages * (rank + 1) / CLUSTER;
      if (!task.work.live) task.last = task.first;
      task.width = max(NARROWEST, ceil_div(task.work.live * PLANES, WIDTH_STEP) * WIDTH_STEP);
    }
    ring.wait_until_empty();
    if (threadIdx.x % 32 == 0) {
      ((Task*)(shared + TASKS_AT))[ring.stage] = task;
      arrive(ring.full());
    }
    if (!task.width) return;
    visit(task);
    if constexpr (SPLITS_K) return;
  }
}

// The task stays in shared memory throughout `visit`, so a role need not keep it in registers.
template <class Visit>
DEVICE void for_each_task(Visit visit) {
  FOR_ROLLED (TaskRing ring;; ring.advance()) {
    wait(ring.full(), ring.phase);
    const Task& task = ((const Task*)(shared + TASKS_AT))[ring.stage];
    if (!task.width) return;
    visit(task);
    if constexpr (SPLITS_K) return;
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.empty());
  }
}

DEVICE const u8* scale_source(const Arguments& args, const Work& work, int channel) {
  return scale_row<SWIZZLED>(args.scales, work.group,
                             min(weight_row(args, work, channel), args.n - 1));
}

DEVICE int skew_of(const u8* scales) { return SKEWED ? u64(scales) % 4 : 0; }

// A math thread feeds two channels, eight apart.
DEVICE int own_channel(int lower) {
  return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * lower;
}
