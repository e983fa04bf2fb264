"""The activations of an epilogue, and their gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.enums import GateLayout
from narrowgemm.hardware.target import runs_triton
from narrowgemm.operands.epilogue import Gated

_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


def activated(x: Tensor, activation: Gated | str | None) -> Tensor:
    return _gate(x, activation) if isinstance(activation, Gated) else _activate(x, activation, 1.0)


def activation_gradient(
    sums: Tensor,
    incoming: Tensor,
    activation: Gated | str,
    dtype: torch.dtype,
    fused: bool | None = None,
) -> Tensor:
    """That of the fp32 sums that entered the activation, which it may overwrite."""
    if sums.numel() and (runs_triton(sums.device) if fused is None else fused):
        from narrowgemm.kernels.triton import activation_gradient as kernel

        out = sums.new_empty(sums.shape, dtype=dtype)
        kernel.activation_gradient(sums.contiguous(), incoming.contiguous(), activation, out)
        return out
    return _plain_gradient(sums, incoming.float(), activation).to(dtype)


def _plain_gradient(sums: Tensor, incoming: Tensor, activation: Gated | str) -> Tensor:
    if not isinstance(activation, Gated):
        return _times_slope(incoming, sums, activation, 1.0)
    gate, up = _gate_and_up(sums, activation)
    limit, name, slope = activation.limit, activation.activation, activation.alpha
    if limit is not None:
        clamped = gate > limit, up.abs() > limit
        gate.clamp_(max=limit)
        up.clamp_(-limit, limit)
    if activation.up_offset:
        up += activation.up_offset
    of_gate = _times_slope(incoming * up, gate, name, slope)
    torch.mul(_activate(gate, name, slope), incoming, out=up)
    gate.copy_(of_gate)
    if limit is not None:
        gate.masked_fill_(clamped[0], 0)
        up.masked_fill_(clamped[1], 0)
    return sums


def _times_slope(incoming: Tensor, x: Tensor, name: str, slope: float) -> Tensor:
    aten = torch.ops.aten
    if name == "relu":
        gradient: Tensor = aten.threshold_backward(incoming, x, 0)
    elif name == "silu":
        gradient = aten.silu_backward(incoming, x if slope == 1 else slope * x)
    else:
        gradient = aten.gelu_backward(incoming, x, approximate=_GELUS[name])
    return gradient


def _gate_and_up(y: Tensor, gated: Gated) -> tuple[Tensor, Tensor]:
    if gated.layout == GateLayout.halves:
        gate, up = y.chunk(2, -1)
        return gate, up
    return y[..., 0::2], y[..., 1::2]


def _gate(y: Tensor, gated: Gated) -> Tensor:
    gate, up = _gate_and_up(y, gated)
    if gated.limit is not None:
        gate, up = gate.clamp(max=gated.limit), up.clamp(-gated.limit, gated.limit)
    return _activate(gate, gated.activation, gated.alpha) * (up + gated.up_offset)


def _activate(x: Tensor, name: str | None, slope: float) -> Tensor:
    if name == "relu":
        return x.relu()
    if name == "silu":
        return F.silu(x) if slope == 1 else x * torch.sigmoid(slope * x)
    return x if name is None else F.gelu(x, approximate=_GELUS[name])
