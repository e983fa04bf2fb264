// The role of the wgmma kernel's math warpgroups: multiply, by the route's main loop, and finish.
#pragma once
#include "wgmma_finish.cuh"
#include "wgmma_widths.cuh"
#include MAIN_LOOP

#if !TOKENS_ARE_ROWS
// Each width has a whole loop of its own. A branch inside the loop costs a tenth of its speed.
template <int WIDTH = COLUMNS>
DEVICE void multiply_task(float (&sums)[SUMS], Rings& rings, const Arguments& args,
                          const Task& task, const Product& product) {
  if constexpr (WIDTH > NARROWEST)
    if (uniform(task.width) < WIDTH)
      return multiply_task<WIDTH - WIDTH_STEP>(sums, rings, args, task, product);
  multiply_stages<WIDTH>(sums, rings, args, task, product);
}
#endif

// In ping-pong, a team enters the rings when the other has left them, and finishes its tile while
// the other multiplies.
DEVICE void multiply_tiles(const Arguments& args) {
  Rings rings;
  for_each_task([&](const Task& task, TaskRing place) {
    if (place.stage % TEAMS != team()) {
      rings.weights.skip(task.stages());
      rings.tokens.skip(task.stages() * (STEPS / TOKEN_STEPS));
      return;
    }
    const Epilogue epilogue(args, task.work);
    float sums[SUMS] = {};
    if constexpr (TEAMS > 1) wait(place.previous().done(), place.previous().phase);
    multiply_task(sums, rings, args, task, epilogue.product);
    if (TEAMS > 1 && threadIdx.x % 32 == 0) arrive(place.done());
    const Work copy = task.work;  // where registers can be spared for it
    const Work& work = MAY_OVERFLOW && !LIGHT_EPILOGUE ? task.work : copy;
    if constexpr (SPLITS_K) finish_split_tile(args, work, epilogue, sums);
    else finish_tile(args, work, epilogue, sums);
  });
  if constexpr (CLUSTER > 1) outlive_cluster();
}
