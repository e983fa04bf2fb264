// Narrow weights times any number of tokens, with wgmma, on Hopper.
//
// Only wgmma's 64-row operand may come from registers, so weights that need decoding take that
// side, from checkpoint layout. Tokens take the side that runs from 8 to 256, in shared memory.
// Blocks are persistent: math warpgroups share each tile or take turns, and one more warpgroup
// loads.
#include "wgmma_loaders.cuh"
#include "wgmma_math.cuh"

DEVICE void run_loader(const Launch& launch, int warp) {
  const int thread = threadIdx.x - MATH_THREADS;
  if (warp <= 1 && threadIdx.x % 32 == 0) {
    const TensorMap& map = warp == 0 ? launch.codes : launch.tokens;
    if constexpr (IS_LIST) acquire_map(map);
    else if (warp == 0 || !GATHERS) prefetch_map(map);
  }
  if (warp == 0) return load_weights(launch);
  wait_for_previous_kernel();
  if (GATHERS && thread - 32 < GATHER_THREADS) gather_tokens(launch.args, thread - 32);
  else if (warp == 1) load_tokens(launch);
  else if (PERMUTES) permute_tokens(thread - 64);
}

DEVICE void run_block(const Launch& launch) {
  const int warp = uniform(threadIdx.x / 32);
  init_barriers(warp);
#if REBASES
  fill_tables();
#endif
  if constexpr (MULTICAST > 1) sync_cluster();
  else __syncthreads();
  release_next_kernel();
  if (warp >= MATH_THREADS / 32) {
    if constexpr (MATH_REGISTERS > 0) shrink_registers<LOADER_REGISTERS>();
    run_loader(launch, warp - MATH_THREADS / 32);
  } else {
    if constexpr (MATH_REGISTERS > 0) grow_registers<MATH_REGISTERS>();
    wait_for_previous_kernel();
    multiply_tiles(launch.args);
  }
}

#if IS_LIST
extern "C" __global__ void __launch_bounds__(MATH_THREADS + 128, RESIDENT)
    narrowgemm_wgmma(const Launch* __restrict__ table) {
  run_block(table[blockIdx.y]);
}
#else
extern "C" __global__ void __launch_bounds__(MATH_THREADS + 128, RESIDENT)
    narrowgemm_wgmma(const __grid_constant__ Launch launch) {
  run_block(launch);
}
#endif
