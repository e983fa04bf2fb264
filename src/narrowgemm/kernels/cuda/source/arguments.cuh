// What a product kernel is given at run time. arguments.py declares the same structs, by name.
#pragma once
#include "config.cuh"

// A stack of matrices. Strides are in bytes, and 0 along an axis that is broadcast. Only `a` and
// its scales may have columns that are not adjacent. A tensor that the call lacks is all zeros.
struct View {
  u8* base;
  i64 matrix_stride, row_stride, column_stride;

  DEVICE u8* at(int matrix, int row) const {
    return base + matrix * matrix_stride + row * row_stride;
  }
  DEVICE float float_at(int matrix, int row) const { return *(const float*)at(matrix, row); }
};

struct Operand {
  View data, scale, global_scale;
};

struct Arguments {
  // What the main loop reads for `a`: `a` itself, or the result of a pass over it.
  View tokens;
  View token_scales;  // one float for each row of rebased or rounded tokens
  Operand a, b, out;  // as the caller stores them
  View bias, c;
  View alphas, betas;  // where they are tensors
  View group_values;   // the groups' sizes, ends, starts or counts
  View total;          // where the last group ends, under GroupKind::starts, if it is a tensor
  View gather;         // for each row of the result, its row of `a`
  float alpha, beta;   // where they are numbers
  int total_number;    // likewise
  float gate_slope, gate_limit, up_offset;  // `alpha`, `limit` and `up_offset` of ng.Gated
  int groups;                               // or matrices in a batch
  int m, n, k;                              // n counts the rows of b, before any gating
  int a_rows;                               // which differs from m only under a gather
};
static_assert(sizeof(Arguments) == PROBLEM.argument_bytes);

// Always false, but the compilers cannot know that. It stops optimisations that cost registers.
DEVICE bool opaque_false(const Arguments& args) { return args.k < 0; }

DEVICE int out_columns(const Arguments& args) { return GATED ? args.n / 2 : args.n; }

// A kernel's one parameter is a T. For a list of products it is a table of them instead, in global
// memory, with an entry for each row of the grid. `own_entry` takes either.
#if IS_LIST
#define KERNEL_PARAMETER(T) const T* __restrict__
template <class T>
DEVICE const T& own_entry(const T* table) {
  return table[blockIdx.y];
}
#else
#define KERNEL_PARAMETER(T) const __grid_constant__ T
template <class T>
DEVICE const T& own_entry(const T& parameter) {
  return parameter;
}
#endif
