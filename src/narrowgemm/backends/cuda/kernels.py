"""What each CUDA kernel takes, and its launch."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from narrowgemm.backends.base import Compilation, Kernel, Launch, ListLaunch, largest
from narrowgemm.backends.cuda import (
    mma_cost,
    mma_tiles,
    multistage_tiles,
    wgmma_grouped,
    wgmma_invariance,
    wgmma_rounding,
    wgmma_tiles,
)
from narrowgemm.backends.cuda.preparation import pass_variants, prepare_tokens, with_padded_scales
from narrowgemm.enums import GateLayout, Layout, Precision, Scaling
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4
from narrowgemm.hardware.target import (
    Target,
    architecture_of,
    block_scale_types,
    nvrtc_refusal,
    ranks_by_estimate,
)
from narrowgemm.kernels.cuda import family
from narrowgemm.kernels.cuda.compiler import image_of
from narrowgemm.kernels.cuda.family import TokenOrder
from narrowgemm.kernels.cuda.main_loops import (
    MainLoop,
    fp8_main_loop,
    is_stored_fp8,
    rounding_main_loop,
)
from narrowgemm.kernels.cuda.mma import MmaTile
from narrowgemm.kernels.cuda.multistage import MultistageTile
from narrowgemm.kernels.cuda.tokens import token_pass, token_rows
from narrowgemm.kernels.cuda.wgmma import (
    code_bytes,
    has_skewed_scales,
    has_wide_scales,
    main_loop_of,
)
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem

_MXFP6 = (NAMED_FORMATS["mxfp6_e2m3"], NAMED_FORMATS["mxfp6_e3m2"])
_MXFP8 = (NAMED_FORMATS["mxfp8"], NAMED_FORMATS["mxfp8_e5m2"])
_MAIN_LOOPS = {
    MainLoop.dequantized: "dequantised for 16-bit tensor cores",
    MainLoop.rebased: "rebased for FP8 tensor cores",
    MainLoop.rounded: "rounded to E4M3 for FP8 tensor cores",
    MainLoop.stored: "as stored, on FP8 tensor cores",
}


class Family(Kernel):
    """What the CUDA kernels share: the weights that they take, and how they are launched."""

    schedule: str  # for `explain`

    @abstractmethod
    def tile(self, problem: Problem, target: Target) -> family.Tile: ...

    def refusal(self, problem: Problem, target: Target) -> str | None:
        b = problem.b
        if refusal := nvrtc_refusal(target):
            return refusal
        is_fp4, is_wider_mx = b.format in (NVFP4, MXFP4), b.format in (*_MXFP6, *_MXFP8)
        if not (is_fp4 or is_wider_mx or is_stored_fp8(b)):
            return (
                "needs weights in nvfp4 or an MX format, or in E4M3 or E5M2 with no scales or fp32 "
                f"ones per tensor, row or 128 of K, and b is {b.name}"
            )
        if not is_fp4 and problem.layout == Layout.k_grouped:
            return "takes K-grouped products only with FP4 weights"
        if b.global_scale and is_wider_mx:
            return f"cannot apply a global scale to {b.name} weights"
        if token_rows(problem) >= 2**31:  # only a gather lets `a` be that long
            return f"counts rows of a in 32 bits, and a has {problem.a_rows}"
        if problem.k % 32 or not problem.k:
            return f"needs K in multiples of 32, and it is {problem.k}"
        if not b.data.has_aligned_rows(problem.n, code_bytes(problem)):
            return "needs rows of b that are contiguous and aligned to 16 bytes"
        return self._scale_refusal(problem)

    def _scale_refusal(self, problem: Problem) -> str | None:
        b = problem.b
        if b.scaling == Scaling.per_k_block and b.global_per_row:
            return f"cannot apply a per-row global scale to {b.name} weights"
        if b.scale is not None and b.scale.column_stride != 1:
            return "needs rows of b's scales that are contiguous"
        if b.swizzled and b.scale is not None and b.scale.alignment < 4:
            return "needs swizzled scales that are aligned to 4 bytes"
        return None

    def invariance_refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def details(self, problem: Problem, target: Target) -> str:
        tile = self.tile(problem, target)
        main_loop = tile.main_loop(problem)
        passes: list[str | None] = [token_pass(problem, main_loop)]
        if tile.token_order is TokenOrder.prepermuted:
            passes.append("permutes the tokens along K")
        after = "".join(f", after a pass that {each}" for each in passes if each)
        return f"{self.schedule}; {_MAIN_LOOPS[main_loop]}{after}; {tile}"

    def takes_addresses(self, problem: Problem) -> bool:
        return problem.a.element is None

    def compilations(self, problem: Problem, target: Target) -> list[Compilation]:
        tile = self.tile(problem, target)
        variant = tile.variant([problem], target.arch, is_list=False)
        passes = pass_variants(problem, tile, target)
        return [Compilation(image_of, each) for each in (variant, *passes)]

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        tile = self.tile(problem, target)
        if family.needs_only_addresses(tile, problem) and not self._overreads_scales(problem):
            return family.prepare_by_address(tile, problem, target.arch, device)
        run = family.prepare(tile, problem, target.arch, device)
        tokens_of = prepare_tokens(problem, tile, target, device)
        if not self._overreads_scales(problem):
            return lambda call: run(call, tokens_of(call.a))
        return lambda call: run(with_padded_scales(call), tokens_of(call.a))

    def prepare_list(
        self, problems: Sequence[Problem], target: Target, device: torch.device
    ) -> ListLaunch:
        leader = largest(problems)
        if leader.precision == Precision.fp8 and not all(map(rounding_main_loop, problems)):
            leader = leader._replace(precision=Precision.high)
        tile = self.tile(leader, target)
        run = family.prepare_list(tile, problems, target.arch, device)
        preparers = [prepare_tokens(each, tile, target, device) for each in problems]
        overreads = any(map(self._overreads_scales, problems))

        def launch(calls: Sequence[Call]) -> None:
            tokens = [tokens_of(call.a) for tokens_of, call in zip(preparers, calls, strict=True)]
            run([*map(with_padded_scales, calls)] if overreads else calls, tokens)

        return launch

    def _overreads_scales(self, problem: Problem) -> bool:
        """Whether it may read past b's last scale, to the end of that 4-byte word."""
        return False


