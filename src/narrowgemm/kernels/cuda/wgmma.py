"""The host's side of wgmma.cu: its shared memory, registers and tensor maps."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from narrowgemm.enums import GateLayout, Scaling
from narrowgemm.formats.format import block_sides
from narrowgemm.kernels.cuda import instructions, prepermute, routes
from narrowgemm.kernels.cuda.arguments import (
    ARGUMENT_BYTES,
    Arguments,
    byte_strides,
    config_for,
    ptx_type,
)
from narrowgemm.kernels.cuda.compiler import Constant, Variant
from narrowgemm.kernels.cuda.driver import Boxes, Geometry, tensor_map
from narrowgemm.kernels.cuda.family import Packer, Tile, tile_count
from narrowgemm.kernels.cuda.routes import Route
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem, View

# A Hopper multiprocessor has 228 KiB, of which each block's first is reserved.
_SHARED_BYTES, _RESERVED_BYTES, _BARRIER_BYTES = 228 * 1024, 1024, 1024
_REGISTERS = 65536
_MOST_STAGES = 12


class Memory(NamedTuple):
    weight_stages: int
    token_stages: int
    shared_bytes: int


@dataclass(frozen=True)
class WgmmaTile(Tile):
    """The names are those of wgmma_pipeline.cuh."""

    columns: int
    channels: int
    multiprocessors: int
    split: int = 1
    multicast: int = 1
    resident: int = 1
    permutes: bool = False
    prepermuted: bool = False
    # What a tile with fewer tokens may narrow to, in even steps up to `columns`. Each width has a
    # main loop of its own, and ptxas serialises them all past three, or past two for 128 x 192.
    narrower: tuple[int, ...] = ()
    teams: int = 1  # two take turns, in the ping-pong schedule

    def route(self, problem: Problem) -> Route:
        return routes.hopper_route(problem)

    def team_threads(self, route: Route) -> int:
        """A warpgroup for every 64 channels; or where tokens take that side, for 64 or 128."""
        if route is not Route.stored:
            return 2 * self.channels
        return 256 if self.columns > 64 and self.teams == 1 else 128

    @property
    def widths(self) -> tuple[int, ...]:
        return *self.narrower, self.columns

    @property
    def token_box(self) -> int:
        """Rows of tokens in one copy. A narrow tile takes fewer, if it can save a quarter."""
        quarter = self.columns // 4
        if self.widths[0] > 3 * quarter:
            return self.columns // self.multicast
        return max(math.gcd(*self.widths), quarter) // self.multicast

    @property
    def token_steps(self) -> int:
        return 4 if self.permutes or (self.prepermuted and self.columns <= 64) else 1

    @property
    def chunk_columns(self) -> int:
        """Of the sums' buffer. A whole one would cost permuted tokens a stage, of their few."""
        if self.split > 1:
            return self.columns
        return min(self.columns, 32 if self.teams > 1 or self.token_steps > 1 else 64)

    def memory(self, problem: Problem) -> Memory:
        """As many stages as fit, reaching about equally far along K."""
        sums = self.teams * self.chunk_columns * (self.channels + 8) * 4
        room = _SHARED_BYTES // self.resident - _RESERVED_BYTES - _BARRIER_BYTES
        room -= sums if self.split == 1 else 0
        steps = (
            stage_k(problem) * routes.token_view(problem, self.route(problem)).dtype.itemsize // 128
        )
        weights = self.channels * (128 + _scale_pitch(problem))
        tokens = self.columns * 128 * self.token_steps
        both = min(_MOST_STAGES, max(2, room // (weights + self.columns * 128 * steps)))
        token_stages = min(
            _MOST_STAGES,
            both * steps // self.token_steps + 1,
            (room - both * weights) // tokens,
        )
        weight_stages = min(_MOST_STAGES, (room - token_stages * tokens) // weights)
        if self.route(problem) is Route.stored:
            weight_stages = token_stages = both
        rings = weight_stages * weights + token_stages * tokens
        used = rings + sums if self.split == 1 else max(rings, sums)
        return Memory(weight_stages, token_stages, used + _BARRIER_BYTES)

    def registers(self, problem: Problem) -> tuple[int, int]:
        """For each math and each loader thread; zeros where an even share is enough."""
        route = self.route(problem)
        groups = self.teams * self.team_threads(route) // 128
        even = _REGISTERS // (self.resident * 128 * (groups + 1)) // 8 * 8
        sums = self.columns * self.channels // self.team_threads(route)
        decoding = 0 if stage_k(problem) == 256 else 16  # FP8 takes more than FP4
        if (
            even >= sums + (decoding if route is Route.decoded else min(sums, 64)) + 96
            or even > 240
        ):
            return 0, 0
        loader = 56 if self.channels > 128 and route is not Route.stored else 40
        return min(240, (even * (groups + 1) - loader) // groups // 8 * 8), loader

    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        problem, route = problems[0], self.route(problems[0])
        (math_registers, loader_registers), memory = self.registers(problem), self.memory(problem)
        macros: dict[str, Constant] = {
            "IS_LIST": is_list,
            "MAIN_LOOP": f'"wgmma_{route}.cuh"',
            "REBASES": route is Route.rebased,
            "TOKENS_ARE_ROWS": route is Route.stored,
        }
        config = config_for(
            problems,
            route,
            macros,
            COLUMNS=self.columns,
            NARROWEST=self.widths[0],
            WIDTH_STEP=self.columns - max(self.narrower, default=0),
            GRAIN=math.gcd(*self.widths),
            TOKEN_BOX=self.token_box,
            CHANNELS=self.channels,
            TEAMS=self.teams,
            TEAM_THREADS=self.team_threads(route),
            SPLIT=self.split,
            MULTICAST=self.multicast,
            RESIDENT=self.resident,
            PERMUTES=self.permutes,
            PREPERMUTED=self.prepermuted,
            TOKEN_STEPS=self.token_steps,
            CHUNK=self.chunk_columns,
            WEIGHT_STAGES=memory.weight_stages,
            TOKEN_STAGES=memory.token_stages,
            SHARED_BYTES=memory.shared_bytes,
            MATH_REGISTERS=math_registers,
            LOADER_REGISTERS=loader_registers,
        )
        widths = ("wgmma_widths.cuh", self._instructions(problem, route))
        return Variant("wgmma", "sm_90a", (config, widths))

    def geometry(self, problem: Problem) -> Geometry:
        clusters = tile_count(problem, self.columns, self.channels * self.multicast)
        if self.split == 1:
            clusters = min(clusters, max(1, self.multiprocessors * self.resident // self.multicast))
        cluster = self.split * self.multicast
        threads = self.teams * self.team_threads(self.route(problem)) + 128
        shared_bytes = self.memory(problem).shared_bytes
        return Geometry((clusters * cluster, 1), threads, shared_bytes, cluster, overlaps=True)

    def packer(self, problem: Problem, device: int) -> Packer:
        route, is_scaled = self.route(problem), problem.b.format is not None
        pack_arguments = Arguments(problem, route, padding=-ARGUMENT_BYTES % 64).pack
        halves = problem.gate is not None and problem.gate.layout == GateLayout.halves
        sizes = (problem.k * 128 // stage_k(problem), problem.n, problem.matrices)
        codes = _boxes(problem.b.data, sizes, self.channels // 2 if halves else self.channels)
        view, depth = routes.token_view(problem, route), routes.token_depth(problem, route)
        if self.prepermuted:
            view = prepermute.result_view(problem)
            depth = view.row_stride
        sizes = (depth, routes.token_rows(problem), problem.matrices)
        tokens = _boxes(view, sizes, self.token_box)
        code_map, token_map = [_map_by_address(boxes, device) for boxes in (codes, tokens)]

        def pack(call: Call, tokens: Tensor) -> bytes:
            weights = call.b.data if is_scaled else call.b
            maps = code_map(weights.data_ptr()) + token_map(tokens.data_ptr())  # type: ignore[union-attr]
            return maps + pack_arguments(call, tokens)

        return pack

    def _instructions(self, problem: Problem, route: Route) -> str:
        a, b = problem.a.element, problem.b.element
        if route is Route.stored:
            assert a is not None and b is not None
            return instructions.from_shared_memory(min(self.channels, 128), f"{a.name}.{b.name}")
        widths = {*self.widths}
        types = f"{ptx_type(problem)}.{ptx_type(problem)}"
        if route is Route.rebased:
            widths, types = {each // 2 if each > 128 else each for each in widths}, "e4m3.e4m3"
        return "".join(instructions.from_registers(width, types) for width in sorted(widths))


def stage_k(problem: Problem) -> int:
    """How far along K 128 bytes of weights reach."""
    assert problem.b.element is not None
    return 1024 // problem.b.element.bits


def _scale_pitch(problem: Problem) -> int:
    """With room for the word before, whatever the alignment."""
    if problem.b.format is None or problem.b.scaling != Scaling.folded:
        return 0
    return stage_k(problem) // block_sides(problem.b.format)[1] + 4


@functools.lru_cache(maxsize=256)
def _map_by_address(boxes: Boxes, device: int) -> Callable[[int], bytes]:
    """A map holds an address and a shape, and nothing of what is stored there."""
    return functools.lru_cache(maxsize=256)(functools.partial(tensor_map, boxes, device))


def _boxes(view: View, sizes: tuple[int, int, int], box_rows: int) -> Boxes:
    """A map's strides may not be zero, even along an axis of one element."""
    columns, rows, matrices = sizes
    matrix_stride, row_stride, item_bytes = byte_strides(view)
    row_stride = row_stride or columns * item_bytes
    sizes = (columns, rows, matrices if matrix_stride else 1)
    return Boxes(item_bytes, sizes, (row_stride, matrix_stride or row_stride), box_rows)
