// Stream-K: keeps every SM busy through the last wave of a dense product.
//
// If that wave has fewer tiles than the grid has blocks, each tile gets an "owner", and the spare
// blocks become "helpers". A helper takes the end of K off some tiles, and leaves its accumulators
// for each in a "slot" in global memory. The owner adds them to its own, and runs the epilogue:
//
//   block 0, a helper   | tile 0, end | tile 1, end | tile 2, end |
//   block 1             | tile 0, all but the end                 | + slot 0, epilogue
//   block 2             | tile 1, all but the end                 | + slot 1, epilogue
//   block 3             | tile 2, all but the end                 | + slot 2, epilogue
//
// The order of the sum is fixed, so results repeat. Unlike with equal shares of one long stream,
// the owners stay in step along K, and so still share operands in L2.
//
// Helpers never wait, and are the first blocks of the grid, so an owner never waits for a block
// that has not started. Under multicast, read "cluster" for "block".
#pragma once
#include "stream_k_slot.cuh"

// stream_k.py fills it in. Without slots, no tile is shared.
struct StreamK {
  u8* slots;
  int full_waves;
  int tiles;     // in the last wave
  int helpers;   // of each of those
  int k_blocks;  // that a helper takes of a tile

  // Returns the index of the tile that `block` works on at its `turn`, and narrows the task to its
  // share. An index of LARGEST_INT says that it is done.
  template <class Task>
  DEVICE int assign(int block, int blocks, int turn, Task& task) const {
    if (!slots || turn < full_waves) return turn * blocks + block;
    const int spare = blocks - tiles, owned = task.k_block_end - helpers * k_blocks;
    if (block >= spare) {
      task.slot = block - spare, task.k_block_end = owned;
      if (turn > full_waves) return LARGEST_INT;
    } else {
      // Tile t has the slots t, t + tiles, and so on, which the helpers take in turn.
      task.slot = (turn - full_waves) * spare + block;
      task.k_block_begin = owned + task.slot / tiles * k_blocks;
      task.k_block_end = task.k_block_begin + k_blocks;
      if (task.slot >= helpers * tiles) return LARGEST_INT;
    }
    return full_waves * blocks + task.slot % tiles;
  }
};
