// The vocabulary of every kernel. "config.cuh" is generated for each variant, from these types.
#pragma once

#define DEVICE __device__ __forceinline__
#define FOR_UNROLLED _Pragma("unroll") for
#define FOR_ROLLED _Pragma("unroll 1") for

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Type { none, bf16, fp16, fp32, int32, int64, narrow, e4m3, e8m0 };
enum class Layout { dense, m_grouped, masked, k_grouped };
enum class Edges { none, sizes, ends, starts, counts };
enum class Gating { none, halves, interleaved };
enum class Scaling { none, folded, per_k_block, epilogue };  // as in problem.py
enum class Route { decoded, rebased, stored };               // as in routes.py

// A narrow floating-point type, as in formats/elements.py.
struct Element {
  int bits, mantissa_bits, bias, nan_code;
  bool has_negative_zero;
  float max;
};

// How an operand is stored. A side of its block is 0 where it spans the axis.
struct Encoding {
  Type data;
  Element element;
  Type scale;
  Scaling scaling;
  int block_rows, block_columns;
  bool swizzled, has_global, global_per_row;
  int least_lift;
};

template <auto>
constexpr bool UNHANDLED = false;

#include "activation.cuh"
#include "config.cuh"

constexpr u32 WHOLE_WARP = 0xFFFFFFFF;
constexpr float FLOAT_MAX = 3.402823466e38f;
constexpr u32 INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Tells the compiler that every lane of the warp has the same value.
DEVICE int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

DEVICE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

DEVICE float from_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

template <Type TYPE>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (TYPE == Type::bf16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

DEVICE bool is_finite(float value) { return fabsf(value) <= FLOAT_MAX; }

DEVICE float as_float(Type type, u32 bits) {
  return type == Type::bf16   ? from_bf16(bits)
         : type == Type::fp16 ? from_fp16(bits)
                              : __uint_as_float(bits);
}

DEVICE float load_float(Type type, const u8* base, int index = 0) {
  return as_float(type, type == Type::fp32 ? ((const u32*)base)[index] : ((const u16*)base)[index]);
}

template <Type TYPE>
DEVICE i64 load_index(const u8* base, int index) {
  if constexpr (TYPE == Type::int64) return ((const i64*)base)[index];
  else return ((const int*)base)[index];
}
