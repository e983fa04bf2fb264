// Instructions that need only one thread's registers. A register holds junk above its type's bits.

static const int BITS[] = {64, 32, 16, 8, 64, 32, 16, 8, 64, 32, 16, 8, 1, 64, 32, 16, 16, 8, 8};
static const struct {
  int mantissa_bits, bias;
  u32 largest;
} NARROW[] = {{10, 15, 0x7BFF}, {7, 127, 0x7F7F}, {3, 7, 0x7E}, {2, 15, 0x7B}};
static float narrow_values[4][1 << 16];

#define CAST(From, To, value) \
  ((union {                   \
     From from;               \
     To to;                   \
   }){value}                  \
       .to)

static bool is_signed(int type) { return type >= T_s64 && type <= T_s8; }

static u64 as_integer(int type, u64 bits) {
  const int spare = 64 - BITS[type];
  return is_signed(type) ? (u64)((i64)(bits << spare) >> spare) : bits << spare >> spare;
}

static void tabulate_narrow_values(void) {
  for (int type = T_f16; type <= T_e5m2; ++type)
    for (u32 code = 0, sign = 1 << (BITS[type] - 1); code < 2 * sign; ++code) {
      const __auto_type narrow = NARROW[type - T_f16];
      const int exponent = code % sign >> narrow.mantissa_bits, one = 1 << narrow.mantissa_bits;
      float value = ldexpf(code % one + (exponent ? one : 0),
                           (exponent ?: 1) - narrow.bias - narrow.mantissa_bits);
      if (code % sign > narrow.largest)
        value = type != T_e4m3 && code % sign == narrow.largest + 1 ? INFINITY : NAN;
      narrow_values[type - T_f16][code] = code & sign ? -value : value;
    }
}

static double as_real(int type, u64 bits) {
  if (type == T_f32) return CAST(u32, float, bits);
  if (type == T_f64) return CAST(u64, double, bits);
  if (type > T_f32) return narrow_values[type - T_f16][as_integer(type, bits)];
  return is_signed(type) ? (double)(i64)as_integer(type, bits) : (double)as_integer(type, bits);
}

// To nearest even. Conversions to FP8 always saturate.
static u64 from_real(int type, double value) {
  if (type == T_f64) return CAST(double, u64, value);
  const u32 sign = 1u << (BITS[type] - 1);
  if (isnan(value)) return sign - 1;
  if (type == T_f32) return CAST(float, u32, value);
  const __auto_type narrow = NARROW[type - T_f16];
  const double magnitude = fabs(value) < 0x1p130 ? fabs(value) : 0x1p130;
  const i64 lowest = 1024 - narrow.bias, own = CAST(double, u64, magnitude) >> 52;
  const i64 exponent = own > lowest ? own : lowest;
  const u64 magic = (u64)(exponent + 52 - narrow.mantissa_bits) << 52;
  const u64 code = ((exponent - lowest) << narrow.mantissa_bits) +
                   (CAST(double, u64, magnitude + CAST(u64, double, magic)) - magic);
  const u32 most = narrow.largest + (BITS[type] == 16);
  return (code < most ? code : most) | (signbit(value) ? sign : 0);
}

static bool compare(const Instruction* in, u64 first, u64 second) {
  enum { LT = 1, EQ = 2, GT = 4, UNORDERED = 8 };
  static const int ACCEPTED[] = {2, 5, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 8, 7};  // as in MODES
  const int type = in->source_type;
  int order;
  if (type >= T_f64) {
    const double a = as_real(type, first), b = as_real(type, second);
    order = a < b ? LT : a > b ? GT : a == b ? EQ : UNORDERED;
  } else {
    const u64 flip = (u64)is_signed(type) << 63;
    const u64 a = as_integer(type, first) ^ flip, b = as_integer(type, second) ^ flip;
    order = a < b ? LT : a > b ? GT : EQ;
  }
  return ACCEPTED[__builtin_ctz(in->modes)] & order;
}

static u64 convert(const Instruction* in, u64 bits) {
  if (in->type < T_f64 && in->source_type < T_f64)
    return as_integer(in->type, as_integer(in->source_type, bits));
  double value = as_real(in->source_type, bits);
  value = HAS(in, rzi) ? trunc(value) : HAS(in, rmi) ? floor(value) : value;
  if (HAS(in, sat)) value = fmin(fmax(value, 0), 1);
  return in->type < T_f64 ? (u64)(i64)value : from_real(in->type, value);
}

