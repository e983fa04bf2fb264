"""A model of the time that an M-grouped product takes on a tile of wgmma.cu.

The groups' sizes stay on the GPU, so the model takes every row to choose its group at random, and
works out how many tiles that makes, and how wide they are. The constants are an H100's, in
nanoseconds, fitted to sweeps over real mixtures of experts at 1 to 4,000 tokens.
"""

import functools
import math
from typing import NamedTuple

from narrowgemm.backends.cuda.wgmma_cost import Workload
from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.wgmma import WgmmaTile


class GroupedWorkload(NamedTuple):
    """`shape.m` is the rows of all the groups."""

    shape: Workload
    token_rows: int  # of `a`, which differ from those under a gather
    gathers: bool


class _GroupedLoopCost(NamedTuple):
    """What 128 of K cost one block's main loop. Blocks on one SM take turns at the first four."""

    per_accumulator: float  # of the tensor cores' time
    per_weight_row: float  # to load and decode
    per_token: float  # to load, and perhaps permute
    per_gathered_token: float  # on top of that, since cp.async is slower than TMA
    latency: float  # that a second block on the SM would hide
    latency_per_token: float


_FP4_COSTS = {
    TokenOrder.natural: _GroupedLoopCost(0.0290, 3.63, 1.05, 1.37, 144, 0.59),
    TokenOrder.permuted_in_place: _GroupedLoopCost(0.0423, 1.58, 1.59, 2.52, 142, 1.27),
    TokenOrder.prepermuted: _GroupedLoopCost(0.0300, 2.10, 0.85, 2.45, 238, 0.59),
}
_WIDER_COST = _GroupedLoopCost(0.0360, 3.40, 0.82, 2.72, 365, 0.78)
_ROUNDED_COST = _GroupedLoopCost(0.0180, 2.18, 0.84, 1.56, 145, 0.55)
_BYTES_PER_NANOSECOND = 2920


def nanoseconds(work: GroupedWorkload, tile: WgmmaTile) -> float:
    """Without what every tile takes alike: the launch, and a pass that rounds the tokens."""
    shape = work.shape
    m_tiles, width, live_groups = tiles_along_m(shape.m, shape.matrices, tile.widths)
    blocks = m_tiles * max(1, ceil_div(shape.n, tile.block_n)) * tile.split_k
    block_bytes = _bytes_moved(work, live_groups) / blocks

    def wave(count: float) -> float:
        """A soft maximum of computing, and of moving the bytes."""
        compute = _block_nanoseconds(work, tile, width, math.ceil(count / shape.sms))
        return math.pow(compute**4 + (count * block_bytes / _BYTES_PER_NANOSECOND) ** 4, 0.25)

    slots = shape.sms * tile.blocks_per_sm
    full_waves, rest = divmod(blocks, slots)
    # Since `blocks` is only a mean, a last wave of very few may not happen.
    total = full_waves * wave(slots) + (wave(rest) * min(1, rest / 4) if rest else 0)
    if full_waves:  # tiles differ, so blocks drift apart and the waves blur
        total = 0.8 * total + 0.2 * blocks / slots * wave(slots)
    if tile.split_k > 1:  # such blocks are not persistent, and each starts anew
        total += 830 + 2540 * full_waves
    if tile.token_order is TokenOrder.prepermuted:
        total += 1440 + work.token_rows * shape.k / 710
    return total


def _block_nanoseconds(
    work: GroupedWorkload, tile: WgmmaTile, width: float, blocks_on_sm: int
) -> float:
    """For one tile, if memory keeps up."""
    shape, accumulators = work.shape, width * tile.block_n
    if shape.main_loop is MainLoop.rounded:
        cost = _ROUNDED_COST
    else:
        cost = _FP4_COSTS[tile.token_order] if shape.dequantizes_fp4 else _WIDER_COST
    per_token = cost.per_token + cost.per_gathered_token * work.gathers
    per_128_of_k = math.hypot(
        blocks_on_sm * cost.per_accumulator * accumulators,
        blocks_on_sm * (cost.per_weight_row * tile.block_n + per_token * width),
        cost.latency + cost.latency_per_token * width,
    )
    k = ceil_div(ceil_div(shape.k, shape.block_k), tile.split_k) * shape.block_k
    return k // 128 * per_128_of_k + 540 + (0.129 if shape.is_gated else 0.077) * accumulators


def _bytes_moved(work: GroupedWorkload, live_groups: float) -> float:
    """The weights with their scales, the result, and the tokens, unless a gather repeats them."""
    shape = work.shape
    weights = live_groups * shape.n * shape.k * (0.55 if shape.block_k == 256 else 1)
    columns = shape.n / (2 if shape.is_gated else 1) + (0 if work.gathers else shape.k)
    return weights + 2 * shape.m * columns


def tiles_along_m(rows: int, groups: int, widths: tuple[int, ...]) -> tuple[float, float, float]:
    """What is expected of all the groups: their tiles, the mean width, and how many have rows."""
    tiles = all_widths = live = 0.0
    for size, count in _sizes(rows, groups):
        needed = ceil_div(size, widths[-1])
        width = next(each for each in widths if each * needed >= size)
        tiles, all_widths = tiles + count * needed, all_widths + count * needed * width
        live += count
    return tiles, all_widths / tiles, live


@functools.lru_cache(maxsize=64)
def _sizes(rows: int, groups: int) -> list[tuple[int, float]]:
    """A few dozen sizes above zero, each with how many groups are expected to be near it."""
    if groups == 1:
        return [(rows, 1.0)]
    mean, chance = rows / groups, 1 / groups
    deviation = math.sqrt(mean * (1 - chance))
    step = max(1, int(deviation / 4))
    least, most = max(1, int(mean - 4 * deviation)), min(rows, int(mean + 4 * deviation) + 2)

    def binomial(size: int) -> float:
        ways = math.lgamma(rows + 1) - math.lgamma(size + 1) - math.lgamma(rows - size + 1)
        return math.exp(ways + size * math.log(chance) + (rows - size) * math.log1p(-chance))

    return [(size, groups * step * binomial(size)) for size in range(least, most + 1, step)]
