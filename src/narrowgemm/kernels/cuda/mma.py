"""The host's side of mma.cu."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from narrowgemm.kernels.cuda.arguments import ArgumentPacker
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.config import (
    Constant,
    instance_header,
    problem_constants,
    tile_constant,
)
from narrowgemm.kernels.cuda.driver import Geometry
from narrowgemm.kernels.cuda.family import AddressPacker, Packer, Tile, tile_count
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.problem import Problem


@dataclass(frozen=True)
class MmaTile(Tile):
    """`TileConfig` and `MmaConfig`, in config.cuh, explain the fields."""

    block_m: int  # 8 or 16
    block_n: int  # 16, 32 or 64
    _: KW_ONLY
    warps: int
    blocks_per_sm: int = 1
    dependent_launch: bool = True
    prefetching_blocks: int = 0

    def main_loop(self, problem: Problem) -> MainLoop:
        return MainLoop.dequantized

    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        tile = tile_constant(
            self.block_m, self.block_n, m_granularity=self.block_m, blocks_per_sm=self.blocks_per_sm
        )
        mma = {
            "warps": self.warps,
            "dependent_launch": self.dependent_launch,
            "prefetching_blocks": self.prefetching_blocks,
        }
        instance = instance_header(
            *problem_constants(problems, MainLoop.dequantized),
            tile,
            Constant("MmaConfig", "MMA", mma),
            is_list=is_list,
        )
        return Variant("mma", arch, (instance,), contracts=not problems[0].batch_invariant)

    def geometry(self, problem: Problem) -> Geometry:
        return Geometry(
            grid=(tile_count(problem, self.block_m, self.block_n), 1),
            threads=32 * self.warps,
            dependent_launch=self.dependent_launch,
        )

    def packer(self, problem: Problem, device: int) -> Packer:
        return ArgumentPacker(problem, MainLoop.dequantized).pack

    def address_packer(self, problem: Problem, device: int) -> AddressPacker:
        return ArgumentPacker(problem, MainLoop.dequantized).pack_addresses
