// How a team of the wgmma kernel turns its sums into results.
#pragma once
#include "wgmma_pipeline.cuh"

// An epilogue that only scales and adds a bias needs no neighbours, so it is done where the sums
// are, and only rounded results pass through the buffer.
constexpr bool ROUNDS_IN_PLACE = LIGHT_EPILOGUE && OUT.data != Type::fp32 && C_TYPE == Type::none &&
                                 !GATHERS && !SPLITS_K && COLUMNS >= 16;

struct Place {
  int column, channel;
};

// Of sum `i`, from the first that the thread holds.
__host__ __device__ constexpr Place offset_of(int i) {
  const int across = i / 4 * 8 + i % 2, down = i / 2 % 2 * 8;
  if (TOKENS_ARE_ROWS) return {across / CHANNELS * (TEAM_THREADS / 2) + down, across % CHANNELS};
  return {across, down};
}

DEVICE Place place_of(int i, int row = own_row(0), int across = threadIdx.x % 4 * 2) {
  const Place offset = offset_of(i);
  return {offset.column + (TOKENS_ARE_ROWS ? row : across),
          offset.channel + (TOKENS_ARE_ROWS ? across : row)};
}

DEVICE int team_buffer() { return SUMS_AT + team() * SUM_BYTES; }
DEVICE void sync_team() { sync_threads<TEAM_THREADS>(1 + team()); }

// Where a channel's sum lies in its token's row. Finishing threads read eight channels in two
// halves, and with the halves apart, neighbours' reads are adjacent.
__host__ __device__ constexpr int sum_index(int column, u32 channel) {
  return column * SUM_PITCH + channel / 8 * 4 + channel % 4 + channel % 8 / 4 * (CHANNELS / 2 + 4);
}

// Registers take only constant indices, so each chunk has its own stores.
DEVICE void stage_sums(const float (&sums)[SUMS], int first_column) {
  constexpr int TOGETHER = (TOKENS_ARE_ROWS ? CHANNELS : CHUNK) / 2;
  FOR_UNROLLED (int first = 0; first < SUMS; first += TOGETHER) {
    const Place own = place_of(first);
    if (u32(own.column - first_column) >= CHUNK) continue;
    float* const to =
        (float*)(shared + team_buffer()) + sum_index(own.column - first_column, own.channel);
    FOR_UNROLLED (int i = 0; i < TOGETHER; ++i)
      to[sum_index(offset_of(i).column, offset_of(i).channel)] = sums[first + i];
  }
}

// A patch is 16 tokens by 16 channels of a warp's sums. Returns whether a result overflowed.
DEVICE bool round_patch(u32 (&pairs)[4], const Arguments& args, const Work& work,
                        const Product& product, const float (&sums)[SUMS], int patch) {
  float values[8], nan_if_any = 0.f;
  FOR_UNROLLED (int i = 0; i < 8; ++i) {
    const auto [column, channel] = place_of(8 * patch + i);
    const int token = min(work.token + column, args.m - 1),
              row = min(work.output + channel, args.n - 1);
    values[i] =
        with_bias(args, work, row, product.of_sum(args, work, token, row, sums[8 * patch + i]));
    if ((LAYOUT != Layout::dense || ADAPTS) && column >= work.live) values[i] = 0.f;
    nan_if_any = fmaf(values[i], 0.f, nan_if_any);
  }
  FOR_UNROLLED (int i = 0; i < 4; ++i)
    pairs[i] = round_pair<OUT.data>(values[2 * i], values[2 * i + 1]);
  return MAY_OVERFLOW && nan_if_any != 0.f;
}

// The buffer holds a round of rows at once, PITCH bytes apart.
constexpr int ROUND = 2 * CHUNK < COLUMNS ? 2 * CHUNK : COLUMNS, PITCH = 2 * CHANNELS + 16;

