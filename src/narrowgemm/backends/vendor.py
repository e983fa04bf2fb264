"""torch's own products, where they are native and right: directly, or between passes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.backends.base import Kernel, Launch
from narrowgemm.formats.elements import E4M3
from narrowgemm.formats.format import element_of
from narrowgemm.hardware.target import Target, capability, is_gpu, older_than, runs_triton
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, linear_scale
from narrowgemm.passes.finish import Pending, finish, finish_fused
from narrowgemm.passes.parts import (
    Depth,
    gathered_rows,
    run_in_parts,
    with_row_scales,
    zero_outside,
)
from narrowgemm.passes.widen import outer_scale, widen, widening_refusal
from narrowgemm.problem import Problem

# The most widened weight that exists at once.
_PIECE_BYTES = 1 << 26
# Up to this many rows, passes around the vendor's product cost more than its speed saves.
_PASSES_PAY_ABOVE = 256


class Fp8(Kernel):
    """FP8 with a scale per tensor or row, promoted to fp32: never torch's fast accumulation."""

    name = "vendor.fp8"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if refusal := _fp8_refusal(problem, target):
            return refusal
        if "stepped" in (problem.a.scaling, problem.b.scaling):
            return "needs a scale per tensor or row, not per block"
        return None

    def drawback(self, problem: Problem, target: Target) -> str | None:
        return _loop_drawback(problem) or (
            None if _is_direct(problem, target) else _pass_drawback(problem)
        )

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        direct, per_row = _is_direct(problem, target), _has_row_scales(problem)

        def dense(call: Call, depth: Depth) -> None:
            a, b, out = gathered_rows(call), call.b, call.out
            assert isinstance(out, Tensor)
            if direct:
                a_scale, b_scale = [_vendor_scale(x, len(x) if per_row else 1) for x in (a, b)]
                torch._scaled_mm(
                    _fp8(a), _fp8(b).T, a_scale, b_scale.T, out_dtype=out.dtype, out=out
                )
                return
            one = torch.ones((), dtype=torch.float32, device=device)
            _finish(
                torch._scaled_mm(_fp8(a), _fp8(b).T, one, one, out_dtype=torch.float32), a, call
            )

        return lambda call: run_in_parts(call, dense)


class Fp8Blocks(Kernel):
    """FP8 with fp32 scales for each 128 of K, on Hopper."""

    name = "vendor.fp8_blocks"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if refusal := _fp8_refusal(problem, target):
            return refusal
        blocks = [spec.format.block if spec.format else None for spec in (problem.a, problem.b)]
        if blocks[0] != 128 or blocks[1] not in (128, (128, 128)):
            return "needs scales of 1x128 for a, and of 1x128 or 128x128 for b"
        if capability(target) != 90 or older_than(target.cuda, "12.9"):
            return f"needs sm_90 and CUDA 12.9, and this is {target.arch} with CUDA {target.cuda}"
        if problem.n % 128 or problem.k % 128:
            return f"needs N and K in multiples of 128, and they are {problem.n} and {problem.k}"
        return None

    def drawback(self, problem: Problem, target: Target) -> str | None:
        return _loop_drawback(problem) or _pass_drawback(problem)

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        direct = _only_rounds(problem) and not (problem.a.global_scale or problem.b.global_scale)

        def dense(call: Call, depth: Depth) -> None:
            a, b, out = gathered_rows(call), call.b, call.out
            assert (
                isinstance(a, ScaledTensor)
                and isinstance(b, ScaledTensor)
                and isinstance(out, Tensor)
            )
            rows, padded = len(a), _in_fours(a)
            in_place = direct and rows % 4 == 0
            shape, dtype = (len(padded), len(b)), out.dtype if direct else torch.float32
            sums = out if in_place else out.new_empty(shape, dtype=dtype)
            scales = (*_block_scales(padded), *_block_scales(b))
            torch.ops.aten._scaled_mm_v2.out(
                _fp8(padded), _fp8(b).T, *scales, None, dtype, out=sums
            )
            if not direct:
                _finish(sums[:rows], a, call)
            elif not in_place:
                out.copy_(sums[:rows])

        return lambda call: run_in_parts(call, dense)


