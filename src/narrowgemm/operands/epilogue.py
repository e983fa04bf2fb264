"""`Epilogue` and `Gated`: what happens to the accumulator before it is stored."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from narrowgemm.enums import ACTIVATIONS, GATE_LAYOUTS, Activation, ScaleLayout
from narrowgemm.errors import require_one_of, require_tensor, wrong_type
from narrowgemm.formats.format import Format, as_format
from narrowgemm.formats.layouts import check_layout
from narrowgemm.formats.rules import FLOAT_MAX


@dataclass(frozen=True)
class Gated:
    """activation(gate) * (up + up_offset), half as wide as the product.

    Args:
        activation: relu, relu2 (its square), gelu, gelu_tanh or silu.
        layout: "halves" has the gate's columns first; "interleaved" has them at even places.
        alpha: silu's slope, as in gate * sigmoid(alpha * gate).
        limit: clamps the gate from above, and up from both sides, before anything else.
        up_offset: added to up. gpt-oss is interleaved, with alpha 1.702, limit 7 and up_offset 1.

    Example:
        >>> x, gate_up = torch.randn(4, 64), ng.quantize(torch.randn(256, 64), "mxfp4")
        >>> swiglu = ng.Epilogue(activation=ng.Gated("silu"))
        >>> ng.gemm(x, gate_up, epilogue=swiglu).shape
        torch.Size([4, 128])
    """

    activation: str = "silu"
    _: KW_ONLY
    layout: str = "halves"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        require_one_of("activation", self.activation, ACTIVATIONS)
        require_one_of("layout", self.layout, GATE_LAYOUTS)
        limit = math.inf if self.limit is None else self.limit
        for name, value in (("alpha", self.alpha), ("limit", limit), ("up_offset", self.up_offset)):
            _check_number(name, value, "a number")
        if not limit > 0:
            raise ValueError(f"limit is {limit}; expected a positive number or None")
        if self.alpha != 1 and self.activation != Activation.silu:
            raise ValueError(f"alpha is {self.alpha}; expected 1, since only silu has a slope")


@dataclass(frozen=True, eq=False)
class Epilogue:
    """D = activation(alpha * (a @ b.T) + beta * c + bias), in fp32, rounded once.

    Args:
        alpha, beta: numbers, or tensors on the device: a scalar, or one per matrix or group.
        c: shaped like the product, before any gating. Unread when `beta` is the number 0.
        activation: relu, relu2 (its square), gelu, gelu_tanh, silu, or a `Gated`.
        out_format: makes the result a `ScaledTensor`, with blocks along N.
        out_global_scale: the result's global scale. Without one, a format with E4M3 scales
            takes a second pass to find the amax.
        out_scale_layout: "linear" or "swizzled".

    Example:
        >>> a, b = torch.ones(1, 32), ng.quantize(torch.ones(2, 32), "mxfp4")
        >>> c = torch.tensor([[1.0, -100.0]])
        >>> ng.gemm(a, b, epilogue=ng.Epilogue(alpha=0.5, beta=1.0, c=c, activation="relu"))
        tensor([[17.,  0.]])
        >>> print(ng.gemm(a, b, epilogue=ng.Epilogue(out_format="mxfp8")).format)
        mxfp8
    """

    alpha: Tensor | float = 1.0
    beta: Tensor | float = 0.0
    c: Tensor | Sequence[Tensor] | None = None
    activation: Gated | str | None = None
    out_format: Format | str | None = None
    out_global_scale: Tensor | float | None = None
    out_scale_layout: str = "linear"

    def __post_init__(self) -> None:
        for name, value in (("alpha", self.alpha), ("beta", self.beta)):
            if not isinstance(value, Tensor):
                _check_number(name, value, "a number or a tensor")
        if self.c is None and _has_beta(self):
            raise ValueError("beta is given without c; expected c too, or a beta of 0")
        if not isinstance(self.activation, Gated):
            require_one_of("activation", self.activation, (None, *ACTIVATIONS))
        if self.out_format is not None:
            format = as_format(self.out_format, "out_format")
            check_layout("out_scale_layout", self.out_scale_layout, format)
            check_scale_number("out_global_scale", self.out_global_scale)
            object.__setattr__(self, "out_format", format)
        elif self.out_global_scale is not None or self.out_scale_layout != ScaleLayout.linear:
            raise ValueError(
                "out_global_scale or out_scale_layout is given; expected out_format too"
            )


def _check_number(argument: str, value: object, expected: str) -> None:
    if not isinstance(value, int | float):
        raise wrong_type(argument, value, expected)
    if FLOAT_MAX < abs(value) < math.inf:
        raise ValueError(f"{argument} is {value}; expected a number in fp32's range")


def reads_c(epilogue: Epilogue) -> bool:
    """Whether beta may be other than zero.

    NO_EPILOGUE is recognised by identity, here and elsewhere. If its numbers were read,
    torch.compile would make them symbolic inputs of the graph.
    """
    return epilogue is not NO_EPILOGUE and _has_beta(epilogue)


def _has_beta(epilogue: Epilogue) -> bool:
    return isinstance(epilogue.beta, Tensor) or epilogue.beta != 0


def check_scale_number(argument: str, value: object) -> None:
    """A global scale to quantise by must be a normal fp32 number. A tensor's values stay unread."""
    if isinstance(value, Tensor):
        require_tensor(argument, value)
    elif isinstance(value, int | float) and not 2.0**-126 <= value < 2.0**127:
        raise ValueError(f"{argument} is {value}; expected a positive number in fp32's range")


NO_EPILOGUE = Epilogue()
