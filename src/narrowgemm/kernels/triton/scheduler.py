"""Turns a program's number into its tile. This is all that differs between the layouts."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# How many tiles along M are swept together along N: GROUP_SIZE_M in Triton's matmul tutorial.
BAND_TILES = tl.constexpr(8)


class GroupViews(NamedTuple):
    """The tensors of a `Groups`. `total` is None where it is a number, or there is none."""

    given: Any
    total: Any


class WorkTile(NamedTuple):
    """One program's share of the result."""

    group: Any  # or the matrix of a batch
    m_begin: Any
    m_end: Any  # the end of the group's rows, which may lie beyond the tile
    live_end: Any  # rows from here to `m_end` are in no group, or masked out, and get zeros
    n_tile: Any
    k_begin: Any
    k_end: Any


@triton.jit
def _maximum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _segment_ends(
    groups: GroupViews,
    total: tl.tensor,
    segments: tl.tensor,
    count: tl.tensor,
    extent: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Where each of `segments` ends, clamped into range and into order.

    The grouped axis, `extent` long, is cut into count + 2 segments. Segment 0 is what precedes the
    first group, segment g + 1 is group g, and the last is what follows the groups.
    """
    entries = segments if KIND == "starts" else segments - 1
    pointers = groups.given.base + entries
    given = tl.load(pointers, (entries >= 0) & (entries < count), other=0).to(tl.int64)
    if KIND == "starts":
        last_end = total if groups.total is None else tl.load(groups.total.base)
        given = tl.where(entries == count, last_end, given)
    given = tl.where(segments > count, extent, tl.minimum(tl.maximum(given, 0), extent))
    if KIND == "sizes":
        ends = tl.cumsum(given, 0)
    else:
        tl.static_assert(KIND == "starts" or KIND == "ends", "the scheduler lacks a kind of groups")
        ends = tl.associative_scan(given, 0, _maximum)
    return tl.minimum(ends, extent).to(tl.int32)


@triton.jit
def _pick(values: tl.tensor, segments: tl.tensor, segment: tl.tensor) -> tl.tensor:
    """values[segment], or 0 if there is none. Triton cannot index a tensor in registers."""
    return tl.sum(tl.where(segments == segment, values, 0), 0)


@triton.jit
def find_work(
    groups: GroupViews,
    total: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    CONFIG: tl.constexpr,
) -> WorkTile:
    """The grid is an upper bound, so a program past the last tile gets one with no rows."""
    tile, n_tiles = tl.program_id(0), tl.cdiv(n, CONFIG.block_n)
    segments = tl.arange(0, CONFIG.segments)
    k_begin, k_end = 0, k
    # Each branch finds the group and its rows [start, end), and makes `tile` count from its first.
    if CONFIG.layout == "m_grouped":
        ends = _segment_ends(groups, total, segments, count, m, CONFIG.group_kind)
        starts = _segment_ends(groups, total, segments - 1, count, m, CONFIG.group_kind)
        tiles = tl.cdiv(ends - starts, CONFIG.block_m) * n_tiles
        tiles_so_far = tl.cumsum(tiles, 0)
        segment = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
        start, end = _pick(starts, segments, segment), _pick(ends, segments, segment)
        tile -= _pick(tiles_so_far - tiles, segments, segment)
        is_group = (segment > 0) & (segment <= count)
        group, live_end = tl.where(is_group, segment - 1, 0), tl.where(is_group, end, start)
    else:
        per_matrix = tl.maximum(tl.cdiv(m, CONFIG.block_m) * n_tiles, 1)
        group, tile = tile // per_matrix, tile % per_matrix
        start, end = 0, tl.where(group < count, m, 0)
        live_end = end
        if CONFIG.layout == "masked":
            live_end = tl.minimum(tl.maximum(tl.load(groups.given.base + group), 0), m).to(tl.int32)
        elif CONFIG.layout == "k_grouped":
            ends = _segment_ends(groups, total, segments, count, k, CONFIG.group_kind)
            k_begin, k_end = _pick(ends, segments, group), _pick(ends, segments, group + 1)
        else:
            tl.static_assert(CONFIG.layout == "dense", "the scheduler lacks a layout")

    # Consecutive programs go down a band of BAND_TILES tiles before they move along N, so that
    # those that run together share rows of both operands in L2.
    band = tile // tl.maximum(n_tiles * BAND_TILES, 1) * BAND_TILES
    height = tl.maximum(tl.minimum(BAND_TILES, tl.cdiv(end - start, CONFIG.block_m) - band), 1)
    tile -= band * n_tiles
    m_begin = start + (band + tile % height) * CONFIG.block_m
    return WorkTile(
        group=group,
        m_begin=m_begin,
        m_end=end,
        live_end=live_end,
        n_tile=tile // height,
        k_begin=k_begin,
        k_end=k_end,
    )
