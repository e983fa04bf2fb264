"""The two ends of a mixture of experts: sorting tokens by expert, and summing their results."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """A slot is one of a token's choices. Rows hold the slots by expert, the dropped ones last."""

    sizes: Tensor  # [E]: each expert's rows
    tokens: Tensor  # [T * k]: each row's token
    places: Tensor  # [T, k]: each slot's row, or -1 if it is dropped


def route(ids: Tensor, experts: int, expert_map: Tensor | None, fused: bool) -> Routing:
    count, top_k = ids.shape
    if fused:
        from narrowgemm.kernels.triton.route import route as fused_route

        sizes, tokens, places = [
            torch.empty(shape, dtype=torch.int32, device=ids.device)
            for shape in ((experts,), (count * top_k,), (count, top_k))
        ]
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
    return Routing(
        sizes, slots // max(top_k, 1), places.masked_fill(dropped, -1).view(count, top_k)
    )


def combine(rows: Tensor, places: Tensor, weights: Tensor, fused: bool) -> Tensor:
    """Each token's weighted sum, in fp32 and in the order of its choices."""
    shape = (places.shape[0], rows.shape[1])
    if fused:
        from narrowgemm.kernels.triton.route import combine as fused_combine

        out = rows.new_empty(shape)
        fused_combine(rows, places, weights.contiguous(), out)
        return out
    total = rows.new_zeros(shape, dtype=torch.float32)
    for choice in range(places.shape[1]):
        place = places[:, choice]
        weighted = weights[:, choice, None].float() * rows[place].float()
        total = total + weighted.masked_fill(place[:, None] < 0, 0)
    return total.to(rows.dtype)
