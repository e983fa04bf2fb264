// Reads one scale or one value of an operand in any format, from global memory. This is for
// epilogues and for scales that change seldom: the main loops' fast decoding is in dequantize.cuh.
#pragma once
#include "arguments.cuh"

// A block scale lies at scale_row(...) + scale_column(...). Swizzled scales come in tiles of 128
// rows by 4 columns, 512 bytes each (see formats/layouts.py), and their view's row stride is that
// of 128 rows.
DEVICE u8* scale_row(bool swizzled, const View& scales, int matrix, int row) {
  return swizzled ? scales.at(matrix, row / 128) + row % 32 * 16 + row % 128 / 32 * 4
                  : scales.at(matrix, row);
}

DEVICE u32 scale_column(bool swizzled, u32 column) {
  return swizzled ? column / 4 * 512 + column % 4 : column;
}

// Exact, for any element. A code for Inf or NaN gives NaN.
DEVICE float decode(u32 code, Element element) {
  const u32 sign = 1 << (element.bits - 1);
  const float magnitude = __uint_as_float(code % sign << (23 - element.mantissa_bits)) *
                          power_of_two(127 - element.bias);
  if (magnitude > element.max || (!element.has_negative_zero && code == sign))
    return __uint_as_float(NAN_BITS);
  return code & sign ? -magnitude : magnitude;
}

DEVICE float decode_e8m0(u32 code) {
  const float power = __uint_as_float(max(code << 23, 1u << 22));  // code 0 is a subnormal
  return fmaf(power, 0.f, power);                                  // code 255: Inf x 0 is NaN
}

// Where the block scales of a row of the operand start.
template <const Encoding& E>
DEVICE const u8* scales_of_row(const Operand& operand, int matrix, u32 row) {
  return scale_row(E.swizzled, operand.scale, matrix, row / max(E.block_rows, 1));
}

template <const Encoding& E>
DEVICE float block_scale(const Operand& operand, const u8* row_scales, u32 k) {
  const u32 column = E.block_columns ? k / max(E.block_columns, 1) : 0;
  const u8* const at = row_scales + scale_column(E.swizzled, column) * operand.scale.column_stride;
  if constexpr (E.scale == Type::e8m0) return decode_e8m0(*at);
  else if constexpr (E.scale == Type::e4m3) return decode(*at, E4M3);
  else return load_float<E.scale>(at);
}

// A row's "late" scale is all that cannot be folded into its elements exactly, and so multiplies
// accumulators instead: the global scale, times any block scale in a wide type. This finds a row's
// addresses once, for a loop that asks at many places along K.
template <const Encoding& E>
struct LateScales {
  const u8* row_scales;
  float global_scale;

  DEVICE static LateScales of(const Operand& operand, int matrix, int row) {
    return {scales_of_row<E>(operand, matrix, row),
            E.has_global ? operand.global_scale.float_at(matrix, row) : 1.f};
  }

  DEVICE float at(const Operand& operand, int k) const {
    if constexpr (E.scaling == Scaling::none || E.scaling == Scaling::folded) return global_scale;
    else if constexpr (E.scaling == Scaling::per_k_block || E.scaling == Scaling::epilogue)
      return block_scale<E>(operand, row_scales, k) * global_scale;
    else static_assert(UNHANDLED<E.scaling>);
  }
};

template <const Encoding& E>
DEVICE float late_scale(const Operand& operand, int matrix, int row, int k = 0) {
  return LateScales<E>::of(operand, matrix, row).at(operand, k);
}

// One value, with all its scales, in a type that they cannot overflow.
template <const Encoding& E>
DEVICE double dequantize_one(const Operand& operand, int matrix, int row, int k) {
  const View& view = operand.data;
  const u8* const data = view.at(matrix, row);
  const i64 stride = view.column_stride;
  if constexpr (E.data != Type::narrow) {
    const i64 offset = matrix * view.matrix_stride + row * view.row_stride + k * stride;
    return load_float<E.data>(view.base + offset);
  } else {
    // A row is one little-endian string of bits, so a code lies in at most two bytes.
    const u64 bits = E.element.bits, first = k * bits;
    const u32 bytes = data[first / 8 * stride] | data[(first + bits - 1) / 8 * stride] << 8;
    double value = decode(bytes >> first % 8 & ((1 << bits) - 1), E.element);
    if constexpr (E.scaling == Scaling::folded)
      value *= block_scale<E>(operand, scales_of_row<E>(operand, matrix, row), k);
    return value * late_scale<E>(operand, matrix, row, k);
  }
}
