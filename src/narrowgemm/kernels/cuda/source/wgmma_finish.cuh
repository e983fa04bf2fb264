// How the wgmma kernel hands its sums to the epilogue.
#pragma once
#include "wgmma_pipeline.cuh"

// Where a channel's sum lies in its token's row. Finishing threads read eight channels in two
// halves, and with the halves apart, neighbours' reads are adjacent.
__host__ __device__ constexpr int sum_place(u32 channel) {
  return channel / 8 * 4 + channel % 4 + channel % 8 / 4 * (CHANNELS / 2 + 4);
}

DEVICE int sum_offset(int column, int channel) {
  return SUMS_AT + 4 * (column * SUM_PITCH + sum_place(channel));
}

// Registers take only constant indices, so each chunk has its own stores.
DEVICE void stage_sums(const float (&sums)[COLUMNS / 2], int first_column) {
  float* const own = (float*)(shared + sum_offset(threadIdx.x % 4 * 2, own_channel(0)));
  FOR_UNROLLED (int chunk = 0; chunk < COLUMNS; chunk += CHUNK)
    if (chunk == first_column)
      FOR_UNROLLED (int i = 0; i < CHUNK / 2; ++i)
        own[(i / 4 * 8 + i % 2) * SUM_PITCH + i / 2 % 2 * sum_place(8)] = sums[chunk / 2 + i];
}

DEVICE void finish_tile(const Arguments& args, const Work& work, const Epilogue& epilogue,
                        const float (&sums)[COLUMNS / 2]) {
#pragma unroll(LIGHT_EPILOGUE ? COLUMNS / CHUNK : 1)
  for (int first = 0; first < COLUMNS; first += CHUNK) {
    if (first >= work.tokens * PLANES) break;
    sync_threads<MATH_THREADS>();  // the chunk before has been read
    stage_sums(sums, first);
    sync_threads<MATH_THREADS>();
    epilogue.finish<CHUNK / PLANES, MATH_THREADS>(
        args, work, first / PLANES, min(work.tokens, (first + CHUNK) / PLANES), threadIdx.x,
        [&](int column, int channel) {
          return *(const float4*)(shared + sum_offset(column - first, channel));
        });
  }
}

// The cluster's partial sums meet in its shared memory, in fp32 and in a fixed order.
DEVICE void finish_split_tile(const Arguments& args, const Work& work, const Epilogue& epilogue,
                              const float (&sums)[COLUMNS / 2]) {
  sync_threads<MATH_THREADS>();  // every warp has left the rings, which the sums overwrite
  stage_sums(sums, 0);
  sync_cluster();
  epilogue.finish<TILE_TOKENS, SPLIT * MATH_THREADS>(
      args, work, 0, work.tokens, cluster_rank() * MATH_THREADS + threadIdx.x,
      [&](int column, int channel) {
        const u32 address = shared_address(sum_offset(column, channel));
        float4 total = load_from_block(address, 0);
        FOR_UNROLLED (int rank = 1; rank < SPLIT; ++rank)
          total = total + load_from_block(address, rank);
        return total;
      });
}
