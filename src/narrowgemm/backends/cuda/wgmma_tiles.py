"""Chooses the tile of wgmma.cu.

A dense product lists the tiles that fit, and takes the fastest by the model in wgmma_cost.py. The
groups' sizes stay on the GPU, so a grouped product goes by rules, from the size that is expected.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, assert_never

from narrowgemm.backends.cuda.wgmma_cost import Workload, nanoseconds
from narrowgemm.enums import Layout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.wgmma import WgmmaTile
from narrowgemm.problem import Problem

_BLOCK_MS = (8, 16, 32, 64, 128, 256)
_BLOCK_NS = (64, 128, 192, 256)
_SPLIT_KS = (1, 2, 4)


def choose_cooperative(problem: Problem, target: Target) -> WgmmaTile:
    work = Workload.of(problem, target)
    return _choose_dense(work) if problem.layout == Layout.dense else _choose_grouped(work)


def choose_pingpong(problem: Problem, target: Target) -> WgmmaTile:
    """Each consumer is one warpgroup, with as large a tile as its registers hold."""
    work = Workload.of(problem, target)
    holds_256 = work.dequantizes_fp4 or (work.main_loop is MainLoop.rebased and not work.is_gated)
    rows = work.m if problem.layout == Layout.dense else 2 * work.m
    block_m = min(256 if holds_256 else 128, max(64, rows))
    block_n = 128 if work.main_loop is MainLoop.stored else 64
    return _with_smaller_widths(work, WgmmaTile(block_m, block_n, sms=work.sms, consumers=2))


def _choose_grouped(work: Workload) -> WgmmaTile:
    """A tile holds twice the expected group, and has smaller widths for groups that need less."""
    block_n = max(work.min_block_n, 128)
    fitting = [block_m for block_m in _BLOCK_MS if _fits(work, block_m, block_n)]
    wanted = 16 if work.m <= 4 else max(32, 2 * work.m)
    block_m = next((each for each in fitting if each >= wanted), fitting[-1])
    # With fewer tokens, a tile loads fewer scales, and a group's last tile wastes less.
    if block_m == 256 and work.main_loop is MainLoop.stored and work.n >= 256:
        block_m, block_n = 128, 256
    # Four consumer warpgroups have too few registers to decode during their own wgmma. But they
    # overlap each other, and so they win if there are enough tiles of that size for every SM.
    has_many_tiles = work.matrices * ceil_div(work.n, 256) >= 3 * work.sms
    if has_many_tiles and block_m in (32, 64) and _fits_four_warpgroups(work):
        # With 32 tokens, they lose where K leaves the rows of scales unaligned.
        block_n = 256 if block_m == 64 or work.k % work.block_k == 0 else block_n
    elif block_m <= 32 and work.min_block_n <= 64:
        return _with_smaller_widths(work, _tile(work, block_m, 64, blocks_per_sm=2))
    return _with_smaller_widths(work, _tile(work, block_m, block_n))


@functools.lru_cache(maxsize=1024)
def _choose_dense(work: Workload) -> WgmmaTile:
    estimate = functools.partial(nanoseconds, work)
    best = min(candidates(work), key=estimate)
    # A pass that permutes the tokens pays only in the middle. A smaller block_m has few tokens to
    # permute in place, and a larger one hides the slower decoder of the natural order.
    may_gain = work.dequantizes_fp4 and best.block_m in (64, 128) and work.min_block_n < 256
    if may_gain and work.can_prepermute:
        return min(best, replace(best, token_order=TokenOrder.prepermuted), key=estimate)
    return best


def candidates(work: Workload) -> Iterator[WgmmaTile]:
    """The tiles that a dense product chooses among."""
    is_stored = work.main_loop is MainLoop.stored
    least = next(each for each in _BLOCK_MS if _fits(work, each, max(work.min_block_n, 64)))
    most = min(256, max(least, work.m))
    block_ms = {most} if most <= 32 else {most, most // 2, min(most // 2, 64)}
    for block_m, block_n, split_k in itertools.product(sorted(block_ms), _BLOCK_NS, _SPLIT_KS):
        has_k_for_each = split_k * work.block_k <= max(work.k, work.block_k)
        if not (_fits(work, block_m, block_n) and has_k_for_each):
            continue
        tile = _tile(work, block_m, block_n, split_k=split_k)
        fills_gpu = work.blocks(tile) > work.sms
        if _gains_by_smaller_widths(work, block_m):
            tile = _with_smaller_widths(work, tile)
        is_largest = (block_m, block_n, split_k) == (256, 128, 1)
        multicasts = fills_gpu and is_largest and work.main_loop is MainLoop.dequantized
        yield replace(tile, multicast=2 if multicasts else 1)
        # Two blocks on an SM, but only if the grid fills the GPU. A smaller grid, starting while
        # the previous kernel ends, would double up on the first free SMs and leave others idle.
        if fills_gpu and block_n == 64 and block_m <= (64 if is_stored else 32):
            yield replace(_with_smaller_widths(work, tile) if is_stored else tile, blocks_per_sm=2)


def _tile(work: Workload, block_m: int, block_n: int, **options: Any) -> WgmmaTile:
    """Two warps can keep up with permuting at most 64 tokens in place.

    That order also halves the epilogue's buffer, so accumulators wait in registers for their turn,
    and the epilogue for the longest output blocks has no registers to spare.
    """
    permutes = work.dequantizes_fp4 and block_m <= 64 and work.min_block_n < 256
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


def _gains_by_smaller_widths(work: Workload, block_m: int) -> bool:
    """Whether a dense product has so few tiles along M that they may be far from full."""
    if work.main_loop is MainLoop.stored:
        return work.m <= 256
    if block_m == 128:
        return work.m == 128 and work.main_loop is MainLoop.dequantized
    return block_m == 256 and work.m <= 1024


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
