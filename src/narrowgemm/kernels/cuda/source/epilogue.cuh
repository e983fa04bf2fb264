// activation(alpha * sums + beta * c + bias), for either kernel family. A kernel leaves its sums in
// shared memory, token by token, which turns them around so that stores run along rows.
#pragma once
#include "product.cuh"
#include "store.cuh"

// Four spare floats keep the tensor cores' layout free of bank conflicts on the way in.
constexpr int SUM_PITCH = CHANNELS + 4;
// Small enough to unroll, which hides its latencies.
constexpr bool LIGHT_EPILOGUE =
    ACTIVATION == Activation::none && OUT.data != Type::narrow && WHOLE_PIECES && PLANES == 1;

DEVICE float apply_gate(const Arguments& args, float gate, float up) {
  const float limit = args.gate_limit;
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return activate<ACTIVATION>(gate, args.gate_slope) * (up + args.up_offset);
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float with_bias(const Arguments& args, const Work& work, int row, float value) {
  if constexpr (BIAS_TYPE == Type::none) return value;
  else return value + load_float(BIAS_TYPE, args.bias.at(work.group, 0), row);
}

class Epilogue {
 public:
  const Product product;

  // Built before the main loop, which hides the latency of these loads.
  DEVICE Epilogue(const Arguments& args, const Work& work) : product(args, work) {
    if (work.live) beta = HAS_BETAS ? args.betas.number(work.group, 0) : args.beta;
  }

  // Finishes tokens [first, last) of the tile, at most MOST_TOKENS, as thread `thread` of THREADS.
  // `sums_at(column, channel)` gives four channels' sums.
  template <int MOST_TOKENS, int THREADS, class Sums>
  DEVICE void finish(const Arguments& args, const Work& work, int first, int last, u32 thread,
                     Sums sums_at) const {
    constexpr int PIECES = TILE_OUTPUTS / PIECE, STEP = THREADS / PIECES;
    // A thread fetches several tokens' sums before it uses any.
    constexpr int BATCH = !LIGHT_EPILOGUE || MAY_OVERFLOW || MOST_TOKENS <= STEP ? 1
                          : MOST_TOKENS < 4 * STEP                               ? 2
                                                                                 : 4;
    const int output = thread % PIECES * PIECE;
    FOR_ROLLED (int done = 0; done < MOST_TOKENS; done += BATCH * STEP) {
      const int token = first + done + thread / PIECES;
      if (token >= last) break;
      alignas(16) float pieces[BATCH][SIDES][PIECE];
      FOR_UNROLLED (int i = 0; i < BATCH; ++i)
        FOR_UNROLLED (int side = 0; side < SIDES; ++side)
          fetch(pieces[i][side], min(token + i * STEP, last - 1), side_channel(output, side),
                sums_at);
      FOR_UNROLLED (int i = 0; i < BATCH; ++i)
        if (token + i * STEP < last) finish_piece(args, work, token + i * STEP, output, pieces[i]);
    }
  }

 private:
  // Eight gated results come from two pieces: gate and up, or twice four pairs of them.
  static constexpr int SIDES = GATED ? 2 : 1;
  static constexpr bool HALVES = GATING == Gating::halves;

  float beta = 0.f;

  DEVICE static int side_channel(int output, int side) {
    return HALVES ? output + side * TILE_OUTPUTS : SIDES * output + side * PIECE;
  }

  template <class Sums>
  DEVICE static void fetch(float (&values)[PIECE], int token, int channel, Sums sums_at) {
    FOR_UNROLLED (int i = 0; i < PIECE; i += 4) {
      float4 sums = sums_at(token * PLANES, channel + i);
      if constexpr (PLANES == 2) sums = sums + sums_at(token * PLANES + 1, channel + i);
      values[i] = sums.x, values[i + 1] = sums.y, values[i + 2] = sums.z, values[i + 3] = sums.w;
    }
  }

  // Everything before the activation.
  DEVICE void scale_and_add(const Arguments& args, const Work& work, int token, int channel,
                            float (&values)[PIECE]) const {
    const int source = source_row(args, work.token + token),
              first_row = weight_row(args, work, channel);
    // Zero even under a NaN scale.
    const bool is_empty =
        (GATHERS && source < 0) || (LAYOUT == Layout::k_grouped && work.k_begin >= work.k_end);
    FOR_UNROLLED (int i = 0; i < PIECE; ++i)
      values[i] = is_empty ? 0.f : product.of_sum(args, work, source, first_row + i, values[i]);
    if constexpr (MAY_OVERFLOW) redo_overflows(args, work, source, first_row, values);
    FOR_UNROLLED (int i = 0; i < PIECE; ++i) {
      const int row = min(first_row + i, args.n - 1);
      if constexpr (C_TYPE != Type::none)
        values[i] += beta * load_float(C_TYPE, args.c.at(work.group, work.token + token), row);
      values[i] = with_bias(args, work, row, values[i]);
    }
  }

  // The piece rotates past one copy of the slow loop, since registers take only constant indices.
  DEVICE void redo_overflows(const Arguments& args, const Work& work, int source, int first_row,
                             float (&values)[PIECE]) const {
    float nan_if_any = 0.f;
    FOR_UNROLLED (const float value : values) nan_if_any = fmaf(value, 0.f, nan_if_any);
    if (nan_if_any == 0.f) return;
    FOR_ROLLED (int row = first_row; row < first_row + PIECE; ++row) {
      float value = values[0];
      if (!is_finite(value) && row < args.n) value = product.redone(args, work, source, row, value);
      FOR_UNROLLED (int i = 1; i < PIECE; ++i) values[i - 1] = values[i];
      values[PIECE - 1] = value;
    }
  }

  DEVICE void finish_piece(const Arguments& args, const Work& work, int token, int output,
                           float (&sides)[SIDES][PIECE]) const {
    alignas(16) float values[PIECE] = {};
    if (LAYOUT == Layout::dense || token < work.live) {
      FOR_UNROLLED (int side = 0; side < SIDES; ++side)
        scale_and_add(args, work, token, side_channel(output, side), sides[side]);
      FOR_UNROLLED (int i = 0; i < PIECE; ++i) {
        if constexpr (!GATED) values[i] = activate<ACTIVATION>(sides[0][i], 1.f);
        else if constexpr (HALVES) values[i] = apply_gate(args, sides[0][i], sides[SIDES - 1][i]);
        else
          values[i] = apply_gate(args, sides[i / 4 % SIDES][i % 4 * 2],
                                 sides[i / 4 % SIDES][i % 4 * 2 + 1]);
        if (OUT.data == Type::narrow && work.output + output + i >= output_width(args))
          values[i] = 0.f;
      }
    }
    store_piece(args, work.group, work.token + token, work.output + output, values);
  }
};
