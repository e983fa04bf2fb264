// Which tiles a block of multistage.cu works on, and on which part of K.
//
// Without stream-K, a block has one whole tile. With it, the blocks first take whole tiles in turn.
// The K blocks of the tiles that remain are then laid end to end, and cut into equal "shares":
//
//   | tile 0             | tile 1             | tile 2             |
//   | block 0      | block 1       | block 2       | block 3       |
//
// The block that has the end of a tile "owns" it, and runs its epilogue. The others leave their
// accumulators in a slot in global memory, and the owner adds those in a fixed order.
//
// A block goes through its share backwards. So it fills its slot first and adds others' last, by
// when they are usually ready. It waits only for earlier blocks of the grid, which have started.
#pragma once
#include "multistage_shared_memory.cuh"
#include "scheduler.cuh"
#include "stream_k_slot.cuh"

// multistage.py fills it in.
struct Shares {
  u8* slots;  // one for each block
  int whole_tiles;
  int k_blocks;       // in each share,
  int longer_shares;  // but the first so many have one more

  DEVICE int start_of(int block) const { return block * k_blocks + min(block, longer_shares); }
};

struct Task {
  WorkTile tile;
  int k_begin, k_end;
};

class Tasks {
 public:
  DEVICE Tasks(const Arguments& args, const Shares& shares)
      : args(args), shares(shares), end(shares.start_of(blockIdx.x + 1)) {}

  // Both return false if there is no such task. All threads call them together.
  DEVICE bool find_first(Task& task) {
    task.k_begin = 0, task.k_end = args.k;
    if constexpr (!MULTISTAGE.stream_k)
      return find_only_tile<MULTISTAGE.dependent_launch>(args, task.tile);
    if constexpr (MULTISTAGE.dependent_launch) wait_for_previous_kernel();
    return find_next(task);
  }

  DEVICE bool find_next(Task& task) {
    if constexpr (!MULTISTAGE.stream_k) return false;
    int index = whole_tile;
    task.k_begin = 0, task.k_end = args.k;
    if (index < shares.whole_tiles) {
      whole_tile += gridDim.x;
    } else {
      const int start = shares.start_of(blockIdx.x);
      if (end <= start) return false;
      const int per_tile = ceil_div(args.k, BLOCK_K), shared_tile = (end - 1) / per_tile;
      const int tile_start = shared_tile * per_tile;
      task.k_begin = max(start - tile_start, 0) * BLOCK_K;
      task.k_end = min((end - tile_start) * BLOCK_K, args.k);
      index = shares.whole_tiles + shared_tile, end = tile_start;
    }
    return Scheduler().find(args, index, 0, task.tile);
  }

  DEVICE bool owns(const Task& task) const { return !MULTISTAGE.stream_k || task.k_end == args.k; }

  DEVICE void fill_slot(const Accumulators& acc) const {
    slot_of(blockIdx.x).fill((const Flat&)acc);
  }

  // For the owner of the task that was found last.
  DEVICE void add_slots(Accumulators& acc, const Task& task) const {
    if constexpr (MULTISTAGE.stream_k) {
      if (!task.k_begin) return;
      FOR_ROLLED (int block = blockIdx.x; shares.start_of(block) > end;)
        slot_of(--block).add_to((Flat&)acc);
    }
  }

 private:
  using Flat = float[sizeof(Accumulators) / sizeof(float)];
  static_assert(!MULTISTAGE.stream_k || (PROBLEM.layout == Layout::dense && WARPS_K == 1));

  const Arguments& args;
  const Shares& shares;
  int whole_tile = blockIdx.x;  // the next one
  int end;                      // of what is left of the share; the start of the last task's tile

  DEVICE Slot<THREADS, sizeof(Flat) / sizeof(float)> slot_of(int block) const {
    return {shares.slots, block, 0};
  }
};
