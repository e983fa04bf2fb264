"""The activations of an epilogue, and their gradients, in plain PyTorch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.enums import Activation, GateLayout, unhandled
from narrowgemm.hardware.target import runs_triton
from narrowgemm.operands.epilogue import Gated

aten = torch.ops.aten

# On a CPU, torch computes most values with vector instructions, and those left over at the end of a
# row or of a thread's share with scalar ones, which round differently. It leaves none over from a
# multiple of _WHOLE_VECTORS values, and gives up to _ONE_THREAD values to a single thread.
_WHOLE_VECTORS, _ONE_THREAD = 256, 1 << 14


class _Formulas(NamedTuple):
    """`slope` is `Gated.alpha`, which only silu has."""

    forward: Callable[[Tensor, float], Tensor]  # (x, slope)
    backward: Callable[[Tensor, Tensor, float], Tensor]  # (the incoming gradient, x, slope)


# Keyed by plain strings, which torch.compile can look up.
_FORMULAS = {
    Activation.relu.value: _Formulas(
        lambda x, _: x.relu(),
        lambda incoming, x, _: aten.threshold_backward(incoming, x, 0),
    ),
    Activation.relu2.value: _Formulas(
        lambda x, _: x.relu().square(),
        lambda incoming, x, _: incoming * (2 * x.relu()),
    ),
    Activation.gelu.value: _Formulas(
        lambda x, _: F.gelu(x),
        lambda incoming, x, _: aten.gelu_backward(incoming, x),
    ),
    Activation.gelu_tanh.value: _Formulas(
        lambda x, _: F.gelu(x, approximate="tanh"),
        lambda incoming, x, _: aten.gelu_backward(incoming, x, approximate="tanh"),
    ),
    Activation.silu.value: _Formulas(
        lambda x, slope: F.silu(x) if slope == 1 else x * torch.sigmoid(slope * x),
        lambda incoming, x, slope: aten.silu_backward(incoming, x if slope == 1 else slope * x),
    ),
}


def activated(x: Tensor, activation: Gated | str | None, batch_invariant: bool = False) -> Tensor:
    if activation is None:
        return x
    name = activation.activation if isinstance(activation, Gated) else activation
    forward = _FORMULAS[name].forward
    if batch_invariant and x.is_cpu:
        forward = functools.partial(_in_whole_vectors, forward)
    if not isinstance(activation, Gated):
        return forward(x, 1.0)
    gate, up = _gate_and_up(x, activation)
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return forward(gate, activation.alpha) * (up + activation.up_offset)


def _in_whole_vectors(
    forward: Callable[[Tensor, float], Tensor], x: Tensor, slope: float
) -> Tensor:
    """`forward(x, slope)`, with the same instructions for a value wherever it lies."""
    padded = F.pad(x.flatten(), (0, -x.numel() % _WHOLE_VECTORS)).contiguous()
    pieces = [forward(piece, slope) for piece in padded.split(_ONE_THREAD)]
    return torch.cat(pieces)[: x.numel()].view(x.shape)


def activation_gradient(
    pre_activation: Tensor,
    incoming: Tensor,
    activation: Gated | str,
    dtype: torch.dtype,
    fused: bool | None = None,
) -> Tensor:
    """The gradient of the activation's fp32 input, which this may overwrite."""
    if pre_activation.numel() and (runs_triton(pre_activation.device) if fused is None else fused):
        from narrowgemm.kernels.triton import activation_gradient as kernel

        out = pre_activation.new_empty(pre_activation.shape, dtype=dtype)
        kernel.activation_gradient(
            pre_activation.contiguous(), incoming.contiguous(), activation, out
        )
        return out
    return _plain_gradient(pre_activation, incoming.float(), activation).to(dtype)


def _plain_gradient(pre_activation: Tensor, incoming: Tensor, activation: Gated | str) -> Tensor:
    if not isinstance(activation, Gated):
        return _FORMULAS[activation].backward(incoming, pre_activation, 1.0)
    # These two views of `pre_activation` are replaced by their gradients, in place.
    gate, up = _gate_and_up(pre_activation, activation)
    limit, slope, formulas = activation.limit, activation.alpha, _FORMULAS[activation.activation]
    if limit is not None:
        gate_is_clamped, up_is_clamped = gate > limit, up.abs() > limit
        gate.clamp_(max=limit)
        up.clamp_(-limit, limit)
    if activation.up_offset:
        up += activation.up_offset
    gate_gradient = formulas.backward(incoming * up, gate, slope)
    torch.mul(formulas.forward(gate, slope), incoming, out=up)
    gate.copy_(gate_gradient)
    if limit is not None:
        gate.masked_fill_(gate_is_clamped, 0)
        up.masked_fill_(up_is_clamped, 0)
    return pre_activation


def _gate_and_up(y: Tensor, gated: Gated) -> tuple[Tensor, Tensor]:
    match gated.layout:
        case GateLayout.halves:
            gate, up = y.chunk(2, -1)
            return gate, up
        case GateLayout.interleaved:
            return y[..., 0::2], y[..., 1::2]
    raise unhandled(gated.layout)
