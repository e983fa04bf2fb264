"""Chooses the tile of wgmma.cu.

A dense product takes the tile of wgmma_menus.py that is fastest for its M, by the model in
wgmma_cost.py. The groups' sizes stay on the GPU, so a grouped product goes by rules, from the size
that is expected.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, assert_never

from narrowgemm.backends.cuda import wgmma_menus
from narrowgemm.backends.cuda.wgmma_cost import Workload, nanoseconds
from narrowgemm.enums import Layout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.tokens import expected_rows
from narrowgemm.kernels.cuda.wgmma import WgmmaTile
from narrowgemm.problem import Problem

_GROUPED_BLOCK_MS = (8, 16, 32, 64, 128, 256)


def choose_cooperative(problem: Problem, target: Target) -> WgmmaTile:
    work = Workload.of(problem, target)
    return _choose_dense(work) if problem.layout == Layout.dense else _choose_grouped(work)


def choose_pingpong(problem: Problem, target: Target) -> WgmmaTile:
    """Each consumer is one warpgroup, with as large a tile as its registers hold."""
    work = Workload.of(problem, target)._replace(m=expected_rows(problem))
    holds_256 = work.dequantizes_fp4 or (work.main_loop is MainLoop.rebased and not work.is_gated)
    rows = work.m if problem.layout == Layout.dense else 2 * work.m
    block_m = min(256 if holds_256 else 128, max(64, rows))
    block_n = 128 if work.main_loop is MainLoop.stored else 64
    return _with_smaller_widths(work, WgmmaTile(block_m, block_n, sms=work.sms, consumers=2))


def _choose_grouped(work: Workload) -> WgmmaTile:
    """A tile holds twice the expected group, and has smaller widths for groups that need less."""
    block_n = max(work.min_block_n, 128)
    fitting = [block_m for block_m in _GROUPED_BLOCK_MS if _fits(work, block_m, block_n)]
    wanted = 16 if work.m <= 4 else max(32, 2 * work.m)
    block_m = next((each for each in fitting if each >= wanted), fitting[-1])
    # With fewer tokens, a tile loads fewer scales, and a group's last tile wastes less.
    if block_m == 256 and work.main_loop is MainLoop.stored and work.n >= 256:
        block_m, block_n = 128, 256
    # Four consumer warpgroups have too few registers to decode during their own wgmma. But they
    # overlap each other, and so they win if there are enough tiles of that size for every SM.
    has_many_tiles = work.matrices * ceil_div(work.n, 256) >= 3 * work.sms
    if has_many_tiles and block_m in (32, 64) and _fits_four_warpgroups(work):
        # They lose where K leaves the rows of scales unaligned.
        block_n = 256 if work.k % work.block_k == 0 else block_n
    elif block_m <= 32 and work.min_block_n <= 64:
        return _with_smaller_widths(work, _tile(work, block_m, 64, blocks_per_sm=2))
    return _with_smaller_widths(work, _tile(work, block_m, block_n))


@functools.lru_cache(maxsize=16384)
def _choose_dense(work: Workload) -> WgmmaTile:
    return refined(work, min(candidates(work), key=functools.partial(nanoseconds, work)))


def candidates(work: Workload) -> Iterator[WgmmaTile]:
    """The tiles on its menu that could be a dense product's fastest."""
    # Every tile along M decodes the weights anew, so a few tokens are never divided.
    least_block_m = min(work.m, 64)
    for series in menu(work):
        if series[0].split_k * work.block_k > max(work.k, work.block_k):
            continue
        # Of those that need equally many tiles along M, the smallest is the fastest.
        smallest = {
            ceil_div(work.m, tile.block_m): tile for tile in series if tile.block_m >= least_block_m
        }
        # Two blocks on an SM, but only if the grid fills the GPU. A smaller grid, starting while
        # the previous kernel ends, would double up on the first free SMs and leave others idle.
        for tile in smallest.values():
            if tile.blocks_per_sm == 1 or work.blocks(tile) > work.sms:
                yield tile


def refined(work: Workload, tile: WgmmaTile) -> WgmmaTile:
    """Adds to a dense product's tile what the cost model does not see."""
    if work.main_loop is MainLoop.stored:
        may_be_far_from_full = work.m <= 256 or tile.blocks_per_sm > 1
        return _with_smaller_widths(work, tile) if may_be_far_from_full else tile
    is_large = tile.block_m >= 192 and (tile.block_n, tile.split_k) == (128, 1)
    if not is_large or work.main_loop is not MainLoop.dequantized:
        return tile
    # Multicast pays once L2 is busy, unless padding N to pairs of tiles adds a wave.
    paired = replace(tile, multicast=2)
    waves, paired_waves = (ceil_div(work.blocks(each), work.sms) for each in (tile, paired))
    return paired if 1 < waves == paired_waves else tile


