// The shared memory of the wgmma kernel, and the rings through which its warps hand stages on.
//
//   | stages of codes, of tokens, of scales | each team's sums | tables | tasks | barriers |
//
// Rows of codes and of tokens are 128 bytes, swizzled: the 16-byte chunk c of row r lies at
// c ^ (r % 8). Such a row of codes is a stage along K, and one of tokens is a step. A token stage
// is one step, or all four where a few tokens are permuted.
#pragma once
#include "epilogue.cuh"
#include "hopper.cuh"
#include "scheduler.cuh"

struct Launch {
  TensorMap codes, tokens;
  Arguments args;
};

// A team is the warpgroups that share a tile. Two teams take turns, in the ping-pong schedule.
constexpr int TEAM_WARPS = TEAM_THREADS / 32, MATH_THREADS = TEAMS * TEAM_THREADS;
constexpr int SUMS = COLUMNS * CHANNELS / TEAM_THREADS;  // for each thread
constexpr bool SPLITS_K = SPLIT > 1;
constexpr int TOKEN_ITEM = ROUTE == Route::decoded ? 2 : 1;  // bytes
constexpr int STAGE_K = 1024 / B.element.bits, STEP_K = 128 / TOKEN_ITEM, STEPS = STAGE_K / STEP_K;
constexpr int PERMUTE_THREADS = 64, GATHER_THREADS = PERMUTES ? 32 : 96;

// Scale rows that are not aligned to a word are copied with the word before, and read at a skew.
constexpr int STAGE_SCALES = FOLDS_SCALES ? STAGE_K / BLOCK : 0;
constexpr bool SKEWED = FOLDS_SCALES && SCALE_ALIGNMENT < 4;
constexpr int SCALE_PITCH = STAGE_SCALES + (SKEWED ? 4 : 0);

constexpr int CODE_BYTES = CHANNELS * 128, SCALE_BYTES = CHANNELS * SCALE_PITCH;
constexpr int STEP_BYTES = COLUMNS * 128, TOKEN_BYTES = TOKEN_STEPS * STEP_BYTES;
constexpr int TOKENS_AT = WEIGHT_STAGES * CODE_BYTES;
constexpr int SCALES_AT = TOKENS_AT + TOKEN_STAGES * TOKEN_BYTES;
constexpr int RINGS_END = SCALES_AT + WEIGHT_STAGES * SCALE_BYTES;

// Sums pass through a small buffer in chunks, while the rings already fill for the next tile.
// With K split there is no next tile, so all the sums take the rings' place at once.
constexpr int SUMS_AT = SPLITS_K ? 0 : RINGS_END, SUM_BYTES = CHUNK * (CHANNELS + 8) * 4;

// A block's share of a tile: weight stages [first, last), and the instruction's width, which is
// zero once there are no more tiles.
struct Task {
  Work work;
  int first, last, width;

  DEVICE int stages() const { return uniform(last - first); }
};

// An instruction is NARROWEST to COLUMNS wide, in steps of WIDTH_STEP.
DEVICE int width_for(int columns) {
  return NARROWEST + ceil_div(max(columns - NARROWEST, 0), WIDTH_STEP) * WIDTH_STEP;
}

constexpr int TASK_STAGES = 4;
constexpr int BARRIERS_AT = SHARED_BYTES - 24 * (WEIGHT_STAGES + TOKEN_STAGES + TASK_STAGES);
constexpr int TASKS_AT = BARRIERS_AT - TASK_STAGES * sizeof(Task);
constexpr int TABLES = 20, TABLES_AT = TASKS_AT - TABLES * 8;  // see wgmma_rebased.cuh
static_assert(RINGS_END <= TABLES_AT && SUMS_AT + TEAMS * SUM_BYTES <= TABLES_AT);
static_assert(!SPLITS_K || (CHUNK == COLUMNS && TEAMS == 1));
static_assert(MULTICAST == 1 || !(SPLITS_K || GATHERS || PERMUTES));
static_assert(!PREPERMUTED || !(GATHERS || PERMUTES));

extern __shared__ __align__(1024) u8 shared[];

DEVICE u32 shared_address(int offset) { return __cvta_generic_to_shared(shared) + offset; }

// The top bits of an address name the block within its cluster.
DEVICE u32 wgmma_place(int offset) { return shared_address(0) % (1 << 18) / 16 + offset / 16; }

// Each role keeps its own place in a ring. A stage goes from empty to full and back. In between,
// tokens are done once they are permuted, and a task once its team has left the other rings.
template <int FIRST_BARRIER, int STAGES>
struct Ring {
  int stage = 0, phase = 0;

