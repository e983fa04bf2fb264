"""A model of the time that wgmma.cu takes on a tile, by which the tiles are ranked.

The constants are an H100's, in nanoseconds. They were fitted, by least squares on the logarithm of
the time, to sweeps over real layers' shapes at 2 to 4,096 tokens; those of the stored main loop, to
N = K = 8192. tools/sweep_tiles.py makes such sweeps.
"""

import math
from typing import NamedTuple, assert_never

from narrowgemm.enums import Layout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target, multiprocessors
from narrowgemm.kernels.cuda import prepermute, wgmma
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop, block_k, has_fp4_weights
from narrowgemm.kernels.cuda.tokens import expected_rows, rows_per_token, token_pass
from narrowgemm.kernels.cuda.wgmma import WARPGROUP, WgmmaTile
from narrowgemm.problem import Problem

# By the blocks on an SM. The time of loading the codes' scales is included.
_CODE_BYTES_PER_NANOSECOND = {1: 2440, 2: 2540}
# Every BLOCK_M is a multiple of this, so rounding M up to one changes no count of tiles.
_M_STEP = 8


class Workload(NamedTuple):
    """All that the choice of a tile depends on."""

    main_loop: MainLoop
    matrices: int
    m: int  # the rows of tokens that one matrix meets, rounded up
    n: int
    k: int
    block_k: int
    dequantizes_fp4: bool
    has_running_scales: bool
    min_block_n: int
    is_gated: bool
    can_prepermute: bool
    sms: int
    batch_invariant: bool
    rounds_tokens: bool

    @staticmethod
    def of(problem: Problem, target: Target, rounds_tokens: bool = False) -> "Workload":
        main_loop = wgmma.main_loop_of(problem, rounds_tokens)
        # A second pass over the tokens seldom pays, unless the permuted order is a given.
        allows_pass = problem.batch_invariant or token_pass(problem, main_loop) is None
        may_prepermute = allows_pass and problem.gather is None
        # The stored main loop has so few BLOCK_Ms that the next power of two chooses as well.
        sees_true_m = problem.layout == Layout.dense and main_loop is not MainLoop.stored
        true_rows = ceil_div(max(problem.m, 1) * rows_per_token(problem), _M_STEP) * _M_STEP
        return Workload(
            main_loop=main_loop,
            matrices=problem.matrices,
            m=true_rows if sees_true_m else expected_rows(problem),
            n=problem.n,
            k=problem.k,
            block_k=block_k(problem),
            dequantizes_fp4=main_loop is MainLoop.dequantized and has_fp4_weights(problem),
            has_running_scales=wgmma.has_running_scales(problem, main_loop),
            min_block_n=problem.min_block_n,
            is_gated=problem.gate is not None,
            can_prepermute=may_prepermute and problem.matrices <= prepermute.MAX_MATRICES,
            sms=multiprocessors(target),
            batch_invariant=problem.batch_invariant,
            rounds_tokens=rounds_tokens,
        )

    def blocks(self, tile: WgmmaTile) -> int:
        """How many there would be, if none took a second tile."""
        n_tiles = ceil_div(self.n, tile.block_n * tile.multicast) * tile.multicast
        return self.matrices * ceil_div(self.m, tile.block_m) * n_tiles * tile.split_k


class _LoopCost(NamedTuple):
    """What 128 of K cost one block's main loop. Blocks on one SM take turns at the first three."""

    per_accumulator: float  # of the tensor cores' time, on an otherwise idle GPU
    per_weight_row: float  # to load and decode
    per_token: float  # to load, and perhaps permute
    latency: float  # that a second block on the SM would hide
    latency_per_token: float


_FP4_COSTS = {
    TokenOrder.natural: _LoopCost(0.0172, 3.40, 0.56, 219, 0.27),
    TokenOrder.permuted_in_place: _LoopCost(0.0197, 1.99, 2.52, 61, 3.10),
    TokenOrder.prepermuted: _LoopCost(0.0192, 2.23, 0.02, 167, 0.48),
}
_FP8_COST = _LoopCost(0.0170, 3.50, 1.00, 237, 0.46)
_REBASED_COST = _LoopCost(0.0130, 2.82, 0.17, 180, 1.57)


