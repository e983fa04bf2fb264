// The end of the epilogue: rounds a thread's results to the output type and stores them. A narrow
// output is quantised here. That arithmetic repeats formats/codec.py and formats/rules.py step for
// step, so that the bytes are the same as theirs.
#pragma once
#include "operand.cuh"

// A thread handles a "vector" of this many adjacent results of one row at a time.
constexpr int VECTOR = 8;

// Rounding must not take a finite value to one that dequantises above this. It is `finite_limit` of
// fp32 in formats/rules.py, which also explains the caps below.
constexpr float FINITE_LIMIT = 0x1.fffffp127f;
constexpr float LARGEST_AMAX = 0x1.ffffcp127f;  // from which an fp32 scale comes back finite

// The nearest code, saturating at `ceiling`, which must be one of the element's values.
DEVICE u32 encode(float value, Element element, float ceiling) {
  const float magnitude = fminf(fabsf(value), ceiling);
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

// To the element's spacing, among its normal numbers and its subnormals. It does not saturate.
DEVICE float round_down(float magnitude, Element element) {
  const int smallest = 1 - element.bias - element.mantissa_bits;  // its exponent
  const float normal =
      __int_as_float(__float_as_int(magnitude) & -(1 << (23 - element.mantissa_bits)));
  return fminf(normal, floorf(magnitude * power_of_two(-smallest)) * power_of_two(smallest));
}

// The largest element that stays finite under a block's scale, given the scale's inverse. Only an
// E8M0 scale needs this cap: for the others, `store_block_scale` caps the scale instead.
DEVICE float element_ceiling(float inverse_scale) {
  if constexpr (OUT.scale != Type::e8m0) return OUT.element.max;
  return fminf(OUT.element.max, round_down(fabsf(inverse_scale) * FINITE_LIMIT, OUT.element));
}

// Chooses and stores the scale of a block of the result. Returns what its values must be multiplied
// by before they are encoded, which is NaN if any of them is not finite. Adjacent lanes hold the
// block's vectors, and must call this together.
template <Type SCALE = OUT.scale>
DEVICE float store_block_scale(const Arguments& args, int group, int row, int column,
                               const float (&values)[VECTOR]) {
  constexpr int LANES = OUT.block_columns ? OUT.block_columns / VECTOR : 1;
  u32 amax_bits = 0;  // compared as integers, so that a NaN wins
  FOR_UNROLLED (const float value : values)
    amax_bits = max(amax_bits, __float_as_uint(value) & 0x7FFFFFFF);
  const u32 lanes = WHOLE_WARP >> (32 - LANES) << (threadIdx.x % 32 / LANES * LANES);
  FOR_UNROLLED (int distance = 1; distance < LANES; distance *= 2)
    amax_bits = max(amax_bits, __shfl_xor_sync(lanes, amax_bits, distance));

  // `wanted` is the scale before it is rounded to its type; for fp32, the amax itself.
  const float global = OUT.has_global ? args.out.global_scale.float_at(group, row) : 1.f;
  const float inverse = global != global ? global : finite_quotient(1.f, global);
  const float per_amax =
      SCALE == Type::fp32 ? inverse : __fmul_rn(inverse, float(1. / OUT.element.max));
  float most = FLOAT_MAX;
  if constexpr (SCALE != Type::e8m0) most = fminf(fabsf(per_amax) * FINITE_LIMIT, FLOAT_MAX);
  if constexpr (SCALE == Type::e4m3) most = round_down(most, E4M3);
  float wanted = fabsf(__fmul_rn(__uint_as_float(amax_bits), per_amax));
  if (wanted > most && amax_bits < INFINITY_BITS) wanted = most;
  const u32 wanted_bits = __float_as_uint(wanted) & 0x7FFFFFFF;  // fabsf may keep a NaN's sign
  const bool not_finite = wanted_bits >= INFINITY_BITS;

  u32 stored;
  float multiplier;
  if constexpr (SCALE == Type::fp32) {
    const float stretch =
        wanted_bits ? finite_quotient(OUT.element.max, fminf(wanted, LARGEST_AMAX)) : 1.f;
    stored = not_finite ? NAN_BITS : __float_as_uint(finite_quotient(1.f, stretch));
    multiplier = fminf(__fmul_rn(stretch, inverse), FLOAT_MAX);
  } else if constexpr (SCALE == Type::e4m3) {
    stored = not_finite ? E4M3.nan_code : encode(wanted, E4M3, E4M3.max);
    multiplier = finite_quotient(1.f, __fmul_rn(from_fp16(stored << 7) * 256.f, global));
  } else if constexpr (SCALE == Type::e8m0) {  // rounded up to a power of two
    stored = not_finite               ? 255
             : wanted_bits <= 1 << 22 ? 0
                                      : min((wanted_bits + 0x7FFFFF) >> 23, 254u);
    multiplier =
        finite_quotient(1.f, __fmul_rn(__uint_as_float(max(stored << 23, 1u << 22)), global));
  } else {
    static_assert(UNHANDLED<SCALE>);
  }

  if (column % (LANES * VECTOR) == 0 && column < out_columns(args)) {
    u8* const scales = scale_row(OUT.swizzled, args.out.scale, group, row);
    const u32 at = scale_column(OUT.swizzled, column / (LANES * VECTOR));
    if constexpr (SCALE == Type::fp32) ((u32*)scales)[at] = stored;
    else scales[at] = stored;
  }
  return not_finite ? __uint_as_float(NAN_BITS) : multiplier;
}

// Stores the first `count` items: by stores of type Wide if all are wanted and `to` is aligned, and
// otherwise one by one.
template <class Wide, class Item, int ITEMS>
DEVICE void store_items(u8* to, const Item (&items)[ITEMS], int count) {
  if (EPILOGUE.aligned_out ? count > 0 : count >= ITEMS && u64(to) % sizeof(Wide) == 0) {
    FOR_UNROLLED (int i = 0; i < ITEMS * sizeof(Item) / sizeof(Wide); ++i)
      ((Wide*)to)[i] = ((const Wide*)items)[i];
  } else if constexpr (!EPILOGUE.aligned_out) {
    FOR_UNROLLED (int i = 0; i < ITEMS; ++i)
      if (i < count) ((Item*)to)[i] = items[i];
  }
}

// Packs the first `count` codes. Eight codes of BITS bits take BITS bytes.
template <int BITS = OUT.element.bits>
DEVICE void store_codes(u8* row, int column, int count, const u32 (&codes)[VECTOR]) {
  u64 packed = 0;
  FOR_UNROLLED (int i = 0; i < VECTOR; ++i) packed |= u64(codes[i]) << BITS * i;
  alignas(8) u8 bytes[BITS];
  FOR_UNROLLED (int i = 0; i < BITS; ++i) bytes[i] = packed >> 8 * i;
  u8* const to = row + column / VECTOR * BITS;
  if constexpr (BITS == 8) store_items<u64>(to, bytes, count);
  else if constexpr (BITS == 6) store_items<u16>(to, bytes, ceil_div(count, 4) * 3);
  else if constexpr (BITS == 4) store_items<u32>(to, bytes, ceil_div(count, 2));
  else static_assert(UNHANDLED<BITS>);
}

// Nothing is stored past the row's end. For a narrow output, `values` must be zero there, or they
// would count towards the block's amax.
template <Type TYPE = OUT.data>
DEVICE void store_vector(const Arguments& args, int group, int row, int column,
                         const float (&values)[VECTOR]) {
  u8* const to = args.out.data.at(group, row);
  const int count = max(0, out_columns(args) - column);
  if constexpr (TYPE == Type::fp32) {
    store_items<float4>(to + 4 * i64(column), values, count);
  } else if constexpr (TYPE == Type::bf16 || TYPE == Type::fp16) {
    alignas(16) u16 halves[VECTOR];
    FOR_UNROLLED (int i = 0; i < VECTOR; i += 2)
      *(u32*)&halves[i] = round_pair<TYPE>(values[i], values[i + 1]);
    store_items<uint4>(to + 2 * i64(column), halves, count);
  } else if constexpr (TYPE == Type::narrow) {
    float multiplier = 1.f;
    if constexpr (OUT.block_columns > 0)
      multiplier = store_block_scale(args, group, row, column, values);
    const float ceiling = element_ceiling(multiplier);
    u32 codes[VECTOR];
    FOR_UNROLLED (int i = 0; i < VECTOR; ++i)
      codes[i] = multiplier != multiplier
                     ? 0
                     : encode(__fmul_rn(values[i], multiplier), OUT.element, ceiling);
    store_codes(to, column, count, codes);
  } else {
    static_assert(UNHANDLED<TYPE>);
  }
}
