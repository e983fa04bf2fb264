"""Every activation, with its derivative. A new one needs a case here and nowhere else in Triton."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, slope: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the derivative at `x`. The compiler drops whichever a kernel does not use.

    `slope` is `Gated.alpha`. Comparisons keep a NaN, where `tl.maximum` would drop it.
    """
    if NAME == "relu":
        value, derivative = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif NAME == "relu2":
        relu = tl.where(x < 0, 0.0, x)
        value, derivative = relu * relu, 2 * relu
    elif NAME == "gelu":
        twice_cdf = 1 + tl.erf(x * 0.7071067812)
        value = 0.5 * x * twice_cdf
        derivative = 0.5 * twice_cdf + x * (0.3989422804 * tl.exp(-0.5 * x * x))
    elif NAME == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y).
        sigmoid = tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
        rate = sigmoid * (1 - sigmoid) * 1.5957691216 * (1 + 0.134145 * x * x)
        value, derivative = x * sigmoid, sigmoid + x * rate
    elif NAME == "silu":
        sigmoid = tl.sigmoid(slope * x)
        rate = sigmoid * (1 - sigmoid) * slope
        value, derivative = x * sigmoid, sigmoid + x * rate
    else:
        tl.static_assert(False, "activate lacks an activation")
    return value, derivative
