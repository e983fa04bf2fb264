"""`moe` with its experts spread over ranks."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgemm.errors import wrong_type
from narrowgemm.formats.format import Format, as_format, block_sides
from narrowgemm.operands.epilogue import Gated
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.ops.experts import SWIGLU, ExpertLayer
from narrowgemm.ops.routing import combine, route
from narrowgemm.parallel.exchange import Exchange, Send, send_quantized
from narrowgemm.passes.route import Routing


@torch.compiler.disable
def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    activation: Gated | str | None = SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    input_format: Format | str | None = None,
    precision: str = "high",
    backend: str | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`narrowgemm.moe` of this rank's tokens, which travel to their experts and back.

    Every rank of `group` calls it, with any number of tokens. It reads the number of rows for each
    rank back from the device, so a CUDA graph cannot capture it.

    Args:
        gate_up, down, gate_up_bias, down_bias: this rank's E experts, as many on every rank.
        topk_ids: count through all ranks' experts: rank r holds those from r * E.
        group: by default, all ranks.
        input_format: as in `narrowgemm.moe`. Tokens also travel to their experts in it.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> gate_up, down = [ng.quantize(torch.randn(4, 64, k), "nvfp4") for k in (64, 32)]
        >>> ids, weights = torch.tensor([[0], [3]]), torch.ones(2, 1)
        >>> ng.parallel.moe(torch.randn(2, 64), gate_up, down, ids, weights).shape
        torch.Size([2, 64])
        >>> dist.destroy_process_group()
    """
    format = None if input_format is None else as_format(input_format, "input_format")
    if format is not None and block_sides(format)[0] > 1:
        raise ValueError(
            f"input_format is {format}, whose tiles span tokens that travel apart; "
            "expected blocks within a row, such as 'fp8_1x128'"
        )
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise wrong_type("group", group, "a ProcessGroup, such as mesh.get_group()")
    layer = ExpertLayer(
        gate_up=gate_up,
        down=down,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        activation=activation,
        input_format=format,
        precision=precision,
        backend=backend,
        batch_invariant=batch_invariant,
    )
    layer.check(x, topk_ids, topk_weights, None)
    count, top_k = math.prod(x.shape[:-1]), topk_ids.shape[-1]
    tokens = x.reshape(count, x.shape[-1])

    experts = gate_up.shape[0] * dist.get_world_size(group)
    outgoing = route(topk_ids.reshape(count, top_k), experts, None, backend)
    exchange, incoming = _exchange_counts(outgoing.sizes, group, backend)
    picked = outgoing.tokens[: sum(exchange.sent)]
    arrived = Send.apply(tokens, picked, exchange, format is not None)
    a = layer.quantized(tokens, outgoing.places)
    a = arrived if isinstance(a, Tensor) else send_quantized(a, picked, exchange)
    results = layer.multiply(arrived, a, incoming)

    rows = Send.apply(results, incoming.places[:, 0], exchange.reversed(), False)
    if not len(rows):  # `combine` reads row 0 even for a choice that was dropped
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    y = combine(rows, outgoing.places, topk_weights.reshape(count, top_k), backend)
    return y.reshape(*x.shape[:-1], down.shape[1])


def _exchange_counts(
    sizes: Tensor, group: dist.ProcessGroup | None, backend: str | None
) -> tuple[Exchange, Routing]:
    """Exchanges the counts. Rows will arrive sorted by sender; the routing sorts them by expert."""
    ranks, coming = dist.get_world_size(group), torch.empty_like(sizes)
    dist.all_to_all_single(coming, sizes, group=group)
    sent, received = torch.stack([sizes, coming]).view(2, ranks, -1).sum(-1).tolist()
    experts = len(sizes) // ranks
    owners = torch.arange(experts, device=sizes.device).repeat(ranks)
    ids = owners.repeat_interleave(coming, output_size=sum(received))
    return Exchange(sent, received, group), route(ids[:, None], experts, None, backend)
