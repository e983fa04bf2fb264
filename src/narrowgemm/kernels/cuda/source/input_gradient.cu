// The gradient of a layer's input on Hopper: dx[M, K] = dy[M, N] @ weights[N, K], which sums over
// the rows of the weights. It reads them as they are stored, and dequantises them exactly to bf16.
//
// As in wgmma.cu, blocks are persistent, a producer warpgroup fills a ring of stages, and the
// weights are wgmma's 64-row operand, in registers. So the kernel computes weights.T @ dy.T. Each
// of two consumer warpgroups has half of a tile's columns of dx. A stage holds STAGE_TERMS of the
// sum: those columns of dy, and those rows of codes and block scales.
//
// A warpgroup has two "subtiles", each with its own accumulators. While the tensor cores work on
// one, the other can be rescaled. They lie in one of two ways:
//
//   side by side   in a tile of 256 columns, for FP4. Each has 64 of them, and all the tokens.
//   stacked        in a tile of 128. Each has half of the tokens, and they share decoded weights.
//
// wgmma wants two adjacent terms of the sum in each register, and here those lie in two rows of the
// weights. A transposing ldmatrix delivers just that, for 16 bits of each row: four FP4 codes, or
// two FP8. They belong to different columns of dx, but it does not matter which row of wgmma
// computes which column. So a thread's two rows of a subtile are two adjacent columns.
//
// Where tiles are too few to fill the GPU, either the blocks of a cluster split the sum, or spare
// blocks help with the last wave, by stream-K. Both add up in a fixed order.
#include "input_gradient_decoders.cuh"
#include "input_gradient_epilogue.cuh"
#ifdef __CUDACC_RTC__
#include "wgmma_asm.cuh"
#else
#include "sample_wgmma_asm.cuh"
#endif

// Tiles go down a band of this many along M before they go along K, so that those which run at one
// time share both operands in L2.
constexpr int BAND_TILES = STACKED ? 8 : 16;

// Calls `work` with each of the block's tasks.
template <class Work>
DEVICE void for_each_task(const InputGradientArguments& args, Work work) {
  const int m_tiles = ceil_div(args.m, TILE_ROWS), k_tiles = ceil_div(args.k, TILE_COLUMNS);
  const int blocks = ceil_div(args.n, BLOCK_TERMS), rank = blockIdx.x % SPLIT;
  FOR_ROLLED (int turn = 0; SPLIT == 1 || turn == 0; ++turn) {
    Task task = {.k_block_begin = blocks * rank / SPLIT,
                 .k_block_end = blocks * (rank + 1) / SPLIT,
                 .slot = -1};
    const int tile =
        SPLIT > 1 ? blockIdx.x / SPLIT : args.stream_k.assign(blockIdx.x, gridDim.x, turn, task);
    if (tile >= m_tiles * k_tiles) return;
    const int band_top = tile / (BAND_TILES * k_tiles) * BAND_TILES;
    const int height = min(BAND_TILES, m_tiles - band_top), in_band = tile - band_top * k_tiles;
    task.row = (band_top + in_band % height) * TILE_ROWS,
    task.column = in_band / height * TILE_COLUMNS;
    work(task);
  }
}

// Calls `work` with the task, the first term and the place in the ring of each stage.
template <class Work>
DEVICE void for_each_stage(const InputGradientArguments& args, Work work) {
  Ring ring;
  for_each_task(args, [&](const Task task) {
    FOR_ROLLED (int n = task.k_block_begin * BLOCK_TERMS; n < task.k_block_end * BLOCK_TERMS;
                n += STAGE_TERMS, ring.advance())
      work(task, n, ring);
  });
}

// Producer warp 0. TMA fills what lies outside either tensor with zeros.
DEVICE void load_operands(const InputGradientArguments& args) {
  for_each_stage(args, [&](const Task& task, int n, const Ring& ring) {
    ring.wait_until_empty();
    if (elect_one()) {
      mbarrier_arrive_expect_tx(ring.full(), CODE_BYTES + DY_BYTES);
      tma_load(ring.codes(), args.code_map, task.column / CODES_PER_BYTE, n, 0, ring.full());
      FOR_UNROLLED (int m = 0; m < TILE_ROWS; m += WIDTH)
        tma_load(ring.dy() + m * 128, args.dy_map, n, task.row + m, 0, ring.full());
    }
    __syncwarp();
  });
}

