// The epilogue's activations. This file is all that a new one changes in the CUDA kernels: add a
// member, spelt as in Python, and its branch.
#pragma once

enum class Activation { none, relu, relu2, gelu, gelu_tanh, silu };

// x * sigmoid(argument)
DEVICE float sigmoid_weighted(float x, float argument) {
  return __fdividef(x, 1.f + __expf(-argument));
}

// `slope` is silu's. A NaN must come out as NaN, so clamp with comparisons: fmaxf would drop it.
template <Activation KIND>
DEVICE float activate(float x, float slope) {
  if constexpr (KIND == Activation::none) return x;
  else if constexpr (KIND == Activation::relu) return x < 0.f ? 0.f : x;
  else if constexpr (KIND == Activation::relu2) return x < 0.f ? 0.f : x * x;
  else if constexpr (KIND == Activation::gelu) return 0.5f * x * (1.f + erff(x * 0.7071067812f));
  else if constexpr (KIND == Activation::gelu_tanh)
    return sigmoid_weighted(x, 1.5957691216f * x * (1.f + 0.044715f * x * x));
  else if constexpr (KIND == Activation::silu) return sigmoid_weighted(x, slope * x);
  else static_assert(UNHANDLED<KIND>);
}
