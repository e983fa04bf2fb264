// Narrow weights times a few tokens, with mma.sync, from sm_80 on. Its speed is that of reading
// the weights, so they go from global memory straight to registers, in checkpoint layout.
//
// A block computes one tile. Its warps split K, and then add their accumulators up through shared
// memory, in a fixed order. In m16n8k16, weights take the side of 16 and tokens the side of 8.
//
// A thread loads a "chunk" of 16 bytes from each of its rows, or 24 of FP6. The four lanes of a
// quad load adjacent chunks of the same rows, and those four are a "K step". The warps take K steps
// in turn:
//
//   a row of weights   | warp 0                      | warp 1                      | ...
//                      | lane 0  lane 1  lane 2  ... | lane 0  lane 1  lane 2  ... |
#include "chunks.cuh"
#include "ptx.cuh"
#include "scheduler.cuh"

static_assert(MATH.main_loop == MainLoop::dequantized);

struct Fp6Codes {
  uint2 parts[3];
};
using Codes = Select<FP6_WEIGHTS, Fp6Codes, uint4>;  // of a chunk

constexpr int CHUNK_WORDS = sizeof(Codes) / 4;
constexpr int CHUNK_K = 32 * CHUNK_WORDS / B.element.bits;  // weights in a chunk
constexpr int CHUNK_SCALES = ceil_div(CHUNK_K, SCALE_BLOCK_K);
constexpr int CHUNK_STRIDE = 4 * MMA.warps;  // chunks from one of a warp's K steps to its next
// Quad q reads rows q, q + 8, ... of the tile's weights and tokens: this many of each.
constexpr int WEIGHT_ROWS = BLOCK_N / 8, TOKEN_ROWS = BLOCK_M / 8;

// A wide block scale multiplies the partial product of each K step, which lies inside one block.
constexpr bool SCALES_PER_STEP = B.scaling == Scaling::per_k_block;
constexpr int SCALE_BYTES = !SCALES_PER_STEP ? 1 : B.scale == Type::fp32 ? 4 : 2;
constexpr bool ROWS_SHARE_SCALE = B.block_rows >= BLOCK_N && EPILOGUE.gate != GateLayout::halves;
// The lanes of a quad need the same wide scales. To save registers, lane q loads only that of the
// quad's row q, or with eight rows, those of q and q + 4.
constexpr bool LANES_SHARE_SCALES = SCALES_PER_STEP && !ROWS_SHARE_SCALE && WEIGHT_ROWS % 4 == 0;
constexpr int SCALE_LOADS = FOLDS_SCALES         ? WEIGHT_ROWS
                            : !SCALES_PER_STEP   ? 0
                            : ROWS_SHARE_SCALE   ? 1
                            : LANES_SHARE_SCALES ? WEIGHT_ROWS / 4
                                                 : WEIGHT_ROWS;

// A thread's weights for one K step, as they are stored.
struct Chunks {
  Codes codes[WEIGHT_ROWS];
  u32 scales[WEIGHT_ROWS];  // the first SCALE_LOADS of them, and then zeros
};

// Four for each instruction's 16 weight rows by 8 tokens.
using Accumulators = float[WEIGHT_ROWS / 2][TOKEN_ROWS][4];

// What a thread keeps through the main loop.
struct ThreadState {
  Accumulators acc;
  u32 lifts[WEIGHT_ROWS];
  float factor;  // of every partial product, besides its block scale

  DEVICE void load_late_scales(const Arguments& args, const WorkTile& tile,
                               const Rescaler& rescaler) {
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r)
      lifts[r] = rescaler.lift(args, tile, weight_row(args, tile, 8 * r + threadIdx.x % 32 / 4));
    factor = PARTIAL_BOOST;
    if (SCALES_PER_STEP && B.has_global) factor *= args.b.global_scale.float_at(tile.group, 0);
  }
};

// Where a thread's rows are, at one chunk along K.
struct Pointers {
  const Codes* codes[WEIGHT_ROWS];
  const u8* scales[WEIGHT_ROWS];
  const uint4* tokens[TOKEN_ROWS];

