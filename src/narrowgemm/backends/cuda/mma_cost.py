"""A model of the time that mma.cu and multistage.cu take, on any NVIDIA card.

It counts an SM's cycles, from the instructions and bytes of a main loop. A card enters through its
published clock, tensor rate and bandwidth. The rest is taken to be the same on every card, and was
fitted on an H100, by least squares on the logarithm of the time, to sweeps over drawn shapes.
tools/time_as_other_card.py makes such sweeps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, assert_never

from narrowgemm.enums import Layout, Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.cards import Card
from narrowgemm.hardware.target import Target, architecture_of, card_of, shared_memory
from narrowgemm.kernels.cuda.main_loops import MainLoop, has_relative_scales
from narrowgemm.kernels.cuda.mma import MmaTile
from narrowgemm.kernels.cuda.multistage import MultistageTile, StagedOperands
from narrowgemm.kernels.cuda.tokens import TokenPass, rows_per_token, token_pass
from narrowgemm.problem import Problem


class MmaWorkload(NamedTuple):
    """All that an estimate, and the choice of a tile, depend on."""

    operands: StagedOperands
    matrices: int
    rows: int  # of tokens, for all the matrices together, rounded up
    n: int
    k: int
    has_groups: bool  # whose sizes the host does not know
    has_partial_products: bool
    rounds_tokens: bool  # in a pass, for precision="fp8"
    min_block_n: int
    batch_invariant: bool
    card: Card
    shared_bytes: int
    reserved_shared_bytes: int  # that the driver adds to each block's
    dependent_launch: bool

    @staticmethod
    def of(problem: Problem, target: Target, main_loop: MainLoop) -> "MmaWorkload":
        rows = _rounded_up(max(problem.m, 1) * rows_per_token(problem))
        return MmaWorkload(
            operands=StagedOperands.of(problem, main_loop),
            matrices=max(problem.matrices, 1),
            rows=rows if problem.layout == Layout.m_grouped else rows * max(problem.matrices, 1),
            n=problem.n,
            k=problem.k,
            has_groups=problem.layout != Layout.dense,
            has_partial_products=main_loop is not MainLoop.dequantized
            or problem.b.scaling == Scaling.per_k_block
            or has_relative_scales(problem),
            rounds_tokens=token_pass(problem, main_loop) is TokenPass.round,
            min_block_n=problem.min_block_n,
            batch_invariant=problem.batch_invariant,
            card=card_of(target),
            shared_bytes=shared_memory(target),
            reserved_shared_bytes=architecture_of(target).reserved_shared_kib * 1024,
            dependent_launch=architecture_of(target).has_dependent_launch,
        )


# In cycles of an SM, unless the name says otherwise.
# A warp scheduler's time for one mma.sync, and for any other instruction. On Hopper they add up.
_MMA, _INSTRUCTION = 5.65, 1.07
_LEAST_PER_MMA = 6.2  # where the tensor cores would allow less
_LONE_WARP = 0.41  # the share by which a scheduler that has only one warp is slower
_INSTRUCTIONS_PER_COPY = 2.1
_BARRIER, _COPY_LATENCY = 83, 950
# Weights mostly come from memory, and tokens from L2.
_WEIGHT_BYTES_PER_CYCLE, _TOKEN_BYTES_PER_CYCLE, _SHARED_BYTES_PER_CYCLE = 12, 70, 89
_PROLOGUE, _EPILOGUE_PER_ACCUMULATOR = 1970, 0.38
_LAUNCH_NANOSECONDS = 1300
# For mma.cu, which loads into registers: each 64 of a token and of a row of FP4, and each block.
_DIRECT_PER_TOKEN, _DIRECT_PER_WEIGHT_ROW, _DIRECT_PER_BLOCK = 3.8, 1.3, 3100
# To decode eight weights with their scale, by their bits: for 16-bit tensor cores, and FP8 ones.
_DEQUANTIZING = {4: 20, 6: 29, 8: 31}
_CONVERTING = {4: 12, 8: 14}
_MMA_FLOPS = 2 * 16 * 8 * 16
_SCHEDULERS = 4


def multistage_nanoseconds(work: MmaWorkload, tile: MultistageTile) -> float:
    operands = work.operands
    m_tiles, width = _tiles_along_m(work, tile.block_m, tile.block_m // tile.widths)
    weight_rows, token_rows = tile.block_n / tile.warps_n / 8, width / tile.warps_m / 8
    steps = tile.block_k / operands.step_k / tile.warps_k

    # What one warp does, and one block moves, for each K block.
    mmas = steps * 2 * weight_rows * token_rows
    row_bytes = tile.block_k * (operands.weight_bits / 8 + operands.scale_bytes / 128)
    weight_bytes = tile.block_n * row_bytes
    token_bytes = width * 128 * tile.block_k / operands.step_k
    shared_bytes = (1 + tile.warps_m) * weight_bytes + (1 + tile.warps_n) * token_bytes
    others = (
        steps * (weight_rows * operands.step_k / 32 * _decoding(operands) + 2 * token_rows)
        + mmas * work.has_partial_products * (1 + operands.has_token_scales)
        + _INSTRUCTIONS_PER_COPY * (weight_bytes + token_bytes) / (512 * tile.warps)
    )

    def wave(blocks: int) -> float:
        """The cycles of so many blocks, side by side on an SM."""
        warps = ceil_div(blocks * tile.warps, _SCHEDULERS)
        per_k_block = _soft_maximum(
            (warps + _LONE_WARP / warps) * (_MMA * mmas + _INSTRUCTION * others),
            warps * mmas * max(_tensor_cycles(work.card), _LEAST_PER_MMA),
            blocks * shared_bytes / _SHARED_BYTES_PER_CYCLE,
            blocks
            * (weight_bytes / _WEIGHT_BYTES_PER_CYCLE + token_bytes / _TOKEN_BYTES_PER_CYCLE),
            _COPY_LATENCY / (tile.stages - 1.5),
        )
        epilogue = _EPILOGUE_PER_ACCUMULATOR * tile.block_m * tile.block_n * tile.warps_k
        main_loop = ceil_div(work.k, tile.block_k) * (per_k_block + _BARRIER)
        return main_loop + _PROLOGUE + epilogue

    passes = 0.0
    if work.rounds_tokens:
        passes = _LAUNCH_NANOSECONDS + 3 * work.rows * work.k / work.card.bytes_per_nanosecond
    blocks = m_tiles * ceil_div(work.n, tile.block_n)
    return passes + _nanoseconds(work, blocks, tile.blocks_per_sm, wave)


def mma_nanoseconds(work: MmaWorkload, tile: MmaTile) -> float:
    m_tiles, _ = _tiles_along_m(work, tile.block_m, tile.block_m)
    tokens = min(tile.block_m, work.rows / m_tiles)
    # For one block, for each 64 of K, on all of an SM's schedulers.
    mmas = tile.block_n / 16 * tile.block_m / 8
    others = tile.block_n / 16 * _decoding(work.operands) + mmas * work.has_partial_products
    weight_rows = tile.block_n * work.operands.weight_bits / 4
    per_64_of_k = _soft_maximum(
        _MMA * mmas + _INSTRUCTION * others,
        mmas * _tensor_cycles(work.card),
        _DIRECT_PER_TOKEN * tokens + _DIRECT_PER_WEIGHT_ROW * weight_rows,
    )

    def wave(blocks: int) -> float:
        return blocks * per_64_of_k * work.k / 64 + _DIRECT_PER_BLOCK

    return _nanoseconds(work, m_tiles * ceil_div(work.n, tile.block_n), tile.blocks_per_sm, wave)


def _nanoseconds(
    work: MmaWorkload, blocks: float, blocks_per_sm: int, wave: Callable[[int], float]
) -> float:
    """A soft maximum of the busiest SM's time, and that of reading the weights once."""
    card, operands = work.card, work.operands
    whole_waves, rest = divmod(math.ceil(blocks / card.sms), blocks_per_sm)
    cycles = whole_waves * wave(blocks_per_sm) + (wave(rest) if rest else 0)
    weights = _live_matrices(work) * work.n * work.k
    moved = weights * (operands.weight_bits / 8 + operands.scale_bytes / 128)
    reading = moved / card.bytes_per_nanosecond
    return _LAUNCH_NANOSECONDS + _soft_maximum(cycles / card.gigahertz, reading)


