// Writes a copy of the tokens in TokenOrder::prepermuted, ahead of a wgmma launch. Without it,
// every block would permute the same tokens again, or use the slower decoder for the natural order.
// Rows are padded with zeros to whole K blocks.
#include "ptx.cuh"
#include "token_order.cuh"

// Sizes and strides count chunks of 16 bytes. `to` is contiguous, and blockIdx.y is the matrix.
struct PrepermuteArguments {
  const uint4* from;
  uint4* to;
  i64 matrix_stride, row_stride;
  int rows, row_chunks;
  int quarter_chunks;  // in a quarter of a K block: 8 for FP4 weights, and 4 for wider ones
};

// A thread takes the same chunk of all four quarters of a K block.
extern "C" __global__ void narrowgemm_prepermute(const PrepermuteArguments args) {
  release_next_kernel();
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 quarter = args.quarter_chunks, k_blocks = ceil_div(args.row_chunks, 4 * quarter);
  const u32 chunk = threadIdx.x % quarter, place = quarter == 8 ? thread / 8 : thread / 4;
  const u32 row = place / k_blocks, k_block = place % k_blocks;
  wait_for_previous_kernel();
  if (row >= args.rows) return;

  const uint4* const from = args.from + blockIdx.y * args.matrix_stride + row * args.row_stride;
  uint4 chunks[4] = {};
  FOR_UNROLLED (int q = 0; q < 4; ++q)
    if (const int at = (4 * k_block + q) * quarter + chunk; at < args.row_chunks)
      chunks[q] = from[at];
  transpose_pairs(chunks);
  // Threads 2s and 2s + 1 hold K step s, of which instruction p reads chunks[p] of both. Each step
  // is written as 128 adjacent bytes, in the order of its instructions.
  uint4* const to = args.to + 4 * quarter * (i64(blockIdx.y) * args.rows * k_blocks + place);
  FOR_UNROLLED (int p = 0; p < 4; ++p) to[chunk / 2 * 8 + 2 * p + chunk % 2] = chunks[p];
}
