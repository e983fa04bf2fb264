"""Our tuned NVIDIA kernels: NVFP4 and MXFP4 weights, in checkpoint layout, times 16-bit tokens."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.backends import cuda_tiles
from narrowgemm.backends.base import Kernel, Launch, ListLaunch, largest
from narrowgemm.formats.format import MXFP4, NVFP4
from narrowgemm.hardware.instructions import block_scale_types
from narrowgemm.hardware.target import Target, capability, has_compiler
from narrowgemm.kernels.cuda import family, split_fp16
from narrowgemm.kernels.cuda.arguments import planes_of, scale_alignment
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, assemble
from narrowgemm.passes.widen import widen, widening_refusal
from narrowgemm.problem import ALIGNMENT, OperandSpec, Problem, View


class Family(Kernel):
    @abstractmethod
    def tile(self, problem: Problem, target: Target) -> family.Tile: ...

    def refusal(self, problem: Problem, target: Target) -> str | None:
        a, b = problem.a, problem.b
        if not has_compiler(target, "nvrtc"):
            return "needs NVRTC and cuda-bindings: install narrowgemm[compilers]"
        if b.format not in (NVFP4, MXFP4):
            return f"needs nvfp4 or mxfp4 weights, and b is {b.name}"
        if a.scaling in ("outer", "stepped") or not a.holders:
            return f"needs tokens that bf16 or fp16 holds exactly, and a is {a.name}"
        if a.element and (refusal := widening_refusal(a, torch.bfloat16, problem.precision)):
            return refusal
        if problem.k % 32 or not problem.k:
            return f"needs K in multiples of 32, and it is {problem.k}"
        if not b.data.has_aligned_rows(problem.n, problem.k // 2):
            return "needs rows of b that are contiguous and aligned to 16 bytes"
        if b.scale is not None and b.scale.column_stride != 1:
            return "needs rows of b's scales that are contiguous"
        if b.swizzled and b.scale is not None and b.scale.alignment < 4:
            return "needs swizzled scales that are aligned to 4 bytes"
        return None

    def takes_addresses(self, problem: Problem) -> bool:
        return problem.a.element is None

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        run = family.prepare(
            self.tile(problem, target), staged_problem(problem), target.arch, device
        )
        stage = _stager(problem, target, device)
        if not self._overreads(problem):
            return lambda call: run(call, stage(call.a))
        return lambda call: run(_with_whole_words(call), stage(call.a))

    def prepare_list(
        self, problems: Sequence[Problem], target: Target, device: torch.device
    ) -> ListLaunch:
        tile, staged = (
            self.tile(largest(problems), target),
            [staged_problem(each) for each in problems],
        )
        run = family.prepare_list(tile, staged, target.arch, device)
        stages = [_stager(each, target, device) for each in problems]
        overreads = any(map(self._overreads, problems))

        def launch(calls: Sequence[Call]) -> None:
            tokens = [stage(call.a) for stage, call in zip(stages, calls, strict=True)]
            run([*map(_with_whole_words, calls)] if overreads else calls, tokens)

        return launch

    def _overreads(self, problem: Problem) -> bool:
        """Whether it may read past the last scale, to the end of its word."""
        return False


class Mma(Family):
    name = "cuda.mma"
    widest_tile = 64

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if capability(target) < 80:
            return f"needs an NVIDIA GPU from sm_80 on, and this is {target.arch}"
        return super().refusal(problem, target)

    def drawback(self, problem: Problem, target: Target) -> str | None:
        if problem.instruction_scale in block_scale_types(target):
            return "would widen operands that block-scaled instructions take as they are"
        if self.widest_tile < problem.narrowest_tile:
            return "would quantise blocks this long in a second pass"
        return cuda_tiles.mma_drawback(staged_problem(problem), target)

    def tile(self, problem: Problem, target: Target) -> family.Tile:
        return cuda_tiles.choose_mma(staged_problem(problem), target)


class Wgmma(Family):
    name = "cuda.wgmma"
    widest_tile = 256

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if target.arch != "sm_90":
            return f"needs Hopper, sm_90, and this is {target.arch}"
        if problem.layout == "depth":
            return "cannot end a group inside K"
        return super().refusal(problem, target)

    def tile(self, problem: Problem, target: Target) -> family.Tile:
        return cuda_tiles.choose_wgmma(staged_problem(problem), target)

    def _overreads(self, problem: Problem) -> bool:
        return scale_alignment(problem) < 4


def _with_whole_words(call: Call) -> Call:
    """Grows a storage of scales that ends inside a word."""
    b = call.b
    assert isinstance(b, ScaledTensor)
    size = b.scale.untyped_storage().nbytes()
    if size % 4 == 0:
        return call
    scale = b.scale.view(torch.uint8)
    grown = F.pad(scale.as_strided((size,), (1,), 0), (0, -size % 4))
    scale = grown.as_strided(scale.shape, scale.stride(), scale.storage_offset())
    return call._replace(b=assemble(b.data, scale, b.format, b.global_scale, b.scale_layout, 0))


def staged_problem(problem: Problem) -> Problem:
    """The problem as the kernel sees it, once `_stager` has prepared its tokens."""
    a, planes = problem.a, planes_of(problem)
    if planes == 1 and _is_ready(problem):
        return problem
    dtype = torch.bfloat16 if a.element else a.data.dtype
    matrix_stride = planes * problem.a_rows * problem.k if _matrices(problem) > 1 else 0
    data = View(dtype, matrix_stride, problem.k, 1, ALIGNMENT)
    return problem._replace(
        a=OperandSpec(data, global_scale=a.global_scale, least_lift=a.least_lift)
    )


def _is_ready(problem: Problem) -> bool:
    data = problem.a.data
    near = data.row_stride < 2**31  # a gather multiplies by it in 32 bits
    return problem.a.element is None and data.has_aligned_rows(problem.a_rows, problem.k) and near


def _matrices(problem: Problem) -> int:
    return problem.matrices if problem.layout in ("dense", "masked") else 1


def _stager(problem: Problem, target: Target, device: torch.device) -> Callable[[Operand], Tensor]:
    """Tokens are small beside weights, so those that the kernel cannot read take a pass first."""
    planes, ready = planes_of(problem), _is_ready(problem)
    rows = _matrices(problem) * problem.a_rows
    split = split_fp16.prepare(rows, problem.k, target.arch, device) if planes == 2 else None

    def stage(a: Operand) -> Tensor:
        if problem.a.element:
            return widen(a, torch.bfloat16)
        assert isinstance(a, Tensor)
        if not ready:
            a = a.clone(memory_format=torch.contiguous_format)
        return a if split is None else split(a.contiguous())

    return stage


KERNELS = (Mma(), Wgmma())
