"""A model of the time that wgmma.cu takes on a tile, by which the tiles are ranked.

The constants are an H100's, in nanoseconds. Those for dequantised FP4 were fitted to sweeps over
eleven models' shapes, and those for FP8 tensor cores to N = K = 8192. tools/sweep_tiles.py makes
such sweeps.
"""

import math
from typing import NamedTuple, assert_never

from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target, multiprocessors
from narrowgemm.kernels.cuda import prepermute, wgmma
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.tokens import expected_rows, token_pass
from narrowgemm.kernels.cuda.wgmma import WARPGROUP, WgmmaTile
from narrowgemm.problem import Problem

_CODE_BYTES_PER_NANOSECOND = 2135  # the time of loading their scales is included


class Workload(NamedTuple):
    """All that the choice of a tile depends on."""

    main_loop: MainLoop
    matrices: int
    m: int  # the rows of tokens that one matrix is expected to meet: a power of two
    n: int
    k: int
    block_k: int
    dequantizes_fp4: bool
    has_running_scales: bool
    min_block_n: int
    is_gated: bool
    can_prepermute: bool
    sms: int

    @staticmethod
    def of(problem: Problem, target: Target) -> "Workload":
        main_loop = wgmma.main_loop_of(problem)
        reads_a_directly = token_pass(problem, main_loop) is None and problem.gather is None
        return Workload(
            main_loop=main_loop,
            matrices=problem.matrices,
            m=expected_rows(problem),
            n=problem.n,
            k=problem.k,
            block_k=wgmma.block_k(problem),
            dequantizes_fp4=main_loop is MainLoop.dequantized and wgmma.has_fp4_weights(problem),
            has_running_scales=wgmma.has_running_scales(problem),
            min_block_n=problem.min_block_n,
            is_gated=problem.gate is not None,
            can_prepermute=reads_a_directly and problem.matrices <= prepermute.MAX_MATRICES,
            sms=multiprocessors(target),
        )

    def blocks(self, tile: WgmmaTile) -> int:
        """How many there would be, if none took a second tile."""
        tiles = ceil_div(self.m, tile.block_m) * ceil_div(self.n, tile.block_n)
        return self.matrices * tiles * tile.split_k


class _LoopCost(NamedTuple):
    """Of one block's main loop, for 128 of K."""

    busy: float  # how long it occupies the SM's busiest unit, which blocks on one SM take in turn
    latency: float  # how long it takes even with the SM to itself


def nanoseconds(work: Workload, tile: WgmmaTile) -> float:
    # A cluster must lie within one GPC, so clusters of four leave some SMs unused.
    usable_sms = work.sms if tile.split_k <= 2 else work.sms * 17 // 20
    blocks_on_sm = ceil_div(work.blocks(tile), max(usable_sms, 1))
    waves = ceil_div(blocks_on_sm, tile.blocks_per_sm)

    loop = _loop_cost(work, tile)
    block_share_of_k = ceil_div(ceil_div(work.k, work.block_k), tile.split_k) * work.block_k
    compute = block_share_of_k // 128 * max(loop.busy * blocks_on_sm, loop.latency * waves)
    code_bytes = work.matrices * work.n * work.k * 128 / work.block_k
    memory = code_bytes / _CODE_BYTES_PER_NANOSECOND
    main_loop = (compute**4 + memory**4) ** 0.25  # a soft maximum: they overlap, but not fully

    accumulators = tile.block_m * tile.block_n
    epilogue = 0.092 * accumulators
    if tile.split_k > 1:  # a second block on the SM hides the latency of the cluster's reduction
        concurrent = min(blocks_on_sm, tile.blocks_per_sm)
        epilogue += (1400 * math.log2(tile.split_k) + 0.058 * accumulators) / concurrent
    # A pass also costs the host a launch, so it is charged enough that it must win clearly.
    is_prepermuted = tile.token_order is TokenOrder.prepermuted
    permuting = 2200 + work.matrices * work.m * work.k / 550 if is_prepermuted else 0
    return permuting + waves * epilogue + main_loop


def _loop_cost(work: Workload, tile: WgmmaTile) -> _LoopCost:
    block_m, warpgroups = tile.block_m, tile.consumer_threads(work.main_loop) // WARPGROUP
    match work.main_loop:
        case MainLoop.stored:
            multiplying, loading = 0.031 * block_m * tile.block_n, 2 * (block_m + tile.block_n)
            return _LoopCost(max(multiplying, loading), 230 + multiplying / warpgroups)
        case MainLoop.rebased:
            return _LoopCost(warpgroups * max(200, 1.76 * block_m), 330 + 1.76 * block_m)
        case MainLoop.dequantized:
            return _dequantized_cost(tile, warpgroups)
        case _:
            assert_never(work.main_loop)


def _dequantized_cost(tile: WgmmaTile, warpgroups: int) -> _LoopCost:
    block_m, is_prepermuted = tile.block_m, tile.token_order is TokenOrder.prepermuted
    if tile.token_order is TokenOrder.permuted_in_place:
        return _LoopCost(warpgroups * (160 + 1.04 * block_m) + 2.64 * block_m, 200 + 2.64 * block_m)
    if is_prepermuted and block_m == 64:
        return _LoopCost(warpgroups * (160 + 1.04 * block_m) + 0.6 * block_m, 200 + block_m)
    decoding = (384 if tile.smaller_widths else 408) - 60 * is_prepermuted
    return _LoopCost(warpgroups * max(decoding, 2.64 * block_m), 200 + 2.4 * block_m)
