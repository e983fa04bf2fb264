// FP4 or FP8 weights times few tokens, with mma.sync, from sm_80 on. It is bound by reading them.
//
// Weights take the instruction's 16-row side and tokens its 8-wide side. A thread reads a "run" of
// 16 bytes straight from global memory, in checkpoint layout. The four threads of a quad read
// adjacent runs, and a block's warps split K and add up through shared memory, in a fixed order.
#include "epilogue.cuh"
#include "hopper.cuh"
#include "permute.cuh"
#include "scheduler.cuh"

constexpr int RUN = 128 / B.element.bits, RUN_SCALES = ceil_div(RUN, BLOCK);
// A scale in fp32 multiplies the sums of each turn, which lies within its block.
constexpr bool STEPPED = B.scaling == Scaling::per_k_block;
constexpr int SCALE_BYTES = !STEPPED ? 1 : B.scale == Type::fp32 ? 4 : 2;
constexpr bool SHARE_SCALES = B.block_rows >= CHANNELS && GATING != Gating::halves;
constexpr int ROWS = CHANNELS / 8;   // weight rows for each thread
constexpr int OCTETS = COLUMNS / 8;  // tokens for each thread
constexpr int STRIDE = 4 * WARPS;    // runs between a thread's turns

struct Run {
  uint4 codes[ROWS];
  u32 scales[ROWS];
};

using Sums = float[ROWS / 2][OCTETS][4];

// A thread's sums, and the lifts of its rows.
struct Tally {
  Sums sums;
  u32 lifts[ROWS];
  float global_scale;  // where it joins the scale of each turn

  DEVICE void take_scales(const Arguments& args, const Work& work, const Product& product) {
    FOR_UNROLLED (int r = 0; r < ROWS; ++r)
      lifts[r] = product.lift(args, work, weight_row(args, work, 8 * r + threadIdx.x % 32 / 4));
    global_scale = STEPPED && B.has_global ? args.b.global.number(work.group, 0) : 1.f;
  }
};

// Where a thread reads its rows and tokens, at one run.
struct Sources {
  const uint4* codes[ROWS];
  const u8* scales[ROWS];
  const uint4* tokens[OCTETS];

  DEVICE Sources(const Arguments& args, const Work& work, u32 run) {
    const int quad = threadIdx.x % 32 / 4;
    FOR_UNROLLED (int r = 0; r < ROWS; ++r) {
      const int row = min(weight_row(args, work, 8 * r + quad), args.n - 1);
      codes[r] = (const uint4*)args.b.data.at(work.group, row) + run;
      scales[r] = scale_row(B.swizzled, args.b.scales, work.group, row / max(B.block_rows, 1)) +
                  scale_offset(run);
    }
    FOR_UNROLLED (int o = 0; o < OCTETS; ++o)
      tokens[o] = (const uint4*)args.tokens.at(work.group, column_row(args, work, 8 * o + quad)) +
                  RUN / 8 * run;
  }

  DEVICE static u32 scale_offset(u32 runs) {
    return SCALE_BYTES * scale_column(B.swizzled, runs * RUN / BLOCK);
  }

  // By a multiple of sixteen, which is a fixed distance in any scales.
  DEVICE Sources after(u32 runs) const {
    Sources later = *this;
    FOR_UNROLLED (int r = 0; r < ROWS; ++r)
      later.codes[r] += runs, later.scales[r] += scale_offset(runs);
    FOR_UNROLLED (int o = 0; o < OCTETS; ++o) later.tokens[o] += RUN / 8 * runs;
    return later;
  }
};

