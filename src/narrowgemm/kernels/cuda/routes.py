"""How operands reach the tensor cores, and what the kernels then read as tokens."""

from enum import StrEnum

import torch

from narrowgemm.enums import Layout, Precision, Scaling
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, block_sides
from narrowgemm.problem import ALIGNMENT, OperandSpec, Problem, View

# The length of K over which FP8 tensor cores may add up by themselves.
PROMOTED_K = 128


class Route(StrEnum):
    decoded = "decoded"  # both operands become 16-bit floats, exactly
    rebased = "rebased"  # MX operands become E4M3, under fewer exponents
    stored = "stored"  # FP8 is multiplied as it is


def fp8_route(problem: Problem) -> Route | None:
    """The way onto FP8 tensor cores, if the formats and the precision leave one."""
    a, b = problem.a, problem.b
    if problem.precision == Precision.exact:
        return None
    if is_stored_fp8(a) and is_stored_fp8(b):
        # An instruction's channels must share one scale.
        uniform = b.scaling != Scaling.per_k_block or (
            b.format is not None and block_sides(b.format)[0] >= PROMOTED_K
        )
        return Route.stored if uniform else None
    is_mx = problem.mma_scale_type == "e8m0" and b.format in (MXFP4, NAMED_FORMATS["mxfp8"])
    fits = problem.min_block_n <= 128  # more warpgroups leave no registers for partial sums
    return Route.rebased if problem.precision == Precision.fast and is_mx and fits else None


def hopper_route(problem: Problem) -> Route:
    return fp8_route(problem) or Route.decoded


def is_stored_fp8(spec: OperandSpec) -> bool:
    is_ocp = spec.is_plain_fp8 and spec.element is not None and spec.element.specials != "fnuz"
    return is_ocp and (spec.format is None or block_sides(spec.format)[1] in (0, PROMOTED_K))


def boosts(problem: Problem, route: Route) -> tuple[int, int]:
    """By how many binades tokens and weights come too large, so that nothing underflows."""
    if route is Route.stored:
        return 0, 48  # what lies between a result of 2^-149 and the product of its two scales
    if route is Route.rebased:
        return 0, 6 if problem.b.format == MXFP4 else 0
    return problem.a.least_exact_scale, problem.b.least_exact_scale


def planes_of(problem: Problem) -> int:
    """fp16 tokens meet E8M0 scales as two rows of bf16 each: see split_fp16.cu."""
    is_mx = problem.b.format is not None and problem.b.format.scale == "e8m0"
    return 2 if is_mx and problem.a.data.dtype == torch.float16 else 1


def typical_columns(problem: Problem) -> int:
    return problem.expected_m * planes_of(problem)


def reads_a_itself(problem: Problem, route: Route) -> bool:
    """Whether the tokens need no pass."""
    data = problem.a.data
    near = data.row_stride < 2**31  # a gather multiplies by it in 32 bits
    as_stored = route is Route.stored or (problem.a.element is None and planes_of(problem) == 1)
    return as_stored and data.has_aligned_rows(problem.a_rows, problem.k) and near


def token_matrices(problem: Problem) -> int:
    """Of `a`, which all groups may share."""
    return problem.matrices if problem.layout in (Layout.dense, Layout.masked) else 1


def token_rows(problem: Problem) -> int:
    return problem.a_rows * planes_of(problem)


def token_depth(problem: Problem, route: Route) -> int:
    return ceil_div(problem.k, PROMOTED_K) * PROMOTED_K if route is Route.rebased else problem.k


def token_view(problem: Problem, route: Route) -> View:
    if reads_a_itself(problem, route):
        return problem.a.data
    dtype = problem.a.data.dtype
    if route is not Route.decoded:
        dtype = torch.uint8
    elif problem.a.element or planes_of(problem) == 2:
        dtype = torch.bfloat16
    depth, rows = token_depth(problem, route), token_rows(problem)
    return View(dtype, rows * depth * (token_matrices(problem) > 1), depth, 1, ALIGNMENT)
