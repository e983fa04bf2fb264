"""The host's side of wgmma.cu: its config, its registers, its grid and its tensor maps."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, assert_never

from torch import Tensor

from narrowgemm.enums import GateLayout, Layout, Scaling
from narrowgemm.formats.elements import E4M3, ceil_div
from narrowgemm.formats.format import block_sides
from narrowgemm.kernels.addresses import launch_order
from narrowgemm.kernels.cuda import prepermute, stream_k, wgmma_asm
from narrowgemm.kernels.cuda.arguments import ArgumentPacker, Arguments
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.config import (
    Constant,
    Type,
    instance_header,
    mma_type,
    problem_constants,
    scale_alignment,
    tile_constant,
)
from narrowgemm.kernels.cuda.driver import TENSOR_MAP_BYTES, Geometry, TensorMapShape
from narrowgemm.kernels.cuda.family import (
    AddressPacker,
    Packer,
    Scratch,
    Tile,
    TokenOrder,
    tile_count,
)
from narrowgemm.kernels.cuda.main_loops import (
    MainLoop,
    block_k,
    fp4_tables,
    fp8_main_loop,
    has_fp4_weights,
    has_relative_scales,
    rounding_main_loop,
)
from narrowgemm.kernels.cuda.tensor_maps import map_by_address, map_shape
from narrowgemm.kernels.cuda.tokens import token_row_length, token_rows, token_view
from narrowgemm.kernels.cuda.wgmma_shared_memory import ROW_BYTES, SharedLayout, SharedNeeds
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem, View

WARPGROUP = 128  # threads
_REGISTERS_PER_SM = 65536
_MAX_CONSUMER_REGISTERS = 240
MAX_WIDTH = 256  # of one wgmma; a larger tile of the dequantized main loop takes two
_FITTED_UNIT = 8  # rows, after which the swizzle repeats
# WgmmaArguments is two tensor maps, Arguments and StreamK, and is aligned as a tensor map is.
_STREAM_K_OFFSET = 2 * TENSOR_MAP_BYTES + ctypes.sizeof(Arguments)
_NO_STREAM_K = stream_k.UNUSED + bytes(-(_STREAM_K_OFFSET + len(stream_k.UNUSED)) % 64)


class Registers(NamedTuple):
    """For each thread. Both are 0 where an even share is enough, and setmaxnreg is left out."""

    consumer: int = 0
    producer: int = 0


@dataclass(frozen=True)
class WgmmaTile(Tile):
    """`TileConfig` and `WgmmaConfig`, in config.cuh, explain the fields that have no comment."""

    block_m: int
    block_n: int
    _: KW_ONLY
    sms: int  # that the persistent grid should fill
    split_k: int = 1
    multicast: int = 1
    blocks_per_sm: int = 1
    consumers: int = 1
    token_order: TokenOrder = TokenOrder.natural
    # The widths below block_m that a tile with fewer tokens may use, evenly spaced up to block_m.
    # Each has a main loop of its own. With more than three loops in all, or two for 128 x 192,
    # ptxas serialises every wgmma.
    smaller_widths: tuple[int, ...] = ()
    rounds_tokens: bool = False  # to E4M3, as precision="fp8" allows
    swapped: bool = False  # as in `MathConfig`
    store_warps: bool = False
    fits_token_loads: bool = False  # as FITS_TOKEN_LOADS, in wgmma_pipeline.cuh
    # How the tiles of the last wave are shared, if they are. It takes no kernel of its own, so it
    # is no part of a tile's identity.
    help: stream_k.Help | None = field(default=None, compare=False)

    def main_loop(self, problem: Problem) -> MainLoop:
        return main_loop_of(problem, self.rounds_tokens)

    def consumer_threads(self, main_loop: MainLoop) -> int:
        if main_loop is not MainLoop.stored or self.swapped:
            return WARPGROUP * self.block_n // 64  # a warpgroup for 64 rows of weights
        # A warpgroup for 64 rows of tokens, or for twice 64.
        takes_twice = self.block_m == 256 or (self.consumers > 1 and self.block_m > 64)
        return WARPGROUP * self.block_m // (128 if takes_twice else 64)

    def allows_stream_k(self, main_loop: MainLoop, min_block_n: int, is_gated: bool) -> bool:
        """For a dense product that need not be batch-invariant. It takes a few registers."""
        is_long = is_gated or min_block_n > 16  # of the epilogue
        if main_loop in (MainLoop.rebased, MainLoop.stored):  # which keep a partial product
            is_tight = is_long and main_loop is MainLoop.stored
            has_room = self.block_m * self.block_n < (192 if is_tight else 256) * 128
        else:  # three or four warpgroups have none to spare
            has_room = self.block_n <= 128 or not is_long
        return has_room and self.split_k == self.consumers == self.blocks_per_sm == 1

    def last_wave(self, tiles: int) -> stream_k.LastWave:
        """`tiles` counts a multicast cluster's as one."""
        return stream_k.LastWave.of(tiles, self._most_clusters)

    @property
    def _most_clusters(self) -> int:
        return max(1, self.sms * self.blocks_per_sm // self.multicast)

    def _tiles(self, problem: Problem) -> int:
        return tile_count(problem, self.block_m, self.block_n * self.multicast)

    @property
    def widths(self) -> tuple[int, ...]:
        return *self.smaller_widths, self.block_m

    @property
    def token_tma_rows(self) -> int:
        """One TMA load takes the whole tile, unless a smaller width could skip a quarter of it."""
        if self.block_m > MAX_WIDTH:  # which is also the most rows of one load
            return self.block_m // 2
        quarter = self.block_m // 4
        if self.widths[0] > 3 * quarter:
            return self.block_m // self.multicast
        least = max(math.gcd(*self.widths), quarter)
        # Loads must divide the tile, and start where the swizzle repeats, every eight rows.
        sizes = range(8, self.block_m + 1, 8)
        rows = next(each for each in sizes if each >= least and self.block_m % each == 0)
        return rows // self.multicast

    @property
    def steps_per_token_stage(self) -> int:
        match self.token_order:
            case TokenOrder.natural:
                return 1
            case TokenOrder.permuted_in_place:  # the permutation mixes a whole K block
                return 4
            case TokenOrder.prepermuted:  # fewer barriers, where there is room for large stages
                return 4 if self.block_m <= 64 else 1
            case _:
                assert_never(self.token_order)

    @property
    def epilogue_m(self) -> int:
        """The buffer is smaller where there are two, or where token stages are large and few."""
        if self.split_k > 1:
            return self.block_m
        if self.block_m == 192 and self.block_n <= 128 and self.fits_token_loads:
            return 96  # so that it holds the 16-bit results of all three warpgroups
        is_tight = self.consumers > 1 or self.steps_per_token_stage > 1 or self.block_m > MAX_WIDTH
        return min(self.block_m, 32 if is_tight else 64)

    def shared_layout(self, problems: Sequence[Problem]) -> SharedLayout:
        problem, main_loop = problems[0], self.main_loop(problems[0])
        step_k = ROW_BYTES // token_view(problem, main_loop).dtype.itemsize
        return SharedNeeds(
            block_m=self.block_m,
            block_n=self.block_n,
            blocks_per_sm=self.blocks_per_sm,
            consumers=self.consumers,
            epilogue_m=self.epilogue_m,
            steps_per_token_stage=self.steps_per_token_stage,
            steps_per_k_block=block_k(problem) // step_k,
            row_scales=_row_scales(problem, main_loop),
            skewed_scales=any(map(has_skewed_scales, problems)),
            tables=fp4_tables(problem, main_loop),
            splits_k=self.split_k > 1,
            joint_pipeline=main_loop is MainLoop.stored,
        ).layout()

    def registers(self, problem: Problem) -> Registers:
        """Moves registers from the producer to the consumers, if those would otherwise spill."""
        main_loop = self.main_loop(problem)
        warpgroups = self.consumers * self.consumer_threads(main_loop) // WARPGROUP
        threads = self.blocks_per_sm * WARPGROUP * (warpgroups + 1)
        even_share = _REGISTERS_PER_SM // threads // 8 * 8
        accumulators = self.block_m * self.block_n // self.consumer_threads(main_loop)
        if main_loop is MainLoop.dequantized:
            extra = 0 if has_fp4_weights(problem) else 16  # wider codes' decoders take more
        elif main_loop is MainLoop.rounded:
            extra = accumulators // 2  # the promoted sums
        else:
            extra = min(accumulators, 104)  # the partial product
        if self.smaller_widths and self.token_order is TokenOrder.prepermuted:
            extra += 16  # or ptxas serialises the wgmma of such loops
        if even_share >= accumulators + extra + 96 or even_share > _MAX_CONSUMER_REGISTERS:
            return Registers()
        # The producer keeps a pointer to a row of scales for every 32 of block_n.
        producer = 56 if self.block_n > 128 and main_loop is not MainLoop.stored else 40
        if problem.gather and self.token_order is TokenOrder.prepermuted:
            producer = 56  # with nothing past K to mask, ptxas keeps more addresses at hand
        total = even_share * (warpgroups + 1)
        consumer = min(_MAX_CONSUMER_REGISTERS, (total - producer) // warpgroups // 8 * 8)
        # It also takes what rounding leaves: if it runs short, ptxas serialises every wgmma.
        return Registers(consumer, producer=min(even_share - 8, total - warpgroups * consumer))

    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        problem, main_loop = problems[0], self.main_loop(problems[0])
        registers = self.registers(problem)
        may_share = problem.layout == Layout.dense and not problem.batch_invariant
        tile = tile_constant(
            self.block_m,
            self.block_n,
            m_granularity=_FITTED_UNIT if self.fits_token_loads else math.gcd(*self.widths),
            multicast=self.multicast,
            blocks_per_sm=self.blocks_per_sm,
        )
        wgmma = {
            "min_width": self.widths[0],
            "width_step": self.block_m - max(self.smaller_widths, default=0),
            "consumers": self.consumers,
            "consumer_threads": self.consumer_threads(main_loop),
            "split_k": self.split_k,
            "stream_k": may_share
            and self.allows_stream_k(main_loop, problem.min_block_n, problem.gate is not None),
            "store_warps": self.store_warps,
            "token_order": self.token_order,
            "token_tma_rows": self.token_tma_rows,
            "steps_per_token_stage": self.steps_per_token_stage,
            "epilogue_m": self.epilogue_m,
            "consumer_registers": registers.consumer,
            "producer_registers": registers.producer,
        }
        instance = instance_header(
            *problem_constants(problems, main_loop, self.swapped),
            tile,
            Constant("WgmmaConfig", "WGMMA", wgmma),
            Constant("SharedLayout", "SHARED", vars(self.shared_layout(problems))),
            is_list=is_list,
        )
        generated = instance, ("wgmma_asm.cuh", self._assembly(problem))
        return Variant("wgmma", "sm_90a", generated, contracts=not problem.batch_invariant)

    def geometry(self, problem: Problem) -> Geometry:
        clusters = self._tiles(problem)
        if self.split_k == 1:  # blocks are persistent; under split-K each tile has its own cluster
            clusters = self._most_clusters if self.help else min(clusters, self._most_clusters)
        cluster = self.split_k * self.multicast
        return Geometry(
            grid=(clusters * cluster, 1),
            threads=self.consumers * self.consumer_threads(self.main_loop(problem)) + WARPGROUP,
            shared_bytes=self.shared_layout([problem]).bytes,
            cluster=cluster,
            dependent_launch=True,
        )

    def packer(self, problem: Problem, device: int) -> Packer:
        code_map, token_map, arguments = self._parameter_parts(problem, device)
        pack_arguments, is_scaled = arguments.pack, problem.b.format is not None

        def pack(call: Call, tokens: Tensor) -> bytes:
            codes = call.b.data if is_scaled else call.b
            maps = code_map(codes.data_ptr()) + token_map(tokens.data_ptr())  # type: ignore[union-attr]
            return maps + pack_arguments(call, tokens) + _NO_STREAM_K

        return pack

    def scratch(self, problem: Problem) -> Scratch | None:
        if (help := self.help) is None:
            return None
        wave = self.last_wave(self._tiles(problem))
        cluster_bytes = self.multicast * stream_k.slot_bytes(self.block_m, self.block_n)
        return stream_k.scratch(wave, help, cluster_bytes, _STREAM_K_OFFSET)

    def address_packer(self, problem: Problem, device: int) -> AddressPacker:
        code_map, token_map, arguments = self._parameter_parts(problem, device)
        pack_arguments = arguments.pack_addresses
        codes_at = launch_order(problem).index("b_data")

        def pack(addresses: Sequence[int]) -> bytes:
            tokens, codes = addresses[0], addresses[codes_at]
            return code_map(codes) + token_map(tokens) + pack_arguments(addresses) + _NO_STREAM_K

        return pack

    def _parameter_parts(
        self, problem: Problem, device: int
    ) -> tuple[Callable[[int], bytes], Callable[[int], bytes], ArgumentPacker]:
        """What makes the first three members of `WgmmaArguments`, in wgmma_pipeline.cuh."""
        return (
            map_by_address(self._code_map_shape(problem), device),
            map_by_address(self._token_map_shape(problem), device),
            ArgumentPacker(problem, self.main_loop(problem), self._token_view(problem)),
        )

    def _code_map_shape(self, problem: Problem) -> TensorMapShape:
        """Gate and up halves lie apart in `b`, so a tile takes one TMA load from each."""
        has_halves = problem.gate is not None and problem.gate.layout == GateLayout.halves
        return map_shape(
            problem.b.data,
            columns=code_bytes(problem),
            rows=problem.n,
            matrices=problem.matrices,
            tile_rows=self.block_n // 2 if has_halves else self.block_n,
        )

    def _token_view(self, problem: Problem) -> View:
        if self.token_order is TokenOrder.prepermuted:
            return prepermute.result_view(problem)
        return token_view(problem, self.main_loop(problem))

    def _token_map_shape(self, problem: Problem) -> TensorMapShape:
        view = self._token_view(problem)
        columns = token_row_length(problem, self.main_loop(problem))
        if self.token_order is TokenOrder.prepermuted:
            columns = view.row_stride
        tile_rows = self.token_tma_rows
        if self.fits_token_loads and problem.m:
            units, tiles = ceil_div(problem.m, _FITTED_UNIT), ceil_div(problem.m, self.block_m)
            tile_rows = ceil_div(units, tiles) * _FITTED_UNIT
        return map_shape(
            view,
            columns=columns,
            rows=token_rows(problem),
            matrices=problem.matrices,
            tile_rows=tile_rows,
        )

    def _assembly(self, problem: Problem) -> str:
        """A `wgmma_step` for each width that the main loop uses. The FP8 loops take subtiles."""
        match main_loop := self.main_loop(problem):
            case MainLoop.dequantized:
                widths = {width // 2 if width > MAX_WIDTH else width for width in self.widths}
                types = {Type.bf16: "bf16.bf16", Type.fp16: "f16.f16"}[mma_type(problem, main_loop)]
            case MainLoop.rebased:
                widths = {width // 2 if width > 128 else width for width in self.widths}
                types = "e4m3.e4m3"
            case MainLoop.rounded:
                widths, types = set(self.widths), "e4m3.e4m3"
            case MainLoop.stored:
                a, b = problem.a.element or E4M3, problem.b.element
                assert b is not None
                if self.swapped:
                    return wgmma_asm.from_shared_memory(self.block_m, f"{b.name}.{a.name}")
                subtile_n = self.block_n if self.block_n <= 192 else self.block_n // 2
                return wgmma_asm.from_shared_memory(subtile_n, f"{a.name}.{b.name}")
            case _:
                assert_never(main_loop)
        return "".join(wgmma_asm.from_registers(width, types) for width in sorted(widths))


def main_loop_of(problem: Problem, rounds_tokens: bool = False) -> MainLoop:
    on_fp8 = rounding_main_loop(problem) if rounds_tokens else fp8_main_loop(problem)
    return on_fp8 or MainLoop.dequantized


def code_bytes(problem: Problem) -> int:
    """Of one row of the weights."""
    assert problem.b.element is not None
    return problem.k * problem.b.element.bits // 8


def has_wide_scales(problem: Problem, main_loop: MainLoop) -> bool:
    """As WIDE_SCALES, in wgmma_shared_memory.cuh."""
    return problem.b.scaling == Scaling.per_k_block and main_loop is MainLoop.dequantized


def has_running_scales(problem: Problem, main_loop: MainLoop) -> bool:
    """Whether the main loop rescales its accumulators: see wgmma_running_scale.cuh."""
    is_relative = main_loop is MainLoop.dequantized and has_relative_scales(problem)
    return is_relative or has_wide_scales(problem, main_loop)


def has_skewed_scales(problem: Problem) -> bool:
    """Whether rows of b's scales start or end inside a 4-byte word, which is copied whole."""
    return scale_alignment(problem) < 4


def _row_scales(problem: Problem, main_loop: MainLoop) -> int:
    """The bytes of block scales that go with one row of a weight stage."""
    if has_wide_scales(problem, main_loop):
        return 4
    if problem.b.format is None or problem.b.scaling != Scaling.folded:
        return 0
    return block_k(problem) // block_sides(problem.b.format)[1]
