"""The Triton product: for any operands on any GPU, and on block-scaled instructions."""

from collections.abc import Sequence

import torch

from narrowgemm.backends.base import Kernel, Launch, ListLaunch, largest
from narrowgemm.enums import Precision, Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import block_sides
from narrowgemm.hardware.architectures import names_where
from narrowgemm.hardware.target import (
    Target,
    architecture_of,
    is_gpu,
    multiprocessors,
    shared_memory,
    triton_refusal,
)
from narrowgemm.kernels.tiling import Tiling
from narrowgemm.problem import OperandSpec, Problem

_DOT_BYTES = {"fp8": 1, "bf16": 2, "fp16": 2, "tf32": 4, "ieee": 4}


class Portable(Kernel):
    name = "triton.portable"
    max_block_n = 256

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return triton_refusal(target)

    def drawback(self, problem: Problem, target: Target) -> str | None:
        return None if is_gpu(target) else "would run in Triton's interpreter"

    def tile(self, problem: Problem, target: Target) -> Tiling:
        return choose_tiling(problem, target)

    def takes_addresses(self, problem: Problem) -> bool:
        return True

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        from narrowgemm.kernels.triton import product

        return product.prepare(problem, self.tile(problem, target))

    def prepare_list(
        self, problems: Sequence[Problem], target: Target, device: torch.device
    ) -> ListLaunch:
        from narrowgemm.kernels.triton import product

        return product.prepare_list(problems, self.tile(largest(problems), target), device)


class BlockScaled(Portable):
    name = "triton.block_scaled"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        scale = problem.mma_scale_type
        if scale is None:
            return (
                "needs nvfp4 on both sides, or MX formats without global scales, "
                f"and they are {problem.a.name} and {problem.b.name}"
            )
        if scale not in architecture_of(target).block_scale_types:
            homes = ", ".join(names_where(lambda row: scale in row.block_scale_types))
            return (
                f"needs block-scaled instructions, which Triton reaches on "
                f"{homes}, and this is {target.arch}"
            )
        return triton_refusal(target)

    def tile(self, problem: Problem, target: Target) -> Tiling:
        """Triton emulates the instruction for fewer than 128 rows of b."""
        bits = [spec.element.bits for spec in (problem.a, problem.b) if spec.element]
        keeps_fp4 = bits == [4, 4] or architecture_of(target).mixes_fp4_with_fp8
        block_n = max(128, problem.min_block_n)
        block_m = min(max(problem.expected_m, 32), 128 * 128 // block_n)
        # A row of a stage is at most 128 bytes. One stage's room is left for scales, and for codes
        # that change their width.
        block_k = 256 if bits == [4, 4] and problem.k % 256 == 0 else 128
        stages = min(4, shared_memory(target) // ((block_m + block_n) * 128) - 1)
        dot, warps = "scaled" if keeps_fp4 else "scaled8", 8 if block_m >= 64 else 4
        return Tiling(
            block_m,
            block_n,
            block_k,
            warps,
            max(1, stages),
            dot,
            architecture_of(target).converts_fp8,
        )


def choose_tiling(problem: Problem, target: Target) -> Tiling:
    """The largest tile that the registers hold and that still gives most multiprocessors one."""
    longest_step = min(_step(problem.a), _step(problem.b))
    if not is_gpu(target):  # the interpreter pays by the step, and has no sound 16-bit product
        block_n = max(64, problem.min_block_n)
        return Tiling(64, block_n, min(128, longest_step), 4, 1, "ieee", False)
    dot = _dot_type(problem, target)
    in_fp32 = dot in ("tf32", "ieee")
    block_m = min(max(problem.expected_m, 16), 64 if in_fp32 else 128)
    block_n = 64 if in_fp32 else 128
    tiles_down = problem.matrices * ceil_div(problem.expected_m, block_m)
    while block_n > 32 and tiles_down * ceil_div(problem.n, block_n) < 0.9 * multiprocessors(
        target
    ):
        block_n //= 2
    block_n = max(block_n, problem.min_block_n)
    while 4 * block_m * block_n > shared_memory(target):  # the epilogue may pass through it whole
        block_m //= 2

    # A step along K lies within one fp32 scale, and FP8 sums are promoted after at most 128.
    promotes = dot == "fp8" or Scaling.per_k_block in (problem.a.scaling, problem.b.scaling)
    block_k = 32 if in_fp32 else 128 if promotes else 256 if block_m <= 32 else 64
    while block_k > 64 and problem.k % block_k and problem.k % 64 == 0:
        block_k //= 2
    block_k = min(block_k, longest_step)

    # Shared memory holds the stages as they are stored, and at most one of them decoded.
    decoded_bytes = (block_m + block_n) * _DOT_BYTES[dot]
    while block_k > 32 and 3 * decoded_bytes * block_k > shared_memory(target):
        block_k //= 2
    stage_bytes = (
        block_m * problem.a.data.dtype.itemsize + block_n * problem.b.data.dtype.itemsize
    ) * block_k
    room = shared_memory(target) - decoded_bytes * block_k
    stages = min(8 if dot == "fp8" and block_m <= 32 else 4, room // stage_bytes)
    stages = max(1, stages if architecture_of(target).has_async_copy else min(stages, 2))
    # Promotion keeps two sets of sums.
    warps = 8 if block_m * block_n * (2 if promotes else 1) > 128 * 128 else 4
    return Tiling(
        block_m, block_n, block_k, warps, stages, dot, architecture_of(target).converts_fp8
    )


def _dot_type(problem: Problem, target: Target) -> str:
    """The fastest multiplier that takes both operands unchanged."""
    if not architecture_of(target).multiplies_16_bits:
        return "ieee"
    operands = (problem.a, problem.b)
    native = architecture_of(target).fp8_elements
    is_fp8 = all(x.is_plain_fp8 and x.element and x.element.name in native for x in operands)
    if is_fp8 and problem.precision != Precision.exact:
        return "fp8"
    if problem.exact_dtype is not None:
        return "bf16" if problem.exact_dtype == torch.bfloat16 else "fp16"
    # TF32 has fp16's mantissa, and reaches three bits below bf16.
    fits_tf32 = all(spec.exact_dtypes and spec.least_exact_scale <= 3 for spec in operands)
    return "tf32" if architecture_of(target).multiplies_tf32 and fits_tf32 else "ieee"


def _step(spec: OperandSpec) -> int:
    return (
        block_sides(spec.format)[1] if spec.format and spec.scaling == Scaling.per_k_block else 512
    )


BLOCK_SCALED, PORTABLE = BlockScaled(), Portable()
