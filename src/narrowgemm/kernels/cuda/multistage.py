"""The host's side of multistage.cu."""

import struct
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from narrowgemm.enums import Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import block_sides
from narrowgemm.kernels.cuda.arguments import ArgumentPacker
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.config import (
    Constant,
    instance_header,
    problem_constants,
    tile_constant,
)
from narrowgemm.kernels.cuda.driver import Geometry
from narrowgemm.kernels.cuda.family import AddressPacker, Packer, Scratch, Tile, tile_count
from narrowgemm.kernels.cuda.main_loops import PROMOTION_K, MainLoop, fp4_tables
from narrowgemm.kernels.cuda.stream_k import slot_bytes
from narrowgemm.kernels.cuda.tokens import has_interleaved_tokens
from narrowgemm.kernels.cuda.wgmma_shared_memory import Region
from narrowgemm.problem import Problem

_STEP_BYTES = 128  # of each token, in a K step
_LINE_BYTES = 128  # of a cache
# `Shares`, in multistage_tasks.cuh. By default every tile is whole.
_SHARES = struct.Struct("<Q3i4x")
_NO_SHARES = _SHARES.pack(0, 2**31 - 1, 0, 0)


class StagedOperands(NamedTuple):
    """All that a stage's size depends on, besides the tile."""

    main_loop: MainLoop
    weight_bits: int
    scale_bytes: int  # that a stage holds for each 128 of a row of weights
    has_token_scales: bool
    table_bytes: int  # that fp4_to_e4m3.cuh needs, after the stages

    @staticmethod
    def of(problem: Problem, main_loop: MainLoop) -> "StagedOperands":
        b = problem.b
        assert b.element is not None
        if b.format is not None and b.scaling == Scaling.folded:
            scale_bytes = 128 // block_sides(b.format)[1]
        else:
            scale_bytes = 4 if b.scaling == Scaling.per_k_block else 0
        return StagedOperands(
            main_loop,
            b.element.bits,
            scale_bytes,
            has_token_scales=main_loop is MainLoop.stored and problem.a.element is not None,
            table_bytes=8 * fp4_tables(problem, main_loop) * has_interleaved_tokens(main_loop),
        )

    @property
    def step_k(self) -> int:
        return _STEP_BYTES // 2 if self.main_loop is MainLoop.dequantized else _STEP_BYTES


class Stage(NamedTuple):
    """The fields of `MultistageConfig` that lay out a stage."""

    tokens: Region
    codes: Region
    weight_scales: Region
    token_scales: Region
    stage_bytes: int


