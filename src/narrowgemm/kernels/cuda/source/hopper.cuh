// Hopper's instructions, one to a function. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "types.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True in one lane. Under any other condition, the assembler wraps each copy in a loop over lanes.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void wait(u32 barrier, u32 phase) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
      "@!p bra again;}" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same offset in another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}

DEVICE float4 load_from_block(u32 address, u32 rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(in_block(address, rank)));
  return v;
}

// Threads that have exited count as arrived. Unless it is `aligned`, the assembler takes the warp
// for divergent throughout, and keeps its rings out of uniform registers.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// Also shows the cluster what this block wrote to its own shared memory.
DEVICE void sync_cluster() {
#if __CUDACC_VER_MAJOR__ >= 13
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");  // which waits for global memory too
#endif
  meet_cluster();
}

// Keeps a block's shared memory alive until the cluster is done with it. A load whose value was
// never used may still be on its way there, so the fence waits for it.
DEVICE void outlive_cluster() {
  asm volatile("fence.acq_rel.cta;" ::: "memory");
  meet_cluster();
}

template <int THREADS>
DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// Likewise, and tells each thread whether any said yes.
template <int THREADS>
DEVICE bool sync_and_vote(int barrier, bool yes) {
  u32 any = yes;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
      : "+r"(any)
      : "r"(barrier), "n"(THREADS)
      : "memory");
  return any;
}

// Four 8 x 8 matrices of 16 bits, as tensor cores hold them. Lane i gives the address of row i % 8
// of matrix i / 8.
template <bool TRANSPOSED>
DEVICE void store_matrices(u32 to, const u32 (&m)[4]) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
}

// Ordinary stores to shared memory reach wgmma, which reads through the async proxy, only past
// this.
DEVICE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A tensor map in global memory may have replaced one that the copy engine has cached.
DEVICE void acquire_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A box that reaches past its tensor is filled with zeros.
DEVICE void copy_box(u32 to, const TensorMap& map, int column, int row, int matrix, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier)
      : "memory");
}

DEVICE void multicast_box(u32 to, const TensorMap& map, int column, int row, int matrix,
                          u32 barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "h"(blocks)
      : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, int column, int row, int matrix) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(column), "r"(row), "r"(matrix));
}

DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Copies `valid` bytes, and fills the rest of BYTES with zeros.
template <int BYTES>
DEVICE void copy_async(u32 to, const void* from, u32 valid) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                 "n"(BYTES), "r"(valid)
                 : "memory");
}

DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Programmatic dependent launch: the next kernel may start its prologue while this one runs.
DEVICE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Describes rows of 128 bytes under the 128-byte swizzle, in groups of eight rows 1024 bytes apart.
// They start at `place`, which counts 16 bytes from the start of the block's shared memory.
DEVICE u64 wgmma_descriptor(u32 place) { return 1ull << 62 | 64ull << 32 | place; }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int IN_FLIGHT>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(IN_FLIGHT) : "memory");
}

// Stops the compiler from moving a register's reads or writes across the asynchronous wgmma.
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Four instructions, whose operand lists are generated for each width: sums[0 : WIDTH / 2] from
// 64 rows times WIDTH rows, each 32 bytes of K. Unless `adds`, they start afresh. Pass
// `never` for that: the assembler would give each fresh set of sums registers of its own, start on
// them before the last set is added up, and spill.
//
// The 64 rows are in registers, and the others at descriptors `step` apart,
template <int WIDTH>
DEVICE void wgmma_four(float* sums, bool adds, const u32 (&rows)[4][4], u64 columns, u32 step);
// or both are in shared memory.
template <int WIDTH>
DEVICE void wgmma_four(float* sums, bool adds, u64 rows, u64 columns);