// Weights are read once, so they leave L1 to the tokens, which every block reads again.
DEVICE uint4 load_codes(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

template <int BYTES>
DEVICE u32 load_scales(const u8* from) {
  u32 v;
  if constexpr (BYTES == 1)
    asm volatile("ld.global.nc.L2::256B.u8 %0, [%1];" : "=r"(v) : "l"(from));
  else if constexpr (BYTES == 4)
    asm volatile("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(v) : "l"(from));
  else if constexpr (STEPPED || SCALE_ALIGNMENT >= 2)
    asm volatile("ld.global.nc.L2::256B.u16 %0, [%1];" : "=r"(v) : "l"(from));
  else v = load_scales<1>(from) | load_scales<1>(from + 1) << 8;
  return v;
}

DEVICE void load_run(Run& run, const Sources& from) {
  FOR_UNROLLED (int r = 0; r < ROWS; ++r)
    run.codes[r] = load_codes(from.codes[r]),
    run.scales[r] = FOLDS_SCALES || (STEPPED && !(SHARE_SCALES && r))
                        ? load_scales<RUN_SCALES * SCALE_BYTES>(from.scales[r])
                        : 0;
}

// Ones in the `width`-bit fields of a word, the first at `k`, that lie inside the work's K.
DEVICE u32 inside_mask(const Work& work, int k, int width) {
  const auto below = [=](int edge) {
    return u32((1ull << width * clamp_to(edge - k, 0, 32 / width)) - 1);
  };
  return below(work.k_end) & ~below(work.k_begin);
}

// Zeroes what lies outside a group along K: both sides, since the other might hold a NaN.
DEVICE void trim_weights(Run& run, const Work& work, int k) {
  FOR_UNROLLED (int r = 0; r < ROWS; ++r) {
    FOR_UNROLLED (int word = 0; word < 4; ++word)
      (&run.codes[r].x)[word] &= inside_mask(work, k + RUN / 4 * word, B.element.bits);
    FOR_UNROLLED (int block = 0; block < FOLDS_SCALES * RUN_SCALES; ++block)
      if (k + block * BLOCK >= work.k_end || k + (block + 1) * BLOCK <= work.k_begin)
        run.scales[r] &= ~(0xFF << 8 * block);
  }
}

DEVICE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." MATH_NAME "." MATH_NAME
      ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Weights [8 * eighth, 8 * eighth + 8) of a run, scaled.
template <bool CARRY>
DEVICE void decode_eight(uint4 codes, int eighth, u32 scales, u32 (&pairs)[4]) {
  const u32* const words = &codes.x;
  if constexpr (IS_FP4) decode_word(words[eighth], pairs);
  else
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      pairs[i] =
          move_fp8<B.element.mantissa_bits>(words[2 * eighth], words[2 * eighth + 1], pick_pair(i));
  FOR_UNROLLED (u32& pair : pairs) pair = apply_scale<CARRY>(pair, scales, 8 * eighth / BLOCK);
}

DEVICE void promote(Tally& tally, const Sums& turn, const Run& run) {
  FOR_UNROLLED (int t = 0; t < ROWS / 2; ++t)
    FOR_UNROLLED (int o = 0; o < OCTETS; ++o)
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        tally.sums[t][o][i] +=
            turn[t][o][i] *
            (as_float(B.scale, run.scales[SHARE_SCALES ? 0 : 2 * t + i / 2]) * tally.global_scale);
}

template <bool TRIM, bool CARRY>
DEVICE void multiply_words(Sums& sums, const Run& run, const u32 (&scales)[ROWS],
                           const Sources& from, const Work& work, int index) {
  FOR_UNROLLED (int word = 0; word < RUN / 8; ++word) {
    uint4 tokens[OCTETS];
    FOR_UNROLLED (int o = 0; o < OCTETS; ++o) {
      uint4 v = {};
      // Spare columns load nothing, which spares L1.
      if (TRIM ? index * RUN < work.k_end : 8 * o + threadIdx.x % 32 / 4 < work.live * PLANES)
        v = __ldg(from.tokens[o] + word);
      if constexpr (TRIM && LAYOUT == Layout::k_grouped)
        FOR_UNROLLED (int i = 0; i < 4; ++i)
          (&v.x)[i] &= inside_mask(work, index * RUN + 8 * word + 2 * i, 16);
      tokens[o] = IS_FP4 ? pair_like_weights(v) : v;
    }
    FOR_UNROLLED (int t = 0; t < ROWS / 2; ++t) {
      u32 pairs[2][4];
      FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
        decode_eight<CARRY>(run.codes[2 * t + lower], word, scales[2 * t + lower], pairs[lower]);
      FOR_UNROLLED (int o = 0; o < OCTETS; ++o) {
        mma(sums[t][o], pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1], tokens[o].x,
            tokens[o].y);
        mma(sums[t][o], pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3], tokens[o].z,
            tokens[o].w);
      }
    }
  }
}