def menu(work: Workload) -> list[list[WgmmaTile]]:
    """Each series of tiles that fit, from the largest BLOCK_M down."""
    return _menu_for_any_size(work._replace(matrices=0, m=0, n=0, k=0))


@functools.cache
def _menu_for_any_size(work: Workload) -> list[list[WgmmaTile]]:
    offered: Sequence[wgmma_menus.TileSeries]
    if work.main_loop is MainLoop.stored:
        offered = wgmma_menus.STORED
    elif _can_permute(work):
        offered = wgmma_menus.FP4 + wgmma_menus.FP4_INVARIANT * work.batch_invariant
    else:
        offered = wgmma_menus.NATURAL + wgmma_menus.NATURAL_INVARIANT * work.batch_invariant
    fitting = [
        [
            WgmmaTile(
                block_m,
                series.block_n,
                sms=work.sms,
                split_k=series.split_k,
                blocks_per_sm=series.blocks_per_sm,
                token_order=series.token_order,
            )
            for block_m in reversed(series.block_ms)
            if _fits(work, block_m, series.block_n)
        ]
        for series in offered
        if work.can_prepermute or series.token_order is not TokenOrder.prepermuted
    ]
    return [tiles for tiles in fitting if tiles]


def _can_permute(work: Workload) -> bool:
    """Whether the tokens may take a permuted order.

    That halves the epilogue's buffer, so accumulators wait in registers for their turn, and the
    epilogue for the longest output blocks has no registers to spare.
    """
    return work.dequantizes_fp4 and work.min_block_n < 256


def _tile(work: Workload, block_m: int, block_n: int, **options: Any) -> WgmmaTile:
    """Two warps can keep up with permuting at most 64 tokens in place.

    Permuting changes the order of a sum, so batch-invariant groups of any size go without it.
    """
    permutes = _can_permute(work) and block_m <= 64 and not work.batch_invariant
    order = TokenOrder.permuted_in_place if permutes else TokenOrder.natural
    return WgmmaTile(block_m, block_n, sms=work.sms, token_order=order, **options)


def _fits(work: Workload, block_m: int, block_n: int) -> bool:
    """Whether the tile holds whole output blocks, and its accumulators fit the registers."""
    if block_n % work.min_block_n:
        return False
    match work.main_loop:
        case MainLoop.stored:  # tokens are wgmma's 64-row operand
            return block_m >= 64 and block_n in (64, 128, 256) and block_m * block_n <= 256 * 128
        case MainLoop.rebased:
            return block_n <= 128 and block_m <= (128 if work.is_gated else 256)
        case MainLoop.dequantized:
            if block_n == 256 and not _fits_four_warpgroups(work):  # only where the output needs it
                return work.min_block_n == 256 and block_m == 64
            return block_m * block_n <= (256 * 128 if block_n <= 192 else 64 * 256)
        case _:
            assert_never(work.main_loop)


def _fits_four_warpgroups(work: Workload) -> bool:
    """Whether the decoder needs few enough registers for a block_n of 256, at any width."""
    return work.dequantizes_fp4 and not work.has_running_scales


def _with_smaller_widths(work: Workload, tile: WgmmaTile) -> WgmmaTile:
    return replace(tile, smaller_widths=_smaller_widths(work, tile))


def _smaller_widths(work: Workload, tile: WgmmaTile) -> tuple[int, ...]:
    block_m = tile.block_m
    if work.main_loop is MainLoop.stored:
        # The tensor cores take 64 tokens at a time, so widths below that only save loads.
        return tuple(range(64, block_m, 64)) or (16, 32, 48)
    if block_m <= 32:
        return (block_m // 2,)
    if work.main_loop is not MainLoop.dequantized or not 128 <= block_m <= work.m:
        return block_m // 2, 3 * block_m // 4
    # These tiles are expected to be nearly full. The scheduler shares rows out evenly, so each of
    # two tiles is over half full, and each of three over two thirds.
    if block_m == 128:
        return (104,)
    if tile.block_n == 64:  # it is bound by loading tokens, which come 64 rows at a time
        return 192, 224
    return (160, 208) if work.m <= 512 else (208,)