  DEVICE Pointers(const Arguments& args, const WorkTile& tile, u32 chunk) {
    const int quad = threadIdx.x % 32 / 4;
    const auto row_of = [&](int r) {
      return min(weight_row(args, tile, 8 * r + quad), args.n - 1);
    };
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) {
      codes[r] = (const Codes*)args.b.data.at(tile.group, row_of(r)) + chunk;
      const int row = row_of(LANES_SHARE_SCALES ? 4 * r + threadIdx.x % 4 : r);
      scales[r] = scale_row(B.swizzled, args.b.scale, tile.group, row / max(B.block_rows, 1)) +
                  scale_offset(chunk);
    }
    FOR_UNROLLED (int t = 0; t < TOKEN_ROWS; ++t)
      tokens[t] = (const uint4*)args.tokens.at(tile.group, token_row(args, tile, 8 * t + quad)) +
                  CHUNK_K / 8 * chunk;
  }

  DEVICE static u32 scale_offset(u32 chunks) {
    return SCALE_BYTES * scale_column(B.swizzled, chunks * CHUNK_K / SCALE_BLOCK_K);
  }

  // `chunks` must be a multiple of 16. That is a whole number of blocks, and of swizzled tiles, so
  // the scales move by the same distance from any starting point.
  DEVICE Pointers advanced(u32 chunks) const {
    Pointers later = *this;
    FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r)
      later.codes[r] += chunks, later.scales[r] += scale_offset(chunks);
    FOR_UNROLLED (int t = 0; t < TOKEN_ROWS; ++t) later.tokens[t] += CHUNK_K / 8 * chunks;
    return later;
  }
};

// Weights are read once, so they bypass L1 and leave it to the tokens, which every block reads.
DEVICE uint4 load_codes(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// These three loads share their sectors, so they do go through L1.
DEVICE Fp6Codes load_codes(const Fp6Codes* from) {
  Fp6Codes v;
  FOR_UNROLLED (int i = 0; i < 3; ++i)
    asm volatile("ld.global.nc.L1::evict_first.L2::256B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(v.parts[i].x), "=r"(v.parts[i].y)
                 : "l"(from->parts + i));
  return v;
}

template <int BYTES>
DEVICE u32 load_scales(const u8* from) {
  u32 v;
  if constexpr (BYTES == 1)
    asm volatile("ld.global.nc.L2::256B.u8 %0, [%1];" : "=r"(v) : "l"(from));
  else if constexpr (BYTES == 4)
    asm volatile("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(v) : "l"(from));
  else if constexpr (SCALES_PER_STEP || PROBLEM.scale_alignment >= 2)
    asm volatile("ld.global.nc.L2::256B.u16 %0, [%1];" : "=r"(v) : "l"(from));
  else v = load_scales<1>(from) | load_scales<1>(from + 1) << 8;
  return v;
}

DEVICE void load_chunks(Chunks& chunks, const Pointers& from) {
  FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r)
    chunks.codes[r] = load_codes(from.codes[r]),
    chunks.scales[r] =
        r < SCALE_LOADS ? load_scales<CHUNK_SCALES * SCALE_BYTES>(from.scales[r]) : 0;
}

// For a word of `bits`-bit values, the first of which is at `k`: ones in those inside the tile's K.
DEVICE u32 k_range_mask(const WorkTile& tile, int k, int bits) {
  const auto below = [=](int edge) {
    return u32((1ull << bits * clamp_to(edge - k, 0, 32 / bits)) - 1);
  };
  return below(tile.k_end) & ~below(tile.k_begin);
}

// Zeroes the codes and scales outside the tile's K. Tokens are zeroed there too: one zero would not
// do, since the other operand might hold a NaN.
DEVICE void mask_weights(Chunks& chunks, const WorkTile& tile, int k) {
  FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) {
    // FP6 is never K-grouped, so K ends between its chunks.
    FOR_UNROLLED (int word = 0; word < CHUNK_WORDS; ++word)
      ((u32*)&chunks.codes[r])[word] &=
          FP6_WEIGHTS ? -u32(k < tile.k_end)
                      : k_range_mask(tile, k + CHUNK_K / 4 * word, B.element.bits);
    FOR_UNROLLED (int block = 0; block < FOLDS_SCALES * CHUNK_SCALES; ++block)
      if (k + block * SCALE_BLOCK_K >= tile.k_end ||
          k + (block + 1) * SCALE_BLOCK_K <= tile.k_begin)
        chunks.scales[r] &= ~(0xFF << 8 * block);
  }
}

