// What a launch passes, field for field as arguments.py packs it, and where things are in it.
// "Tokens" are the rows of a; "channels" are the rows of the weights, b.
#pragma once
#include "types.cuh"

// A stack of matrices. Strides are in bytes, and 0 where an axis is shared. Columns are adjacent,
// but for those of `a` and of its scales.
struct View {
  u8* base;
  i64 matrix_stride, row_stride, column_stride;

  DEVICE u8* at(int matrix, int row) const {
    return base + matrix * matrix_stride + row * row_stride;
  }
  DEVICE float number(int matrix, int row) const { return *(const float*)at(matrix, row); }
};

struct Operand {
  View data, scales, global;
};

struct Arguments {
  View tokens, token_scale;  // `a` as the route stages it, which may be `a` itself
  Operand a, b, out;
  View bias, c, alphas, betas;
  View edges, total, gather;
  float alpha, beta;
  int total_number;
  float gate_slope, gate_limit, up_offset;
  int groups, m, n, k;
  int token_rows;  // differs from m under a gather
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

constexpr bool GATED = GATING != Gating::none;
constexpr bool GATHERS = GATHER_TYPE != Type::none;
// A block's tile is COLUMNS x CHANNELS. An fp16 token that was split in two takes two columns.
constexpr int TILE_TOKENS = COLUMNS / PLANES;
constexpr int TILE_OUTPUTS = GATED ? CHANNELS / 2 : CHANNELS;

// False, unknown to the assembler.
DEVICE bool never(const Arguments& args) { return args.k < 0; }

DEVICE int output_width(const Arguments& args) { return GATED ? args.n / 2 : args.n; }

// One tile of the result.
struct Work {
  int group;
  int token, output;  // where the tile starts
  int tokens;         // how many rows it writes,
  int live;           // and how many of those are products; the rest are zeros
  int k_begin, k_end;
};

// The weight row behind a tile's channel, which may lie past N. Gate and up must meet in one tile,
// so with halves a tile takes half its channels from each.
DEVICE int weight_row(const Arguments& args, const Work& work, int channel) {
  if constexpr (GATING == Gating::halves)
    return work.output + channel % TILE_OUTPUTS + channel / TILE_OUTPUTS * (args.n / 2);
  else return work.output * (GATED ? 2 : 1) + channel;
}

// The row of a behind a row of the result, or -1 where a gather points outside a.
DEVICE int source_row(const Arguments& args, int token) {
  if constexpr (!GATHERS) return token;
  const i64 row = load_index<GATHER_TYPE>(args.gather.base, token);
  return row >= 0 && row < args.token_rows ? row : -1;
}

// A row of `args.tokens` that is safe to read for a tile's column. Columns never mix, so what a
// spare one reads does not matter.
DEVICE int column_row(const Arguments& args, const Work& work, int column) {
  const int token = work.token + min(column / PLANES, work.live - 1);
  return max(source_row(args, token), 0) * PLANES + column % PLANES;
}

// Where a row's scales start, and how far along them a column is. The row stride of swizzled
// scales is that of a band of 128 rows.
DEVICE u8* scale_row(bool swizzled, const View& scales, int matrix, int row) {
  return swizzled ? scales.at(matrix, row / 128) + row % 32 * 16 + row % 128 / 32 * 4
                  : scales.at(matrix, row);
}

DEVICE u32 scale_column(bool swizzled, u32 column) {
  return swizzled ? column / 4 * 512 + column % 4 : column;
}
