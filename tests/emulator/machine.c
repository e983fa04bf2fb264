// Runs a kernel, one cluster after another. Warps advance in a seeded, unfair order, and each of
// their lanes runs alone until it must wait.
#include "machine.h"
// Each of these builds on the one before.
#include "arithmetic.h"
#include "copies.h"
#include "warps.h"

static Thread* threads;
static Rendezvous cluster_barrier;
static u64 progress, random_state;

static u32 random_below(u32 limit) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 33) % limit;
}

static void access_memory(Thread* thread, const Instruction* in) {
  const bool loads = in->operation == OP_ld;
  const int count = in->count - 2, size = BITS[in->type] / 8, at = loads ? count : 0;
  const u64 address = R(thread, in, at) + R(thread, in, at + 1);
  u8* const memory = HAS(in, shared) ? shared_at(address, count * size, count * size)
                                     : global_at(address, count * size, count * size);
  for (int i = 0; i < count; ++i) {
    u64 bits = 0;
    if (loads)
      memcpy(&bits, memory + i * size, size), R(thread, in, i) = as_integer(in->type, bits);
    else memcpy(memory + i * size, &R(thread, in, 2 + i), size);
  }
}

static void release_if_full(Rendezvous* barrier, u32 expected) {
  if (barrier->arrived < expected) return;
  *barrier = (Rendezvous){.generation = barrier->generation + 1, .outcome = barrier->vote};
}

static bool passes_named_barrier(Thread* thread, const Instruction* in) {
  const int votes = in->operation == OP_bar_vote;
  Block* const block = &blocks[thread->rank];
  Rendezvous* const barrier = &block->barriers[R(thread, in, votes) % 16];
  if (!thread->parked) {
    thread->parked = true, thread->ticket = barrier->generation + 1, ++barrier->arrived, ++progress;
    barrier->vote |= votes && R(thread, in, 3) & 1;
    release_if_full(barrier, in->count > 1 ? R(thread, in, votes + 1) : block->running);
  }
  if (barrier->generation < thread->ticket) return false;
  if (votes) R(thread, in, 0) = barrier->outcome;
  thread->parked = false;
  return true;
}

// Threads that have ended count as arrived.
static bool passes_cluster_barrier(Thread* thread) {
  u32 running = 0;
  for (int rank = 0; rank < launch->cluster; ++rank) running += blocks[rank].running;
  release_if_full(&cluster_barrier, running);
  return cluster_barrier.generation >= thread->cluster_ticket;
}

// Returns false where the thread must wait, or the instruction has moved it on by itself.
static bool execute(Thread* thread, const Instruction* in) {
  switch (in->operation) {
    case OP_mov ... OP_mapa: calculate(thread, in); break;
    case OP_bra: thread->next = in->first - 1; break;
    case OP_ret: thread->ended = true, --blocks[thread->rank].running; break;
    case OP_ld ... OP_st: access_memory(thread, in); break;
    case OP_wait_for_previous_kernel: thread->has_waited = true; break;
    case OP_bar ... OP_bar_vote: return passes_named_barrier(thread, in);
    case OP_cluster_arrive:
      thread->cluster_ticket = cluster_barrier.generation + 1, ++cluster_barrier.arrived;
      break;
    case OP_cluster_wait: return passes_cluster_barrier(thread);
    case OP_init_barrier:
      *barrier_at(R(thread, in, 0)) = (Barrier){R(thread, in, 2), R(thread, in, 2)};
      break;
    case OP_arrive:
      update_barrier(R(thread, in, 1), 1, HAS(in, expect_tx) ? R(thread, in, 3) : 0);
      break;
    case OP_wait:
      return R(thread, in, 0) = barrier_at(R(thread, in, 1))->phase != R(thread, in, 3) % 2;
    case OP_tma_load ... OP_cp_async_mbarrier_arrive: start_copy(thread, in); break;
    case OP_cp_async_wait_all: return !thread->copies;
    case OP_cp_async_commit: ++thread->copy_groups; break;
    case OP_cp_async_wait: return has_landed_all_but(thread, R(thread, in, 0));
    default:
      if (!thread->parked) thread->parked = true, ++progress, execute_together(thread, in);
      return false;
  }
  return true;
}

static void run_warp(Thread* lanes) {
  for (current = lanes; current < lanes + 32; ++current)
    for (Thread* const thread = current; !thread->ended; ++thread->next, ++progress) {
      const Instruction* const in = &launch->instructions[thread->next];
      if ((thread->registers[in->guard] & 1) == in->guard_value && !execute(thread, in)) break;
    }
}

static void start_thread(Thread* thread, int index, int rank, int x, int y) {
  *thread = (Thread){.registers = thread->registers, .rank = rank, .index = index};
  const u64 shared = (rank << RANK_SHIFT) + SHARED_START, parameters = (u64)launch->parameters;
  const u64 special[] = {index, launch->threads, x, y, launch->grid_x, rank, shared, parameters};
  memcpy(thread->registers, special, sizeof(special));
}

// A warp's pace is how many times it runs in each round, unless it blocks sooner. The last pace is
// that of the copies. Very different paces let one role get far ahead of another.
static void run_cluster(int x, int y) {
  const int warps = launch->cluster * launch->threads / 32;
  int paces[warps + 1];
  for (int i = 0; i <= warps; ++i) paces[i] = 1 << 3 * random_below(4);
  cluster_barrier = (Rendezvous){0};
  for (int rank = 0; rank < launch->cluster; ++rank) {
    blocks[rank] =
        (Block){memset(blocks[rank].shared, 0xFF, launch->shared_bytes), launch->threads};
    for (int i = 0; i < launch->threads; ++i)
      start_thread(&threads[rank * launch->threads + i], i, rank, x + rank, y);
  }
  for (u64 before = ~progress; before != progress || first_copy != end_copy;) {
    const bool stalled = before == progress;
    for (int i = stalled ? 64 : paces[warps] - 1; i && first_copy != end_copy; --i)
      land_oldest_copy(), ++progress;
    before = progress;
    for (int i = 0, first = random_below(warps); i < warps; ++i) {
      const int warp = (first + i) % warps;
      for (u64 turns = paces[warp], last = ~progress; turns-- && last != progress;)
        last = progress, run_warp(&threads[32 * warp]);
    }
  }
  for (current = threads; current < threads + 32 * warps; ++current)
    require(current->ended, "the cluster is deadlocked");
}

// Returns whether it faulted.
int run(const Launch* given) {
  if (!launch) tabulate_narrow_values();
  launch = given, random_state = given->seed, first_copy = end_copy = 0, fault = NULL;
  const size_t count = launch->cluster * launch->threads, length = launch->register_count;
  u64* const registers = malloc(count * length * sizeof(u64));
  threads = calloc(count, sizeof(Thread));
  for (size_t i = 0; i < count; ++i)
    threads[i].registers = memcpy(registers + i * length, launch->registers, length * sizeof(u64));
  for (int rank = 0; rank < launch->cluster; ++rank)
    blocks[rank].shared = malloc(launch->shared_bytes);
  if (!setjmp(escape))
    for (int y = 0; y < launch->grid_y; ++y)
      for (int x = 0; x < launch->grid_x; x += launch->cluster) run_cluster(x, y);
  for (int rank = 0; rank < launch->cluster; ++rank) free(blocks[rank].shared);
  free(threads), free(registers);
  return fault != NULL;
}