class Widen(Kernel):
    """Widens both operands exactly, the weights a piece at a time, for the 16-bit BLAS."""

    name = "vendor.widen"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not is_gpu(target) or 0 < capability(target) < 80:
            return f"needs an AMD GPU or an NVIDIA one from sm_80 on, and this is {target.arch}"
        dtype = problem.common_holder
        if dtype is None:
            return f"no 16-bit type holds both {problem.a.name} and {problem.b.name} exactly"
        refusals = [
            widening_refusal(spec, dtype, problem.precision) for spec in (problem.a, problem.b)
        ]
        return refusals[0] or refusals[1]

    def drawback(self, problem: Problem, target: Target) -> str | None:
        return _loop_drawback(problem) or _pass_drawback(problem)

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        dtype = problem.common_holder
        assert dtype is not None
        step = max(256, _PIECE_BYTES // (2 * max(problem.k, 1)) // 256 * 256)

        def dense(call: Call, depth: Depth) -> None:
            a, b = gathered_rows(call), call.b
            tokens = zero_outside(widen(a, dtype), depth)
            sums = tokens.new_empty((len(tokens), problem.n), dtype=torch.float32)
            pieces = with_row_scales(b) if problem.n > step else None
            for first in range(0, problem.n, step):
                piece = widen(b if pieces is None else pieces[first : first + step], dtype)
                # fp32 sums, which also keeps cuBLAS from adding split sums in 16 bits.
                part = sums[:, first : first + step]
                torch.mm(tokens, zero_outside(piece, depth).T, out_dtype=torch.float32, out=part)
            _finish(sums, a, call, depth)

        return lambda call: run_in_parts(call, dense)


def _fp8_refusal(problem: Problem, target: Target) -> str | None:
    if capability(target) < 89:
        return f"needs an NVIDIA GPU from sm_89 on, and this is {target.arch}"
    for name, spec, rows in (("a", problem.a, problem.a_rows), ("b", problem.b, problem.n)):
        if not spec.is_bare_fp8:
            return f"needs E4M3 or E5M2 with fp32 scales or none, and {name} is {spec.name}"
        if not spec.data.has_aligned_rows(rows, problem.k):
            return f"needs rows that are contiguous and aligned to 16 bytes, unlike those of {name}"
    if E4M3 not in (problem.a.element, problem.b.element):
        return "cuBLAS does not multiply E5M2 by E5M2"
    if problem.precision == "exact":
        return "FP8 tensor cores sum in fewer bits than precision='exact' allows"
    if problem.k % 16 or problem.n % 16 or not problem.k:
        return f"needs N and K in multiples of 16, and they are {problem.n} and {problem.k}"
    return "cannot end a group inside K" if problem.layout == "depth" else None


def _loop_drawback(problem: Problem) -> str | None:
    if problem.layout != "dense" or problem.matrices > 1:
        return "would take a full product for each matrix or group"
    return None


def _pass_drawback(problem: Problem) -> str | None:
    if problem.typical_rows <= _PASSES_PAY_ABOVE:
        return f"needs extra passes, which pay only above {_PASSES_PAY_ABOVE} rows"
    return None


def _only_rounds(problem: Problem) -> bool:
    """Whether cuBLAS can write the result itself."""
    out = problem.out
    contiguous = out.data.alignment == 16 and out.data.row_stride == problem.n * (problem.m > 1)
    return problem.is_bare and not problem.gather and out.element is None and contiguous


def _has_row_scales(problem: Problem) -> bool:
    specs = (problem.a, problem.b)
    return any(
        spec.global_per_row or (spec.format and spec.format.block == "row") for spec in specs
    )


def _is_direct(problem: Problem, target: Target) -> bool:
    if not _has_row_scales(problem):
        return _only_rounds(problem)
    # The one case of row scales that every build of torch serves.
    usual = problem.a.element == problem.b.element and problem.out.data.dtype == torch.bfloat16
    return _only_rounds(problem) and usual and capability(target) == 90


def _finish(sums: Tensor, a: Operand, call: Call, depth: Depth = None) -> None:
    scales = [outer_scale(a), outer_scale(call.b)]
    if depth is not None:  # an empty group is zero even under a NaN scale
        has_terms = torch.as_tensor(depth[0] < depth[1], device=sums.device)
        scales = [None if scale is None else scale.where(has_terms, 0) for scale in scales]
    fused = call.gather is None and runs_triton(sums.device)
    (finish_fused if fused else finish)(sums, Pending(*scales), call)


def _fp8(operand: Operand) -> Tensor:
    """With a row stride that torch accepts even where there is one row."""
    if isinstance(operand, ScaledTensor):
        operand = operand.data.view(element_of(operand.format).dtype or torch.uint8)
    return (
        operand.as_strided(operand.shape, (operand.shape[1], 1)) if len(operand) == 1 else operand
    )


def _vendor_scale(operand: Operand, rows: int) -> Tensor:
    """[rows, 1], contiguous and aligned, as cuBLAS needs even of a scalar."""
    scale = outer_scale(operand)
    if scale is None:
        return torch.ones((rows, 1), dtype=torch.float32, device=operand.device)
    scale = scale.expand(rows, 1).flatten().contiguous()
    return (scale.clone() if scale.data_ptr() % 16 else scale).as_strided((rows, 1), (1, 1))


def _in_fours(a: ScaledTensor) -> ScaledTensor:
    """cuBLAS takes block scales only for a multiple of four rows."""
    if len(a) % 4 == 0:
        return a
    parts = a.data.view(torch.uint8), linear_scale(a)
    data, scale = [F.pad(part, (0, 0, 0, -len(a) % 4)) for part in parts]
    return ScaledTensor(data, scale, a.format)


def _block_scales(operand: ScaledTensor) -> tuple[list[Tensor], list[int], list[int]]:
    """The scales, their recipe and their swizzle, as `torch._scaled_mm_v2` takes them."""
    scale = linear_scale(operand).float()
    if operand.format.block == 128:
        by_column = scale.new_empty(scale.shape[::-1]).T.copy_(scale)
        return [by_column], [F.ScalingType.BlockWise1x128.value], []
    # cuBLAS reads these in rows padded to four, and is silently wrong without the padding.
    padded = F.pad(scale, (0, -scale.shape[1] % 4)).contiguous()
    return [padded.T], [F.ScalingType.BlockWise128x128.value], []


KERNELS = (Fp8(), Fp8Blocks(), Widen())
