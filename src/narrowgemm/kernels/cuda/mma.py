"""The host's side of mma.cu."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowgemm.kernels.cuda.arguments import Arguments, config_for, ptx_type
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Geometry
from narrowgemm.kernels.cuda.family import Packer, Tile, tile_count
from narrowgemm.kernels.cuda.routes import Route
from narrowgemm.problem import Problem


@dataclass(frozen=True)
class MmaTile(Tile):
    columns: int  # 8 or 16
    channels: int  # 16, 32 or 64
    warps: int
    resident: int = 1  # blocks that must fit on a multiprocessor, which caps their registers
    overlaps: bool = True  # with the launches before and after, from sm_90 on

    def route(self, problem: Problem) -> Route:
        return Route.decoded

    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        config = config_for(
            problems,
            Route.decoded,
            {"IS_LIST": is_list, "MATH_NAME": f'"{ptx_type(problems[0])}"'},
            COLUMNS=self.columns,
            CHANNELS=self.channels,
            WARPS=self.warps,
            RESIDENT=self.resident,
            OVERLAPS=self.overlaps,
            MULTICAST=1,
            GRAIN=self.columns,
        )
        return Variant("mma", arch, (config,))

    def geometry(self, problem: Problem) -> Geometry:
        return Geometry(
            (tile_count(problem, self.columns, self.channels), 1),
            32 * self.warps,
            overlaps=self.overlaps,
        )

    def packer(self, problem: Problem, device: int) -> Packer:
        return Arguments(problem, Route.decoded).pack
