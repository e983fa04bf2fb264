// activation(alpha * sums + beta * c + bias), for either kernel family. A kernel leaves its sums in
// shared memory, token by token, which turns them around so that stores run along rows.
#pragma once
#include "decode.cuh"
#include "store.cuh"

// Four spare floats keep the tensor cores' layout free of bank conflicts on the way in.
constexpr int SUM_PITCH = CHANNELS + 4;

DEVICE float sigmoid_weighted(float x, float argument) { return __fdividef(x, 1.f + __expf(-argument)); }

// Comparisons, where fminf and fmaxf would drop a NaN.
DEVICE float activate(float x, float slope) {
  if constexpr (ACTIVATION == Activation::relu) return x < 0.f ? 0.f : x;
  else if constexpr (ACTIVATION == Activation::gelu) return 0.5f * x * (1.f + erff(x * 0.7071067812f));
  else if constexpr (ACTIVATION == Activation::gelu_tanh) return sigmoid_weighted(x, 1.5957691216f * x * (1.f + 0.044715f * x * x));
  else if constexpr (ACTIVATION == Activation::silu) return sigmoid_weighted(x, slope * x);
  else return x;
}

DEVICE float apply_gate(const Arguments& args, float gate, float up) {
  const float limit = args.gate_limit;
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return activate(gate, args.gate_slope) * (up + args.up_offset);
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

class Epilogue {
 public:
  // Built before the main loop, which hides the latency of these loads.
  DEVICE Epilogue(const Arguments& args, const Work& work) {
    if (!work.live) return;
    alpha = HAS_ALPHAS ? args.alphas.number(work.group, 0) : args.alpha;
    beta = HAS_BETAS ? args.betas.number(work.group, 0) : args.beta;
    if constexpr (HAS_CHANNEL_SCALE && !SCALE_PER_CHANNEL) weight_scale = args.channel_scale.number(work.group, 0);
  }

  // Finishes tokens [first, last) of the tile, as thread `thread` of `threads`.
  // `sums_at(column, channel)` gives four channels' sums.
  template <class Sums>
  DEVICE void finish(const Arguments& args, const Work& work, int first, int last, int thread, int threads, Sums sums_at) const {
    constexpr int PIECES = TILE_OUTPUTS / PIECE;
    const int output = thread % PIECES * PIECE;
    ROLLED for (int token = first + thread / PIECES; token < last; token += threads / PIECES) {
      alignas(16) float values[PIECE] = {};
      if (token < work.live) {
        if constexpr (GATED) gated_piece(args, work, token, output, sums_at, values);
        else linear_piece(args, work, token, output, sums_at, values);
        UNROLL for (int i = 0; i < PIECE; ++i) {
          if constexpr (!GATED) values[i] = activate(values[i], 1.f);
          if (OUT_TYPE == Type::narrow && work.output + output + i >= output_width(args)) values[i] = 0.f;
        }
      }
      store_piece(args, work.group, work.token + token, work.output + output, values);
    }
  }

 private:
  float alpha = 0.f, beta = 0.f, weight_scale = 1.f;

  // Eight channels, before the activation.
  template <class Sums>
  DEVICE void linear_piece(const Arguments& args, const Work& work, int token, int channel, Sums sums_at, float (&values)[PIECE]) const {
    UNROLL for (int i = 0; i < PIECE; i += 4) {
      float4 sums = sums_at(token * PLANES, channel + i);
      if constexpr (PLANES == 2) sums = sums + sums_at(token * PLANES + 1, channel + i);
      values[i] = sums.x, values[i + 1] = sums.y, values[i + 2] = sums.z, values[i + 3] = sums.w;
    }
    const int source = source_row(args, work.token + token), first_row = weight_row(args, work, channel);
    float factor = alpha * weight_scale * SUM_FACTOR;
    if constexpr (HAS_TOKEN_SCALE) factor *= args.token_scale.number(work.group, max(source, 0));
    UNROLL for (int i = 0; i < PIECE; ++i) {
      const int row = min(first_row + i, args.n - 1);
      values[i] *= SCALE_PER_CHANNEL ? factor * args.channel_scale.number(work.group, row) : factor;
      if (GATHERS && source < 0) values[i] = 0.f;
      if constexpr (C_TYPE != Type::none) values[i] += beta * load_float<C_TYPE>(args.c.at(work.group, work.token + token), row);
      if constexpr (BIAS_TYPE != Type::none) values[i] += load_float<BIAS_TYPE>(args.bias.at(work.group, 0), row);
    }
  }

  template <class Sums>
  DEVICE void gated_piece(const Arguments& args, const Work& work, int token, int output, Sums sums_at, float (&values)[PIECE]) const {
    constexpr bool HALVES = GATING == Gating::halves;
    float both[2][PIECE];
    UNROLL for (int half = 0; half < 2; ++half)
      linear_piece(args, work, token, HALVES ? output + half * TILE_OUTPUTS : 2 * output + half * PIECE, sums_at, both[half]);
    UNROLL for (int i = 0; i < PIECE; ++i)
      values[i] = HALVES ? apply_gate(args, both[0][i], both[1][i])
                         : apply_gate(args, both[i / 4][i % 4 * 2], both[i / 4][i % 4 * 2 + 1]);
  }
};
