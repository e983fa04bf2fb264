"""Chooses the tile of a grouped product on wgmma.cu.

The groups' sizes stay on the GPU, so the choice goes by the size that is expected.
"""

from typing import Any

from narrowgemm.backends.cuda.wgmma_cost import Workload
from narrowgemm.backends.cuda.wgmma_tiles import (
    can_permute,
    fits,
    fits_four_warpgroups,
    with_smaller_widths,
)
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.wgmma import WgmmaTile
from narrowgemm.problem import Problem

_GROUPED_BLOCK_MS = (8, 16, 32, 64, 128, 256)


def choose(problem: Problem, target: Target, rounds_tokens: bool = False) -> WgmmaTile:
    """A tile holds twice the expected group, and has smaller widths for groups that need less."""
    work = Workload.of(problem, target, rounds_tokens)
    block_n = max(work.min_block_n, 128)
    fitting = [block_m for block_m in _GROUPED_BLOCK_MS if fits(work, block_m, block_n)]
    wanted = 16 if work.m <= 4 else max(32, 2 * work.m)
    block_m = next((each for each in fitting if each >= wanted), fitting[-1])
    # With fewer tokens, a tile loads fewer scales, and a group's last tile wastes less.
    if block_m == 256 and work.main_loop is MainLoop.stored and work.n >= 256:
        block_m, block_n = 128, 256
    # Four consumer warpgroups have too few registers to decode during their own wgmma. But they
    # overlap each other, and so they win if there are enough tiles of that size for every SM.
    has_many_tiles = work.matrices * ceil_div(work.n, 256) >= 3 * work.sms
    if has_many_tiles and block_m in (32, 64) and fits_four_warpgroups(work):
        # They lose where K leaves the rows of scales unaligned.
        block_n = 256 if work.k % work.block_k == 0 else block_n
    elif block_m <= 32 and work.min_block_n <= 64:
        return with_smaller_widths(work, _tile(work, block_m, 64, blocks_per_sm=2))
    return with_smaller_widths(work, _tile(work, block_m, block_n))


def _tile(work: Workload, block_m: int, block_n: int, **options: Any) -> WgmmaTile:
    """Two warps can keep up with permuting at most 64 tokens in place.

    Permuting changes the order of a sum, so batch-invariant groups of any size go without it.
    """
    permutes = can_permute(work) and block_m <= 64 and not work.batch_invariant
    order = TokenOrder.permuted_in_place if permutes else TokenOrder.natural
    options |= {"token_order": order, "rounds_tokens": work.rounds_tokens}
    return WgmmaTile(block_m, block_n, sms=work.sms, **options)
