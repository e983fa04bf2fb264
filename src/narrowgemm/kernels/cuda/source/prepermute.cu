// Permutes tokens once, ahead of a wgmma launch whose blocks would each do it again or decode the
// dearer way. Rows grow to a multiple of 256, with zeros.
#include "hopper.cuh"
#include "permute.cuh"

// Counted in chunks of eight values. A row of the grid takes a matrix, and `to` is contiguous.
struct Rows {
  const uint4* from;
  uint4* to;
  i64 matrix_stride, row_stride;
  int rows, row_chunks;
};

extern "C" __global__ void narrowgemm_prepermute(const Rows job) {
  release_next_kernel();
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 stages = ceil_div(job.row_chunks, 32), own = threadIdx.x % 8;
  const u32 row = u32(thread / 8) / stages, stage = u32(thread / 8) % stages;
  wait_for_previous_kernel();
  if (row >= job.rows) return;

  const uint4* const from = job.from + blockIdx.y * job.matrix_stride + row * job.row_stride;
  uint4 chunks[4] = {};
  FOR_UNROLLED (int q = 0; q < 4; ++q)
    if (const int at = 32 * stage + 8 * q + own; at < job.row_chunks) chunks[q] = from[at];
  transpose_pairs(chunks);
  // Chunks 2s and 2s + 1 of the quarters make step s, in which instruction p reads two chunks.
  uint4* const to = job.to + 32 * (i64(blockIdx.y) * job.rows * stages + thread / 8);
  FOR_UNROLLED (int p = 0; p < 4; ++p) to[own / 2 * 8 + 2 * p + own % 2] = chunks[p];
}