// With TRIM, the run may lie partly or wholly outside the work's K.
template <bool TRIM>
DEVICE void multiply_run(Tally& tally, Run run, const Sources& from, const Work& work, int index) {
  if constexpr (TRIM) trim_weights(run, work, index * RUN);
  u32 scales[ROWS];
  FOR_UNROLLED (int r = 0; r < ROWS; ++r)
    scales[r] = widen_scales(run.scales[r], 0, tally.lifts[r]);
  if constexpr (MAY_CARRY && CHANNELS >= 32 && !TRIM)
    if (warp_has_room(scales))
      return multiply_words<TRIM, true>(tally.sums, run, scales, from, work, index);
  Sums turn = {};
  multiply_words<TRIM, false>(STEPPED ? turn : tally.sums, run, scales, from, work, index);
  if constexpr (STEPPED) promote(tally, turn, run);
}

DEVICE void multiply_trimmed_turn(Tally& tally, const Arguments& args, const Work& work,
                                  int first_run) {
  const int index = first_run + threadIdx.x % 4;
  const Sources from(args, work, min(index, (work.k_end - 1) / RUN));
  Run run;
  load_run(run, from);
  multiply_run<true>(tally, run, from, work, index);
}

// A warp's turn is four runs of each row. It loads the next before it multiplies this one.
DEVICE void multiply_tile(Tally& tally, const Arguments& args, const Work& work,
                          const Product& product) {
  const int warp = uniform(threadIdx.x / 32);
  if constexpr (LAYOUT == Layout::k_grouped) {
    if (work.k_begin >= work.k_end) return;
    tally.take_scales(args, work, product);
    for (int run = work.k_begin / RUN + 4 * warp; run * RUN < work.k_end; run += STRIDE)
      multiply_trimmed_turn(tally, args, work, run);
    return;
  }
  const u32 whole_turns = args.k / (4 * RUN);
  int turns = (whole_turns + WARPS - 1 - warp) / WARPS;
  Sources from(args, work, 4 * warp + threadIdx.x % 4);
  Run runs[2];
  if (turns > 0) load_run(runs[0], from);
  tally.take_scales(args, work, product);  // not before, since it waits for a load of its own
  // What is left of K goes to the warp with the fewest turns, while its first loads are under way.
  if (args.k % (4 * RUN) && warp == WARPS - 1)
    multiply_trimmed_turn(tally, args, work, 4 * whole_turns);
  FOR_ROLLED (; turns > 0; turns -= 2, from = from.after(2 * STRIDE))
    FOR_UNROLLED (int i = 0; i < 2; ++i) {
      if (i >= turns) break;
      if (i + 1 < turns) load_run(runs[1 - i], from.after((i + 1) * STRIDE));
      multiply_run<false>(tally, runs[i], from.after(i * STRIDE), work, 0);
    }
}

DEVICE void run_block(const Arguments& args) {
  __shared__ __align__(16) float partials[WARPS][COLUMNS][SUM_PITCH];
  Work work;
  // Finding a group's tile reads sizes that the kernel before may still be writing.
  if constexpr (OVERLAPS && LAYOUT != Layout::dense) wait_for_previous_kernel();
  if (!Scheduler().find(args, blockIdx.x, 0, work)) return;
  if constexpr (OVERLAPS && LAYOUT == Layout::dense) wait_for_previous_kernel();
  const Epilogue epilogue(args, work);
  if (work.live) {
    const int warp = threadIdx.x / 32, quad_index = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
    Tally tally = {};
    multiply_tile(tally, args, work, epilogue.product);
    if constexpr (OVERLAPS) release_next_kernel();
    FOR_UNROLLED (int t = 0; t < ROWS / 2; ++t)
      FOR_UNROLLED (int o = 0; o < OCTETS; ++o)
        FOR_UNROLLED (int i = 0; i < 4; ++i)
          partials[warp][8 * o + 2 * in_quad + i % 2][16 * t + 8 * (i / 2) + quad_index] =
              tally.sums[t][o][i];
    __syncthreads();
  }
  epilogue.finish<TILE_TOKENS, 32 * WARPS>(
      args, work, 0, work.tokens, threadIdx.x, [&](int column, int channel) {
        float4 total = *(const float4*)&partials[0][column][channel];
        FOR_UNROLLED (int warp = 1; warp < WARPS; ++warp)
          total = total + *(const float4*)&partials[warp][column][channel];
        return total;
      });
}

#if IS_LIST
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
    narrowgemm_mma(const Arguments* __restrict__ table) {
  run_block(table[blockIdx.y]);
}
#else
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
    narrowgemm_mma(const __grid_constant__ Arguments args) {
  run_block(args);
}
#endif
