"""The backward pass of an epilogue's activation, in one pass over memory."""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.triton.activations import activate
from narrowgemm.kernels.triton.arguments import launching_on
from narrowgemm.kernels.triton.codec import round_to, unzip
from narrowgemm.operands.epilogue import Gated

_TILE_COLUMNS = 512


@triton.jit
def activation_gradient_kernel(
    pre_activation: tl.tensor,
    incoming: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    slope: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    NAME: tl.constexpr,
    GATE_LAYOUT: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """`width` is that of `incoming`. With a gate, the other two tensors are twice as wide."""
    dtype: tl.constexpr = out.dtype.element_ty
    row, first = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * TILE_COLUMNS
    columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
    mask = columns < width
    gradient = tl.load(incoming + row + columns, mask).to(tl.float32)
    if GATE_LAYOUT == "none":
        _, derivative = activate(tl.load(pre_activation + row + columns, mask), slope, NAME)
        tl.store(out + row + columns, round_to(gradient * derivative, dtype), mask)
    else:
        pairs = 2 * first + tl.arange(0, 2 * TILE_COLUMNS)[None, :]
        gates = 2 * row + columns
        if GATE_LAYOUT == "halves":
            gate, up = (
                tl.load(pre_activation + gates, mask),
                tl.load(pre_activation + gates + width, mask),
            )
        else:
            tl.static_assert(GATE_LAYOUT == "interleaved", "the gradient lacks a gate layout")
            gate, up = unzip(tl.load(pre_activation + 2 * row + pairs, pairs < 2 * width))
        gate_is_clamped, up_is_clamped = gate > limit, tl.abs(up) > limit
        value, derivative = activate(tl.where(gate_is_clamped, limit, gate), slope, NAME)
        up = tl.where(up_is_clamped, tl.where(up > 0, limit, -limit), up) + up_offset
        gate_gradient = round_to(tl.where(gate_is_clamped, 0.0, gradient * up * derivative), dtype)
        up_gradient = round_to(tl.where(up_is_clamped, 0.0, gradient * value), dtype)
        if GATE_LAYOUT == "halves":
            tl.store(out + gates, gate_gradient, mask)
            tl.store(out + gates + width, up_gradient, mask)
        else:
            tl.store(
                out + 2 * row + pairs, tl.interleave(gate_gradient, up_gradient), pairs < 2 * width
            )


def activation_gradient(
    pre_activation: Tensor, incoming: Tensor, activation: Gated | str, out: Tensor
) -> None:
    """All are contiguous, and none is empty."""
    gate = activation if isinstance(activation, Gated) else Gated(activation)
    width = incoming.shape[-1]
    with launching_on(out.device):
        activation_gradient_kernel[(incoming.numel() // width, ceil_div(width, _TILE_COLUMNS))](
            pre_activation=pre_activation,
            incoming=incoming,
            out=out,
            width=width,
            slope=float(gate.alpha),
            limit=float(gate.limit or math.inf),
            up_offset=float(gate.up_offset),
            NAME=gate.activation,
            GATE_LAYOUT=gate.layout if gate is activation else "none",
            TILE_COLUMNS=_TILE_COLUMNS,
        )