// A bulk copy for each row takes longer than these stores.
DEVICE void store_round(const Arguments& args, const Work& work, int first) {
  constexpr int ACROSS = CHANNELS / 8, DOWN = TEAM_THREADS / ACROSS;
  const int byte = team_thread() % ACROSS * 16, top = team_thread() / ACROSS;
  const int rows = byte / 2 < args.n - work.output ? min(ROUND, work.tokens - first) - top : 0;
  const u8* const from = shared + team_buffer() + top * PITCH + byte;
  u8* to = args.out.data.at(work.group, work.token + first + top) + 2 * i64(work.output) + byte;
  FOR_UNROLLED (int row = 0; row < ROUND; row += DOWN, to += DOWN * args.out.data.row_stride)
    if (row < rows) *(uint4*)to = *(const uint4*)(from + row * PITCH);
}

// Returns how many columns it finished: all, unless a result overflowed.
DEVICE int finish_in_place(const Arguments& args, const Work& work, const Product& product,
                           const float (&sums)[SUMS]) {
  constexpr int PATCHES = ceil_div(SUMS * ROUND / COLUMNS, 8);
  static_assert(!ROUNDS_IN_PLACE || !TOKENS_ARE_ROWS || ROUND % (TEAM_THREADS / 2) == 0);
  const int lane = threadIdx.x % 32, warp = team_thread() / 32,
            buffer = shared_address(team_buffer());
  // Lane i addresses the matrix that starts with sum i / 8 * 2 of the warp's first lane.
  const Place corner = place_of(0, 16 * warp + lane / 8 % 2 * 8, lane / 16 * 8);
  FOR_UNROLLED (int first = 0; first < COLUMNS; first += ROUND) {
    if (first >= work.tokens) break;
    u32 pairs[PATCHES][4];
    bool overflowed = false;
    FOR_UNROLLED (int i = 0; i < PATCHES; ++i)
      overflowed |= round_patch(pairs[i], args, work, product, sums, first / ROUND * PATCHES + i);
    if (sync_and_vote<TEAM_THREADS>(1 + team(), overflowed)) return first;
    FOR_UNROLLED (int i = 0; i < PATCHES; ++i) {
      const Place offset = offset_of(8 * i);
      const int column = corner.column + offset.column + lane % 8;
      store_matrices<!TOKENS_ARE_ROWS>(
          buffer + column * PITCH + 2 * (corner.channel + offset.channel), pairs[i]);
    }
    sync_team();
    store_round(args, work, first);
  }
  return COLUMNS;
}

DEVICE void finish_tile(const Arguments& args, const Work& work, const Epilogue& epilogue,
                        const float (&sums)[SUMS]) {
  int first = 0;
  if constexpr (ROUNDS_IN_PLACE) first = finish_in_place(args, work, epilogue.product, sums);
  constexpr bool MAY_BE_LEFT = !ROUNDS_IN_PLACE || MAY_OVERFLOW;
  FOR_ROLLED (; MAY_BE_LEFT && first < work.tokens * PLANES; first += CHUNK) {
    sync_team();  // the chunk before has been read
    stage_sums(sums, first);
    sync_team();
    epilogue.finish<CHUNK / PLANES, TEAM_THREADS>(
        args, work, first / PLANES, min(work.tokens, (first + CHUNK) / PLANES), team_thread(),
        [&, buffer = (const float*)(shared + team_buffer())](int column, int channel) {
          return *(const float4*)(buffer + sum_index(column - first, channel));
        });
  }
}

// The cluster's partial sums meet in its shared memory, in fp32 and in a fixed order.
DEVICE void finish_split_tile(const Arguments& args, const Work& work, const Epilogue& epilogue,
                              const float (&sums)[SUMS]) {
  sync_team();  // every warp has left the rings, which the sums overwrite
  stage_sums(sums, 0);
  sync_cluster();
  epilogue.finish<TILE_TOKENS, SPLIT * TEAM_THREADS>(
      args, work, 0, work.tokens, cluster_rank() * TEAM_THREADS + threadIdx.x,
      [&](int column, int channel) {
        const u32 address = shared_address(SUMS_AT + 4 * sum_index(column, channel));
        float4 total = load_from_block(address, 0);
        FOR_UNROLLED (int rank = 1; rank < SPLIT; ++rank)
          total = total + load_from_block(address, rank);
        return total;
      });
}
