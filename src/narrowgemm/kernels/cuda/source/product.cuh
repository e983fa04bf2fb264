// From a sum to the product that it stands for: the scales that the main loop left over.
//
// Sums never underflow before the true ones would: see formats/lifting.py. Where no lift can see to
// that, they are formed 2^BOOST too large instead, and the rare one that overflows is done again.
#pragma once
#include "decode.cuh"
#include "operand.cuh"

constexpr bool LIFTS_WEIGHTS = ROUTE == Route::decoded && IS_FP4;
constexpr bool MAY_OVERFLOW = BOOST > 0 || !LIFTS_WEIGHTS;
constexpr bool SCALE_PER_CHANNEL =
    B.global_per_row || (B.scaling == Scaling::epilogue && B.block_rows == 1);

class Product {
 public:
  DEVICE Product(const Arguments& args, const Work& work) {
    if (!work.live) return;
    alpha = alpha_of(args, work);
    // One that repaying the boost would take below the range has every result done again.
    if (BOOST && alpha && fabsf(alpha) < power_of_two(BOOST - 126))
      alpha = __uint_as_float(NAN_BITS);
    if constexpr (!SCALE_PER_CHANNEL && B.scaling != Scaling::per_k_block)
      weight_scale = late_scale(args.b, B, work.group, 0);
  }

  // What `widen_scales` takes for a row of the weights.
  DEVICE u32 lift(const Arguments& args, const Work& work, int row) const {
    return Lift(row_scale(args, work, row)).for_scales();
  }

  // alpha times the product of row `source` of a and row `row` of b. One factor comes after the
  // other, since their product may leave the range where the result does not.
  DEVICE float of_sum(const Arguments& args, const Work& work, int source, int row,
                      float sum) const {
    float scale = row_scale(args, work, row);
    int exponent = -BOOST;
    if constexpr (LIFTS_WEIGHTS) {
      // A large scale leaves alpha to repay a lift that fell short of it.
      const int deferred = fabsf(scale) >= 1.f ? max(-Lift::MOST, 0) : 0;
      scale *= power_of_two(-Lift(scale).exponent - deferred), exponent += deferred;
    }
    return sum * scale * token_scale(args, work, source) * (alpha * power_of_two(exponent));
  }

  // The same in float64, term by term. It gives up at the first operand that is not finite, so
  // that rows of NaN cost little.
  DEVICE float redone(const Arguments& args, const Work& work, int source, int row,
                      float otherwise) const {
    double sum = 0;
    FOR_ROLLED (int k = work.k_begin; k < work.k_end; ++k) {
      const int zero = k * never(args);  // or addresses are hoisted, into registers that sums need
      const double token = value_at(args.a, A, work.group + zero, source + zero, k);
      if (token - token != 0) return otherwise;
      sum += token * value_at(args.b, B, work.group + zero, row + zero, k);
      if (sum - sum != 0) return otherwise;
    }
    return sum * alpha_of(args, work);
  }

 private:
  float alpha = 0.f, weight_scale = 1.f;

  DEVICE static float alpha_of(const Arguments& args, const Work& work) {
    return HAS_ALPHAS ? args.alphas.number(work.group, 0) : args.alpha;
  }

  DEVICE float row_scale(const Arguments& args, const Work& work, int row) const {
    if constexpr (!SCALE_PER_CHANNEL || B.scaling == Scaling::per_k_block) return weight_scale;
    else return late_scale(args.b, B, work.group, min(row, args.n - 1));
  }

  DEVICE static float token_scale(const Arguments& args, const Work& work, int source) {
    if constexpr (ROUTE == Route::stored) return 1.f;
    if constexpr (ROUTE == Route::rebased) return args.token_scale.number(work.group, source);
    const float scale = late_scale(args.a, A, work.group, source);
    return scale * power_of_two(-lift_exponent(scale, A.least_lift, 126));
  }
};
