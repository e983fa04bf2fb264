"""What each CUDA kernel takes, and its launch."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from narrowgemm.backends.base import Kernel, Launch, ListLaunch, largest
from narrowgemm.backends.cuda import mma_tiles, wgmma_tiles
from narrowgemm.backends.cuda.staging import stager, with_whole_words
from narrowgemm.enums import GateLayout, Layout, Scaling
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4
from narrowgemm.hardware.target import Target, architecture_of, nvrtc_refusal
from narrowgemm.kernels.cuda import family, routes
from narrowgemm.kernels.cuda.arguments import scale_alignment
from narrowgemm.kernels.cuda.routes import Route
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem

_MXFP8 = (NAMED_FORMATS["mxfp8"], NAMED_FORMATS["mxfp8_e5m2"])
_ROUTES = {
    Route.decoded: "decoded for 16-bit tensor cores",
    Route.rebased: "rebased for FP8 tensor cores",
    Route.stored: "as stored, on FP8 tensor cores",
}


class Family(Kernel):
    schedule: str

    @abstractmethod
    def tile(self, problem: Problem, target: Target) -> family.Tile: ...

    def refusal(self, problem: Problem, target: Target) -> str | None:
        b = problem.b
        if refusal := nvrtc_refusal(target):
            return refusal
        is_fp4 = b.format in (NVFP4, MXFP4)
        if not (is_fp4 or b.format in _MXFP8 or routes.is_stored_fp8(b)):
            return f"needs nvfp4, mxfp4, mxfp8 or FP8 weights, and b is {b.name}"
        if not is_fp4 and problem.layout == Layout.k_grouped:
            return "cannot end a group inside K, with FP8 weights"
        if b.global_scale and (
            b.format in _MXFP8 or (b.scaling == Scaling.per_k_block and b.global_per_row)
        ):
            return f"cannot apply such a global scale to {b.name} weights"
        if problem.k % 32 or not problem.k:
            return f"needs K in multiples of 32, and it is {problem.k}"
        if not b.data.has_aligned_rows(problem.n, problem.k // (2 if is_fp4 else 1)):
            return "needs rows of b that are contiguous and aligned to 16 bytes"
        if b.scale is not None and b.scale.column_stride != 1:
            return "needs rows of b's scales that are contiguous"
        if b.swizzled and b.scale is not None and b.scale.alignment < 4:
            return "needs swizzled scales that are aligned to 4 bytes"
        return None

    def details(self, problem: Problem, target: Target) -> str:
        tile = self.tile(problem, target)
        route = tile.route(problem)
        is_direct = routes.reads_a_itself(problem, route) and not tile.prepermuted
        staged = "" if is_direct else ", after a pass over a"
        return f"{self.schedule}; {_ROUTES[route]}{staged}; {tile}"

    def takes_addresses(self, problem: Problem) -> bool:
        return problem.a.element is None

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        tile = self.tile(problem, target)
        run = family.prepare(tile, problem, target.arch, device)
        stage = stager(problem, tile, target, device)
        if not self._overreads(problem):
            return lambda call: run(call, stage(call.a))
        return lambda call: run(with_whole_words(call), stage(call.a))

    def prepare_list(
        self, problems: Sequence[Problem], target: Target, device: torch.device
    ) -> ListLaunch:
        tile = self.tile(largest(problems), target)
        run = family.prepare_list(tile, problems, target.arch, device)
        stages = [stager(each, tile, target, device) for each in problems]
        overreads = any(map(self._overreads, problems))

        def launch(calls: Sequence[Call]) -> None:
            tokens = [stage(call.a) for stage, call in zip(stages, calls, strict=True)]
            run([*map(with_whole_words, calls)] if overreads else calls, tokens)

        return launch

    def _overreads(self, problem: Problem) -> bool:
        """Whether it may read past the last scale, to the end of its word."""
        return False


class Mma(Family):
    name = "cuda.mma"
    schedule = "warps split K"
    max_block_n = 64

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not architecture_of(target).has_mma_sync:
            return f"needs an NVIDIA GPU from sm_80 on, and this is {target.arch}"
        return super().refusal(problem, target) or _token_refusal(problem)

    def drawback(self, problem: Problem, target: Target) -> str | None:
        if problem.mma_scale_type in architecture_of(target).block_scale_types:
            return "would widen operands that block-scaled instructions take as they are"
        if routes.fp8_route(problem) is Route.stored and architecture_of(target).fp8_elements:
            return "would widen operands that FP8 tensor cores take as they are"
        if self.max_block_n < problem.min_block_n:
            return "would quantise blocks this long in a second pass"
        return mma_tiles.drawback(problem, target)

    def tile(self, problem: Problem, target: Target) -> family.Tile:
        return mma_tiles.choose(problem, target)


class Wgmma(Family):
    """The cooperative schedule: a block's warpgroups share each tile."""

    name = "cuda.wgmma"
    schedule = "cooperative"
    max_block_n = 256

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not architecture_of(target).has_wgmma:
            return f"needs Hopper, sm_90, and this is {target.arch}"
        if problem.layout == Layout.k_grouped:
            return "cannot end a group inside K"
        if refusal := super().refusal(problem, target):
            return refusal
        halves = problem.gate is not None and problem.gate.layout == GateLayout.halves
        if halves and problem.b.scaling == Scaling.per_k_block and problem.n % 256:
            return f"needs gate and up to end with a block of scales, and N is {problem.n}"
        if routes.fp8_route(problem):
            return None
        if problem.b.scaling == Scaling.per_k_block:
            return "takes fp32 block scales only as 128x128, on FP8 tensor cores"
        return _token_refusal(problem)

    def tile(self, problem: Problem, target: Target) -> family.Tile:
        return wgmma_tiles.choose_cooperative(problem, target)

    def _overreads(self, problem: Problem) -> bool:
        return scale_alignment(problem) < 4


class PingPong(Wgmma):
    """Two warpgroups take tiles in turn, so that one's epilogue hides behind the other's loop."""

    name = "cuda.wgmma_pingpong"
    schedule = "ping-pong"
    max_block_n = 64

    def tile(self, problem: Problem, target: Target) -> family.Tile:
        return wgmma_tiles.choose_pingpong(problem, target)


def _token_refusal(problem: Problem) -> str | None:
    if problem.a.scaling == Scaling.per_k_block or not problem.a.exact_dtypes:
        return f"needs tokens that bf16 or fp16 holds exactly, and a is {problem.a.name}"
    return None
