"""Turns a program's number into its tile. This is all that differs between dense and grouped."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

BAND = tl.constexpr(8)


class Edges(NamedTuple):
    """The values of a `Groups`."""

    given: Any
    total: Any


class Work(NamedTuple):
    """Rows from `row` up to `end` are written, and those up to `live_end` are products."""

    group: Any
    row: Any
    end: Any
    live_end: Any
    column_tile: Any
    k_begin: Any
    k_end: Any


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _segment_ends(
    edges: Edges,
    total_number: tl.tensor,
    segments: tl.tensor,
    count: tl.tensor,
    extent: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """The ragged axis is cut into what precedes the first group, each group, and what follows the
    last. These are their ends, clamped into range and order."""
    entries = segments if KIND == "starts" else segments - 1
    given = tl.load(edges.given.base + entries, (entries >= 0) & (entries < count), other=0).to(
        tl.int64
    )
    if KIND == "starts":
        total = total_number if edges.total is None else tl.load(edges.total.base)
        given = tl.where(entries == count, total, given)
    given = tl.where(segments > count, extent, tl.minimum(tl.maximum(given, 0), extent))
    ends = tl.cumsum(given, 0) if KIND == "sizes" else tl.associative_scan(given, 0, _larger)
    return tl.minimum(ends, extent).to(tl.int32)


@triton.jit
def _pick(values: tl.tensor, segments: tl.tensor, segment: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(segments == segment, values, 0), 0)


@triton.jit
def find_work(
    edges: Edges,
    total_number: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    PLAN: tl.constexpr,
) -> Work:
    """A program past the last tile gets one with no rows."""
    tile, across = tl.program_id(0), tl.cdiv(n, PLAN.block_n)
    segments = tl.arange(0, PLAN.segments)
    k_begin, k_end = 0, k
    if PLAN.layout == "m_grouped":
        ends = _segment_ends(edges, total_number, segments, count, m, PLAN.edges)
        starts = _segment_ends(edges, total_number, segments - 1, count, m, PLAN.edges)
        tiles = tl.cdiv(ends - starts, PLAN.block_m) * across
        through = tl.cumsum(tiles, 0)
        segment = tl.sum((through <= tile).to(tl.int32), 0)
        start, end = _pick(starts, segments, segment), _pick(ends, segments, segment)
        tile -= _pick(through - tiles, segments, segment)
        is_group = (segment > 0) & (segment <= count)
        group, live_end = tl.where(is_group, segment - 1, 0), tl.where(is_group, end, start)
    else:
        per_matrix = tl.maximum(tl.cdiv(m, PLAN.block_m) * across, 1)
        group, tile = tile // per_matrix, tile % per_matrix
        start, end = 0, tl.where(group < count, m, 0)
        live_end = end
        if PLAN.layout == "masked":
            live_end = tl.minimum(tl.maximum(tl.load(edges.given.base + group), 0), m).to(tl.int32)
        if PLAN.layout == "k_grouped":
            ends = _segment_ends(edges, total_number, segments, count, k, PLAN.edges)
            k_begin, k_end = _pick(ends, segments, group), _pick(ends, segments, group + 1)

    # Programs that run together share a few tiles of rows and sweep the columns, which stay in L2.
    band = tile // tl.maximum(across * BAND, 1) * BAND
    height = tl.maximum(tl.minimum(BAND, tl.cdiv(end - start, PLAN.block_m) - band), 1)
    tile -= band * across
    row = start + (band + tile % height) * PLAN.block_m
    return Work(group, row, end, live_end, tile // height, k_begin, k_end)
