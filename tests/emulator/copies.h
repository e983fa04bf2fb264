// mbarriers, TMA loads and cp.async. A copy takes the worst course that the hardware may: it fills
// its destination with NaN at once, and its data lands at some later time.

typedef struct {
  u16 expected, pending : 15, phase : 1;
  int bytes;
} Barrier;

// What the host passes in place of the driver's opaque tensor map.
typedef struct {
  u64 address;
  i64 item_bytes, columns, rows, matrices, row_stride, matrix_stride, tile_rows;
} TensorMap;

typedef struct {
  Thread* owner;
  int instruction;
  u32 shared, bytes, barrier, group;
  u64 global, valid;
  int column, row, matrix;
} Copy;

enum { MOST_COPIES = 1 << 16 };
static Copy copies[MOST_COPIES];
static u32 first_copy, end_copy;

static Barrier* barrier_at(u32 address) { return (Barrier*)shared_at(address, 8, 8); }

static void update_barrier(u32 address, int arrivals, int bytes) {
  Barrier* const barrier = barrier_at(address);
  require(barrier->pending >= arrivals, "a barrier gets more arrivals than it expects");
  barrier->pending -= arrivals, barrier->bytes += bytes;
  if (!barrier->pending && !barrier->bytes)
    barrier->pending = barrier->expected, barrier->phase ^= 1;
}

static void land_tma_load(const Copy* copy) {
  const TensorMap* const map = (const TensorMap*)copy->global;
  for (int i = 0; i < copy->bytes; i += 16) {
    const i64 row = copy->row + i / 128, start = copy->column * map->item_bytes + i % 128;
    const i64 left = map->columns * map->item_bytes - start, valid = left < 16 ? left : 16;
    u8* const to = memset(shared_at(swizzled(copy->shared + i), 16, 16), 0, 16);
    const u64 from = map->address + copy->matrix * map->matrix_stride + row * map->row_stride;
    if (row >= 0 && row < map->rows && copy->matrix < map->matrices && valid > 0)
      memcpy(to, global_at(from + start, valid, 16), valid);
  }
  update_barrier(copy->barrier, 0, -copy->bytes);
}

static void land_oldest_copy(void) {
  const Copy* const copy = &copies[first_copy++ % MOST_COPIES];
  current = copy->owner;
  const int resumes_at = current->next;
  current->next = copy->instruction;  // for the sake of a fault's report
  switch (launch->instructions[copy->instruction].operation) {
    case OP_tma_load: land_tma_load(copy); break;
    case OP_cp_async_mbarrier_arrive: update_barrier(copy->barrier, 1, 0); break;
    case OP_cp_async:
      memcpy(memset(shared_at(copy->shared, copy->bytes, copy->bytes), 0, copy->bytes),
             global_at(copy->global, copy->valid, copy->bytes), copy->valid);
  }
  current->next = resumes_at, --current->copies, --current->copies_in_group[copy->group];
}

static void enqueue(Thread* thread, Copy copy) {
  require(end_copy - first_copy < MOST_COPIES, "too many copies are in flight");
  copy.owner = thread, copy.instruction = thread->next, ++thread->copies;
  copy.group = thread->copy_groups % MOST_IN_FLIGHT, ++thread->copies_in_group[copy.group];
  copies[end_copy++ % MOST_COPIES] = copy;
}

// Whether only the latest `groups` that the thread has committed, and copies since, are in flight.
static bool has_landed_all_but(const Thread* thread, u32 groups) {
  int allowed = 0;
  for (u32 age = 0; age <= groups; ++age)
    allowed += thread->copies_in_group[(thread->copy_groups - age) % MOST_IN_FLIGHT];
  return thread->copies == allowed;
}

static void start_tma_load(Thread* thread, const Instruction* in) {
  const TensorMap* const map = (const TensorMap*)global_at(R(thread, in, 2), 128, 64);
  const u32 ranks = HAS(in, multicast) ? (u16)R(thread, in, 8) : 1 << thread->rank;
  for (u32 rank = 0; ranks >> rank; ++rank) {
    if (!(ranks >> rank & 1)) continue;
    const u32 moved = (rank - thread->rank) << RANK_SHIFT;
    const Copy copy = {.shared = R(thread, in, 0) + moved,
                       .bytes = 128 * map->tile_rows,
                       .barrier = R(thread, in, 6) + moved,
                       .global = (u64)map,
                       .column = R(thread, in, 3),
                       .row = R(thread, in, 4),
                       .matrix = R(thread, in, 5)};
    memset(shared_at(copy.shared, copy.bytes, 128), 0xFF, copy.bytes);
    enqueue(thread, copy);
  }
}

static void start_copy(Thread* thread, const Instruction* in) {
  if (in->operation == OP_tma_load) return start_tma_load(thread, in);
  if (in->operation == OP_cp_async_mbarrier_arrive)
    return enqueue(thread, (Copy){.barrier = R(thread, in, 0)});
  const u32 bytes = R(thread, in, 4);
  const Copy copy = {.shared = R(thread, in, 0),
                     .bytes = bytes,
                     .global = R(thread, in, 2),
                     .valid = (u32)R(thread, in, 5)};
  memset(shared_at(copy.shared, bytes, bytes), 0xFF, bytes);
  enqueue(thread, copy);
}
