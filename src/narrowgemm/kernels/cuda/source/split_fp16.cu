// Writes each row of fp16 as two rows of bf16 that add up to it exactly: one with the top 8 bits of
// each significand, and one with the last 3. Some MX weights need bf16's range (tokens.py says
// which), and this lets fp16 tokens be multiplied with them without rounding. The epilogue adds the
// two rows' accumulators.
#include "types.cuh"

// Both sides are contiguous, and counted in chunks of 16 bytes.
struct SplitArguments {
  const uint4* from;
  uint4* to;
  i64 chunks, row_chunks;
};

extern "C" __global__ void narrowgemm_split_fp16(const SplitArguments args) {
  const auto [from, to, chunks, row_chunks] = args;
  const i64 chunk = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (chunk >= chunks) return;
  const uint4 halves = from[chunk];
  uint4 high, low;
  FOR_UNROLLED (int word = 0; word < 4; ++word) {
    float tops[2], rests[2];
    FOR_UNROLLED (int i = 0; i < 2; ++i) {
      const float value = from_fp16((&halves.x)[word] >> 16 * i);
      tops[i] = __uint_as_float(__float_as_uint(value) & 0xFFFF0000);
      rests[i] = value == tops[i] ? 0.f : value - tops[i];  // Inf - Inf would be NaN
    }
    (&high.x)[word] = round_pair<Type::bf16>(tops[0], tops[1]);
    (&low.x)[word] = round_pair<Type::bf16>(rests[0], rests[1]);
  }
  const i64 at = chunk + chunk / row_chunks * row_chunks;
  to[at] = high, to[at + row_chunks] = low;
}