// Adds a K step's partial product, times its wide or its largest scale, to the accumulators.
template <Type SCALE = RELATIVE_SCALES ? Type::fp32 : B.scale>
DEVICE void add_scaled_partial(ThreadState& state, const Accumulators& partial,
                               const Chunks& chunks) {
  FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r) {
    const int load = ROWS_SHARE_SCALE ? 0 : LANES_SHARE_SCALES ? r / 4 : r;
    float scale = as_float<SCALE>(chunks.scales[load]) * state.factor;
    if constexpr (LANES_SHARE_SCALES) scale = __shfl_sync(WHOLE_WARP, scale, r % 4, 4);
    FOR_UNROLLED (int t = 0; t < TOKEN_ROWS; ++t)
      FOR_UNROLLED (int i = r % 2 * 2; i < r % 2 * 2 + 2; ++i)
        state.acc[r / 2][t][i] += partial[r / 2][t][i] * scale;
  }
}

// Loads the tokens of a K step, eight values at a time, and multiplies them with its weights.
template <bool MASKED, bool SMALL_SCALES>
DEVICE void multiply_chunks(Accumulators& acc, const Chunks& chunks,
                            const u32 (&scales)[WEIGHT_ROWS], const Pointers& from,
                            const WorkTile& tile, int chunk) {
  FOR_UNROLLED (int octet = 0; octet < CHUNK_K / 8; ++octet) {
    uint4 tokens[TOKEN_ROWS];
    FOR_UNROLLED (int t = 0; t < TOKEN_ROWS; ++t) {
      uint4 v = {};
      // Rows past the last token load nothing, which saves L1 bandwidth.
      if (MASKED ? chunk * CHUNK_K < tile.k_end
                 : 8 * t + threadIdx.x % 32 / 4 < tile.live_rows * MATH.rows_per_token)
        v = __ldg(from.tokens[t] + octet);
      if constexpr (MASKED && PROBLEM.layout == Layout::k_grouped)
        FOR_UNROLLED (int i = 0; i < 4; ++i)
          (&v.x)[i] &= k_range_mask(tile, chunk * CHUNK_K + 8 * octet + 2 * i, 16);
      tokens[t] = order_like_weights(v);
    }
    FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w) {
      u32 pairs[2][4];
      FOR_UNROLLED (int r = 0; r < 2; ++r)
        dequantize_octet<SMALL_SCALES>(chunks.codes[2 * w + r], octet, scales[2 * w + r],
                                       8 * octet / SCALE_BLOCK_K, pairs[r]);
      FOR_UNROLLED (int t = 0; t < TOKEN_ROWS; ++t) {
        mma_m16n8k16<MATH.mma_type>(acc[w][t], pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1],
                                    tokens[t].x, tokens[t].y);
        mma_m16n8k16<MATH.mma_type>(acc[w][t], pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3],
                                    tokens[t].z, tokens[t].w);
      }
    }
  }
}

// One K step, whose weights are loaded. If MASKED, the thread's chunk, number `chunk` of its row,
// may lie partly or wholly outside the tile's K.
template <bool MASKED>
DEVICE void multiply_step(ThreadState& state, Chunks chunks, const Pointers& from,
                          const WorkTile& tile, int chunk) {
  if constexpr (MASKED) mask_weights(chunks, tile, chunk * CHUNK_K);
  u32 scales[WEIGHT_ROWS];
  FOR_UNROLLED (int r = 0; r < WEIGHT_ROWS; ++r)
    scales[r] = decode_scale_pair(chunks.scales[r], 0, state.lifts[r]);
  if constexpr (RELATIVE_SCALES) relate_scales(scales, chunks.scales, chunks.codes);
  if constexpr (HAS_SMALL_SCALE_PATH && BLOCK_N >= 32 && !MASKED)
    if (warp_has_small_scales(scales))
      return multiply_chunks<MASKED, true>(state.acc, chunks, scales, from, tile, chunk);
  Accumulators partial = {};
  multiply_chunks<MASKED, false>(HAS_PARTIAL ? partial : state.acc, chunks, scales, from, tile,
                                 chunk);
  if constexpr (HAS_PARTIAL) add_scaled_partial(state, partial, chunks);
}

// A lane whose chunk lies past K's end loads the last one instead, and masks all of it.
DEVICE void load_and_multiply_masked_step(ThreadState& state, const Arguments& args,
                                          const WorkTile& tile, int first_chunk) {
  const int chunk = first_chunk + threadIdx.x % 4;
  const Pointers from(args, tile, min(chunk, (tile.k_end - 1) / CHUNK_K));
  Chunks chunks;
  load_chunks(chunks, from);
  multiply_step<true>(state, chunks, from, tile, chunk);
}

