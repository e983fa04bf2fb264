// The epilogue of every product kernel: activation(alpha * accumulator + beta * c + bias).
//
// Tensor cores scatter a row of the result over many lanes. So a kernel first writes its
// accumulators to shared memory, as [m][n], and each thread here reads back a vector of adjacent
// ones. Gates, block scales and coalesced stores all need those neighbours.
#pragma once
#include "rescale.cuh"
#include "store.cuh"

// Floats from one row of accumulators to the next. The padding avoids bank conflicts on writing.
constexpr int ACCUMULATOR_PITCH = BLOCK_N + 4;
// Whether the epilogue's code is short enough to unroll, which hides its latencies.
constexpr bool LIGHT_EPILOGUE = EPILOGUE.activation == Activation::none &&
                                OUT.data != Type::narrow && EPILOGUE.aligned_out &&
                                MATH.rows_per_token == 1;

// As ng.Gated defines it. It clamps by comparisons, since fminf and fmaxf would drop a NaN.
DEVICE float apply_gate(const Arguments& args, float gate, float up) {
  const float limit = args.gate_limit;
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return activate<EPILOGUE.activation>(gate, args.gate_slope) * (up + args.up_offset);
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float add_bias(const Arguments& args, const WorkTile& tile, int b_row, float value) {
  if constexpr (EPILOGUE.bias_type == Type::none) return value;
  else return value + load_float<EPILOGUE.bias_type>(args.bias.at(tile.group, 0), b_row);
}

// One for each tile. `token` and `column` are in the result, counted from the tile's corner.
class Epilogue {
 public:
  const Rescaler rescaler;

  // Construct it before the main loop, which then hides the latency of its loads.
  DEVICE Epilogue(const Arguments& args, const WorkTile& tile) : rescaler(args, tile) {
    if (tile.live_rows) beta = EPILOGUE.has_betas ? args.betas.float_at(tile.group, 0) : args.beta;
  }

  // Computes and stores tokens [first, last), which are at most MAX_TOKENS. THREADS threads call
  // it, each with its own `thread`. `read(m, n)` returns the accumulators at n to n + 3, as a
  // float4.
  template <int MAX_TOKENS, int THREADS, class Read>
  DEVICE void run(const Arguments& args, const WorkTile& tile, int first, int last, u32 thread,
                  Read read) const {
    constexpr int THREADS_PER_TOKEN = TILE_OUT_COLUMNS / VECTOR,
                  STRIDE = THREADS / THREADS_PER_TOKEN;  // between a thread's tokens
    // To hide latency, a thread reads the accumulators of this many tokens before it uses any.
    constexpr int BATCH = !LIGHT_EPILOGUE || MAY_OVERFLOW || MAX_TOKENS <= STRIDE ? 1
                          : MAX_TOKENS < 4 * STRIDE                               ? 2
                                                                                  : 4;
    if (THREADS % THREADS_PER_TOKEN && thread >= STRIDE * THREADS_PER_TOKEN) return;
    const int column = thread % THREADS_PER_TOKEN * VECTOR;
    FOR_ROLLED (int done = 0; done < MAX_TOKENS; done += BATCH * STRIDE) {
      const int token = first + done + thread / THREADS_PER_TOKEN;
      if (token >= last) break;
      alignas(16) float inputs[BATCH][INPUTS][VECTOR];
      FOR_UNROLLED (int i = 0; i < BATCH; ++i)
        FOR_UNROLLED (int input = 0; input < INPUTS; ++input)
          read_vector(inputs[i][input], min(token + i * STRIDE, last - 1), n_of(column, input),
                      read);
      FOR_UNROLLED (int i = 0; i < BATCH; ++i)
        if (token + i * STRIDE < last)
          compute_and_store(args, tile, token + i * STRIDE, column, inputs[i]);
    }
  }

 private:
  // The vectors of accumulators behind one vector of results. Under GateLayout::halves they are the
  // gate and up; under interleaved, each holds four (gate, up) pairs.
  static constexpr int INPUTS = GATED ? 2 : 1;

  float beta = 0.f;

  // Where an input vector starts in the tile.
  DEVICE static int n_of(int column, int input) {
    return EPILOGUE.gate == GateLayout::halves ? column + input * TILE_OUT_COLUMNS
                                               : INPUTS * column + input * VECTOR;
  }

  template <class Read>
  DEVICE static void read_vector(float (&values)[VECTOR], int token, int n, Read read) {
    FOR_UNROLLED (int i = 0; i < VECTOR; i += 4) {
      float4 four = read(token * MATH.rows_per_token, n + i);
      if constexpr (MATH.rows_per_token == 2) four = four + read(token * 2 + 1, n + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  // Everything before the activation, in place.
  DEVICE void scale_and_add(const Arguments& args, const WorkTile& tile, int token, int n,
                            float (&values)[VECTOR]) const {
    const int a_row = a_row_of(args, tile.out_row + token), first_b_row = weight_row(args, tile, n);
    // A product of no terms is zero, even under a NaN scale.
    const bool is_empty = (GATHERS && a_row < 0) ||
                          (PROBLEM.layout == Layout::k_grouped && tile.k_begin >= tile.k_end);
    FOR_UNROLLED (int i = 0; i < VECTOR; ++i)
      values[i] = is_empty ? 0.f : rescaler.apply(args, tile, a_row, first_b_row + i, values[i]);
    if constexpr (MAY_OVERFLOW) recompute_overflows(args, tile, a_row, first_b_row, values);
    FOR_UNROLLED (int i = 0; i < VECTOR; ++i) {
      const int b_row = min(first_b_row + i, args.n - 1);
      if constexpr (EPILOGUE.c_type != Type::none)
        values[i] +=
            beta * load_float<EPILOGUE.c_type>(args.c.at(tile.group, tile.out_row + token), b_row);
      values[i] = add_bias(args, tile, b_row, values[i]);
    }
  }

  // The loop is rolled, so that there is one copy of the slow code. Registers cannot be indexed at
  // run time, so each iteration takes values[0] and rotates the vector by one.
  DEVICE void recompute_overflows(const Arguments& args, const WorkTile& tile, int a_row,
                                  int first_b_row, float (&values)[VECTOR]) const {
    float nan_if_any = 0.f;  // Inf x 0 is NaN
    FOR_UNROLLED (const float value : values) nan_if_any = fmaf(value, 0.f, nan_if_any);
    if (nan_if_any == 0.f) return;
    FOR_ROLLED (int b_row = first_b_row; b_row < first_b_row + VECTOR; ++b_row) {
      float value = values[0];
      if (!is_finite(value) && b_row < args.n)
        value = rescaler.recompute(args, tile, a_row, b_row, value);
      FOR_UNROLLED (int i = 1; i < VECTOR; ++i) values[i - 1] = values[i];
      values[VECTOR - 1] = value;
    }
  }

  // Result i of the vector.
  template <GateLayout GATE = EPILOGUE.gate>
  DEVICE static float activated(const Arguments& args, const float (&inputs)[INPUTS][VECTOR],
                                int i) {
    if constexpr (GATE == GateLayout::none) return activate<EPILOGUE.activation>(inputs[0][i], 1.f);
    else if constexpr (GATE == GateLayout::halves)
      return apply_gate(args, inputs[0][i], inputs[INPUTS - 1][i]);
    else if constexpr (GATE == GateLayout::interleaved)
      return apply_gate(args, inputs[i / 4][i % 4 * 2], inputs[i / 4][i % 4 * 2 + 1]);
    else static_assert(UNHANDLED<GATE>);
  }

  DEVICE void compute_and_store(const Arguments& args, const WorkTile& tile, int token, int column,
                                float (&inputs)[INPUTS][VECTOR]) const {
    alignas(16) float values[VECTOR] = {};
    if (PROBLEM.layout == Layout::dense || token < tile.live_rows) {
      FOR_UNROLLED (int input = 0; input < INPUTS; ++input)
        scale_and_add(args, tile, token, n_of(column, input), inputs[input]);
      FOR_UNROLLED (int i = 0; i < VECTOR; ++i) {
        values[i] = activated(args, inputs, i);
        if (OUT.data == Type::narrow && tile.out_column + column + i >= out_columns(args))
          values[i] = 0.f;
      }
    }
    store_vector(args, tile.group, tile.out_row + token, tile.out_column + column, values);
  }
};
