"""When mma.cu is the faster family, and on which tile."""

from narrowgemm.enums import Layout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.target import Target, architecture_of, multiprocessors
from narrowgemm.kernels.cuda.mma import MmaTile
from narrowgemm.kernels.cuda.routes import planes_of, typical_columns
from narrowgemm.problem import Problem

# A block takes as long to start and finish as to multiply this many weights.
_OVERHEAD_WEIGHTS = 65536


def drawback(problem: Problem, target: Target) -> str | None:
    has_wgmma = architecture_of(target).has_wgmma
    if problem.layout == Layout.k_grouped:
        return None if typical_columns(problem) <= 64 else "rereads the weights for every 16 rows"
    if has_wgmma and problem.layout != Layout.dense:
        return "leaves groups to a kernel that loads across their ends"
    # FP8 leaves time to reread more tokens, and a pass over tokens delays wgmma's loaders most.
    keeps_up = _has_fp8_weights(problem) or problem.a.element is not None
    most = (64 if not has_wgmma else 16 if keeps_up else 8) // planes_of(problem)
    return f"is for up to {most} rows" if problem.expected_m > most else None


def choose(problem: Problem, target: Target) -> MmaTile:
    """The tile whose last wave of blocks is the fullest."""
    typical = typical_columns(problem)
    columns = 8 if typical <= 8 else 16
    channels = max(32, problem.min_block_n)
    # Sixteen warps on a multiprocessor leave a thread 128 registers, and twice as many 64.
    is_light = columns == 8 or (_has_fp8_weights(problem) and problem.layout == Layout.dense)
    crowd = 16 if channels == 32 and is_light and problem.layout != Layout.k_grouped else 8
    shapes = [(channels, warps, crowd // warps) for warps in (4, 8, 16) if warps <= crowd]
    may_be_thin = problem.layout == Layout.dense and problem.min_block_n == 16 and not problem.gate
    if columns == 8 and may_be_thin and (typical <= 4 or problem.n <= 16 * multiprocessors(target)):
        shapes = [(16, 16, 2), (16, 8, 4), shapes[0]]

    def cost(shape: tuple[int, int, int]) -> int:
        channels, _, resident = shape
        blocks = problem.matrices * ceil_div(typical, columns) * ceil_div(problem.n, channels)
        waves = ceil_div(blocks, resident * multiprocessors(target))
        return waves * (resident * channels * problem.k + _OVERHEAD_WEIGHTS)

    return MmaTile(
        columns, *min(shapes, key=cost), overlaps=architecture_of(target).has_dependent_launch
    )


def _has_fp8_weights(problem: Problem) -> bool:
    return problem.b.element is not None and problem.b.element.bits == 8
