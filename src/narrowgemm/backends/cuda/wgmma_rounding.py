"""Whether precision="fp8" rounds a product's tokens on wgmma.cu: only where that is faster."""

from narrowgemm.backends.cuda import wgmma_tiles
from narrowgemm.backends.cuda.wgmma_cost import Workload, nanoseconds
from narrowgemm.enums import Layout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda.main_loops import rounding_main_loop
from narrowgemm.problem import Problem

# With fewer rows for each matrix, a product only waits for its weights.
_LEAST_ROWS = 17
# Rounding costs accuracy, so it must beat the estimates' own error.
_LEAST_GAIN = 1.03


def pays(problem: Problem, target: Target) -> bool:
    """Groups are judged as a batch of dense products, each with an even share of the rows."""
    if rounding_main_loop(problem) is None:
        return False
    is_ragged = problem.layout == Layout.m_grouped
    rows = ceil_div(problem.m, max(problem.matrices, 1)) if is_ragged else problem.m
    if rows < _LEAST_ROWS:
        return False

    def estimate(rounds_tokens: bool) -> float:
        work = Workload.of(problem, target, rounds_tokens)
        if problem.layout != Layout.dense:
            work = work._replace(m=ceil_div(rows, 16) * 16, can_prepermute=False)
        return nanoseconds(work, wgmma_tiles.fastest(work))

    return estimate(rounds_tokens=True) * _LEAST_GAIN < estimate(rounds_tokens=False)