@dataclass(frozen=True)
class MultistageTile(Tile):
    """`TileConfig` and `MultistageConfig`, in config.cuh, explain the fields."""

    block_m: int
    block_n: int
    block_k: int
    _: KW_ONLY
    warps_n: int = 1
    warps_k: int = 1
    stages: int = 2
    widths: int = 1  # how many main loops a build has, for equal steps up to block_m
    blocks_per_sm: int = 1
    loop: MainLoop = MainLoop.dequantized
    dependent_launch: bool = False
    stream_k: bool = False
    # How many blocks share the tiles under stream-K, or 0 for one block to a tile. It is an
    # argument of the launch, and so takes no build of its own.
    sharing_blocks: int = 0

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k

    def main_loop(self, problem: Problem) -> MainLoop:
        return self.loop

    def stage(self, operands: StagedOperands) -> Stage:
        steps, wide_scales = self.block_k // operands.step_k, self.block_k // PROMOTION_K
        row_bytes = self.block_k * operands.weight_bits // 8
        if operands.weight_bits == 6:
            # Adjacent lanes copy two panels of a row, which the padding puts in different banks.
            panels, padding = steps, 64 if steps == 2 else row_bytes // steps
        else:
            panels, padding = ceil_div(row_bytes, _LINE_BYTES), 0
        sizes = [
            (steps, self.block_m * _STEP_BYTES),
            (panels, self.block_n * row_bytes // panels + padding),
            (self.block_n, operands.scale_bytes * self.block_k // 128),
            (self.block_m, 4 * wide_scales * operands.has_token_scales),
        ]
        regions, end = [], 0
        for count, stride in sizes:
            regions.append(Region(end, count, stride))
            end += ceil_div(count * stride, 128) * 128
        tokens, codes, weight_scales, token_scales = regions
        return Stage(tokens, codes, weight_scales, token_scales, end)

    def epilogue_m(self, operands: StagedOperands) -> int:
        """The accumulators pass through shared memory in equal parts, as few as fit the stages."""
        room, eights = self.stages * self.stage(operands).stage_bytes, self.block_m // 8
        buffers = 1 if self.warps_k == 2 else self.warps_k  # as SUM_BUFFERS
        parts = ceil_div(eights, room // (8 * buffers * 4 * (self.block_n + 4)))
        return 8 * ceil_div(eights, parts)

    def shared_bytes(self, operands: StagedOperands) -> int:
        return self.stages * self.stage(operands).stage_bytes + operands.table_bytes

    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        operands = StagedOperands.of(problems[0], self.loop)
        tile = tile_constant(
            self.block_m,
            self.block_n,
            m_granularity=self.block_m // self.widths,
            blocks_per_sm=self.blocks_per_sm,
        )
        multistage = {
            "block_k": self.block_k,
            "stages": self.stages,
            "warps_n": self.warps_n,
            "warps_k": self.warps_k,
            "dependent_launch": self.dependent_launch,
            "stream_k": self.stream_k,
            "epilogue_m": self.epilogue_m(operands),
            **self.stage(operands)._asdict(),
            "shared_bytes": self.shared_bytes(operands),
        }
        instance = instance_header(
            *problem_constants(problems, self.loop),
            tile,
            Constant("MultistageConfig", "MULTISTAGE", multistage),
            is_list=is_list,
        )
        return Variant("multistage", arch, (instance,), contracts=not problems[0].batch_invariant)

    def geometry(self, problem: Problem) -> Geometry:
        return Geometry(
            grid=(self._sharing(problem) or tile_count(problem, self.block_m, self.block_n), 1),
            threads=32 * self.warps,
            shared_bytes=self.shared_bytes(StagedOperands.of(problem, self.loop)),
            dependent_launch=self.dependent_launch,
        )

    def packer(self, problem: Problem, device: int) -> Packer:
        pack = ArgumentPacker(problem, self.loop).pack
        return lambda call, tokens: pack(call, tokens) + _NO_SHARES

    def address_packer(self, problem: Problem, device: int) -> AddressPacker:
        pack = ArgumentPacker(problem, self.loop).pack_addresses
        return lambda addresses: pack(addresses) + _NO_SHARES

    def scratch(self, problem: Problem) -> Scratch | None:
        if not (blocks := self._sharing(problem)):
            return None
        tiles = tile_count(problem, self.block_m, self.block_n)
        whole = whole_tiles(tiles, blocks)
        share, longer_shares = divmod((tiles - whole) * ceil_div(problem.k, self.block_k), blocks)

        def with_slots(parameter: bytes, address: int) -> bytes:
            return parameter[: -_SHARES.size] + _SHARES.pack(address, whole, share, longer_shares)

        return Scratch(blocks * slot_bytes(self.block_m, self.block_n), with_slots)

    def _sharing(self, problem: Problem) -> int:
        """An owner would wait for ever for a block that has no share."""
        tiles = tile_count(problem, self.block_m, self.block_n)
        return min(self.sharing_blocks, tiles * ceil_div(problem.k, self.block_k) * self.stream_k)


def whole_tiles(tiles: int, blocks: int) -> int:
    """Stream-K also shares out the last full wave, so that no tile has many parts."""
    return max(tiles // blocks - 1, 0) * blocks
