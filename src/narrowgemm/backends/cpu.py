"""Our C kernels. Weights stay packed, and are dequantised in registers or in the cache."""

import torch
from torch import Tensor

from narrowgemm.backends.base import Compilation, Kernel, Launch
from narrowgemm.enums import Layout
from narrowgemm.hardware.target import Target, has_compiler
from narrowgemm.kernels.cpu import compiler, product
from narrowgemm.operands.call import Call
from narrowgemm.operands.groups import spans
from narrowgemm.passes.epilogue import PendingScales, apply_epilogue
from narrowgemm.passes.parts import (
    KSpan,
    gathered_rows,
    run_in_parts,
    with_addends_by_row,
    with_row_scales,
    zero_rows_outside,
)
from narrowgemm.problem import Problem

_FEW_ROWS = 512


class Compiled(Kernel):
    def __init__(self, avx2: bool) -> None:
        self.name, self._avx2 = "cpu.avx2" if avx2 else "cpu.portable", avx2

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if target.arch != "cpu":
            return f"needs a CPU, and this is {target.arch}"
        if not has_compiler(target, "cc"):
            return "needs a C compiler: cc, gcc or clang on the PATH, or one named in CC"
        if self._avx2 and target.avx2 is False:
            return "needs a CPU with AVX2"
        return None

    def invariance_refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def takes_addresses(self, problem: Problem) -> bool:
        return product.is_linear(problem)

    def compilations(self, problem: Problem, target: Target) -> list[Compilation]:
        options = product.compiler_options(problem.b, self._avx2, problem.batch_invariant)
        return [Compilation(compiler.load, options)]

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        if product.is_linear(problem):
            return product.prepare_linear(problem, self._avx2)
        multiply = product.prepare(problem, self._avx2)
        only_rounds = problem.has_plain_epilogue and not problem.gather
        has_addends = problem.bias or problem.alpha or problem.beta

        def tokens_and_accumulator(call: Call) -> tuple[Tensor, Tensor]:
            a, out = gathered_rows(call), call.out
            assert isinstance(out, Tensor)
            tokens = (a.float() if isinstance(a, Tensor) else a.dequantize()).contiguous()
            # The kernel writes fp32. `c` may be `out` itself, which must then outlive the product.
            in_place = out.dtype == torch.float32 and not problem.gate and not problem.c
            return tokens, out if in_place else tokens.new_empty((tokens.shape[0], problem.n))

        def dense(call: Call, k_span: KSpan) -> None:
            tokens, accumulator = tokens_and_accumulator(call)
            k_range = range(problem.k) if k_span is None else range(*k_span)
            multiply(
                tokens,
                call.b,
                accumulator,
                [product.GroupRows(0, 0, accumulator.shape[0])],
                k_range,
            )
            if accumulator is not call.out or not only_rounds:
                apply_epilogue(accumulator, PendingScales(), call)

        def all_groups(call: Call) -> None:
            """With few rows, cutting the call up by group would cost more than multiplying."""
            assert call.groups is not None and isinstance(call.out, Tensor)
            bounds = list(
                zip(*(edge.tolist() for edge in spans(call.groups, problem.m)), strict=True)
            )
            groups = [
                product.GroupRows(i, start, end)
                for i, (start, end) in enumerate(bounds)
                if start < end
            ]
            tokens, accumulator = tokens_and_accumulator(call._replace(a=with_row_scales(call.a)))
            multiply(tokens, call.b, accumulator, groups, range(problem.k))
            apply_epilogue(
                accumulator, PendingScales(), with_addends_by_row(call) if has_addends else call
            )
            zero_rows_outside(call.out, bounds[0][0], bounds[-1][1])

        if problem.layout == Layout.m_grouped and problem.m <= _FEW_ROWS:
            return all_groups
        return lambda call: run_in_parts(call, dense)


KERNELS = (Compiled(avx2=True), Compiled(avx2=False))
