// One tile of the product, and which rows of the operands lie behind it.
//
// Throughout the kernels, `m` in [0, BLOCK_M) and `n` in [0, BLOCK_N) are coordinates in a tile.
#pragma once
#include "arguments.cuh"

// The part of the result that a tile gives. A token may take two of its rows, and a gated result
// takes two of its columns.
constexpr int TILE_TOKENS = BLOCK_M / MATH.rows_per_token;
constexpr int TILE_OUT_COLUMNS = GATED ? BLOCK_N / 2 : BLOCK_N;

struct WorkTile {
  int group;                // or matrix of a batch
  int out_row, out_column;  // where it starts in the result
  int rows;                 // how many rows of the result it writes
  int live_rows;            // how many of those hold products; the rest are in no group, and zero
  int k_begin, k_end;       // all of K, unless the product is K-grouped
};

// The row of `b` behind a tile's column `n`. It may lie past N. A gate and its up value must meet
// in one tile, so under GateLayout::halves a tile takes half its rows from each half of `b`.
template <GateLayout GATE = EPILOGUE.gate>
DEVICE int weight_row(const Arguments& args, const WorkTile& tile, int n) {
  if constexpr (GATE == GateLayout::none) return tile.out_column + n;
  else if constexpr (GATE == GateLayout::interleaved) return tile.out_column * 2 + n;
  else if constexpr (GATE == GateLayout::halves)
    return tile.out_column + n % TILE_OUT_COLUMNS + n / TILE_OUT_COLUMNS * (args.n / 2);
  else static_assert(UNHANDLED<GATE>);
}

// The row of `a` behind a row of the result, or -1 where a gather's index lies outside `a`.
DEVICE int a_row_of(const Arguments& args, int out_row) {
  if constexpr (GATHERS) {
    const i64 row = load_index<PROBLEM.gather_type>(args.gather.base, out_row);
    return row >= 0 && row < args.a_rows ? row : -1;
  } else {
    return out_row;
  }
}

// The row of `args.tokens` behind a tile's row `m`, clamped so that it is always safe to read.
// Rows never mix in a product, and the epilogue discards those that were clamped.
DEVICE int token_row(const Arguments& args, const WorkTile& tile, int m) {
  const int out_row = tile.out_row + min(m / MATH.rows_per_token, tile.live_rows - 1);
  return max(a_row_of(args, out_row), 0) * MATH.rows_per_token + m % MATH.rows_per_token;
}
