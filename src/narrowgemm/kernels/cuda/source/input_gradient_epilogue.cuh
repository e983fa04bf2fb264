// From the accumulators of input_gradient.cu to dx.
#pragma once
#include "input_gradient_stages.cuh"

// In wgmma's result, a thread has four accumulators for each "octet" of 8 tokens: two adjacent
// tokens of one column of dx, and then of the next column.
constexpr int OCTETS = WIDTH / 8;

DEVICE float4 octet_of(const Accumulators& acc, int subtile, int octet) {
  const float* const four = acc + 4 * (subtile * OCTETS + octet);
  return {four[0], four[1], four[2], four[3]};
}

// The thread's place in dx. It writes from its registers: going through shared memory would take
// barriers, and room from the stages.
class Destination {
 public:
  DEVICE Destination(const InputGradientArguments& args, const Task& task) : pitch(2 * args.k) {
    const int row = task.row + threadIdx.x % 4 * 2, column = task.column + thread_column();
    first = (u8*)(args.dx + i64(row) * args.k + column);
    rows = column < args.k ? args.m - row : 0;
  }

  // Takes that octet of each subtile.
  DEVICE void store(int octet, float4 a, float4 b) const {
    store_token(8 * octet, round_pair<Type::bf16>(a.x, a.z), round_pair<Type::bf16>(b.x, b.z));
    store_token(8 * octet + 1, round_pair<Type::bf16>(a.y, a.w), round_pair<Type::bf16>(b.y, b.w));
  }

 private:
  u8* first;
  u32 pitch;
  int rows;  // from the thread's first to the end of dx

  DEVICE u32* at(int row) const { return (u32*)(first + u64(row) * pitch); }

  DEVICE void store_token(int row, u32 a, u32 b) const {
    if constexpr (STACKED) {
      if (row < rows) *at(row) = a;
      if (row + WIDTH < rows) *at(row + WIDTH) = b;
    } else if (row < rows) {
      *(uint2*)at(row) = {a, b};
    }
  }
};

// Each block writes its partial sums over its stages, and then adds up every SPLIT-th octet.
DEVICE void store_cluster_sums(const Destination& dx, const Accumulators& acc,
                               const Factors& factors) {
  static_assert(SPLIT == 1 || TILE_ROWS * TILE_COLUMNS * sizeof(float) <= BARRIER_OFFSET);
  named_barrier_sync<CONSUMER_THREADS>(1);  // until no warp reads the stages
  const auto offset = [](int subtile, int octet) {
    return ((subtile * OCTETS + octet) * CONSUMER_THREADS + threadIdx.x) * sizeof(float4);
  };
  FOR_UNROLLED (int subtile = 0; subtile < SUBTILES; ++subtile)
    FOR_UNROLLED (int octet = 0; octet < OCTETS; ++octet) {
      const float4 v = octet_of(acc, subtile, octet);
      const auto [left, right] = factors[subtile];
      *(float4*)(shared + offset(subtile, octet)) = {v.x * left, v.y * left, v.z * right,
                                                     v.w * right};
    }
  cluster_sync();
  constexpr int SHARE = ceil_div(OCTETS, SPLIT);
  const int own_rank = blockIdx.x % SPLIT;
  float4 sums[SHARE][SUBTILES];  // all loaded before any is stored, to overlap the loads
  FOR_UNROLLED (int i = 0; i < SHARE; ++i)
    FOR_UNROLLED (int subtile = 0; subtile < SUBTILES; ++subtile) {
      const u32 address = shared_address(offset(subtile, min(i * SPLIT + own_rank, OCTETS - 1)));
      float4& sum = sums[i][subtile] = load_remote(address, 0);
      FOR_UNROLLED (int rank = 1; rank < SPLIT; ++rank) {
        const float4 v = load_remote(address, rank);
        sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
      }
    }
  FOR_UNROLLED (int i = 0; i < SHARE; ++i)
    if (const int octet = i * SPLIT + own_rank; octet < OCTETS)
      dx.store(octet, sums[i][0], sums[i][1]);
  cluster_sync_before_exit();
}

DEVICE void run_epilogue(const InputGradientArguments& args, const Task& task, Accumulators& acc,
                         const Factors& factors) {
  if constexpr (SPLIT > 1) {
    store_cluster_sums(Destination(args, task), acc, factors);
  } else {
    FOR_UNROLLED (int i = 0; i < SUBTILES * WIDTH / 2; ++i)
      acc[i] *= factors[2 * i / WIDTH][i / 2 % 2];
    using OwnSlot = Slot<CONSUMER_THREADS, sizeof(Accumulators) / sizeof(float)>;
    const StreamK& plan = args.stream_k;
    if (task.k_block_begin > 0) return OwnSlot(plan.slots, task.slot, 0).fill(acc);
    FOR_ROLLED (int helper = 0; task.slot >= 0 && helper < plan.helpers; ++helper)
      OwnSlot(plan.slots, task.slot + helper * plan.tiles, 0).add_to(acc);
    const Destination dx(args, task);
    FOR_UNROLLED (int i = 0; i < OCTETS; ++i) dx.store(i, octet_of(acc, 0, i), octet_of(acc, 1, i));
  }
}
