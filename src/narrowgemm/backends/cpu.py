"""Our C kernels. Weights stay packed, and are decoded in registers or a cache-sized panel."""

import torch
from torch import Tensor

from narrowgemm.backends.base import Kernel, Launch
from narrowgemm.hardware.target import Target, has_compiler
from narrowgemm.kernels.cpu import product
from narrowgemm.operands.call import Call, c_of
from narrowgemm.passes.finish import Pending, finish
from narrowgemm.passes.parts import Depth, gathered_rows, run_in_parts
from narrowgemm.problem import Problem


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

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        multiply = product.prepare(problem.b, self._avx2)

        def dense(call: Call, depth: Depth) -> None:
            a, out = gathered_rows(call), call.out
            assert isinstance(out, Tensor)
            tokens = (a.float() if isinstance(a, Tensor) else a.dequantize()).contiguous()
            in_place = out.dtype == torch.float32 and not problem.gate and c_of(call) is None
            sums = out if in_place else tokens.new_empty((len(tokens), problem.n))
            begin, end = depth or (0, problem.k)
            multiply(tokens, call.b, int(begin), int(end), sums)
            finish(sums, Pending(), call)

        return lambda call: run_in_parts(call, dense)


KERNELS = (Compiled(avx2=True), Compiled(avx2=False))