static u64 real_operation(const Instruction* in, u64 first, u64 second, u64 third) {
  const int type = in->type;
  const double a = as_real(type, first), b = as_real(type, second), c = as_real(type, third);
  switch (in->operation) {
    case OP_add: return from_real(type, a + b);
    case OP_sub: return from_real(type, a - b);
    case OP_mul: return from_real(type, a * b);
    case OP_fma: return from_real(type, type == T_f32 ? fmaf(a, b, c) : fma(a, b, c));
    case OP_div: return from_real(type, a / b);
    case OP_rcp: return from_real(type, 1 / a);
    case OP_min: return from_real(type, fmin(a, b));
    case OP_max: return from_real(type, fmax(a, b));
    case OP_abs: return from_real(type, fabs(a));
    case OP_neg: return from_real(type, -a);
    case OP_ex2: return from_real(type, exp2(a));
    case OP_copysign: return from_real(type, copysign(b, a));
  }
  require(false, "the emulator lacks this operation on floats");
  return 0;
}

static u32 permute(u64 bytes, u32 picks) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const u8 byte = bytes >> 8 * (picks & 7);
    result |= (u32)(picks & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

static u64 integer_operation(const Instruction* in, u64 first, u64 second, u64 c, u32 d) {
  const int type = in->type, bits = BITS[type];
  const u64 a = as_integer(type, first), b = as_integer(type, second);
  const bool sign = is_signed(type), less = sign ? (i64)a < (i64)b : a < b;
  const u32 shift = (u32)second < 63 ? second : 63;
  u64 result = 0;
  switch (in->operation) {
    case OP_and: return a & b;
    case OP_or: return a | b;
    case OP_xor: return a ^ b;
    case OP_not: return ~a;
    case OP_shl: return (u32)second < bits ? a << shift : 0;
    case OP_shr: return sign ? (u64)((i64)a >> shift) : (u32)second < bits ? a >> shift : 0;
    case OP_shf: return HAS(in, l) ? (b << 32 | a) << c % 32 >> 32 : (b << 32 | a) >> c % 32;
    case OP_prmt: return permute(b << 32 | a, c);
    case OP_lop3:
      for (int i = 0; i < 8; ++i)
        if (d >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
      return result;
    case OP_bfi: result = ((1ull << d) - 1) << (u8)c; return (b & ~result) | (a << (u8)c & result);
    case OP_bfe:
      result = a >> shift << (64 - (u8)c);
      return sign ? (u64)((i64)result >> (64 - (u8)c)) : result >> (64 - (u8)c);
    case OP_bfind: return !a ? -1 : __builtin_clz(a) ^ (HAS(in, shiftamt) ? 0 : 31);
    case OP_brev:
      for (int i = 0; i < bits; ++i) result |= (a >> i & 1) << (bits - 1 - i);
      return result;
    case OP_add: return a + b;
    case OP_sub: return a - b;
    case OP_mul:
      if (!HAS(in, hi)) return a * b;
      return (sign ? (__int128)(i64)a * (i64)b : (__int128)a * b) >> bits;
    case OP_mad: return a * b + c;
    case OP_div: return !b ? -1 : sign ? (u64)((i64)a / (i64)b) : a / b;
    case OP_rem: return !b ? -1 : sign ? (u64)((i64)a % (i64)b) : a % b;
    case OP_min: return less ? a : b;
    case OP_max: return less ? b : a;
    case OP_abs: return (i64)a < 0 ? -a : a;
    case OP_neg: return -a;
    case OP_mapa: return a % (1 << RANK_SHIFT) | b << RANK_SHIFT;
  }
  require(false, "the emulator lacks this operation on integers");
  return 0;
}

static u64 operate(const Instruction* in, u64 a, u64 b, u64 c, u64 d) {
  switch (in->operation) {
    case OP_mov: return a;
    case OP_selp: return c & 1 ? a : b;
    case OP_cvt: return convert(in, a);
    case OP_setp: return compare(in, a, b);
    case OP_set: return -(u64)compare(in, a, b);
  }
  return in->type >= T_f64 ? real_operation(in, a, b, c) : integer_operation(in, a, b, c, d);
}

static void calculate(Thread* thread, const Instruction* in) {
  if (in->operation == OP_pack || in->operation == OP_unpack) {
    const int parts = in->count - 1, bits = BITS[in->type] / parts;
    u64 whole = 0;
    for (int i = 0; i < parts; ++i)
      if (in->operation == OP_unpack) R(thread, in, i) = R(thread, in, parts) >> bits * i;
      else whole |= R(thread, in, 1 + i) % (1ull << bits) << bits * i;
    if (in->operation == OP_pack) R(thread, in, 0) = whole;
    return;
  }
  u64 x[4] = {0};
  for (int i = 1; i < in->count; ++i) x[i - 1] = R(thread, in, i);
  if (!in->packed) {
    R(thread, in, 0) = operate(in, x[0], x[1], x[2], x[3]);
    return;
  }
  // Two floats that become a pair come with the upper one first.
  if (in->source_type == T_f32) x[0] = x[0] << 32 | (u32)x[1];
  const int from = BITS[in->source_type], to = BITS[in->type] == 8 ? 8 : 16;
  const u64 low = operate(in, x[0], x[1], x[2], 0);
  R(thread, in, 0) =
      operate(in, x[0] >> from, x[1] >> from, x[2] >> from, 0) << to | low % (1 << to);
}
