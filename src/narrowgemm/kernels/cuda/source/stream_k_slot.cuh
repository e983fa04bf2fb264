// Under stream-K, a block hands its accumulators to a tile's owner in a "slot" in global memory.
//
// A slot is a flag for each warp that multiplies, and then the accumulators, in the order of the
// registers. So a warp deals only with the same warp of another block.
//
// Slots are not initialised, which would take a launch. Instead a flag says "ready" by a value that
// memory holds for no other reason, and its reader clears it for whoever uses the memory next.
#pragma once
#include "config.cuh"
#include "ptx.cuh"

template <int THREADS, int ACCUMULATORS = BLOCK_M * BLOCK_N / THREADS>
class Slot {
 public:
  DEVICE Slot(u8* slots, int index, int rank) {
    // The thread's offsets are added before the base, or they would be hoisted out of the loop over
    // tasks, into registers that the main loop needs.
    const u32 start = (index * TILE.multicast + rank) * BYTES;
    flag = (u64*)(slots + (start + threadIdx.x / 32 * 8));
    values = (float4*)(slots + (start + FLAG_BYTES + threadIdx.x * 16));
  }

  DEVICE void fill(const float (&acc)[ACCUMULATORS]) const {
    FOR_UNROLLED (int i = 0; i < ACCUMULATORS; i += 4)
      values[i / 4 * THREADS] = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    // __syncwarp would do, but ptxas then treats the whole consumer as divergent, and slows its
    // loop.
    named_barrier_sync<THREADS>(1);
    if (threadIdx.x % 32 == 0) store_release(flag, READY);
  }

  DEVICE void add_to(float (&acc)[ACCUMULATORS]) const {
    while (__ballot_sync(WHOLE_WARP, load_acquire(flag) != READY));
    FOR_UNROLLED (int i = 0; i < ACCUMULATORS; i += 4) {
      const float4 four = values[i / 4 * THREADS];
      acc[i] += four.x, acc[i + 1] += four.y, acc[i + 2] += four.z, acc[i + 3] += four.w;
    }
    if (threadIdx.x % 32 == 0) *flag = 0;
  }

 private:
  static constexpr int FLAG_BYTES = 128, BYTES = FLAG_BYTES + 4 * ACCUMULATORS * THREADS;
  static constexpr u64 READY = 0x7FA9D35BFF96C1E7;  // as floats, NaNs that no arithmetic gives
  u64* flag;
  float4* values;
};
