"""The two ends of a mixture of experts: sorting tokens by expert, and summing their results.

The sort is stable and has no atomics. A slot's row is the number of slots that precede it: those of
earlier experts, and its own expert's earlier ones. With few slots, one launch compares every pair.
Many are cut into chunks. Pairs are then compared only within a chunk, and a launch before that
counts, for each chunk and expert, the slots of all earlier experts.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.triton.arguments import launching_on
from narrowgemm.kernels.triton.codec import round_to
from narrowgemm.kernels.triton.dependent_launch import dependent_launch, follow_previous_kernel

# A program counts for this many slots or experts, among this many slots or chunks at a time.
QUERIES, SLOTS_AT_ONCE, CHUNKS_AT_ONCE = tl.constexpr(16), tl.constexpr(512), tl.constexpr(32)
THREADS = tl.constexpr(128)
_MOST_UNCHUNKED_SLOTS = 2048
_TILE_COLUMNS = 512


class RoutedSlots(NamedTuple):
    """The tokens' choices, flattened."""

    ids: Any
    expert_map: Any  # or None
    known: Any  # the entries of `expert_map`
    experts: Any
    total: Any
    per_chunk: Any
    chunks: Any


@triton.jit
def _local_experts(slots: RoutedSlots, at: tl.tensor) -> tl.tensor:
    """The expert of each slot: `experts` for a dropped one, and one more past the last slot."""
    chosen = tl.load(slots.ids + at, at < slots.total, other=-1)
    if slots.expert_map is not None:
        is_known = (chosen >= 0) & (chosen < slots.known)
        chosen = tl.load(slots.expert_map + chosen, is_known, other=-1)
    is_local = (chosen >= 0) & (chosen < slots.experts)
    return tl.where(is_local, chosen, slots.experts + (at >= slots.total)).to(tl.int32)


@triton.jit
def _earlier_in_chunk(
    slots: RoutedSlots, chunk: tl.tensor, experts: tl.tensor, before: tl.tensor
) -> tl.tensor:
    """For each of `experts`: the chunk's slots of earlier experts, and its own below `before`."""
    earlier, threads = tl.zeros((QUERIES, THREADS), tl.int32), tl.arange(0, THREADS)
    for first in range(chunk * slots.per_chunk, (chunk + 1) * slots.per_chunk, SLOTS_AT_ONCE):
        # One key holds an expert and a position, so that one comparison orders by both.
        limits = experts * SLOTS_AT_ONCE + tl.minimum(tl.maximum(before - first, 0), SLOTS_AT_ONCE)
        for offset in tl.static_range(0, SLOTS_AT_ONCE, THREADS):
            at = offset + threads
            keys = _local_experts(slots, first + at) * SLOTS_AT_ONCE + at
            earlier += (keys[None, :] < limits[:, None]).to(tl.int32)
    return tl.sum(earlier, 1)


@triton.jit
def _earlier_in_other_chunks(
    slots: RoutedSlots, counts: tl.tensor, own_chunk: tl.tensor, experts: tl.tensor
) -> tl.tensor:
    """Likewise, where an expert's own slots count if their chunk is before `own_chunk`."""
    earlier = tl.zeros((QUERIES, CHUNKS_AT_ONCE), tl.int32)
    for first in range(0, slots.chunks, CHUNKS_AT_ONCE):
        chunk = first + tl.arange(0, CHUNKS_AT_ONCE)[None, :]
        at = (experts[:, None] + (chunk < own_chunk)) * slots.chunks + chunk
        is_other = (chunk < slots.chunks) & (chunk != own_chunk)
        earlier += tl.load(counts + at, is_other & (experts[:, None] <= slots.experts), other=0)
    return tl.sum(earlier, 1)


@triton.jit
def _count_chunk(slots: RoutedSlots, counts: tl.tensor, program: tl.tensor) -> None:
    """counts[e, c] is how many slots of chunk c have an expert below e, for e to `experts + 1`."""
    chunk = program % slots.chunks
    experts = program // slots.chunks * QUERIES + tl.arange(0, QUERIES)
    earlier = _earlier_in_chunk(slots, chunk, experts, tl.zeros_like(experts))
    tl.store(counts + experts * slots.chunks + chunk, earlier, experts <= slots.experts + 1)


