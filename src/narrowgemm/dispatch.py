"""Chooses a kernel for a call, from data alone, before anything is launched."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from narrowgemm.backends import cpu, cuda, eager, triton, vendor
from narrowgemm.backends.base import Kernel, largest
from narrowgemm.errors import UnsupportedError, require_one_of
from narrowgemm.hardware.target import Target
from narrowgemm.problem import Problem

# Fastest first, wherever several can serve a problem and none has a drawback.
KERNELS: tuple[Kernel, ...] = (
    vendor.FP8,
    vendor.REBASED,
    *cuda.KERNELS,
    vendor.FP8_BLOCKS,
    vendor.BLOCK_SCALED,
    triton.BLOCK_SCALED,
    cuda.MULTISTAGE,
    vendor.WIDEN,
    triton.PORTABLE,
    *cpu.KERNELS,
    *eager.KERNELS,
)
_LAST_RESORT = KERNELS[-1]
BACKEND_NAMES = (
    *dict.fromkeys(kernel.backend for kernel in KERNELS),
    *(kernel.name for kernel in KERNELS),
)


@dataclass(frozen=True)
class Plan:
    """Which kernel serves a call, and why each of the others does not.

    Attributes:
        backend: cuda, triton, vendor, cpu or eager.
        kernel: the kernel's name, which `backend=` takes too.
        rejected: every other kernel's name, with the reason.
        details: its tiles and any further pass, for people to read.

    Example:
        >>> x = torch.empty(1, 4096, dtype=torch.bfloat16, device="meta")
        >>> w = ng.quantize(torch.empty(4096, 4096, device="meta"), "nvfp4")
        >>> plan = ng.explain(x, w, target=ng.Target("sm_80"))
        >>> plan.kernel, plan.rejected["cpu.avx2"]
        ('cuda.mma', 'needs a CPU, and this is sm_80')
    """

    backend: str
    kernel: str
    rejected: Mapping[str, str]
    details: str = ""

    def __str__(self) -> str:
        width = max(map(len, self.rejected), default=0)
        lines = [f"{self.kernel}  {self.details}".rstrip()]
        lines += [f"  not {name:<{width}}  {reason}" for name, reason in self.rejected.items()]
        return "\n".join(lines)


class Forms(NamedTuple):
    """The two problems that one call can become.

    `plain` writes an unquantised result, which a pass then quantises if the call has an
    `out_format`. `fused` quantises in the epilogue, which only a kernel with wide enough tiles can.
    """

    plain: Problem
    fused: Problem | None = None

    @property
    def asked(self) -> Problem:
        return self.fused or self.plain

    def for_kernel(self, kernel: Kernel) -> Problem:
        if self.fused is None:
            return self.plain
        return self.fused if self.fused.min_block_n <= kernel.max_block_n else self.plain


class Decision(NamedTuple):
    kernel: Kernel
    rejected: dict[str, str]


def _refusal(kernel: Kernel, problem: Problem, target: Target) -> str | None:
    refusal = kernel.refusal(problem, target)
    if refusal is None and problem.batch_invariant:
        return kernel.invariance_refusal(problem, target)
    return refusal


def _least_estimate(
    first: Kernel, able: Sequence[Kernel], forms: Sequence[Forms], target: Target
) -> Kernel:
    """If `first` estimates its time, the fastest of all the kernels that do."""

    def estimate(kernel: Kernel) -> float:
        times = [kernel.nanoseconds(each.asked, target) for each in forms]
        return sum(math.inf if time is None else time for time in times)

    return first if estimate(first) == math.inf else min(able, key=estimate)


def choose(forms: Sequence[Forms], target: Target, backend: str | None) -> Decision:
    """One kernel for all of `forms`: a single problem, or those of a list.

    A refusal rules a kernel out. A drawback only puts it behind the kernels that have none.
    """
    if backend is not None:
        require_one_of("backend", backend, BACKEND_NAMES)
    asked = [kernel for kernel in KERNELS if backend in (None, kernel.backend, kernel.name)]
    refusals, drawbacks = {}, {}
    for kernel in KERNELS:
        problems = [each.for_kernel(kernel) for each in forms]
        if refusal := next(
            filter(None, (_refusal(kernel, each, target) for each in problems)), None
        ):
            refusals[kernel.name] = refusal
        elif forms and (
            drawback := kernel.drawback(largest([each.asked for each in forms]), target)
        ):
            drawbacks[kernel.name] = drawback

    able = [kernel for kernel in asked if kernel.name not in refusals]
    if not able:
        reasons = "; ".join(f"{kernel.name} {refusals[kernel.name]}" for kernel in asked)
        raise UnsupportedError(f"backend={backend!r} cannot serve this call: {reasons}")
    # eager.tiles, the last resort, is slower even than a kernel with a drawback.
    chosen = min(able, key=lambda kernel: (kernel is _LAST_RESORT, kernel.name in drawbacks))
    if forms:
        chosen = _least_estimate(chosen, able, forms, target)

    def reason(kernel: Kernel) -> str:
        if kernel.name in refusals:
            return refusals[kernel.name]
        if kernel not in asked:
            return f"could serve, but backend={backend!r} was asked for"
        return drawbacks.get(
            kernel.name, f"could serve, but {chosen.name} is expected to be faster"
        )

    return Decision(
        chosen, {kernel.name: reason(kernel) for kernel in KERNELS if kernel is not chosen}
    )
