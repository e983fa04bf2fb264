"""The two ends of a mixture of experts: sorting tokens by expert, and summing their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.hardware.target import runs_triton

_FEW_VALUES = 1 << 16
_MOST_FUSED_EXPERTS = 1 << 21  # that kernel packs an expert and a position into 32 bits


class Routing(NamedTuple):
    """The tokens, sorted by expert.

    A slot is one of a token's top-k choices. Each slot becomes one row of the grouped products. The
    rows are sorted by expert, and those of dropped slots come last.
    """

    sizes: Tensor  # [E]: each expert's rows
    tokens: Tensor  # [T * k]: each row's token
    places: Tensor  # [T, k]: each slot's row, or -1 if it is dropped


def empty_routing(ids: Tensor, experts: int) -> Routing:
    count, top_k = ids.shape
    shapes = (experts,), (count * top_k,), (count, top_k)
    return Routing(*[torch.empty(shape, dtype=torch.int32, device=ids.device) for shape in shapes])


def route(ids: Tensor, experts: int, expert_map: Tensor | None, fused: bool) -> Routing:
    count, top_k = ids.shape
    if fused and experts <= _MOST_FUSED_EXPERTS:
        from narrowgemm.kernels.triton.route import route as fused_route

        sizes, tokens, places = empty_routing(ids, experts)
        table = None if expert_map is None else expert_map.contiguous()
        fused_route(ids.contiguous(), table, sizes, tokens, places)
        return Routing(sizes, tokens, places)
    chosen = ids.flatten().long()
    if expert_map is not None:
        table = torch.cat([expert_map.long(), chosen.new_full((1,), -1)])
        chosen = table[chosen.masked_fill((chosen < 0) | (chosen >= len(expert_map)), -1)]
    dropped = (chosen < 0) | (chosen >= experts)
    chosen = chosen.masked_fill(dropped, experts)
    slots = chosen.argsort(stable=True)
    sizes = chosen.new_zeros(experts + 1).scatter_add(0, chosen, torch.ones_like(chosen))[:experts]
    places = torch.empty_like(slots).scatter(0, slots, torch.arange(len(slots), device=ids.device))
    places = places.masked_fill(dropped, -1).view(count, top_k)
    return Routing(sizes.int(), (slots // max(top_k, 1)).int(), places.int())


def combine(rows: Tensor, places: Tensor, weights: Tensor, fused: bool) -> Tensor:
    """Each token's weighted sum, in fp32 and in the order of its choices."""
    shape = (places.shape[0], rows.shape[1])
    if fused:
        from narrowgemm.kernels.triton.route import combine as fused_combine

        out = rows.new_empty(shape)
        fused_combine(rows, places, weights.contiguous(), out)
        return out
    total = rows.new_zeros(shape, dtype=torch.float32)
    # With few tokens, torch's overhead outweighs the work, so all choices are gathered at once.
    step = places.shape[1] if places.numel() * shape[1] <= _FEW_VALUES else 1
    for first in range(0, places.shape[1], max(step, 1)):
        place = places[:, first : first + step]
        weighted = weights[:, first : first + step, None].float() * rows[place]
        for term in weighted.masked_fill_(place[..., None] < 0, 0).unbind(1):
            total += term
    return total.to(rows.dtype)


def combine_gradients(
    incoming: Tensor, rows: Tensor, places: Tensor, weights: Tensor, fused: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `rows` and `weights`. A dropped slot's are zero, even under NaN."""
    if fused:
        from narrowgemm.kernels.triton import route_gradients

        rows_gradient, weights_gradient = (
            rows.new_zeros(rows.shape),
            weights.new_empty(weights.shape),
        )
        route_gradients.combine_gradients(
            incoming.contiguous(),
            rows.contiguous(),
            places,
            weights.contiguous(),
            rows_gradient,
            weights_gradient,
        )
        return rows_gradient, weights_gradient
    rows_gradient = rows.new_zeros((len(rows) + 1, rows.shape[1]))  # dropped slots write the last
    weights_gradient, incoming = weights.new_empty(weights.shape), incoming.float()
    for choice in range(places.shape[1]):
        place = places[:, choice]
        rows_gradient[place] = (weights[:, choice, None] * incoming).to(rows.dtype)
        weights_gradient[:, choice] = (rows[place] * incoming).sum(1).masked_fill(place < 0, 0)
    return rows_gradient[:-1], weights_gradient


def take_rows(x: Tensor, gather: Tensor | None) -> Tensor:
    """What a product's `gather` picks: zeros for an index outside `x`."""
    if gather is None:
        return x
    bits = x.view(torch.uint8) if x.element_size() == 1 else x  # few operators take float8
    inside = gather.clamp(0, len(x) - 1)
    return bits.index_select(0, inside).masked_fill_((inside != gather)[:, None], 0).view(x.dtype)


def sum_into_rows(rows: Tensor, gather: Tensor, count: int, fused: bool | None = None) -> Tensor:
    """The gradient of `take_rows` from `count` rows: sums in fp32, in the order of `gather`."""
    if rows.numel() and (runs_triton(rows.device) if fused is None else fused):
        from narrowgemm.kernels.triton.route_gradients import segment_sum

        owners, order = gather.sort(stable=True)
        offsets = torch.searchsorted(owners, torch.arange(count + 1, device=rows.device))
        out = rows.new_empty((count, rows.shape[1]))
        segment_sum(rows.contiguous(), order, offsets, out)
        return out
    owners = gather.long().masked_fill((gather < 0) | (gather >= count), count)
    total = rows.new_zeros((count + 1, rows.shape[1]), dtype=torch.float32)
    # index_add_ is deterministic only on a CPU, and index_put_ only on a GPU.
    if rows.device.type == "cpu":
        total.index_add_(0, owners, rows.float())
    else:
        total.index_put_((owners,), rows.float(), accumulate=True)
    return total[:count].to(rows.dtype)
