// Scalar types and small helpers, for every kernel. NVRTC has no standard library.
#pragma once

#define DEVICE __device__ __forceinline__
#define FOR_UNROLLED _Pragma("unroll") for
#define FOR_ROLLED _Pragma("unroll 1") for

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// End each `if constexpr` chain over an enum with `else static_assert(UNHANDLED<MEMBER>)`, so that
// a member without a branch fails to compile.
template <auto>
constexpr bool UNHANDLED = false;

// As std::conditional_t.
template <bool CONDITION, class IfTrue, class IfFalse>
struct Selection {
  using type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Selection<false, IfTrue, IfFalse> {
  using type = IfFalse;
};
template <bool CONDITION, class IfTrue, class IfFalse>
using Select = typename Selection<CONDITION, IfTrue, IfFalse>::type;

// What a tensor holds. `none` is for a tensor that the call lacks, `narrow` for the codes of an
// `Element` (FP4, FP6 or FP8), and the last two are for block scales.
enum class Type { none, bf16, fp16, fp32, int32, int64, narrow, e4m3, e8m0 };

constexpr u32 WHOLE_WARP = 0xFFFFFFFF;
constexpr int LARGEST_INT = 0x7FFFFFFF;
constexpr float FLOAT_MAX = 3.402823466e38f;
constexpr u32 INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// For a value that all lanes of the warp already share. The shuffle proves that to ptxas, which
// can then keep it in a uniform register, and branch on it without handling divergence.
DEVICE int warp_uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

DEVICE bool is_finite(float value) { return fabsf(value) <= FLOAT_MAX; }

DEVICE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

DEVICE float from_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two floats to a 16-bit type, and packs them into one register.
template <Type TYPE>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (TYPE == Type::bf16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else if constexpr (TYPE == Type::fp16)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else static_assert(UNHANDLED<TYPE>);
  return pair;
}

template <Type TYPE>
DEVICE float as_float(u32 bits) {
  if constexpr (TYPE == Type::bf16) return from_bf16(bits);
  else if constexpr (TYPE == Type::fp16) return from_fp16(bits);
  else if constexpr (TYPE == Type::fp32) return __uint_as_float(bits);
  else static_assert(UNHANDLED<TYPE>);
}

template <Type TYPE>
DEVICE float load_float(const u8* base, int index = 0) {
  return as_float<TYPE>(TYPE == Type::fp32 ? ((const u32*)base)[index] : ((const u16*)base)[index]);
}

template <Type TYPE>
DEVICE i64 load_index(const u8* base, int index) {
  if constexpr (TYPE == Type::int64) return ((const i64*)base)[index];
  else if constexpr (TYPE == Type::int32) return ((const int*)base)[index];
  else static_assert(UNHANDLED<TYPE>);
}
