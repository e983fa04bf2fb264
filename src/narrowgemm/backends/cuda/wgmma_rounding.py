"""Whether precision="fp8" rounds a product's tokens on wgmma.cu: only where that is faster."""

from narrowgemm.backends.cuda import wgmma_tiles
from narrowgemm.backends.cuda.wgmma_cost import Workload, nanoseconds
from narrowgemm.enums import Layout
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda.main_loops import rounding_main_loop
from narrowgemm.problem import Problem

# With fewer rows for each matrix, a product only waits for its weights.
_LEAST_ROWS, _LEAST_GROUP_ROWS = 17, 48


def pays(problem: Problem, target: Target) -> bool:
    if rounding_main_loop(problem) is None or problem.m < _LEAST_ROWS:
        return False
    if problem.layout != Layout.dense:
        return problem.expected_m >= _LEAST_GROUP_ROWS

    def estimate(rounds_tokens: bool) -> float:
        tile = wgmma_tiles.choose_dense(problem, target, rounds_tokens)
        return nanoseconds(Workload.of(problem, target, rounds_tokens), tile)

    return estimate(rounds_tokens=True) < estimate(rounds_tokens=False)