class Mma(Family):
    """mma.cu, for a few tokens."""

    name = "cuda.mma"
    schedule = "split-K across warps"
    max_block_n = 64

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return (
            _mma_sync_refusal(target) or super().refusal(problem, target) or _token_refusal(problem)
        )

    def drawback(self, problem: Problem, target: Target) -> str | None:
        if problem.mma_scale_type in block_scale_types(target):
            return "would widen operands that block-scaled instructions take as they are"
        if drawback := _fp8_drawback(problem, target):
            return drawback
        if self.max_block_n < problem.min_block_n:
            return "would need a second pass to quantise the result, whose blocks exceed its tile"
        return mma_tiles.drawback(problem, target)

    def nanoseconds(self, problem: Problem, target: Target) -> float | None:
        is_ranked = ranks_by_estimate(target) and problem.layout != Layout.k_grouped
        if not is_ranked or self.drawback(problem, target):
            return None
        work = mma_cost.MmaWorkload.of(problem, target, MainLoop.dequantized)
        return mma_cost.mma_nanoseconds(work, self.tile(problem, target))

    def tile(self, problem: Problem, target: Target) -> MmaTile:
        return mma_tiles.choose(problem, target)


class Wgmma(Family):
    """wgmma.cu on the cooperative schedule: all of a block's consumer warpgroups share a tile."""

    name = "cuda.wgmma"
    schedule = "cooperative"
    max_block_n = 256

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not architecture_of(target).has_wgmma:
            return f"needs Hopper, sm_90, and this is {target.arch}"
        if problem.layout == Layout.k_grouped:
            return "does not take K-grouped products"
        if refusal := super().refusal(problem, target):
            return refusal
        if fp8_main_loop(problem) is None:
            return _token_refusal(problem)
        halves = problem.gate is not None and problem.gate.layout == GateLayout.halves
        if halves and problem.b.scaling == Scaling.per_k_block and problem.n % 256:
            return f"needs gate and up halves in whole blocks of 128 rows, and N is {problem.n}"
        return None

    def _scale_refusal(self, problem: Problem) -> str | None:
        """Wide scales are loaded and applied row by row, so any strides and global scale serve."""
        return (
            None
            if has_wide_scales(problem, main_loop_of(problem))
            else super()._scale_refusal(problem)
        )

    def tile(self, problem: Problem, target: Target) -> family.Tile:
        rounds_tokens = wgmma_rounding.pays(problem, target)
        if problem.layout != Layout.dense:
            return wgmma_grouped.choose(problem, target, rounds_tokens)
        if problem.batch_invariant:
            return wgmma_invariance.choose_dense(problem, target)
        return wgmma_tiles.choose_dense(problem, target, rounds_tokens)

    def _overreads_scales(self, problem: Problem) -> bool:
        scale = problem.b.scale
        is_16_bit = scale is not None and scale.dtype.itemsize == 2
        return has_skewed_scales(problem) or (
            is_16_bit and has_wide_scales(problem, main_loop_of(problem))
        )


