"""Grouped products."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.bench.checks import (
    E4M3_ROUNDING,
    check_product,
    check_rows,
    grouped_truth,
    spans_of,
)
from narrowgemm.bench.contest import Contest
from narrowgemm.bench.rows import ProductRow
from narrowgemm.bench.setup import BenchJob, Setup
from narrowgemm.bench.stacks import StackShape, TimedStack
from narrowgemm.bench.timing import in_turn
from narrowgemm.formats.format import Format
from narrowgemm.hardware.features import offer_for, supports
from narrowgemm.hardware.target import Target
from narrowgemm.operands.groups import Groups
from narrowgemm.ops.products import explain, grouped_gemm
from narrowgemm.passes.relative_error import RelativeError

PlainGrouped = Callable[[Tensor, Tensor], Tensor]

_STACKS = {"cuda": [(128, 1536, 2048), (32, 4096, 7168)], "cpu": [(32, 1024, 1024)]}
_ROWS = {"cuda": [64, 1024, 32768], "cpu": [8, 512]}


class RoutingPattern(StrEnum):
    uniform = "uniform"
    skewed = "skewed"  # one expert takes half the rows


def jobs(
    setup: Setup, quick: bool, rows: Sequence[int], routings: Sequence[RoutingPattern]
) -> list[BenchJob]:
    cells = list(itertools.product(routings, rows or _ROWS[setup.device.type]))
    return [
        BenchJob(
            f"{format} {stack[0]} experts",
            len(cells),
            functools.partial(_measure, setup, stack, format, cells),
        )
        for stack in _STACKS[setup.device.type][: 1 if quick else None]
        for format in setup.formats
    ]


def _measure(
    setup: Setup, shape: StackShape, format: Format, cells: Sequence[tuple[RoutingPattern, int]]
) -> Iterator[ProductRow]:
    stack = TimedStack(setup, shape, format)
    contest = Contest(setup, stack.packed)
    for routing, rows in cells:
        sizes = _sizes(routing, rows, shape[0]).to(setup.device)
        yield product_row(setup, str(routing), stack, contest, [sizes], thorough=True)


def product_row(
    setup: Setup,
    name: str,
    stack: TimedStack,
    contest: Contest,
    sizes: Sequence[Tensor],
    thorough: bool,
) -> ProductRow:
    """Calls rotate through `sizes`, each of which shares equally many rows out among the experts.

    Every row is checked norm-wise. The bound on each element takes far longer to work out, so
    unless `thorough`, only the first group is held to it.
    """
    (experts, n, k), weights, rows = stack.shape, stack.packed[0], int(sizes[0].sum())
    x, groups = setup.randn(rows, k), [Groups.from_sizes(each) for each in sizes]
    a = setup.tokens_from(x)
    multiply: Callable[..., Tensor] = functools.partial(grouped_gemm, a, **setup.options)
    kernel = explain(a, weights, groups[0], **setup.options).kernel
    result, truth = multiply(weights, groups[0]), grouped_truth(a, stack.values, sizes[0])
    for expert, span in spans_of(sizes[0])[: None if thorough else 1]:
        check_product(
            RelativeError(), result[span], a[span], weights[expert], kernel, setup.precision
        )
    allowed = 2e-5 + torch.finfo(setup.dtype).eps
    allowed += E4M3_ROUNDING * setup.may_use_fp8_cores(a, weights)
    error = check_rows(result, truth, allowed, f"a {stack.format} product on {kernel}")

    ours = [[functools.partial(multiply, b, each) for b in stack.packed] for each in groups]
    plain_multiplies = [plain_grouped(setup, each) for each in sizes]
    theirs = [[functools.partial(each, x, b) for b in stack.plain] for each in plain_multiplies]
    times = contest.run(in_turn(ours), in_turn(theirs), a, truth, sizes)
    moved = stack.live_bytes(live_experts(sizes)) + result.nbytes
    return ProductRow(
        name=name,
        format=str(stack.format),
        activations=setup.activations_name,
        experts=experts,
        m=rows,
        n=n,
        k=k,
        kernel=kernel,
        bits_per_weight=8 * weights.nbytes / (experts * n * k),
        quantization_error=stack.quantization_error.value,
        product_error=error,
        microseconds=times.ours,
        plain_microseconds=times.plain,
        limit_microseconds=setup.limit(a, weights, moved, 2 * rows * n * k),
        peers=times.peers,
    )


def live_experts(sizes: Sequence[Tensor]) -> float:
    """How many have rows, on average."""
    return int(torch.stack(list(sizes)).count_nonzero()) / len(sizes)


def _sizes(routing: RoutingPattern, rows: int, experts: int) -> Tensor:
    """The same for every format and in every run."""
    chosen = torch.randint(experts, (rows,), generator=torch.Generator().manual_seed(rows))
    if routing is RoutingPattern.skewed:
        chosen[: rows // 2] = 0
    return chosen.bincount(minlength=experts)


def plain_grouped(setup: Setup, sizes: Tensor) -> PlainGrouped:
    """torch's fused product where it has one; elsewhere a loop, told the sizes for free."""
    feature, target = "torch.grouped_mm.bf16", Target.of(setup.device)
    offer = offer_for(feature, target)
    if setup.dtype == torch.bfloat16 and supports(feature, target) and offer and not offer.loops:
        ends = sizes.cumsum(0).to(setup.device, torch.int32)
        return lambda x, weights: F.grouped_mm(x, weights.mT, offs=ends)
    spans = spans_of(sizes)
    return lambda x, weights: torch.cat(
        [F.linear(x[span], weights[expert]) for expert, span in spans]
    )
