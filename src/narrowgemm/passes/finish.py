"""The epilogue as a pass of its own, for backends that first write fp32 sums."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.formats.codec import saturating_cast
from narrowgemm.formats.lifting import SPARE_BINADES, power_of_two
from narrowgemm.kernels.tiling import Tiling
from narrowgemm.operands.call import Call, c_of
from narrowgemm.operands.epilogue import Gated
from narrowgemm.problem import OperandSpec, describe, view_of

_FINISH_TILING = Tiling(
    block_m=16, block_n=256, block_k=16, warps=4, stages=1, dot="none", native_fp8=False
)
_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


class Pending(NamedTuple):
    """Scales that the sums still lack: a's and b's, each [rows or 1, 1]."""

    a: Tensor | None = None
    b: Tensor | None = None


def finish(sums: Tensor, pending: Pending, call: Call) -> None:
    """Writes `call.out` from the sums of one dense matrix, which it may overwrite."""
    epilogue, c, out = call.epilogue, c_of(call), call.out
    assert isinstance(out, Tensor)
    for factor in _in_safe_order(pending):
        sums *= factor
    if call.gather is not None:
        sums.masked_fill_(((call.gather < 0) | (call.gather >= call.a.shape[0]))[:, None], 0)
    if isinstance(epilogue.alpha, Tensor) or epilogue.alpha != 1:
        sums *= epilogue.alpha
    if c is not None:
        sums += c.float() * epilogue.beta
    if call.bias is not None:
        sums += call.bias
    y = activated(sums, epilogue.activation)
    if y is not out:
        out.copy_(saturating_cast(y, out.dtype) if out.element_size() == 1 else y)


def finish_fused(sums: Tensor, pending: Pending, call: Call) -> None:
    """`finish` as one Triton kernel, the portable product's own epilogue. It takes no gather."""
    from narrowgemm.kernels.triton.product import finish_sums

    scales = [
        OperandSpec(view_of(sums), global_scale=None if s is None else view_of(s)) for s in pending
    ]
    problem = describe(call._replace(a=sums, b=sums.T))._replace(a=scales[0], b=scales[1], k=1)
    finish_sums(problem, _FINISH_TILING, call, sums, *pending)


def activated(x: Tensor, activation: Gated | str | None) -> Tensor:
    return _gate(x, activation) if isinstance(activation, Gated) else _activate(x, activation, 1.0)


def activation_gradient(sums: Tensor, incoming: Tensor, activation: Gated | str) -> Tensor:
    """The gradient of the fp32 values that entered the activation, which it may overwrite."""
    incoming = incoming.float()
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


def _in_safe_order(pending: Pending) -> list[Tensor]:
    """The scales never meet each other: their product may leave the range where no result does."""
    a, b = pending.a, None if pending.b is None else pending.b.T
    if a is None or b is None:
        return [scale for scale in (a, b) if scale is not None]
    power = power_of_two(a, -SPARE_BINADES, SPARE_BINADES)
    return [power, b, a / power]


def _gate_and_up(y: Tensor, gated: Gated) -> tuple[Tensor, Tensor]:
    if gated.layout == "halves":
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