  // With how many arrivals end each state. A ring whose stages are never done has no such barrier.
  // Each thread answers for its own reads; one lane of a warp, for those of wgmma.
  DEVICE static void init(u32 fillers, u32 emptiers, u32 doers = 0) {
    FOR_UNROLLED (int stage = 0; stage < STAGES; ++stage) {
      const Ring ring{stage};
      init_barrier(ring.full(), fillers), init_barrier(ring.empty(), emptiers);
      if (doers) init_barrier(ring.done(), doers);
    }
  }

  DEVICE u32 full() const { return shared_address(BARRIERS_AT + 24 * (FIRST_BARRIER + stage)); }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 done() const { return full() + 16; }
  DEVICE void wait_until_empty() const { wait(empty(), phase ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  DEVICE void skip(u32 count) {
    phase ^= (stage + count) / STAGES % 2, stage = (stage + count) % STAGES;
  }
  DEVICE Ring previous() const {
    return stage ? Ring{stage - 1, phase} : Ring{STAGES - 1, phase ^ 1};
  }
};
using WeightRing = Ring<0, WEIGHT_STAGES>;
// Where a stage is one step, both loaders fill it, behind one set of barriers.
constexpr bool ONE_RING = ROUTE == Route::stored;
static_assert(!ONE_RING || WEIGHT_STAGES == TOKEN_STAGES);
using TokenRing = Ring<ONE_RING ? 0 : WEIGHT_STAGES, TOKEN_STAGES>;
using TaskRing = Ring<WEIGHT_STAGES + TOKEN_STAGES, TASK_STAGES>;

DEVICE void init_barriers(int warp) {
  constexpr int PERMUTERS = PERMUTES ? PERMUTE_THREADS : 0;
  constexpr int TOKEN_LOADERS = GATHERS ? GATHER_THREADS : 1;
  if (!is_elected()) return;
  // The codes arrive, and each lane's scales.
  if (warp == 0 && !ONE_RING) WeightRing::init(FOLDS_SCALES ? 1 + 32 : 1, TEAM_THREADS);
  if (warp == 1) TokenRing::init(TOKEN_LOADERS + ONE_RING, TEAM_WARPS * MULTICAST, PERMUTERS);
  if (warp == 2)
    TaskRing::init(1, MATH_THREADS + 32 * ceil_div(TOKEN_LOADERS, 32) + PERMUTERS, TEAM_WARPS);
  publish_barriers();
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
      task.width = width_for(task.work.live * PLANES);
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
    if (!uniform(task.width)) return;
    visit(task, ring);
    if constexpr (SPLITS_K) return;
    __syncwarp();  // without it, the widest FP8 tile spills
    arrive(ring.empty());
  }
}

DEVICE const u8* scale_source(const Arguments& args, const Work& work, int channel) {
  return scale_row(B.swizzled, args.b.scales, work.group,
                   min(weight_row(args, work, channel), args.n - 1));
}

DEVICE int skew_of(const u8* scales) { return SKEWED ? u64(scales) % 4 : 0; }

DEVICE int team() { return TEAMS > 1 ? uniform(threadIdx.x / TEAM_THREADS) : 0; }
DEVICE u32 team_thread() { return TEAMS > 1 ? threadIdx.x % TEAM_THREADS : threadIdx.x; }

// Of the 64-row side of its team's instructions, a math thread has two rows, eight apart.
DEVICE int own_row(int lower) { return team_thread() / 32 * 16 + threadIdx.x % 32 / 4 + 8 * lower; }

// Where a math thread is in both rings.
struct Rings {
  WeightRing weights;
  TokenRing tokens;

  DEVICE void wait_for_tokens() const {
    wait(PERMUTES ? tokens.done() : tokens.full(), tokens.phase);
    if constexpr (GATHERS && !PERMUTES) fence_for_async_reads();
  }
  DEVICE u32 token_place() const {
    return wgmma_place(TOKENS_AT) + tokens.stage * (TOKEN_BYTES / 16);
  }
  DEVICE void release_weights() const { arrive(weights.empty()); }
};

// Under multicast, every block that writes a stage must hear that it is free.
DEVICE void release_tokens(u32 barrier) {
  const int lane = threadIdx.x % 32;
  if (lane >= MULTICAST) return;
  if constexpr (MULTICAST > 1) arrive_in_block(barrier, lane);
  else arrive(barrier);
}
