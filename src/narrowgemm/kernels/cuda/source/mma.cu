// FP4 weights times few tokens, with mma.sync, from sm_80 on. It is bound by reading the weights.
//
// Weights take the instruction's 16-row side and tokens its 8-wide side. A thread reads a "run" of
// 32 weights straight from global memory, in checkpoint layout. The four threads of a quad read
// adjacent runs, and a block's warps split K and add up through shared memory, in a fixed order.
#include "epilogue.cuh"
#include "hopper.cuh"
#include "scheduler.cuh"

constexpr int RUN = 32;
constexpr int ROWS = CHANNELS / 8;   // weight rows for each thread
constexpr int OCTETS = COLUMNS / 8;  // tokens for each thread
constexpr int STRIDE = 4 * WARPS;    // runs between a thread's turns

struct Run {
  uint4 codes[ROWS];
  u32 scales[ROWS];
};

struct Sources {
  const uint4* codes[ROWS];
  const u8* scales[ROWS];
  const uint4* tokens[OCTETS];

  DEVICE Sources(const Arguments& args, const Work& work, int quad_index) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const int row = min(weight_row(args, work, 8 * r + quad_index), args.n - 1);
      codes[r] = (const uint4*)args.codes.at(work.group, row);
      scales[r] = scale_row<SWIZZLED>(args.scales, work.group, row);
    }
    UNROLL for (int o = 0; o < OCTETS; ++o)
      tokens[o] = (const uint4*)args.tokens.at(work.group, column_row(args, work, 8 * o + quad_index));
  }
};

// Weights are read once, so they leave L1 to the tokens, which every block reads again.
DEVICE uint4 load_once(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

DEVICE void load_run(Run& run, const Sources& from, u32 index) {
  UNROLL for (int r = 0; r < ROWS; ++r) {
    run.codes[r] = load_once(from.codes[r] + index);
    const u8* const scales = from.scales[r] + scale_column<SWIZZLED>(index * (RUN / BLOCK));
    if constexpr (BLOCK == RUN) run.scales[r] = __ldg(scales);
    else if constexpr (SCALE_ALIGNMENT >= 2) run.scales[r] = __ldg((const u16*)scales);
    else run.scales[r] = __ldg(scales) | __ldg(scales + 1) << 8;
  }
}

// Ones in the `width`-bit fields of a word, the first at `k`, that lie inside the work's K.
DEVICE u32 inside_mask(const Work& work, int k, int width) {
  const auto below = [=](int edge) { return u32((1ull << width * clamp_to(edge - k, 0, 32 / width)) - 1); };
  return below(work.k_end) & ~below(work.k_begin);
}

// Zeroes what lies outside a group along K: both sides, since the other might hold a NaN.
DEVICE void trim_weights(Run& run, const Work& work, int k) {
  UNROLL for (int r = 0; r < ROWS; ++r) {
    UNROLL for (int word = 0; word < 4; ++word) (&run.codes[r].x)[word] &= inside_mask(work, k + 8 * word, 4);
    UNROLL for (int block = 0; block < RUN / BLOCK; ++block)
      if (k + block * BLOCK >= work.k_end || k + (block + 1) * BLOCK <= work.k_begin) run.scales[r] &= ~(0xFF << 8 * block);
  }
}

DEVICE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." MATH_NAME "." MATH_NAME ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// With TRIM, the run may lie partly or wholly outside the work's K.
template <bool TRIM>
DEVICE void multiply_run(float (&sums)[ROWS / 2][OCTETS][4], Run run, const Sources& from, const Work& work, int index) {
  if constexpr (TRIM) trim_weights(run, work, index * RUN);
  u32 scales[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) scales[r] = widen_scales(run.scales[r], 0);
  UNROLL for (int word = 0; word < 4; ++word) {
    uint4 tokens[OCTETS];
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      uint4 v = {};
      if (!TRIM || index * RUN < work.k_end) v = __ldg(from.tokens[o] + 4 * index + word);
      if constexpr (TRIM && LAYOUT == Layout::depth)
        UNROLL for (int i = 0; i < 4; ++i) (&v.x)[i] &= inside_mask(work, index * RUN + 8 * word + 2 * i, 16);
      tokens[o] = pair_like_weights(v);
    }
    UNROLL for (int t = 0; t < ROWS / 2; ++t) {
      u32 pairs[2][4];
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        decode_word((&run.codes[2 * t + lower].x)[word], pairs[lower]);
        UNROLL for (u32& pair : pairs[lower]) pair = apply_scale(pair, scales[2 * t + lower], 8 * word / BLOCK);
      }
      UNROLL for (int o = 0; o < OCTETS; ++o) {
        mma(sums[t][o], pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1], tokens[o].x, tokens[o].y);
        mma(sums[t][o], pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3], tokens[o].z, tokens[o].w);
      }
    }
  }
}

