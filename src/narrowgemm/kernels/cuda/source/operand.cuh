// Reads one scale or one value of an operand in any format, from global memory.
#pragma once
#include "arguments.cuh"

// Slow, and exact. Whatever is not a number reads as NaN.
DEVICE float code_value(u32 code, Element element) {
  const u32 sign = 1 << (element.bits - 1);
  const float magnitude = __uint_as_float(code % sign << (23 - element.mantissa_bits)) *
                          power_of_two(127 - element.bias);
  if (magnitude > element.max || (!element.has_negative_zero && code == sign))
    return __uint_as_float(NAN_BITS);
  return code & sign ? -magnitude : magnitude;
}

DEVICE float e8m0_value(u32 code) {
  const float power = __uint_as_float(max(code << 23, 1u << 22));  // code 0 is a subnormal
  return fmaf(power, 0.f, power);                                  // code 255: Inf x 0 is NaN
}

DEVICE const u8* scales_of(const Operand& operand, Encoding encoding, int matrix, u32 row) {
  return scale_row(encoding.swizzled, operand.scales, matrix, row / max(encoding.block_rows, 1));
}

// `scales` are those of a row.
DEVICE float block_scale(const Operand& operand, Encoding encoding, const u8* scales, u32 k) {
  const u32 column = encoding.block_columns ? k / encoding.block_columns : 0;
  const u8* const at =
      scales + scale_column(encoding.swizzled, column) * operand.scales.column_stride;
  if (encoding.scale == Type::e8m0) return e8m0_value(*at);
  if (encoding.scale == Type::e4m3) return code_value(*at, Element{8, 3, 7, 0x7F, true, 448.f});
  return load_float(encoding.scale, at);
}

// The scales of a row that cannot join its elements: the global one, times one in fp32.
struct LateScales {
  const u8* scales;
  float global;

  DEVICE static LateScales of(const Operand& operand, Encoding encoding, int matrix, int row) {
    return {scales_of(operand, encoding, matrix, row),
            encoding.has_global ? operand.global.number(matrix, row) : 1.f};
  }

  DEVICE float at(const Operand& operand, Encoding encoding, int k) const {
    const bool has_own =
        encoding.scaling == Scaling::epilogue || encoding.scaling == Scaling::per_k_block;
    return (has_own ? block_scale(operand, encoding, scales, k) : 1.f) * global;
  }
};

DEVICE float late_scale(const Operand& operand, Encoding encoding, int matrix, int row, int k = 0) {
  return LateScales::of(operand, encoding, matrix, row).at(operand, encoding, k);
}

DEVICE double value_at(const Operand& operand, Encoding encoding, int matrix, int row, int k) {
  const u8* const data = operand.data.at(matrix, row);
  const i64 stride = operand.data.column_stride;
  if (encoding.data != Type::narrow) return load_float(encoding.data, data + k * stride);
  // A row is one little-endian string of bits.
  const u64 bits = encoding.element.bits, first = k * bits;
  const u32 bytes = data[first / 8 * stride] | data[(first + bits - 1) / 8 * stride] << 8;
  double value = code_value(bytes >> first % 8 & ((1 << bits) - 1), encoding.element);
  if (encoding.scaling == Scaling::folded)
    value *= block_scale(operand, encoding, scales_of(operand, encoding, matrix, row), k);
  return value * late_scale(operand, encoding, matrix, row, k);
}
