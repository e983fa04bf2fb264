"""Chooses the tiles of wgmma.cu: it lists those that fit, and ranks them by a model of their time.

The constants are an H100's. Those for decoded FP4 were fitted to sweeps over eleven models' shapes,
and those for FP8 tensor cores to N = K = 8192. tools/sweep_tiles.py makes such sweeps.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from narrowgemm.enums import Layout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target, multiprocessors
from narrowgemm.kernels.cuda import prepermute
from narrowgemm.kernels.cuda.routes import Route, hopper_route, reads_a_itself, typical_columns
from narrowgemm.kernels.cuda.wgmma import WgmmaTile, stage_k
from narrowgemm.problem import Problem

_BYTES_PER_NANOSECOND = 2135  # of codes, which come with their scales
_WIDTHS = (8, 16, 32, 64, 128, 256)


class Job(NamedTuple):
    """All that the choice depends on."""

    route: Route
    matrices: int
    columns: int  # of a typical matrix
    n: int
    k: int
    stage_k: int
    narrowest: int
    is_gated: bool
    may_prepermute: bool
    multiprocessors: int

    @staticmethod
    def of(problem: Problem, target: Target) -> "Job":
        sizes = (problem.matrices, typical_columns(problem), problem.n, problem.k, stage_k(problem))
        epilogue = (problem.min_block_n, problem.gate is not None)
        route = hopper_route(problem)
        is_direct = reads_a_itself(problem, route) and problem.gather is None
        may_prepermute = is_direct and problem.matrices <= prepermute.MOST_MATRICES
        return Job(route, *sizes, *epilogue, may_prepermute, multiprocessors(target))

    @property
    def decodes_fp4(self) -> bool:
        return self.route is Route.decoded and self.stage_k == 256

    def tile(self, columns: int, channels: int, **options: int) -> WgmmaTile:
        # The longest blocks of a result leave no registers for sums that wait for their chunk.
        permutes = self.decodes_fp4 and columns <= 64 and self.narrowest < 256
        tile = WgmmaTile(columns, channels, self.multiprocessors, permutes=permutes)
        return replace(tile, **options)  # type: ignore[arg-type]

    def narrowing(self, tile: WgmmaTile) -> WgmmaTile:
        """Lets a tile with fewer tokens take less time."""
        columns = tile.columns
        narrower: tuple[int, ...] = (columns // 2, 3 * columns // 4)
        if self.route is Route.stored:
            # Tensor cores take 64 tokens at once, and fewer than that only load less.
            narrower = tuple(range(64, columns, 64)) or (16, 32, 48)
        elif columns <= 32:
            narrower = (columns // 2,)
        elif self.route is Route.decoded and 128 <= columns <= self.columns:
            narrower = self._nearly_full(tile)
        return replace(tile, narrower=narrower)

    def _nearly_full(self, tile: WgmmaTile) -> tuple[int, ...]:
        """Rows are shared out evenly, so two tiles are over half full, and three two thirds."""
        if tile.columns == 128:
            return (104,)
        if tile.channels == 64:  # it waits for its tokens, which come 64 at a time
            return 192, 224
        return (160, 208) if self.columns <= 512 else (208,)

    def fits(self, columns: int, channels: int) -> bool:
        """Whether the sums fit the registers, beside the partial ones of FP8 tensor cores."""
        if channels % self.narrowest:
            return False
        if self.route is Route.stored:  # tokens take the 64-row side
            return columns >= 64 and channels in (64, 128, 256) and columns * channels <= 256 * 128
        if self.route is Route.rebased:
            return channels <= 128 and columns <= (128 if self.is_gated else 256)
        if channels == 256 and not self.decodes_fp4:
            return self.narrowest == 256 and columns == 64
        return columns * channels <= (256 * 128 if channels <= 192 else 64 * 256)

    def blocks(self, tile: WgmmaTile) -> int:
        tiles = ceil_div(self.columns, tile.columns) * ceil_div(self.n, tile.channels)
        return self.matrices * tiles * tile.split


def choose_cooperative(problem: Problem, target: Target) -> WgmmaTile:
    job = Job.of(problem, target)
    return _choose_dense(job) if problem.layout == Layout.dense else _choose_grouped(job)


def choose_pingpong(problem: Problem, target: Target) -> WgmmaTile:
    """Each team is one warpgroup, with as large a tile as it can hold."""
    job = Job.of(problem, target)
    is_roomy = job.decodes_fp4 or (job.route is Route.rebased and not job.is_gated)
    widest, channels = 256 if is_roomy else 128, 128 if job.route is Route.stored else 64
    columns = min(widest, max(64, job.columns * (1 if problem.layout == Layout.dense else 2)))
    return job.narrowing(WgmmaTile(columns, channels, job.multiprocessors, teams=2))


def _choose_grouped(job: Job) -> WgmmaTile:
    """Sizes are unknown here, so a tile fits twice the typical group, and narrows as it goes."""
    channels = max(job.narrowest, 128)
    widths = [columns for columns in _WIDTHS if job.fits(columns, channels)]
    wanted = 16 if job.columns <= 4 else max(32, 2 * job.columns)
    columns = next((each for each in widths if each >= wanted), widths[-1])
    # Fewer tokens in a tile are fewer scales to load, and waste less of a group's last tile.
    if columns == 256 and job.route is Route.stored and job.n >= 256:
        columns, channels = 128, 256
    # Four warpgroups leave too few registers to decode during their own wgmma, but they overlap
    # each other, and win where there are tiles enough.
    plenty = job.matrices * ceil_div(job.n, 256) >= 3 * job.multiprocessors
    if plenty and columns in (32, 64) and job.decodes_fp4:
        # With 32 columns, they lose where K leaves the rows of scales unaligned.
        channels = 256 if columns == 64 or job.k % job.stage_k == 0 else channels
    elif columns <= 32 and job.narrowest <= 64:
        return job.narrowing(job.tile(columns, 64, resident=2))
    return job.narrowing(job.tile(columns, channels))


@functools.lru_cache(maxsize=1024)
def _choose_dense(job: Job) -> WgmmaTile:
    estimate = functools.partial(nanoseconds, job)
    best = min(candidates(job), key=estimate)
    # Narrower tiles permute few tokens, and wider ones hide the dearer decoding.
    if job.may_prepermute and job.decodes_fp4 and best.columns in (64, 128) and job.narrowest < 256:
        return min(best, replace(best, permutes=False, prepermuted=True), key=estimate)
    return best


def candidates(job: Job) -> Iterator[WgmmaTile]:
    is_stored = job.route is Route.stored
    least = next(width for width in _WIDTHS if job.fits(width, max(job.narrowest, 64)))
    widest = min(256, max(least, job.columns))
    widths = {widest} if widest <= 32 else {widest, widest // 2, min(widest // 2, 64)}
    for columns, channels, split in itertools.product(
        sorted(widths), (64, 128, 192, 256), (1, 2, 4)
    ):
        # Every part of K must have work.
        if not job.fits(columns, channels) or split * job.stage_k > max(job.k, job.stage_k):
            continue
        tile = job.tile(columns, channels, split=split)
        crowded = job.blocks(tile) > job.multiprocessors
        shares_tokens = job.route is Route.decoded and (columns, channels, split) == (256, 128, 1)
        if _narrows(job, columns):
            tile = job.narrowing(tile)
        yield replace(tile, multicast=2 if crowded and shares_tokens else 1)
        # With room to spare, an overlapping launch would deal its blocks out unevenly.
        if crowded and channels == 64 and columns <= (64 if is_stored else 32):
            yield replace(job.narrowing(tile) if is_stored else tile, resident=2)


def _narrows(job: Job, columns: int) -> bool:
    """Whether a dense product has few enough tiles along M to gain by it."""
    if job.route is Route.stored:
        return job.columns <= 256
    if columns == 128:
        return job.columns == 128 and job.route is Route.decoded
    return columns == 256 and job.columns <= 1024


def _step_nanoseconds(job: Job, tile: WgmmaTile) -> tuple[float, float]:
    """For 128 of K: how long a block keeps its multiprocessor busy, and how long it takes alone."""
    columns, groups = tile.columns, tile.team_threads(job.route) // 128
    if job.route is Route.stored:
        multiplying, loading = 0.031 * columns * tile.channels, 2 * (columns + tile.channels)
        return max(multiplying, loading), 230 + multiplying / groups
    if job.route is Route.rebased:
        return groups * max(200, 1.76 * columns), 330 + 1.76 * columns
    if tile.permutes:
        return groups * (160 + 1.04 * columns) + 2.64 * columns, 200 + 2.64 * columns
    if tile.prepermuted and columns == 64:
        return groups * (160 + 1.04 * columns) + 0.6 * columns, 200 + columns
    decoding = (384 if tile.narrower else 408) - 60 * tile.prepermuted
    return groups * max(decoding, 2.64 * columns), 200 + 2.4 * columns


def nanoseconds(job: Job, tile: WgmmaTile) -> float:
    # Clusters of four do not divide the chip evenly.
    usable = job.multiprocessors if tile.split <= 2 else job.multiprocessors * 17 // 20
    per_multiprocessor = ceil_div(job.blocks(tile), max(usable, 1))
    waves = ceil_div(per_multiprocessor, tile.resident)

    busy, alone = _step_nanoseconds(job, tile)
    steps = ceil_div(ceil_div(job.k, job.stage_k), tile.split) * job.stage_k // 128
    math_time = steps * max(busy * per_multiprocessor, alone * waves)
    memory_time = job.matrices * job.n * job.k * 128 / job.stage_k / _BYTES_PER_NANOSECOND

    sums = tile.columns * tile.channels
    finishing = 0.092 * sums
    if tile.split > 1:
        together = min(per_multiprocessor, tile.resident)
        finishing += (1400 * math.log2(tile.split) + 0.058 * sums) / together
    # A pass also costs the host a launch, so it must win clearly.
    permuting = 2200 + job.matrices * job.columns * job.k / 550 if tile.prepermuted else 0
    return permuting + waves * finishing + (math_time**4 + memory_time**4) ** 0.25
