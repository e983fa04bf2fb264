"""The two ends of a mixture of experts: sorting tokens by expert, and summing their results."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.triton.arguments import launching_on
from narrowgemm.kernels.triton.codec import round_to

_TILE_SLOTS, _TILE_COLUMNS = 2048, 1024


@triton.jit
def _local_experts(
    ids: tl.tensor,
    expert_map: tl.tensor,
    slots: tl.tensor,
    total: tl.tensor,
    known: tl.tensor,
    experts: tl.tensor,
) -> tl.tensor:
    """The expert of each slot: `experts` for a dropped one, and `experts + 1` past the last slot.

    `total` counts the slots, and `known` the entries of `expert_map`.
    """
    chosen = tl.load(ids + slots, slots < total, other=-1)
    if expert_map is not None:
        chosen = tl.load(expert_map + chosen, (chosen >= 0) & (chosen < known), other=-1)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, experts + (slots >= total)).to(
        tl.int32
    )


@triton.jit(do_not_specialize=["total"])
def route_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    total: tl.tensor,
    known: tl.tensor,
    top_k: tl.tensor,
    TILE_SLOTS: tl.constexpr,
) -> None:
    """A stable counting sort without atomics: each program places the slots of one expert.

    It first counts the slots of all earlier experts, to find where its own rows start. One more
    program places the dropped slots.
    """
    expert, experts = tl.program_id(0), tl.num_programs(0) - 1
    earlier = tl.zeros((TILE_SLOTS,), tl.int32)
    for first in range(0, total, TILE_SLOTS):
        chosen = _local_experts(
            ids, expert_map, first + tl.arange(0, TILE_SLOTS), total, known, experts
        )
        earlier += (chosen < expert).to(tl.int32)
    start = tl.sum(earlier, 0)
    end = start
    for first in range(0, total, TILE_SLOTS):
        slots = first + tl.arange(0, TILE_SLOTS)
        own = _local_experts(ids, expert_map, slots, total, known, experts) == expert
        place = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens + place, slots // top_k, own)
        tl.store(places + slots, tl.where(expert < experts, place, -1), own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(sizes + expert, end - start, expert < experts)


@triton.jit
def combine_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    total = tl.zeros((TILE_COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + choice).to(tl.int64)
        weight = tl.load(weights + token * TOP_K + choice, place >= 0, other=0.0)
        row = tl.load(rows + place * width + columns, (place >= 0) & (columns < width), other=0.0)
        total += weight.to(tl.float32) * row.to(tl.float32)
    tl.store(out + token * width + columns, round_to(total, out.dtype.element_ty), columns < width)


def route(
    ids: Tensor, expert_map: Tensor | None, sizes: Tensor, tokens: Tensor, places: Tensor
) -> None:
    """All are contiguous. See `passes.route.Routing` for the last three."""
    known = 0 if expert_map is None else len(expert_map)
    with launching_on(ids.device):
        route_kernel[(len(sizes) + 1,)](
            ids=ids,
            expert_map=expert_map,
            sizes=sizes,
            tokens=tokens,
            places=places,
            total=ids.numel(),
            known=known,
            top_k=ids.shape[1],
            TILE_SLOTS=_TILE_SLOTS,
            num_warps=8,
        )


def combine(rows: Tensor, places: Tensor, weights: Tensor, out: Tensor) -> None:
    count, width = out.shape
    with launching_on(out.device):
        combine_kernel[(count, ceil_div(width, _TILE_COLUMNS))](
            rows,
            places,
            weights,
            out,
            width,
            TOP_K=places.shape[1],
            TILE_COLUMNS=_TILE_COLUMNS,
            enable_fp_fusion=False,
        )
