"""Chooses the tile of a dense, batch-invariant product on wgmma.cu.

Only two things about a tile order a result's sum: how many blocks split K, and whether the tokens
are permuted along K. So each shape of weights gets one such order, whatever M is, and each M then
takes the fastest tile that has it. No order suits both ends: few tokens want K split, to fill the
GPU, and many fill it anyway and only pay for the reduction.
"""

import functools
import statistics
from typing import NamedTuple

from narrowgemm.backends.cuda.wgmma_cost import Workload, nanoseconds
from narrowgemm.backends.cuda.wgmma_tiles import candidates, menu, refined
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.wgmma import WgmmaTile
from narrowgemm.problem import Problem

# The rows of tokens at which orders are compared.
_SAMPLED_MS = (8, 16, 32, 56, 96, 160, 256, 384, 640, 1024, 2048, 4096)
# At the first of those the default is mma.cu, where it can serve, which takes about this share of
# the time of wgmma.cu's best tile.
MMA_SHARE = 0.8


class SumOrder(NamedTuple):
    """Tiles that agree in this give the same bits. Both ways to permute give the same order."""

    split_k: int
    is_permuted: bool

    @staticmethod
    def of(tile: WgmmaTile) -> "SumOrder":
        return SumOrder(tile.split_k, tile.token_order is not TokenOrder.natural)


def choose_dense(problem: Problem, target: Target) -> WgmmaTile:
    work = Workload.of(problem, target)
    # The number of matrices may be the batch's size, so it has no say either.
    return _fastest(work, _order_for(work._replace(matrices=1, m=0, can_prepermute=True)))


@functools.lru_cache(maxsize=16384)
def _fastest(work: Workload, order: SumOrder) -> WgmmaTile:
    tiles = [tile for tile in candidates(work) if SumOrder.of(tile) == order]
    # Too many matrices for prepermute.cu may leave only tiles that are smaller than a candidate.
    tiles = tiles or [series[0] for series in menu(work) if SumOrder.of(series[0]) == order]
    return refined(work, min(tiles, key=functools.partial(nanoseconds, work)))


@functools.lru_cache(maxsize=1024)
def _order_for(shape: Workload) -> SumOrder:
    """The one that keeps most of the default's speed, on average and, above all, at its worst."""
    by_m = [_shares_of_speed(shape._replace(m=m)) for m in _SAMPLED_MS]

    def merit(order: SumOrder) -> float:
        shares = [each[order] for each in by_m]
        return statistics.geometric_mean(shares) * min(shares) ** 2

    return max([order for order in by_m[0] if all(order in each for each in by_m)], key=merit)


def _shares_of_speed(work: Workload) -> dict[SumOrder, float]:
    """For each order, the speed of its best tile over that of the default."""
    times: dict[SumOrder, list[float]] = {}
    for tile in candidates(work):
        times.setdefault(SumOrder.of(tile), []).append(nanoseconds(work, tile))
    default = min(map(min, times.values()))
    if work.m == _SAMPLED_MS[0] and work.main_loop is not MainLoop.stored:
        default *= MMA_SHARE
    return {order: default / min(each) for order, each in times.items()}
