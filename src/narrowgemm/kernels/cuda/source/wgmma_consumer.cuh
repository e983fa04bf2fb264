// The role of the wgmma kernel's consumers: for each task, a main loop and then the epilogue.
#pragma once
#include "ptx.cuh"
// The definitions of `wgmma_step` that this build needs.
#ifdef __CUDACC_RTC__
#include "wgmma_asm.cuh"
#else
#include "sample_wgmma_asm.cuh"
#endif
#include "wgmma_decoders.cuh"
#include "wgmma_epilogue_direct.cuh"
#include "wgmma_loop_decoded.cuh"
#include "wgmma_loop_rebased.cuh"
#include "wgmma_loop_rounded.cuh"
#include "wgmma_loop_stored.cuh"
#include "wgmma_loop_swapped.cuh"
#include "wgmma_store_warps.cuh"

// Runs the main loop that was compiled for the task's width. The width is part of the instruction,
// and a branch on it inside the loop costs a tenth of the speed, so each has a whole loop.
template <int WIDTH = BLOCK_M, MainLoop LOOP = MATH.main_loop, TokenOrder ORDER = WGMMA.token_order>
DEVICE void run_main_loop(Accumulators& acc, OperandPipelines& pipelines, const Arguments& args,
                          const Task& task, const Rescaler& rescaler,
                          const ResultPipeline& results) {
  if constexpr (TOKENS_ARE_WGMMA_ROWS) {  // so that its instructions do not depend on the width
    stored::main_loop(acc, pipelines, args, task);
  } else {
    if constexpr (WIDTH > WGMMA.min_width)
      if (warp_uniform(task.width) < WIDTH)
        return run_main_loop<WIDTH - WGMMA.width_step>(acc, pipelines, args, task, rescaler,
                                                       results);
    if constexpr (LOOP == MainLoop::dequantized)
      decoded::main_loop<WIDTH, typename DecoderFor<B.element.bits, ORDER>::type>(
          acc, pipelines, args, task, rescaler);
    else if constexpr (LOOP == MainLoop::rounded)
      rounded::main_loop<WIDTH>(acc, pipelines, args, task, rescaler, results);
    else if constexpr (LOOP == MainLoop::stored)
      swapped::main_loop<WIDTH>(acc, pipelines, args, task, rescaler);
    else if constexpr (LOOP == MainLoop::rebased)
      rebased::main_loop<WIDTH>(acc, pipelines, args, task);
    else static_assert(UNHANDLED<LOOP>);
  }
}

// For a tile that stream-K shares. Its owner then has the whole sum.
DEVICE void share_accumulators(Accumulators& acc, const StreamK& plan, const Task& task) {
  if (warp_uniform(task.k_block_begin) > 0)
    return Slot<CONSUMER_THREADS>(plan.slots, task.slot, cluster_rank()).fill(acc);
  FOR_ROLLED (int helper = 0; helper < plan.helpers; ++helper)
    Slot<CONSUMER_THREADS>(plan.slots, task.slot + helper * plan.tiles, cluster_rank()).add_to(acc);
}

// In ping-pong, the two consumers take alternate tasks from the same pipelines. Each starts its
// main loop only when the other has left its own, which the task's `processed` barrier signals. A
// consumer skips the other's stages without waiting for them, so if it started earlier, it could
// mistake their barriers' phases for its own.
DEVICE void run_consumer(const WgmmaArguments& launch) {
  const Arguments& args = launch.args;
  static_assert(SHARED.tasks.count % WGMMA.consumers == 0);
  OperandPipelines pipelines;
  ResultPipeline results;
  for_each_task([&](const Task& task, TaskPipeline position) {
    if (position.stage % WGMMA.consumers != consumer_index()) {
      pipelines.weights.skip(task.k_blocks());
      pipelines.tokens.skip(task.k_blocks() * (STEPS / WGMMA.steps_per_token_stage));
      return;
    }
    const Epilogue epilogue(args, task.tile);
    Accumulators acc = {};
    if constexpr (WGMMA.consumers > 1) position.previous().wait_until_processed();
    run_main_loop(acc, pipelines, args, task, epilogue.rescaler, results);
    if (WGMMA.consumers > 1 && threadIdx.x % 32 == 0) mbarrier_arrive(position.processed());
    if constexpr (WGMMA.stream_k)
      if (warp_uniform(task.slot) >= 0) share_accumulators(acc, launch.stream_k, task);
    // Copy the tile's coordinates into registers, unless the epilogue's code needs them all. It
    // then reads the task in shared memory.
    const WorkTile in_registers = task.tile;
    const WorkTile& tile = MAY_OVERFLOW && !LIGHT_EPILOGUE ? task.tile : in_registers;
    if constexpr (SPLITS_K) run_split_k_epilogue(args, tile, epilogue, acc);
    else if constexpr (STORES_DIRECTLY) store_directly(args, tile, epilogue.rescaler, acc);
    else if constexpr (HAS_STORE_WARPS) hand_over(args, tile, epilogue.rescaler, acc, results);
    else run_epilogue(args, tile, epilogue, acc);
  });
  if constexpr (CLUSTER_SIZE > 1) cluster_sync_before_exit();
}
