"""Rows on their way to other ranks and back, by all-to-all."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble, linear_scale
from narrowgemm.passes.route import sum_into_rows, take_rows


class Exchange(NamedTuple):
    """How many rows go to each rank, and come from each."""

    sent: list[int]
    received: list[int]
    group: dist.ProcessGroup | None

    def reversed(self) -> "Exchange":
        return Exchange(self.received, self.sent, self.group)

    def run(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty((sum(self.received), rows.shape[1]))
        dist.all_to_all_single(arrived, rows.contiguous(), self.received, self.sent, self.group)
        return arrived


class Send(torch.autograd.Function):
    """Sends the rows of `x` that `picked` lists, and returns those that arrive.

    With `only_gradient`, the forward pass sends nothing, because `send_quantized` carries the
    values. The result is then a placeholder of the right shape, whose gradient is sent back.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, picked: Tensor, exchange: Exchange, only_gradient: bool
    ) -> Tensor:
        ctx.save_for_backward(picked)
        ctx.exchange, ctx.count = exchange, len(x)
        if only_gradient:
            return x.new_zeros(()).expand(sum(exchange.received), x.shape[1])
        return exchange.run(take_rows(x, picked))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (picked,), rows = ctx.saved_tensors, ctx.exchange.reversed().run(gradient)
        return sum_into_rows(rows, picked, ctx.count), None, None, None


def send_quantized(x: ScaledTensor, picked: Tensor, exchange: Exchange) -> ScaledTensor:
    """One message of bytes, in which each row has its own copy of any scale that rows share."""
    count, format = x.shape[0], x.format
    parts = [x.data, linear_scale(x).expand(count, -1)]
    if x.global_scale is not None:
        parts.append(x.global_scale.expand(count)[:, None])
    pieces = [_dense(part).view(torch.uint8) for part in parts]
    arrived = exchange.run(take_rows(torch.cat(pieces, 1), picked))
    data, scale, *rest = [
        _dense(piece).view(part.dtype)
        for piece, part in zip(arrived.split([p.shape[1] for p in pieces], 1), parts, strict=True)
    ]
    if format.block == "tensor":
        format = Format(format.element, "row", format.scale)
    return assemble(data, scale, format, rest[0][:, 0] if rest else None, "linear", x._padding)


def _dense(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, it realigns a single row, so that it can be viewed in a wider dtype."""
    return tensor.clone(memory_format=torch.contiguous_format)
