// Narrow weights times any number of tokens, with mma.sync, from sm_80 on.
//
// A block computes one tile. Its threads copy tokens and weights, in checkpoint layout, into a ring
// of stages in shared memory, with cp.async. While they multiply one K block, they start the copies
// into the stage that they have just left, so there is one barrier for each K block:
//
//   stage 0            stage 1        stage 2        stage 3
//   being multiplied   in flight      in flight      being requested
//
// The warps share out the tile's tokens and weights. A small tile has too few of those, so there
// the warps also take K steps in turn, and add their accumulators up at the end, in a fixed order.
#include "multistage_loads.cuh"
#include "multistage_steps.cuh"
#include "scheduler.cuh"

// A warp starts some of its copies after each half of a K step. All at once, they would hold up its
// reads, which queue behind them. With two stages, the copies have only this K block in which to
// land, so they all start in its first half.
constexpr int WARP_STEPS = STEPS / WARPS_K;
constexpr int COPY_PARTS = STAGES > 2 ? 2 * WARP_STEPS : WARP_STEPS;

// `is_needed` says whether the K block to be copied starts inside K. Skipping one that does not
// saves little, but the branch keeps ptxas from loading and addressing far ahead, in registers that
// large tiles lack.
template <int WIDTH, bool SMALL_SCALES>
DEVICE void multiply_stage(Accumulators& acc, const Loader& loader, const Step& step, u32 stage,
                           u32 free_stage, bool is_needed) {
  FOR_UNROLLED (int i = 0; i < WARP_STEPS; ++i)
    step.multiply<WIDTH, SMALL_SCALES>(acc, StepReader(stage, i), [&](int half) {
      if (THREAD_ACCUMULATORS <= (FP4_WEIGHTS ? 80 : 48) || is_needed)
        loader.start_copies(free_stage, 2 * i + half, COPY_PARTS);
    });
}

// For groups, whose sizes the host does not know, there is a loop for each multiple of
// m_granularity, and a tile runs the narrowest that covers its tokens.
template <int WIDTH = TOKEN_ROWS>
DEVICE void main_loop(Accumulators& acc, Loader& loader, const Step& step, const Arguments& args,
                      int rows) {
  constexpr int NARROWER = WIDTH - TILE.m_granularity / (8 * WARPS_M);
  if constexpr (NARROWER > 0)
    if (rows <= 8 * WARPS_M * NARROWER) return main_loop<NARROWER>(acc, loader, step, args, rows);

  u32 stage = 0, free_stage = (STAGES - 1) * MULTISTAGE.stage_bytes;
  FOR_ROLLED (int k = 0; k < args.k; k += BLOCK_K) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // every thread's copies have landed, and none still reads the free stage
    loader.fetch_scales(args);
    const bool is_needed = k + (STAGES - 1) * BLOCK_K < args.k;
    if (TESTS_SCALES && stage_has_small_scales(stage))
      multiply_stage<WIDTH, TESTS_SCALES>(acc, loader, step, stage, free_stage, is_needed);
    else multiply_stage<WIDTH, false>(acc, loader, step, stage, free_stage, is_needed);
    loader.finish_copies();
    free_stage = stage, stage = next_stage(stage);
    loader.deposit_scales(stage);
  }
}

// Leaves the tile's product in `sums`.
DEVICE void multiply_tile(PartialSums& sums, const Arguments& args, const WorkTile& tile,
                          Loader& loader, const Rescaler& rescaler) {
  const Step step(args, tile, rescaler);
  Accumulators acc = {};
  main_loop(acc, loader, step, args, tile.live_rows * MATH.rows_per_token);
  if constexpr (MULTISTAGE.dependent_launch) release_next_kernel();
  cp_async_wait_all();  // the zeros beyond K
  __syncthreads();
  const Place place;
  FOR_UNROLLED (int w = 0; w < WEIGHT_ROWS / 2; ++w)
    FOR_UNROLLED (int t = 0; t < TOKEN_ROWS; ++t)
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        sums[place.first_step()][place.accumulator_m(t, i)][place.accumulator_n(w, i)] =
            acc[w][t][i];
  __syncthreads();
}

DEVICE void run_epilogue(const Epilogue& epilogue, const Arguments& args, const WorkTile& tile,
                         const PartialSums& sums) {
  // Each token takes the same number of threads, which may leave a few over.
  constexpr int BUSY_THREADS = THREADS - THREADS % (TILE_OUT_COLUMNS / VECTOR);
  if (threadIdx.x >= BUSY_THREADS) return;
  epilogue.run<TILE_TOKENS, BUSY_THREADS>(args, tile, 0, tile.rows, threadIdx.x, [&](int m, int n) {
    return add_partial_sums(sums, m, n);
  });
}

DEVICE void run_block(const Arguments& args) {
  PartialSums& sums = *(PartialSums*)shared;
  WorkTile tile;
  if (!find_only_tile<MULTISTAGE.dependent_launch>(args, tile)) return;
  if (PROBLEM.layout != Layout::dense && !tile.live_rows)
    return run_epilogue(Epilogue(args, tile), args, tile, sums);  // which writes zeros

  Loader loader(args, tile);
  FOR_UNROLLED (int i = 0; i < STAGES - 1; ++i)
    loader.start_copies(i * MULTISTAGE.stage_bytes), loader.finish_copies();
  loader.fetch_scales(args);
  if constexpr (HAS_TABLES) fill_fp4_tables(fp4_tables());
  const Epilogue epilogue(args, tile);  // its loads stall, so they follow the first copies
  loader.deposit_scales(0);
  multiply_tile(sums, args, tile, loader, epilogue.rescaler);
  run_epilogue(epilogue, args, tile, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, TILE.blocks_per_sm)
    narrowgemm_multistage(KERNEL_PARAMETER(Arguments) parameter) {
  run_block(own_entry(parameter));
}
