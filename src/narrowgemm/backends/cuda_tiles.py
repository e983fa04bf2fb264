"""Chooses the CUDA kernels' tiles from a small model of their time."""

from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target, multiprocessors
from narrowgemm.kernels.cuda.arguments import planes_of
from narrowgemm.kernels.cuda.mma import MmaTile
from narrowgemm.kernels.cuda.wgmma import WgmmaTile
from narrowgemm.problem import Problem


def mma_drawback(problem: Problem, target: Target) -> str | None:
    columns = problem.typical_rows * planes_of(problem)
    most = 8 if target.arch == "sm_90" else 64
    if columns > most:
        return f"is for up to {most} rows"
    return None


def choose_mma(problem: Problem, target: Target) -> MmaTile:
    columns = problem.typical_rows * planes_of(problem)
    channels = max(16 if columns <= 4 else 32, problem.narrowest_tile)
    return MmaTile(8 if columns <= 8 else 16, channels, 8)


def choose_wgmma(problem: Problem, target: Target) -> WgmmaTile:
    columns = min(256, max(8, problem.typical_rows * planes_of(problem)))
    tiles = problem.count * ceil_div(problem.typical_rows, columns) * ceil_div(problem.n, 128)
    sms = multiprocessors(target)
    split = 2 if tiles * 2 <= sms and problem.k >= 1024 else 1
    multicast = 2 if split == 1 and columns == 256 and not problem.gather else 1
    return WgmmaTile(
        columns,
        128,
        sms,
        split,
        multicast,
        permuted=columns <= 64,
        widths=3 if problem.groups else 1,
    )