def nanoseconds(work: Workload, tile: WgmmaTile) -> float:
    match work.main_loop:
        case MainLoop.dequantized:
            cost = _FP4_COSTS[tile.token_order] if work.dequantizes_fp4 else _FP8_COST
            return _decoding_nanoseconds(work, tile, cost)
        case MainLoop.rounded:
            return _decoding_nanoseconds(work, tile, _LoopCost(0.0105, 1.8, 0.1, 120, 0.3))
        case MainLoop.rebased:
            return _decoding_nanoseconds(work, tile, _REBASED_COST)
        case MainLoop.stored:
            return _stored_nanoseconds(work, tile)
        case _:
            assert_never(work.main_loop)


def _decoding_nanoseconds(work: Workload, tile: WgmmaTile, cost: _LoopCost) -> float:
    blocks_on_sm, waves = _busiest_sm(work, tile)
    accumulators = tile.block_m * tile.block_n
    # SMs share the power and the L2, so an idle one speeds up the others.
    contention = 1 + 0.88 * work.blocks(tile) / (blocks_on_sm * work.sms)
    # The norm is a soft maximum: these overlap, but not fully.
    per_128_of_k = math.hypot(
        blocks_on_sm * cost.per_accumulator * accumulators * contention,
        blocks_on_sm * (cost.per_weight_row * tile.block_n + cost.per_token * tile.block_m),
        waves * (cost.latency + cost.latency_per_token * tile.block_m),
    )
    main_loop = _with_memory(
        work, tile, per_128_of_k, _CODE_BYTES_PER_NANOSECOND[tile.blocks_per_sm]
    )

    overhead = 2200 + waves * (105 + 0.0749 * accumulators)
    if tile.split_k > 1:
        # A second block on the SM hides the latency of the cluster's reduction.
        reduction = 260 * math.log2(tile.split_k) + 0.0779 * accumulators
        overhead += waves * reduction / min(blocks_on_sm, tile.blocks_per_sm)
        overhead += (waves - 1) * 1400  # such blocks are not persistent, and each starts anew
    if tile.token_order is TokenOrder.prepermuted:
        # It starts in 1,000, but also costs the host a launch, and so must win clearly.
        overhead += 2000 + work.matrices * work.m * work.k / 1240
    if work.rounds_tokens:
        overhead += 2000 + work.matrices * work.m * work.k / 900
    return main_loop + overhead


def _stored_nanoseconds(work: Workload, tile: WgmmaTile) -> float:
    blocks_on_sm, waves = _busiest_sm(work, tile)
    accumulators = tile.block_m * tile.block_n
    multiplying, loading = 0.031 * accumulators, 2 * (tile.block_m + tile.block_n)
    latency = 230 + multiplying / (tile.consumer_threads(work.main_loop) // WARPGROUP)
    per_128_of_k = max(max(multiplying, loading) * blocks_on_sm, latency * waves)
    epilogue = 0.092 * accumulators
    if tile.split_k > 1:
        reduction = 1400 * math.log2(tile.split_k) + 0.058 * accumulators
        epilogue += reduction / min(blocks_on_sm, tile.blocks_per_sm)
    return _with_memory(work, tile, per_128_of_k, bytes_per_nanosecond=2135) + waves * epilogue


def _busiest_sm(work: Workload, tile: WgmmaTile) -> tuple[int, int]:
    """How many blocks it runs, and in how many waves."""
    # A cluster must lie within one GPC, so clusters of three or four leave some SMs unused.
    usable_sms = work.sms if tile.split_k <= 2 else max(1, work.sms * 17 // 20)
    blocks = max(1, ceil_div(work.blocks(tile), usable_sms))
    return blocks, ceil_div(blocks, tile.blocks_per_sm)


def _with_memory(
    work: Workload, tile: WgmmaTile, per_128_of_k: float, bytes_per_nanosecond: float
) -> float:
    """The main loop's time: a soft maximum of computing, and of reading the weights once."""
    block_share_of_k = ceil_div(ceil_div(work.k, work.block_k), tile.split_k) * work.block_k
    compute = block_share_of_k // 128 * per_128_of_k
    code_bytes = work.matrices * work.n * work.k * 128 / work.block_k
    return math.pow(compute**4 + (code_bytes / bytes_per_nanosecond) ** 4, 0.25)
