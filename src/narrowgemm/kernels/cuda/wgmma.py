"""The host's side of wgmma.cu: its shared memory, registers and tensor maps."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from narrowgemm.kernels.addresses import parts_of
from narrowgemm.kernels.cuda.arguments import (
    Arguments,
    byte_strides,
    config_for,
    planes_of,
    ptx_type,
    tile_count,
)
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Boxes, Geometry, tensor_map
from narrowgemm.kernels.cuda.family import Packer, Tile
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem, View

STAGE_K = 256
# A Hopper multiprocessor has 228 KiB, of which each block's first is reserved.
_SHARED_BYTES, _RESERVED_BYTES, _BARRIER_BYTES = 228 * 1024, 1024, 768
_REGISTERS = 65536
_MOST_STAGES = 8
_WIDEST_SCALE_ROW = 20


@dataclass(frozen=True)
class WgmmaTile(Tile):
    """The names are those of wgmma_pipeline.cuh."""

    columns: int
    channels: int
    multiprocessors: int
    split: int = 1
    multicast: int = 1
    resident: int = 1
    permuted: bool = False
    adapts: bool = False  # whether a tile with fewer tokens takes a narrower instruction

    @property
    def threads(self) -> int:
        return 2 * self.channels + 128

    @property
    def width_step(self) -> int:
        return max(16, self.columns // 4) if self.adapts else self.columns

    @property
    def stages(self) -> tuple[int, int]:
        """Of weights and of tokens: as many as fit, reaching about equally far along K."""
        room = _SHARED_BYTES // self.resident - _RESERVED_BYTES - _BARRIER_BYTES
        room -= self._sum_bytes if self.split == 1 else 0
        weights, tokens = self._stage_bytes
        count = min(_MOST_STAGES, max(2, room // (weights + self.columns * 2 * STAGE_K)))
        return count, min(_MOST_STAGES, (room - count * weights) // tokens)

    @property
    def shared_bytes(self) -> int:
        rings = sum(
            count * size for count, size in zip(self.stages, self._stage_bytes, strict=True)
        )
        used = rings + self._sum_bytes if self.split == 1 else max(rings, self._sum_bytes)
        return used + _BARRIER_BYTES

    @property
    def _stage_bytes(self) -> tuple[int, int]:
        steps = 4 if self.permuted else 1
        return self.channels * (128 + _WIDEST_SCALE_ROW), self.columns * 128 * steps

    @property
    def _sum_bytes(self) -> int:
        return (self.columns if self.split > 1 else min(self.columns, 32)) * (self.channels + 4) * 4

    def registers(self, problem: Problem) -> tuple[int, int]:
        """For each math and each loader thread; zeros where an even share is enough."""
        even = _REGISTERS // (self.resident * self.threads) // 8 * 8
        if even >= self.columns // 2 + 96:
            return 0, 0
        teams, loader = self.channels // 64, 56 if self.channels > 128 else 40
        return min(240, (even * (teams + 1) - loader) // teams // 8 * 8), loader

    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        problem = problems[0]
        math_registers, loader_registers = self.registers(problem)
        config = config_for(
            problems,
            is_list,
            COLUMNS=self.columns,
            WIDTH_STEP=self.width_step,
            CHANNELS=self.channels,
            SPLIT=self.split,
            MULTICAST=self.multicast,
            RESIDENT=self.resident,
            PERMUTED=self.permuted,
            WEIGHT_STAGES=self.stages[0],
            TOKEN_STAGES=self.stages[1],
            SHARED_BYTES=self.shared_bytes,
            MATH_REGISTERS=math_registers,
            LOADER_REGISTERS=loader_registers,
        )
        widths = range(
            self.columns // 2 if self.adapts else self.columns, self.columns + 1, self.width_step
        )
        definitions = "".join(_instruction(width, ptx_type(problem)) for width in widths)
        return Variant("wgmma", "sm_90a", (config, ("wgmma_widths.cuh", definitions)))

    def geometry(self, problem: Problem) -> Geometry:
        clusters = tile_count(problem, self.columns, self.channels * self.multicast)
        if self.split == 1:
            clusters = min(clusters, max(1, self.multiprocessors * self.resident // self.multicast))
        cluster = self.split * self.multicast
        return Geometry(
            (clusters * cluster, 1), self.threads, self.shared_bytes, cluster, overlaps=True
        )

    def packer(self, problem: Problem, device: int) -> Packer:
        arguments = Arguments(problem)
        halves = problem.gate is not None and problem.gate.layout == "halves"
        code_rows = self.channels // 2 if halves else self.channels
        codes = _boxes(problem.b.data, (problem.k // 2, problem.n, problem.matrices), code_rows)
        sizes = (problem.k, problem.a_rows * planes_of(problem), problem.matrices)
        rows = _boxes(problem.a.data, sizes, self.width_step // self.multicast)

        def pack(call: Call, tokens: Tensor) -> bytes:
            weights = parts_of(call.b)[0]
            assert weights is not None
            packed = tensor_map(weights.data_ptr(), codes, device)
            packed += tensor_map(tokens.data_ptr(), rows, device) + arguments.pack(call, tokens)
            return packed + bytes(-len(packed) % 64)

        return pack


def _boxes(view: View, sizes: tuple[int, int, int], box_rows: int) -> Boxes:
    """A map's strides may not be zero, even along an axis of one element."""
    columns, rows, matrices = sizes
    matrix_stride, row_stride = byte_strides(view)
    row_stride = row_stride or columns * view.dtype.itemsize
    sizes = (columns, rows, matrices if matrix_stride else 1)
    return Boxes(view.dtype.itemsize, sizes, (row_stride, matrix_stride or row_stride), box_rows)


def _instruction(width: int, kind: str) -> str:
    """Inline assembly has no loops, so the operand lists of `wgmma_four` are written out here."""
    count = width // 2

    def operands(first: int, length: int) -> str:
        return "{" + ", ".join(f"%{first + i}" for i in range(length)) + "}"

    text = "".join(
        f'"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {operands(0, count)}, '
        f'{operands(count + 4 * i, 4)}, %{count + 16 + i}, 1, 1, 1, 0;"\n'
        for i in range(4)
    )
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    inputs = [f'"r"(weights[{i // 4}][{i % 4}])' for i in range(16)]
    inputs += [f'"l"(tokens + {i} * step)' for i in range(4)]
    return (
        f"template <> DEVICE void wgmma_four<{width}>"
        "(float* sums, const u32 (&weights)[4][4], u64 tokens, u64 step) {\n"
        f"asm volatile({text} : {outputs} : {', '.join(inputs)});\n}}\n"
    )
