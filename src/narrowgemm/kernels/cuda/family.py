"""What the two kernel families have in common, and how either is launched."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.addresses import upload_table
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Geometry, Launcher
from narrowgemm.kernels.cuda.routes import Route, planes_of
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem

# Takes a call and its tokens, as `routes.token_view` describes them.
Packer = Callable[[Call, Tensor], bytes]


class Tile(ABC):
    """How one family cuts a problem into blocks."""

    prepermuted = False  # whether its tokens pass through prepermute.cu

    @abstractmethod
    def route(self, problem: Problem) -> Route: ...

    @abstractmethod
    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        """One build for all of `problems`, which differ only in sizes, strides and alignment."""

    @abstractmethod
    def geometry(self, problem: Problem) -> Geometry: ...

    @abstractmethod
    def packer(self, problem: Problem, device: int) -> Packer: ...


def tile_count(problem: Problem, columns: int, channels: int) -> int:
    return problem.m_tiles(columns // planes_of(problem)) * ceil_div(problem.n, channels)


def prepare(
    tile: Tile, problem: Problem, arch: str, device: torch.device
) -> Callable[[Call, Tensor], None]:
    launch = Launcher(tile.variant([problem], arch, False), tile.geometry(problem), device.index)
    pack = tile.packer(problem, device.index)
    return lambda call, tokens: launch(pack(call, tokens))


def prepare_list(
    tile: Tile, problems: Sequence[Problem], arch: str, device: torch.device
) -> Callable[[Sequence[Call], Sequence[Tensor]], None]:
    """One launch, in which each row of the grid reads its own arguments from a table."""
    widest = max(tile.geometry(problem) for problem in problems)
    geometry = widest._replace(grid=(widest.grid[0], len(problems)), overlaps=False)
    launch = Launcher(tile.variant(problems, arch, True), geometry, device.index)
    packers = [tile.packer(problem, device.index) for problem in problems]

    def run(calls: Sequence[Call], tokens: Sequence[Tensor]) -> None:
        entries = [pack(call, a) for pack, call, a in zip(packers, calls, tokens, strict=True)]
        table = upload_table(entries, device)
        launch(struct.pack("<Q", table.data_ptr()))

    return run
