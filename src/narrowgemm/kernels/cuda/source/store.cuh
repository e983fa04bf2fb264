// Rounds a thread's eight adjacent results to the output type, with block scales if it has them.
// The arithmetic repeats formats/codec.py and formats/rules.py step for step.
#pragma once
#include "arguments.cuh"

constexpr int PIECE = 8;

DEVICE u32 encode(float value, Element element) {
  const float magnitude = fminf(fabsf(value), element.max);
  const int lowest = 128 - element.bias, exponent = max(__float_as_int(magnitude) >> 23, lowest);
  // Adding a number whose last place is the element's spacing rounds to nearest even.
  const int magic = (exponent + 23 - element.mantissa_bits) << 23;
  const u32 code = ((exponent - lowest) << element.mantissa_bits) +
                   (__float_as_int(__fadd_rn(magnitude, __int_as_float(magic))) - magic);
  const bool negative = __float_as_int(value) < 0 && (element.has_negative_zero || code);
  return value != value ? element.nan_code : code | negative << (element.bits - 1);
}

DEVICE float finite_quotient(float numerator, float denominator) {
  return fminf(__fdiv_rn(numerator, denominator), FLOAT_MAX);
}

// Stores the block's scale, and returns the multiplier that takes its values to elements: NaN for
// a block that is not finite. The OUT.block_columns / PIECE lanes of a block call this together.
DEVICE float store_scale(const Arguments& args, int group, int token, int output,
                         const float (&values)[PIECE]) {
  constexpr int LANES = OUT.block_columns ? OUT.block_columns / PIECE : 1;
  u32 amax_bits = 0;  // as integers, NaN compares largest
  FOR_UNROLLED (const float value : values)
    amax_bits = max(amax_bits, __float_as_uint(value) & 0x7FFFFFFF);
  const u32 lanes = WHOLE_WARP >> (32 - LANES) << (threadIdx.x % 32 / LANES * LANES);
  FOR_UNROLLED (int distance = 1; distance < LANES; distance *= 2)
    amax_bits = max(amax_bits, __shfl_xor_sync(lanes, amax_bits, distance));

  const float global = OUT.has_global ? args.out.global.number(group, token) : 1.f;
  const float inverse = global != global ? global : finite_quotient(1.f, global);
  const float per_element =
      OUT.scale == Type::fp32 ? inverse : __fmul_rn(inverse, float(1. / OUT.element.max));
  const float demand = __fmul_rn(__uint_as_float(amax_bits), per_element);
  const u32 demand_bits = __float_as_uint(demand) & 0x7FFFFFFF;
  const bool broken = demand_bits >= INFINITY_BITS;

  u32 stored;
  float multiplier;
  if constexpr (OUT.scale == Type::fp32) {
    const float stretch = demand_bits ? finite_quotient(OUT.element.max, demand) : 1.f;
    stored = broken ? NAN_BITS : __float_as_uint(finite_quotient(1.f, stretch));
    multiplier = fminf(__fmul_rn(stretch, inverse), FLOAT_MAX);
  } else if constexpr (OUT.scale == Type::e4m3) {
    stored = broken ? 0x7F : encode(fabsf(demand), Element{8, 3, 7, 0x7F, true, 448.f});
    multiplier = finite_quotient(1.f, __fmul_rn(from_fp16(stored << 7) * 256.f, global));
  } else {
    stored = broken ? 255 : demand_bits <= 1 << 22 ? 0 : min((demand_bits + 0x7FFFFF) >> 23, 254u);
    multiplier =
        finite_quotient(1.f, __fmul_rn(__uint_as_float(max(stored << 23, 1u << 22)), global));
  }

  if (output % (LANES * PIECE) == 0 && output < output_width(args)) {
    u8* const row = scale_row(OUT.swizzled, args.out.scales, group, token);
    const u32 column = scale_column(OUT.swizzled, output / (LANES * PIECE));
    if constexpr (OUT.scale == Type::fp32) ((u32*)row)[column] = stored;
    else row[column] = stored;
  }
  return broken ? __uint_as_float(NAN_BITS) : multiplier;
}

// Stores the first `count` units: at once where they are all there and aligned, else one by one.
// WHOLE_PIECES promises that rows are aligned, and end with a piece.
template <class Vector, class Unit, int UNITS>
DEVICE void store_units(u8* to, const Unit (&units)[UNITS], int count) {
  if (WHOLE_PIECES ? count > 0 : count >= UNITS && u64(to) % sizeof(Vector) == 0) {
    FOR_UNROLLED (int i = 0; i < sizeof(units) / sizeof(Vector); ++i)
      ((Vector*)to)[i] = ((const Vector*)units)[i];
  } else if constexpr (!WHOLE_PIECES) {
    FOR_UNROLLED (int i = 0; i < UNITS; ++i)
      if (i < count) ((Unit*)to)[i] = units[i];
  }
}

DEVICE void store_codes(u8* row, int output, int count, const u32 (&codes)[PIECE]) {
  constexpr int BITS = OUT.element.bits;  // also the bytes of a piece
  u64 packed = 0;
  FOR_UNROLLED (int i = 0; i < PIECE; ++i) packed |= u64(codes[i]) << BITS * i;
  alignas(8) u8 bytes[BITS];
  FOR_UNROLLED (int i = 0; i < BITS; ++i) bytes[i] = packed >> 8 * i;
  u8* const to = row + output / PIECE * BITS;
  if constexpr (BITS == 8) store_units<u64>(to, bytes, count);
  else if constexpr (BITS == 6) store_units<u16>(to, bytes, ceil_div(count, 4) * 3);
  else store_units<u32>(to, bytes, ceil_div(count, 2));
}

// `values` must be zero past the row's end, where they would count towards a block's amax.
DEVICE void store_piece(const Arguments& args, int group, int token, int output,
                        const float (&values)[PIECE]) {
  u8* const row = args.out.data.at(group, token);
  const int count = max(0, output_width(args) - output);
  if constexpr (OUT.data == Type::fp32) {
    store_units<float4>(row + 4 * i64(output), values, count);
  } else if constexpr (OUT.data != Type::narrow) {
    alignas(16) u16 halves[PIECE];
    FOR_UNROLLED (int i = 0; i < PIECE; i += 2)
      *(u32*)&halves[i] = round_pair<OUT.data>(values[i], values[i + 1]);
    store_units<uint4>(row + 2 * i64(output), halves, count);
  } else {
    const float multiplier =
        OUT.block_columns ? store_scale(args, group, token, output, values) : 1.f;
    u32 codes[PIECE];
    FOR_UNROLLED (int i = 0; i < PIECE; ++i)
      codes[i] =
          multiplier != multiplier ? 0 : encode(__fmul_rn(values[i], multiplier), OUT.element);
    store_codes(row, output, count, codes);
  }
}
