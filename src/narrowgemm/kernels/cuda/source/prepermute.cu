// Writes a copy of the tokens in TokenOrder::prepermuted, ahead of a wgmma launch. Without it,
// every block would permute the same tokens again, or use the slower decoder for the natural order.
// Rows are padded with zeros to a multiple of 256 values.
#include "ptx.cuh"
#include "token_order.cuh"

// Sizes and strides count chunks of 16 bytes. `to` is contiguous, and blockIdx.y is the matrix.
struct PrepermuteArguments {
  const uint4* from;
  uint4* to;
  i64 matrix_stride, row_stride;
  int rows, row_chunks;
};

// Eight threads take each K block of 256 values: a thread has the same chunk of all four quarters.
extern "C" __global__ void narrowgemm_prepermute(const PrepermuteArguments args) {
  release_next_kernel();
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 k_blocks = ceil_div(args.row_chunks, 32), chunk = threadIdx.x % 8;
  const u32 row = u32(thread / 8) / k_blocks, k_block = u32(thread / 8) % k_blocks;
  wait_for_previous_kernel();
  if (row >= args.rows) return;

  const uint4* const from = args.from + blockIdx.y * args.matrix_stride + row * args.row_stride;
  uint4 chunks[4] = {};
  FOR_UNROLLED (int q = 0; q < 4; ++q)
    if (const int at = 32 * k_block + 8 * q + chunk; at < args.row_chunks) chunks[q] = from[at];
  transpose_pairs(chunks);
  // Threads 2s and 2s + 1 hold K step s, of which instruction p reads chunks[p] of both. Each step
  // is written as 128 adjacent bytes, in the order of its instructions.
  uint4* const to = args.to + 32 * (i64(blockIdx.y) * args.rows * k_blocks + thread / 8);
  FOR_UNROLLED (int p = 0; p < 4; ++p) to[chunk / 2 * 8 + 2 * p + chunk % 2] = chunks[p];
}