// Accumulates this warp's share of the tile's K.
DEVICE void main_loop(ThreadState& state, const Arguments& args, const WorkTile& tile,
                      const Rescaler& rescaler) {
  const int warp = warp_uniform(threadIdx.x / 32);
  if constexpr (PROBLEM.layout == Layout::k_grouped) {  // a group may start and end anywhere
    if (tile.k_begin >= tile.k_end) return;
    state.load_late_scales(args, tile, rescaler);
    for (int chunk = tile.k_begin / CHUNK_K + 4 * warp; chunk * CHUNK_K < tile.k_end;
         chunk += CHUNK_STRIDE)
      load_and_multiply_masked_step(state, args, tile, chunk);
    return;
  }
  const u32 whole_steps = args.k / (4 * CHUNK_K);
  int steps = (whole_steps + MMA.warps - 1 - warp) / MMA.warps;
  Pointers from(args, tile, 4 * warp + threadIdx.x % 4);
  Chunks buffers[2];  // the next step is loaded into one while the other is multiplied
  if (steps > 0) load_chunks(buffers[0], from);
  state.load_late_scales(args, tile, rescaler);  // this stalls, so it follows the first loads
  // A last, partial step goes to the warp with the fewest, while its first loads are in flight.
  if (args.k % (4 * CHUNK_K) && warp == MMA.warps - 1)
    load_and_multiply_masked_step(state, args, tile, 4 * whole_steps);
  FOR_ROLLED (; steps > 0; steps -= 2, from = from.advanced(2 * CHUNK_STRIDE))
    FOR_UNROLLED (int i = 0; i < 2; ++i) {
      if (i >= steps) break;
      if (i + 1 < steps) load_chunks(buffers[1 - i], from.advanced((i + 1) * CHUNK_STRIDE));
      multiply_step<false>(state, buffers[i], from.advanced(i * CHUNK_STRIDE), tile, 0);
    }
}

// Brings the start of the tile's rows into L2, which is safe while the previous kernel may still be
// writing them. Asking for more would delay the first K step, and FP4, whose decoding barely keeps
// up with memory, could not make up that time.
DEVICE void prefetch_weights(const Arguments& args, const WorkTile& tile) {
  static_assert(!MMA.prefetching_blocks ||
                (MMA.dependent_launch && PROBLEM.layout == Layout::dense));
  constexpr int PREFETCHED_K = (FP4_WEIGHTS ? 1 : 2) * CHUNK_STRIDE * CHUNK_K;
  const int row = min(weight_row(args, tile, threadIdx.x % BLOCK_N), args.n - 1);
  if (threadIdx.x < BLOCK_N)
    bulk_prefetch_l2(args.b.data.at(tile.group, row),
                     min(PREFETCHED_K, args.k) * B.element.bits / 128 * 16);
  else if (SCALE_LOADS && threadIdx.x < 2 * BLOCK_N)
    prefetch_l2(scale_row(B.swizzled, args.b.scale, tile.group, row / max(B.block_rows, 1)));
}

DEVICE void run_block(const Arguments& args) {
  __shared__ __align__(16) float partials[MMA.warps][BLOCK_M][ACCUMULATOR_PITCH];
  WorkTile tile;
  if constexpr (MMA.prefetching_blocks > 0) {
    if (!find_only_tile<false>(args, tile)) return;
    if (blockIdx.x < MMA.prefetching_blocks) prefetch_weights(args, tile);
    wait_for_previous_kernel();
  } else if (!find_only_tile<MMA.dependent_launch>(args, tile)) {
    return;
  }
  const Epilogue epilogue(args, tile);
  if (tile.live_rows) {
    const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
    ThreadState state = {};
    main_loop(state, args, tile, epilogue.rescaler);
    if constexpr (MMA.dependent_launch) release_next_kernel();
    FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
      FOR_UNROLLED (int t = 0; t < TOKEN_ROWS; ++t)
        FOR_UNROLLED (int i = 0; i < 4; ++i)
          partials[warp][8 * t + 2 * in_quad + i % 2][16 * w + 8 * (i / 2) + quad] =
              state.acc[w][t][i];
    __syncthreads();
  }
  epilogue.run<TILE_TOKENS, 32 * MMA.warps>(
      args, tile, 0, tile.rows, threadIdx.x,
      [&](int m, int n) { return add_partial_sums(partials, m, n); });
}

extern "C" __global__ void __launch_bounds__(32 * MMA.warps, TILE.blocks_per_sm)
    narrowgemm_mma(KERNEL_PARAMETER(Arguments) parameter) {
  run_block(own_entry(parameter));
}
