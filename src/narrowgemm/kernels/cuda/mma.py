"""The host's side of mma.cu."""

from dataclasses import dataclass

from narrowgemm.kernels.cuda.arguments import Arguments, config_for, tile_count
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Geometry
from narrowgemm.kernels.cuda.family import Packer, Tile
from narrowgemm.problem import Problem


@dataclass(frozen=True)
class MmaTile(Tile):
    columns: int  # 8 or 16
    channels: int  # 16, 32 or 64
    warps: int
    resident: int = 1  # blocks that must fit on a multiprocessor, which caps their registers
    overlaps: int = 0
    ahead: int = 1
    tries: int = 0

    def variant(self, problem: Problem, arch: str, scale_alignment: int, is_list: bool) -> Variant:
        config = config_for(
            problem,
            is_list,
            COLUMNS=self.columns,
            CHANNELS=self.channels,
            WARPS=self.warps,
            RESIDENT=self.resident,
            MULTICAST=1,
            AHEAD=self.ahead,
            TRY=self.tries,
            NARROWEST=self.columns,
            OVERLAPS=self.overlaps,
            SCALE_ALIGNMENT=min(scale_alignment, 2),
        )
        return Variant("mma", arch, (config,))

    def geometry(self, problem: Problem) -> Geometry:
        return Geometry(
            (tile_count(problem, self.columns, self.channels), 1),
            32 * self.warps,
            overlaps=bool(self.overlaps),
        )

    def packer(self, problem: Problem, device: int) -> Packer:
        return Arguments(problem).pack