// Each turn loads the next run before it multiplies this one. Turns are counted for the quad, since
// mma.sync needs every lane.
DEVICE void multiply_tile(float (&sums)[ROWS / 2][OCTETS][4], const Arguments& args, const Work& work) {
  const int in_quad = threadIdx.x % 4, end = work.k_begin < work.k_end ? ceil_div(work.k_end, RUN) : 0;
  const Sources from(args, work, threadIdx.x % 32 / 4);
  int turn = work.k_begin / RUN + threadIdx.x / 32 * 4;
  Run next = {};
  if (turn + in_quad < end) load_run(next, from, turn + in_quad);
  for (; LAYOUT == Layout::depth ? turn < end : turn + 4 <= end; turn += STRIDE) {
    const Run run = next;
    if (turn + in_quad + STRIDE < end) load_run(next, from, turn + in_quad + STRIDE);
    multiply_run<LAYOUT == Layout::depth>(sums, run, from, work, turn + in_quad);
  }
  if (LAYOUT != Layout::depth && turn < end) multiply_run<true>(sums, next, from, work, turn + in_quad);
}

DEVICE void run_block(const Arguments& args) {
  __shared__ __align__(16) float partials[WARPS][COLUMNS][SUM_PITCH];
  Work work;
  if constexpr (OVERLAPS == 2) release_next_kernel();
  if constexpr (OVERLAPS && LAYOUT != Layout::dense) wait_for_previous_kernel();
  if (!Scheduler().find(args, blockIdx.x, 0, work)) return;
  if constexpr (OVERLAPS && LAYOUT == Layout::dense) {
    if constexpr (OVERLAPS == 3) {
    const Sources from(args, work, threadIdx.x % 32 / 4);
    const int index = threadIdx.x / 32 * 4;
    if (index * RUN < args.k) UNROLL for (int r = 0; r < ROWS; ++r) prefetch_line(threadIdx.x % 2 ? (const u8*)(from.codes[r] + index) : from.scales[r] + scale_column<SWIZZLED>(index * (RUN / BLOCK)));
    }
    wait_for_previous_kernel();
  }
  const Epilogue epilogue(args, work);
  if (work.live) {
    float sums[ROWS / 2][OCTETS][4] = {};
    multiply_tile(sums, args, work);
    if constexpr (OVERLAPS % 2) release_next_kernel();
    const int warp = threadIdx.x / 32, quad_index = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
    UNROLL for (int t = 0; t < ROWS / 2; ++t)
      UNROLL for (int o = 0; o < OCTETS; ++o)
        UNROLL for (int i = 0; i < 4; ++i)
          partials[warp][8 * o + 2 * in_quad + i % 2][16 * t + 8 * (i / 2) + quad_index] = sums[t][o][i];
    __syncthreads();
  }
  epilogue.finish(args, work, 0, work.tokens, threadIdx.x, 32 * WARPS, [&](int column, int channel) {
    float4 total = *(const float4*)&partials[0][column][channel];
    UNROLL for (int warp = 1; warp < WARPS; ++warp) total = total + *(const float4*)&partials[warp][column][channel];
    return total;
  });
}

#if IS_LIST
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) narrowgemm_mma(const Arguments* __restrict__ table) {
  run_block(table[blockIdx.y]);
}
#else
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) narrowgemm_mma(const __grid_constant__ Arguments args) {
  run_block(args);
}
#endif