@triton.jit
def _place_slots(
    slots: RoutedSlots,
    counts: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    top_k: tl.tensor,
    program: tl.tensor,
) -> None:
    at, chunk = program * QUERIES + tl.arange(0, QUERIES), program * QUERIES // slots.per_chunk
    experts = _local_experts(slots, at)
    place = _earlier_in_chunk(slots, chunk, experts, at)
    if slots.chunks > 1:
        place += _earlier_in_other_chunks(slots, counts, chunk, experts)
    tl.store(tokens + place, at // top_k, at < slots.total)
    tl.store(places + at, tl.where(experts < slots.experts, place, -1), at < slots.total)


@triton.jit
def _find_sizes(
    slots: RoutedSlots, counts: tl.tensor, sizes: tl.tensor, program: tl.tensor
) -> None:
    experts = program * QUERIES + tl.arange(0, QUERIES)
    if slots.chunks > 1:
        ends = _earlier_in_other_chunks(slots, counts, slots.chunks, experts)
        size = ends - _earlier_in_other_chunks(slots, counts, -1, experts)
    else:
        own, threads = tl.zeros((QUERIES, THREADS), tl.int32), tl.arange(0, THREADS)
        for first in range(0, slots.total, SLOTS_AT_ONCE):
            for offset in tl.static_range(0, SLOTS_AT_ONCE, THREADS):
                chosen = _local_experts(slots, first + offset + threads)
                own += (chosen[None, :] == experts[:, None]).to(tl.int32)
        size = tl.sum(own, 1)
    tl.store(sizes + experts, size, experts < slots.experts)


@triton.jit(do_not_specialize=["total", "per_chunk", "chunks", "only_counts"])
def route_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    known: tl.tensor,
    experts: tl.tensor,
    total: tl.tensor,
    per_chunk: tl.tensor,
    chunks: tl.tensor,
    counts: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    top_k: tl.tensor,
    only_counts: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """Both launches are one kernel, so that a call with few slots compiles all that any needs."""
    follow_previous_kernel(DEPENDENT)
    slots = RoutedSlots(ids, expert_map, known, experts, total, per_chunk, chunks)
    program, placing_programs = tl.program_id(0), tl.cdiv(total, QUERIES)
    if only_counts:
        _count_chunk(slots, counts, program)
    elif program < placing_programs:
        _place_slots(slots, counts, tokens, places, top_k, program)
    else:
        _find_sizes(slots, counts, sizes, program - placing_programs)


@triton.jit
def combine_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    follow_previous_kernel(DEPENDENT)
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
    total, experts = ids.numel(), len(sizes)
    known, per_chunk = 0 if expert_map is None else len(expert_map), _slots_per_chunk(total)
    chunks = ceil_div(total, per_chunk)
    slots = RoutedSlots(ids, expert_map, known, experts, total, per_chunk, chunks)
    counts = sizes.new_empty((experts + 2, chunks)) if chunks > 1 else sizes  # which goes unread
    arguments = (*slots, counts, sizes, tokens, places, ids.shape[1])
    options = dependent_launch(ids.device)
    with launching_on(ids.device):
        if chunks > 1:
            programs = ceil_div(experts + 2, QUERIES.value) * chunks
            route_kernel[(programs,)](*arguments, only_counts=1, **options)
        programs = ceil_div(total, QUERIES.value) + ceil_div(experts, QUERIES.value)
        route_kernel[(programs,)](*arguments, only_counts=0, **options)


def _slots_per_chunk(total: int) -> int:
    """A slot meets each slot of its chunk and each other chunk, so both grow as a square root."""
    wanted = total if total <= _MOST_UNCHUNKED_SLOTS else 2 * math.isqrt(total)
    return ceil_div(wanted, SLOTS_AT_ONCE.value) * SLOTS_AT_ONCE.value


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
            **dependent_launch(out.device),
        )