def _rounded_up(rows: int) -> int:
    """By at most 8 or 3%, so that few counts need estimates of their own."""
    step = max(8, (1 << rows.bit_length()) // 64)
    return ceil_div(rows, step) * step


def _live_matrices(work: MmaWorkload) -> float:
    """How many have any rows, if groups draw theirs at random."""
    empty_share = math.exp(-work.rows / work.matrices) if work.has_groups else 0
    return work.matrices * (1 - empty_share)


def _tiles_along_m(work: MmaWorkload, block_m: int, granularity: int) -> tuple[float, float]:
    """How many there are, over all the matrices, and how many rows each multiplies on average."""
    live = _live_matrices(work)
    mean = work.rows / live
    spread = math.sqrt(max(mean - 1, 0)) if work.has_groups else 0
    sizes = [max(1, mean + spread * deviation) for deviation in (-1.3, -0.5, 0, 0.5, 1.3)]
    tiles = sum(math.ceil(size / block_m) for size in sizes)
    rows = sum(math.ceil(size / granularity) * granularity for size in sizes)
    return live * tiles / len(sizes), rows / tiles


def _decoding(operands: StagedOperands) -> int:
    match operands.main_loop:
        case MainLoop.dequantized:
            return _DEQUANTIZING[operands.weight_bits]
        case MainLoop.rebased | MainLoop.rounded:
            return _CONVERTING[operands.weight_bits]
        case MainLoop.stored:
            return 1
        case _:
            assert_never(operands.main_loop)


def _tensor_cycles(card: Card) -> float:
    """For which one mma.sync occupies a scheduler's tensor core. In FP8 it covers twice the K."""
    return _MMA_FLOPS * _SCHEDULERS * card.sms * card.gigahertz / card.flops_per_nanosecond


def _soft_maximum(*times: float) -> float:
    """Of things that overlap, but not fully."""
    return math.pow(sum(time**6 for time in times), 1 / 6)