class PingPong(Wgmma):
    """wgmma.cu with two consumers, so that one's epilogue overlaps the other's main loop."""

    name = "cuda.wgmma_pingpong"
    schedule = "ping-pong"
    max_block_n = 64

    def tile(self, problem: Problem, target: Target) -> family.Tile:
        return wgmma_tiles.choose_pingpong(problem, target)


class Multistage(Family):
    """multistage.cu, for any number of tokens where there is no wgmma."""

    name = "cuda.multistage"
    schedule = "cp.async stages"
    max_block_n = 256

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if refusal := _mma_sync_refusal(target):
            return refusal
        if problem.layout == Layout.k_grouped:
            return "does not take K-grouped products"
        if refusal := super().refusal(problem, target):
            return refusal
        if problem.b.data.row_stride >= 2**32:
            return f"needs a row stride that fits 32 bits, and b's is {problem.b.data.row_stride}"
        work = mma_cost.MmaWorkload.of(
            problem, target, multistage_tiles.usual_loop(problem, target)
        )
        if not multistage_tiles.menu(work):
            return f"has no tile for this call that fits {work.shared_bytes} bytes of shared memory"
        return _token_refusal(problem) if work.operands.main_loop is MainLoop.dequantized else None

    def _scale_refusal(self, problem: Problem) -> str | None:
        """Wide scales are loaded and applied row by row, so any strides and global scale serve."""
        is_wide = problem.b.scaling == Scaling.per_k_block
        return None if is_wide else super()._scale_refusal(problem)

    def drawback(self, problem: Problem, target: Target) -> str | None:
        if architecture_of(target).has_wgmma:
            return "is for GPUs without wgmma, since mma.sync cannot reach this one's full rate"
        if multistage_tiles.usual_loop(problem, target) is MainLoop.dequantized:
            return _fp8_drawback(problem, target)
        return None

    def nanoseconds(self, problem: Problem, target: Target) -> float | None:
        is_ranked = ranks_by_estimate(target) and problem.min_block_n <= self.max_block_n
        if not is_ranked or self.drawback(problem, target):
            return None
        return multistage_tiles.nanoseconds(problem, target, self.tile(problem, target))

    def tile(self, problem: Problem, target: Target) -> MultistageTile:
        return multistage_tiles.choose(problem, target)


def _mma_sync_refusal(target: Target) -> str | None:
    if not architecture_of(target).has_mma_sync:
        return f"needs an NVIDIA GPU from sm_80 on, and this is {target.arch}"
    return None


def _fp8_drawback(problem: Problem, target: Target) -> str | None:
    if fp8_main_loop(problem) is MainLoop.stored and architecture_of(target).fp8_elements:
        return "would widen operands that FP8 tensor cores take as they are"
    return None


def _token_refusal(problem: Problem) -> str | None:
    if problem.a.scaling == Scaling.per_k_block or not problem.a.exact_dtypes:
        return f"needs tokens that bf16 or fp16 holds exactly, and a is {problem.a.name}"
    return None