// The other producer warps. They take stages in turn, so that each has the time of several
// in which to wait for global memory.
DEVICE void load_scales(const InputGradientArguments& args, int warp) {
  for_each_stage(args, [&](const Task& task, int n, const Ring& ring) {
    if (warp-- > 0) return;
    warp = SCALE_WARPS - 1;  // the stages until its next turn
    const StageScales scales(args, n, task.column);
    ring.wait_until_empty();
    scales.decode_into(ring);
    mbarrier_arrive(ring.full());
  });
}

DEVICE void run_main_loop(Accumulators& acc, Factors& factors, Ring& ring,
                          const InputGradientArguments& args, const Task& task) {
  Decoder decoder(args);
  Fragments fragments[2];  // one for each subtile, or if they are stacked, for each of two stages
  u32 to_release = 0;      // the empty barrier of the stage before
  // `step` is the stage's place in its block. Waiting for all but the latest wgmma group frees the
  // other subtile's accumulators, and whichever fragments are written next.
  const auto multiply_stage = [&](int step, bool rescales) {
    ring.wait_until_full();
    if (step == 0) decoder.begin_block(ring);
    const u64 descriptor = wgmma_descriptor(warp_uniform(ring.dy() % (1 << 18) / 16));
    FOR_UNROLLED (int subtile = 0; subtile < SUBTILES; ++subtile) {
      Fragments& current = fragments[STACKED ? step : subtile];
      if (!STACKED || subtile == 0) {
        decoder.decode(current, ring, subtile);
        FOR_UNROLLED (int i = 0; i < 16; ++i) fence_register(current[i / 4][i % 4]);
      }
      float* const own = acc + subtile * WIDTH / 2;
      if (rescales) wgmma_wait<1>(), decoder.rescale(own);
      wgmma_fence();
      wgmma_step<WIDTH>(own, true, current, descriptor + STACKED * subtile * WIDTH * 128 / 16, 2);
      wgmma_commit();
      if (!STACKED || subtile == 0) wgmma_wait<1>();
      if (subtile == 0 && to_release) mbarrier_arrive(to_release);
    }
    to_release = ring.empty(), ring.advance();
  };
  // No task is empty. A path around all the wgmma would make ptxas serialise them.
  int block = task.k_block_begin;
  if constexpr (FP4_WEIGHTS) {
    do multiply_stage(0, false), multiply_stage(1, false);
    while (++block < task.k_block_end);
  } else {
    // Each trip starts in the middle of a block. If it started with the rescaling, ptxas would lose
    // track of which wgmma have finished, and wait for all of them.
    multiply_stage(0, false);
    FOR_ROLLED (++block; block < task.k_block_end; ++block) {
      multiply_stage(1, false);
      multiply_stage(0, true);
    }
    multiply_stage(1, false);
  }
  wgmma_wait<0>();
  FOR_UNROLLED (float& value : acc) fence_register(value);
  mbarrier_arrive(to_release);
  decoder.finish(factors);
}

DEVICE void run_consumer(const InputGradientArguments& args) {
  Ring ring;
  for_each_task(args, [&](const Task task) {
    Accumulators acc = {};
    Factors factors;
    run_main_loop(acc, factors, ring, args, task);
    run_epilogue(args, task, acc, factors);
  });
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + 128, 1)
    narrowgemm_input_gradient(const __grid_constant__ InputGradientArguments args) {
  // Each of the three warpgroups starts with 168 registers a thread.
  constexpr int PRODUCER_REGISTERS = FP4_WEIGHTS ? 40 : 24;
  const int producer_warp = warp_uniform(threadIdx.x / 32) - CONSUMER_THREADS / 32;
  if (producer_warp == 0 && elect_one()) {
    prefetch_tensor_map(args.code_map), prefetch_tensor_map(args.dy_map);
    Ring::init();
  }
  __syncthreads();
  release_next_kernel();
  if (producer_warp >= 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    wait_for_previous_kernel();
    if (producer_warp == 0) load_operands(args);
    else load_scales(args, producer_warp - 1);
  } else {
    grow_registers<(3 * 168 - PRODUCER_REGISTERS) / 2>();
    wait_for_previous_kernel();
    run_consumer(args);
  }
}
