"""The Triton product: for any operands on any GPU, and on block-scaled instructions."""

from collections.abc import Sequence

import torch

from narrowgemm.backends.base import Kernel, Launch, ListLaunch, largest
from narrowgemm.enums import Layout, Precision, Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import block_sides
from narrowgemm.hardware.architectures import names_where
from narrowgemm.hardware.target import (
    Target,
    architecture_of,
    block_scale_types,
    is_gpu,
    multiprocessors,
    shared_memory,
    triton_refusal,
)
from narrowgemm.kernels.tiling import Dot, Tiling
from narrowgemm.problem import OperandSpec, Problem

_DOT_BYTES = {Dot.fp8: 1, Dot.bf16: 2, Dot.fp16: 2, Dot.tf32: 4, Dot.fma: 4}
# Triton picks instructions, and an order along K, by the tile. So a batch-invariant product has one
# tile for any M: the one for this many rows.
_INVARIANT_ROWS = 64


class Portable(Kernel):
    name = "triton.portable"
    max_block_n = 256
    compiles_at_launch = True

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return triton_refusal(target)

    def invariance_refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def drawback(self, problem: Problem, target: Target) -> str | None:
        return None if is_gpu(target) else "would run in Triton's interpreter"

    def tile(self, problem: Problem, target: Target) -> Tiling:
        return choose_tiling(_as_tiled(problem), target)

    def takes_addresses(self, problem: Problem) -> bool:
        return True

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        from narrowgemm.kernels.triton import launch

        return launch.prepare(problem, self.tile(problem, target))

    def prepare_list(
        self, problems: Sequence[Problem], target: Target, device: torch.device
    ) -> ListLaunch:
        from narrowgemm.kernels.triton import launch

        return launch.prepare_list(problems, self.tile(largest(problems), target), device)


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
        if scale not in block_scale_types(target):
            least = architecture_of(target).least_torch_for_block_scales
            return (
                f"needs the Triton of torch {least} or later for block-scaled instructions on "
                f"{target.arch}, and this is {target.torch}"
            )
        return triton_refusal(target)

    def tile(self, problem: Problem, target: Target) -> Tiling:
        """BLOCK_N is at least 128: below that, Triton would emulate the instruction."""
        bits = [spec.element.bits for spec in (problem.a, problem.b) if spec.element]
        keeps_fp4 = bits == [4, 4] or architecture_of(target).mixes_fp4_with_fp8
        block_n = max(128, problem.min_block_n)
        block_m = min(max(_as_tiled(problem).expected_m, 32), 128 * 128 // block_n)
        # Either way, a row of a pipeline stage is at most 128 bytes. One stage's worth of shared
        # memory is kept free, for the scales and for codes that are converted to E4M3.
        block_k = 256 if bits == [4, 4] and problem.k % 256 == 0 else 128
        stages = min(4, shared_memory(target) // ((block_m + block_n) * 128) - 1)
        return Tiling(
            block_m=block_m,
            block_n=block_n,
            block_k=block_k,
            warps=8 if block_m >= 64 else 4,
            stages=max(1, stages),
            dot=Dot.block_scaled if keeps_fp4 else Dot.block_scaled_fp8,
            native_fp8=architecture_of(target).converts_fp8,
        )


def _as_tiled(problem: Problem) -> Problem:
    """The problem that the tile is chosen for."""
    if not problem.batch_invariant:
        return problem
    matrices = 1 if problem.layout == Layout.dense else problem.matrices  # it may count the batch
    return problem._replace(layout=Layout.dense, matrices=matrices, m=_INVARIANT_ROWS)


def choose_tiling(problem: Problem, target: Target) -> Tiling:
    """The largest tile that the registers hold and that still gives most SMs a tile."""
    max_block_k = min(_max_block_k(problem.a), _max_block_k(problem.b))
    if not is_gpu(target):
        # The interpreter's time goes by the number of tiles, and its 16-bit `tl.dot` is wrong. It
        # calls NumPy's BLAS, which beyond 16 columns sums some of them in another order.
        return Tiling(
            block_m=16 if problem.batch_invariant else 64,
            block_n=max(64, problem.min_block_n),
            block_k=min(128, max_block_k),
            warps=4,
            stages=1,
            dot=Dot.fma,
            native_fp8=False,
        )
    dot = _dot_type(problem, target)
    in_fp32 = dot in (Dot.tf32, Dot.fma)
    block_m = min(max(problem.expected_m, 16), 64 if in_fp32 else 128)
    block_n = 64 if in_fp32 else 128
    m_tiles = problem.matrices * ceil_div(problem.expected_m, block_m)
    enough_tiles = 0.9 * multiprocessors(target)
    while block_n > 32 and m_tiles * ceil_div(problem.n, block_n) < enough_tiles:
        block_n //= 2
    block_n = max(block_n, problem.min_block_n)
    # The epilogue may move the whole fp32 accumulator through shared memory.
    while 4 * block_m * block_n > shared_memory(target):
        block_m //= 2

    # A K block must lie under one fp32 scale, and FP8 is promoted to fp32 at least every 128 of K.
    promotes = dot == Dot.fp8 or Scaling.per_k_block in (problem.a.scaling, problem.b.scaling)
    block_k = 32 if in_fp32 else 128 if promotes else 256 if block_m <= 32 else 64
    while block_k > 64 and problem.k % block_k and problem.k % 64 == 0:
        block_k //= 2
    block_k = min(block_k, max_block_k)

    # Shared memory holds the pipeline stages as they are stored, and at most one dequantised.
    dequantized_bytes = (block_m + block_n) * _DOT_BYTES[dot]
    while block_k > 32 and 3 * dequantized_bytes * block_k > shared_memory(target):
        block_k //= 2
    stage_bytes = (
        block_m * problem.a.data.dtype.itemsize + block_n * problem.b.data.dtype.itemsize
    ) * block_k
    room = shared_memory(target) - dequantized_bytes * block_k
    stages = min(8 if dot == Dot.fp8 and block_m <= 32 else 4, room // stage_bytes)
    stages = max(1, stages if architecture_of(target).has_async_copy else min(stages, 2))
    # Promotion needs registers for two accumulators.
    warps = 8 if block_m * block_n * (2 if promotes else 1) > 128 * 128 else 4
    return Tiling(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        warps=warps,
        stages=stages,
        dot=dot,
        native_fp8=architecture_of(target).converts_fp8,
    )


def _dot_type(problem: Problem, target: Target) -> Dot:
    """The fastest instructions that take both operands without rounding them."""
    if not architecture_of(target).multiplies_16_bits:
        return Dot.fma
    operands = (problem.a, problem.b)
    native = architecture_of(target).fp8_elements
    is_fp8 = all(x.is_plain_fp8 and x.element and x.element.name in native for x in operands)
    if is_fp8 and problem.precision != Precision.exact:
        return Dot.fp8
    if problem.exact_dtype is not None:
        return Dot.bf16 if problem.exact_dtype == torch.bfloat16 else Dot.fp16
    # TF32 has fp16's mantissa and bf16's exponent, so its subnormals reach three bits lower.
    fits_tf32 = all(spec.exact_dtypes and spec.least_exact_scale <= 3 for spec in operands)
    return Dot.tf32 if architecture_of(target).multiplies_tf32 and fits_tf32 else Dot.fma


def _max_block_k(spec: OperandSpec) -> int:
    if spec.format and spec.scaling == Scaling.per_k_block:
        return block_sides(spec.format)[1]
    return 512


BLOCK_SCALED, PORTABLE = BlockScaled(), Portable()
