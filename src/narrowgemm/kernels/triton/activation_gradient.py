"""The backward pass of an epilogue's activation: one read of the sums, and one write."""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.triton.arguments import launching_on
from narrowgemm.kernels.triton.codec import round_to, unzip
from narrowgemm.operands.epilogue import Gated

_COLUMNS = 512


@triton.jit
def _value_and_derivative(
    x: tl.tensor, slope: tl.tensor, NAME: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is x times a share of it."""
    if NAME == "relu":
        share, rate = tl.where(x <= 0, 0.0, 1.0), 0.0
    elif NAME == "gelu":
        share, rate = 0.5 + 0.5 * tl.erf(x * 0.7071067812), 0.3989422804 * tl.exp(-0.5 * x * x)
    elif NAME == "gelu_tanh":
        share = tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
        rate = share * (1 - share) * 1.5957691216 * (1 + 0.134145 * x * x)
    else:
        share = tl.sigmoid(slope * x)
        rate = share * (1 - share) * slope
    return x * share, share + x * rate


@triton.jit
def activation_gradient_kernel(
    sums: tl.tensor,
    incoming: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    slope: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    NAME: tl.constexpr,
    GATING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`width` is that of `incoming`."""
    dtype: tl.constexpr = out.dtype.element_ty
    row, first = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside = columns < width
    gradient = tl.load(incoming + row + columns, inside).to(tl.float32)
    if GATING == "none":
        _, derivative = _value_and_derivative(tl.load(sums + row + columns, inside), slope, NAME)
        tl.store(out + row + columns, round_to(gradient * derivative, dtype), inside)
    else:
        pairs = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
        gates = 2 * row + columns
        if GATING == "halves":
            gate, up = tl.load(sums + gates, inside), tl.load(sums + gates + width, inside)
        else:
            gate, up = unzip(tl.load(sums + 2 * row + pairs, pairs < 2 * width))
        gate_is_clamped, up_is_clamped = gate > limit, tl.abs(up) > limit
        value, derivative = _value_and_derivative(
            tl.where(gate_is_clamped, limit, gate), slope, NAME
        )
        up = tl.where(up_is_clamped, tl.where(up > 0, limit, -limit), up) + up_offset
        of_gate = round_to(tl.where(gate_is_clamped, 0.0, gradient * up * derivative), dtype)
        of_up = round_to(tl.where(up_is_clamped, 0.0, gradient * value), dtype)
        if GATING == "halves":
            tl.store(out + gates, of_gate, inside)
            tl.store(out + gates + width, of_up, inside)
        else:
            tl.store(out + 2 * row + pairs, tl.interleave(of_gate, of_up), pairs < 2 * width)


def activation_gradient(
    sums: Tensor, incoming: Tensor, activation: Gated | str, out: Tensor
) -> None:
    """All are contiguous, and none is empty."""
    gate = activation if isinstance(activation, Gated) else Gated(activation)
    width = incoming.shape[-1]
    with launching_on(out.device):
        activation_gradient_kernel[(incoming.numel() // width, ceil_div(width, _COLUMNS))](
            sums,
            incoming,
            out,
            width,
            float(gate.alpha),
            float(gate.limit or math.inf),
            float(gate.up_offset),
            gate.activation,
            gate.layout if gate is activation else "none",
            _COLUMNS,
        )
