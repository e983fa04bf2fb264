"""Chooses the CUDA kernels' tiles.

The rows of a problem count only by their power of two, so that no other number of them compiles
anything. The constants were fitted on an H100, to sweeps over eleven models' shapes.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target, capability, multiprocessors
from narrowgemm.kernels.cuda.mma import MmaTile
from narrowgemm.kernels.cuda.routes import Route, fp8_route, planes_of
from narrowgemm.kernels.cuda.wgmma import WgmmaTile
from narrowgemm.problem import Problem

# A block of mma.cu takes as long to start and finish as to multiply this many weights.
_MMA_OVERHEAD_WEIGHTS = 65536
STAGE_K = 256
_WEIGHTS_PER_NANOSECOND = 4270  # what memory delivers


def mma_drawback(problem: Problem, target: Target) -> str | None:
    has_wgmma = target.arch == "sm_90"
    if problem.layout == "depth":
        return None if _columns(problem) <= 64 else "rereads the weights for every 16 rows"
    if has_wgmma and problem.layout != "dense":
        return "leaves groups to a kernel that loads across their ends"
    most = (8 if has_wgmma else 64) // planes_of(problem)
    return f"is for up to {most} rows" if problem.typical_rows > most else None


def choose_mma(problem: Problem, target: Target) -> MmaTile:
    """The tile whose last wave of blocks is the fullest."""
    columns = 8 if _columns(problem) <= 8 else 16
    channels = max(32, problem.narrowest_tile)
    # Blocks per multiprocessor leave a thread 128 registers, or 64 for the narrowest tile.
    crowd = 16 if channels == 32 and columns == 8 and problem.layout != "depth" else 8
    shapes = [(channels, warps, crowd // warps) for warps in (4, 8, 16) if warps <= crowd]
    if (
        columns == 8
        and problem.layout == "dense"
        and problem.narrowest_tile == 16
        and not problem.gate
    ):
        thin = _columns(problem) <= 4 or problem.n <= 16 * multiprocessors(target)
        shapes = [(16, 16, 2), (16, 8, 4), shapes[0]] if thin else shapes

    def cost(shape: tuple[int, int, int]) -> int:
        channels, _, resident = shape
        blocks = (
            problem.matrices * ceil_div(_columns(problem), columns) * ceil_div(problem.n, channels)
        )
        waves = ceil_div(blocks, resident * multiprocessors(target))
        return waves * (resident * channels * problem.k + _MMA_OVERHEAD_WEIGHTS)

    return MmaTile(columns, *min(shapes, key=cost), overlaps=capability(target) >= 90)


def choose_wgmma(problem: Problem, target: Target) -> WgmmaTile:
    sizes = (problem.matrices, _columns(problem), problem.n, problem.k)
    choose = _choose_dense if problem.layout == "dense" else _choose_grouped
    tile = choose(*sizes, multiprocessors(target), problem.narrowest_tile)
    route = tile.route(problem)
    if route is Route.stored:
        channels = (
            64 if tile.columns < 64 and tile.channels == 64 else max(128, problem.narrowest_tile)
        )
        return replace(
            tile,
            columns=max(64, tile.columns),
            channels=channels,
            permuted=False,
            adapts=True,
            resident=1,
        )
    if route is Route.rebased:
        return replace(
            tile, channels=max(problem.narrowest_tile, min(128, tile.channels)), permuted=False
        )
    return replace(tile, permuted=tile.permuted and problem.b.element.bits == 4)


def choose_pingpong(problem: Problem, target: Target) -> WgmmaTile:
    route = fp8_route(problem) or Route.decoded
    columns = min(256, max(64, _columns(problem) * (1 if problem.layout == "dense" else 2)))
    return (
        WgmmaTile(columns, 64, multiprocessors(target), teams=2, adapts=True)
        if route is not Route.stored
        else WgmmaTile(
            min(128, columns), 128, multiprocessors(target), teams=2, adapts=True
        )
    )


def _columns(problem: Problem) -> int:
    return problem.typical_rows * planes_of(problem)


def _choose_grouped(
    count: int, typical: int, n: int, k: int, sms: int, narrowest: int
) -> WgmmaTile:
    """Sizes are unknown here, so a tile fits twice the typical group, and narrows as it goes."""
    columns = min(256 if narrowest <= 128 else 64, max(32, 2 * typical))
    if columns == 32 and narrowest <= 64:
        return WgmmaTile(32, 64, sms, resident=2, permuted=True, adapts=True)
    # Four warpgroups leave too few registers to decode during their own wgmma, but they overlap
    # each other, and win where there are tiles enough.
    plenty = columns == 64 and count * ceil_div(n, 256) >= 3 * sms
    channels = max(narrowest, 256 if plenty else 128)
    return WgmmaTile(columns, channels, sms, permuted=columns <= 64, adapts=True)


@functools.lru_cache(maxsize=1024)
def _choose_dense(count: int, rows: int, n: int, k: int, sms: int, narrowest: int) -> WgmmaTile:
    tiles = [tile for tile in _candidates(count, rows, n, k, sms) if tile.channels % narrowest == 0]
    return min(tiles, key=lambda tile: _nanoseconds(tile, count, rows, n, k))


def _blocks(tile: WgmmaTile, count: int, rows: int, n: int) -> int:
    return count * ceil_div(rows, tile.columns) * ceil_div(n, tile.channels) * tile.split


def _candidates(count: int, rows: int, n: int, k: int, sms: int) -> Iterator[WgmmaTile]:
    widest = min(256, max(8, rows))
    widths = {widest} if widest <= 32 else {widest, widest // 2, min(widest // 2, 64)}
    for columns, channels, split in itertools.product(
        sorted(widths), (64, 128, 192, 256), (1, 2, 4)
    ):
        # The sums must fit the registers, and every part of K must have work.
        if columns * channels > (
            256 * 128 if channels <= 192 else 64 * 256
        ) or split * STAGE_K > max(k, STAGE_K):
            continue
        tile = WgmmaTile(columns, channels, sms, split, permuted=columns <= 64)
        crowded = _blocks(tile, count, rows, n) > sms
        yield replace(
            tile,
            multicast=2 if crowded and split == 1 and (columns, channels) == (256, 128) else 1,
            adapts=columns == 256 and rows <= 1024,
        )
        # With room to spare, an overlapping launch would deal its blocks out unevenly.
        if crowded and channels == 64 and columns <= 32:
            yield replace(tile, resident=2)


def _nanoseconds(tile: WgmmaTile, count: int, rows: int, n: int, k: int) -> float:
    columns, teams = tile.columns, tile.channels // 64
    # Clusters of four do not divide the chip evenly.
    usable = tile.multiprocessors if tile.split <= 2 else tile.multiprocessors * 17 // 20
    per_multiprocessor = ceil_div(_blocks(tile, count, rows, n), max(usable, 1))
    waves = ceil_div(per_multiprocessor, tile.resident)

    # One instruction with its decoding: among other warpgroups, and for one that runs alone.
    if tile.permuted:
        shared, alone = 20 + (0.13 + 0.33 / teams) * columns, 25 + 0.33 * columns
    else:
        shared, alone = max(51, 0.33 * columns), 25 + 0.3 * columns
    instructions = ceil_div(ceil_div(k, STAGE_K), tile.split) * STAGE_K // 16
    math_time = instructions * max(shared * teams * per_multiprocessor, alone * waves)
    memory_time = count * n * k / _WEIGHTS_PER_NANOSECOND

    sums = columns * tile.channels
    finishing = 0.092 * sums
    if tile.split > 1:
        finishing += (1400 * math.log2(tile.split) + 0.058 * sums) / min(
            per_multiprocessor, tile.resident
        )
    return waves * finishing + (math_time**4 + memory_time**4) ** 0.25
