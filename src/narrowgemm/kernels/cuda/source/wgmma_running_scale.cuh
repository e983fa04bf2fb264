// Block scales that cannot be multiplied into 16-bit weights exactly, in the dequantized main loop.
//
// A second set of accumulators, for each K block's partial product, would halve the tile. So there
// is one set, which holds the true sum divided by a "running scale", one for each row of weights.
// Before a K block whose scale is s, the accumulators are multiplied by (running scale / s), and s
// becomes the running scale. After the last, they are multiplied by the running scale. Attention
// kernels rescale by their running maximum in the same way.
//
// That rounds twice for each K block, where the contract allows for a rounding for every term.
#pragma once
#include "wgmma_weights.cuh"

// For a thread's two rows of weights. `r` is as for `fragment_row`.
class RunningScales {
 public:
  // Takes the scale of the next K block. Nothing can be divided by a scale of zero, so that leaves
  // the running scale as it is, and the block's weights must then be zeros.
  DEVICE void change(int r, float scale) {
    const bool is_zero = scale == 0.f;
    const float next = is_zero ? scales[r] : scale;
    ratios[r] = quotient(scales[r], next), scales[r] = next;
    // In bf16, scales come here without their powers of two. In fp16 they may be of any size. An
    // accumulator may then overflow, which the epilogue sees, but must never underflow.
    if (!MMA_IN_BF16 && !is_zero) least_scales[r] = fminf(least_scales[r], fabsf(scale));
    if (!MMA_IN_BF16 && fabsf(scale) > least_scales[r] * power_of_two(MOST_GROWTH)) give_up(r);
  }

  // Makes the row's accumulators NaN, so that the epilogue recomputes them. Call it after `change`.
  DEVICE void give_up(int r) { ratios[r] = __uint_as_float(NAN_BITS); }

  // No wgmma may be in flight during either of these.
  template <int WIDTH>
  DEVICE void rescale(Accumulators& acc) const {
    multiply<WIDTH>(acc, ratios);
  }
  template <int WIDTH>
  DEVICE void finish(Accumulators& acc) const {
    multiply<WIDTH>(acc, scales);
  }

 private:
  // A product of two fp16 is at least 2^-48. Divided by 2^MOST_GROWTH, it is still a normal number.
  static constexpr int MOST_GROWTH = 78;

  static constexpr float LEAST_AT_FIRST = 0x1p48f;  // so that no scale above 2^126 passes

  float scales[2] = {1.f, 1.f}, ratios[2], least_scales[2] = {LEAST_AT_FIRST, LEAST_AT_FIRST};

  template <int WIDTH>
  DEVICE static void multiply(Accumulators& acc, const float (&factors)[2]) {
    FOR_UNROLLED (int i = 0; i < WIDTH / 2; ++i) {
      fence_register(acc[i]);
      fence_register(acc[i] *= factors[i / 2 % 2]);
    }
  }
};
