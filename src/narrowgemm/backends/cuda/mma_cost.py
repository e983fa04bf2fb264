"""A model of the time that mma.cu and multistage.cu take, on any NVIDIA card.

It counts an SM's cycles, from the instructions and bytes of a main loop. A card enters through its
published clock, tensor rate and bandwidth. The rest is taken to be the same on every card, and was
fitted on an H100, by least squares on the logarithm of the time, to sweeps over drawn shapes.
tools/time_as_other_card.py makes such sweeps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, assert_never

from narrowgemm.backends.cuda.row_counts import rounded_up, tiles_along_m
from narrowgemm.enums import Layout, ScaleType, Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.cards import Card
from narrowgemm.hardware.target import Target, architecture_of, card_of, shared_memory
from narrowgemm.kernels.cuda.main_loops import MainLoop, has_relative_scales
from narrowgemm.kernels.cuda.mma import MmaTile
from narrowgemm.kernels.cuda.multistage import MultistageTile, StagedOperands, whole_tiles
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
    has_e8m0_scales: bool  # that are multiplied into bf16 weights
    rounds_tokens: bool  # in a pass, for precision="fp8"
    has_plain_epilogue: bool  # with a bias at most
    min_block_n: int
    batch_invariant: bool
    card: Card
    shared_bytes: int
    reserved_shared_bytes: int  # that the driver adds to each block's
    dependent_launch: bool

    @staticmethod
    def of(problem: Problem, target: Target, main_loop: MainLoop) -> "MmaWorkload":
        rows = 8 * rounded_up(ceil_div(problem.m * rows_per_token(problem), 8), bits=6)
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
            has_e8m0_scales=main_loop is MainLoop.dequantized
            and problem.b.format is not None
            and problem.b.format.scale == ScaleType.e8m0
            and not has_relative_scales(problem),
            rounds_tokens=token_pass(problem, main_loop) is TokenPass.round,
            has_plain_epilogue=problem._replace(bias=None).has_plain_epilogue,
            min_block_n=problem.min_block_n,
            batch_invariant=problem.batch_invariant,
            card=card_of(target),
            shared_bytes=shared_memory(target),
            reserved_shared_bytes=architecture_of(target).reserved_shared_kib * 1024,
            dependent_launch=architecture_of(target).has_dependent_launch,
        )

    def dense_tiles(self, tile: MultistageTile) -> int:
        m_tiles, _, _ = _tiles_along_m(self, tile.block_m)
        return int(m_tiles) * max(1, ceil_div(self.n, tile.block_n))


# In cycles of an SM, unless the name says otherwise.
# A warp scheduler's time for one mma.sync, and for any other instruction. On Hopper they add up.
_MMA, _INSTRUCTION = 5.8, 1.0
_INSTRUCTIONS_PER_COPY, _INSTRUCTIONS_PER_READ = 8.1, 4.4  # of 16 bytes, into or from shared memory
_BARRIER, _COPY_LATENCY = 107, 690
_WEIGHT_BYTES_PER_CYCLE = 13.6
_PROLOGUE, _EPILOGUE_PER_ACCUMULATOR = 2790, 0.13
_SLOT, _SLOT_PER_ACCUMULATOR = 1630, 0.02  # under stream-K, to fill one or to add one
_LAUNCH_NANOSECONDS = 1300
# For mma.cu, which loads into registers: each 64 of a token and of a row of FP4, and each block.
_DIRECT_PER_TOKEN, _DIRECT_PER_WEIGHT_ROW, _DIRECT_PER_BLOCK = 4.4, 0.46, 3770
_DIRECT_INSTRUCTION = 1.22  # as _INSTRUCTION, with the loads' share
_DIRECT_SEARCH = 3450  # for a block's group
# To decode eight weights with their scale, by their bits: for 16-bit tensor cores, and FP8 ones.
_DEQUANTIZING = {4: 20, 6: 29, 8: 26}
_SMALL_E8M0, _LARGE_E8M0 = -1, 3  # more, where a loop takes the scales to be small, or cannot
_CONVERTING = {4: 12, 8: 14}
_MMA_FLOPS = 2 * 16 * 8 * 16
_SCHEDULERS = 4


def multistage_nanoseconds(work: MmaWorkload, tile: MultistageTile) -> float:
    operands = work.operands
    m_tiles, width, _ = _tiles_along_m(work, tile.block_m, tile.widths)
    weight_rows, token_rows = tile.block_n / tile.warps_n / 8, width / 8
    steps = tile.block_k / operands.step_k / tile.warps_k

    # What one warp does, and one block moves, for each K block.
    mmas = steps * 2 * weight_rows * token_rows
    row_bytes = tile.block_k * (operands.weight_bits / 8 + operands.scale_bytes / 128)
    weight_bytes = tile.block_n * row_bytes
    token_bytes = width * 128 * tile.block_k / operands.step_k
    decoding = _decoding(operands)
    if work.has_e8m0_scales:  # see TESTS_SCALES, in multistage_steps.cuh
        decoding += _LARGE_E8M0 if tile.block_m > 64 else _SMALL_E8M0
    others = (
        steps
        * (weight_rows * operands.step_k / 32 * decoding + 2 * token_rows * _INSTRUCTIONS_PER_READ)
        + mmas * work.has_partial_products * (1 + operands.has_token_scales)
        + _INSTRUCTIONS_PER_COPY * (weight_bytes + token_bytes) / (512 * tile.warps)
    )

    k_blocks, accumulators = ceil_div(work.k, tile.block_k), tile.block_m * tile.block_n
    epilogue = _EPILOGUE_PER_ACCUMULATOR * accumulators * tile.warps_k
    blocks, overhead = m_tiles * ceil_div(work.n, tile.block_n), _PROLOGUE + epilogue
    if tile.sharing_blocks:
        blocks = tile.sharing_blocks
        k_blocks, tasks, slots = _longest_share(
            work.dense_tiles(tile), k_blocks, tile.sharing_blocks
        )
        overhead += (tasks - 1) * epilogue + slots * (_SLOT + _SLOT_PER_ACCUMULATOR * accumulators)

    def wave(blocks: int) -> float:
        """The cycles of so many blocks, side by side on an SM."""
        warps = ceil_div(blocks * tile.warps, _SCHEDULERS)
        per_k_block = _soft_maximum(
            warps * (_MMA * mmas + _INSTRUCTION * others),
            warps * mmas * _tensor_cycles(work.card),
            blocks * weight_bytes / _WEIGHT_BYTES_PER_CYCLE,
            _COPY_LATENCY / (tile.stages - 1.5),
        )
        return k_blocks * (per_k_block + _BARRIER / blocks) + overhead

    passes = 0.0
    if work.rounds_tokens:
        passes = _LAUNCH_NANOSECONDS + 3 * work.rows * work.k / work.card.bytes_per_nanosecond
    return passes + _nanoseconds(work, blocks, tile.blocks_per_sm, wave)


def _longest_share(tiles: int, k_blocks: int, blocks: int) -> tuple[int, int, int]:
    """Under stream-K, the most K blocks and tasks of a block, and slots that an owner waits for."""
    shared = tiles - whole_tiles(tiles, blocks)
    # The blocks fall into equal runs, each of which starts with a tile.
    runs = math.gcd(shared, blocks)
    run_tiles, run_blocks = shared // runs, blocks // runs
    tasks = (tiles - shared) // blocks + ceil_div(run_tiles + run_blocks - 1, run_blocks)
    parts = ceil_div(run_tiles + run_blocks - 1, run_tiles)
    return ceil_div(tiles * k_blocks, blocks), tasks, parts if parts > 1 else 0


def mma_nanoseconds(work: MmaWorkload, tile: MmaTile) -> float:
    m_tiles, _, _ = _tiles_along_m(work, tile.block_m)
    tokens = min(tile.block_m, work.rows / m_tiles)
    # For one block, for each 64 of K, on all of an SM's schedulers.
    mmas = tile.block_n / 16 * tile.block_m / 8
    others = tile.block_n / 16 * _decoding(work.operands) + mmas * work.has_partial_products
    weight_rows = tile.block_n * work.operands.weight_bits / 4
    per_64_of_k = _soft_maximum(
        _MMA * mmas + _DIRECT_INSTRUCTION * others,
        mmas * _tensor_cycles(work.card),
        _DIRECT_PER_TOKEN * tokens + _DIRECT_PER_WEIGHT_ROW * weight_rows,
    )

    def wave(blocks: int) -> float:
        overhead = _DIRECT_PER_BLOCK + _DIRECT_SEARCH * work.has_groups
        return blocks * per_64_of_k * work.k / 64 + overhead

    return _nanoseconds(work, m_tiles * ceil_div(work.n, tile.block_n), tile.blocks_per_sm, wave)


def _nanoseconds(
    work: MmaWorkload, blocks: float, blocks_per_sm: int, wave: Callable[[int], float]
) -> float:
    """A soft maximum of the busiest SM's time, and that of reading the weights once."""
    card, operands = work.card, work.operands
    whole_waves, rest = divmod(math.ceil(blocks / card.sms), blocks_per_sm)
    cycles = whole_waves * wave(blocks_per_sm) + (wave(rest) if rest else 0)
    _, _, live_matrices = _tiles_along_m(work, work.rows)
    weights = live_matrices * work.n * work.k
    moved = weights * (operands.weight_bits / 8 + operands.scale_bytes / 128)
    reading = moved / card.bytes_per_nanosecond
    return _LAUNCH_NANOSECONDS + _soft_maximum(cycles / card.gigahertz, reading)


def _tiles_along_m(work: MmaWorkload, block_m: int, widths: int = 1) -> tuple[float, float, float]:
    """As `tiles_along_m`, for any layout."""
    if not work.has_groups:
        return work.matrices * ceil_div(work.rows // work.matrices, block_m), block_m, work.matrices
    step = block_m // widths
    return tiles_along_m(work.rows, work.matrices, tuple(range(step, block_m + 1, step)))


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
