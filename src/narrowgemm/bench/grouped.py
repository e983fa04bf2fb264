"""Grouped products."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.bench.checks import check_product
from narrowgemm.bench.contest import Contest
from narrowgemm.bench.rows import ProductRow
from narrowgemm.bench.setup import BenchJob, Setup
from narrowgemm.bench.timing import rotation
from narrowgemm.formats.format import Format
from narrowgemm.hardware.features import offer_for, supports
from narrowgemm.hardware.target import Target
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.products import explain, grouped_gemm
from narrowgemm.ops.quantization import quantize
from narrowgemm.passes.relative_error import RelativeError

Stack = tuple[int, int, int]  # experts, N, K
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


def quantized_stack(plain: Tensor, format: Format, error: RelativeError) -> ScaledTensor:
    packed = quantize(plain, format)
    for expert in range(len(plain)):
        error.add_quantized(packed[expert], plain[expert])
    return packed


def _measure(
    setup: Setup, stack: Stack, format: Format, cells: Sequence[tuple[RoutingPattern, int]]
) -> Iterator[ProductRow]:
    experts, n, k = stack
    quantization_error, plain = RelativeError(), rotation([setup.randn(*stack)])
    packed = rotation([quantized_stack(plain[0], format, quantization_error)])
    contest = Contest(setup, packed)
    for routing, rows in cells:
        sizes, x = _sizes(routing, rows, experts), setup.randn(rows, k)
        spans, sizes_on_device = _spans(sizes.tolist()), sizes.to(setup.device)
        a, groups = setup.tokens_from(x), Groups.from_sizes(sizes_on_device)
        multiply: Callable[..., Tensor] = functools.partial(
            grouped_gemm, a, groups=groups, **setup.options
        )
        kernel = explain(a, packed[0], groups, **setup.options).kernel
        error, result = RelativeError(), multiply(packed[0])
        truths = [
            check_product(error, result[span], a[span], packed[0][expert], kernel, setup.precision)
            for expert, span in spans
        ]

        plain_multiply = plain_grouped(setup, sizes)
        ours = [functools.partial(multiply, weights) for weights in packed]
        theirs = [functools.partial(plain_multiply, x, weights) for weights in plain]
        times = contest.run(ours, theirs, a, torch.cat(truths), sizes_on_device)
        moved = packed[0].nbytes * len(spans) / experts + result.nbytes
        yield ProductRow(
            name=str(routing),
            format=str(format),
            activations=setup.activations_name,
            experts=experts,
            m=rows,
            n=n,
            k=k,
            kernel=kernel,
            bits_per_weight=8 * packed[0].nbytes / plain[0].numel(),
            quantization_error=quantization_error.value,
            product_error=error.value,
            microseconds=times.ours,
            plain_microseconds=times.plain,
            limit_microseconds=setup.limit(a, packed[0], moved, 2 * rows * n * k),
            peers=times.peers,
        )


def _sizes(routing: RoutingPattern, rows: int, experts: int) -> Tensor:
    """The same for every format and in every run."""
    chosen = torch.randint(experts, (rows,), generator=torch.Generator().manual_seed(rows))
    if routing is RoutingPattern.skewed:
        chosen[: rows // 2] = 0
    return chosen.bincount(minlength=experts)


def _spans(sizes: list[int]) -> list[tuple[int, slice]]:
    ends = itertools.accumulate(sizes)
    return [
        (i, slice(end - size, end))
        for i, (size, end) in enumerate(zip(sizes, ends, strict=True))
        if size
    ]


def plain_grouped(setup: Setup, sizes: Tensor) -> PlainGrouped:
    """torch's fused product where it has one; elsewhere a loop, told the sizes for free."""
    feature, target = "torch.grouped_mm.bf16", Target.of(setup.device)
    offer = offer_for(feature, target)
    if setup.dtype == torch.bfloat16 and supports(feature, target) and offer and not offer.loops:
        ends = sizes.cumsum(0).to(setup.device, torch.int32)
        return lambda x, weights: F.grouped_mm(x, weights.mT, offs=ends)
    spans = _spans(sizes.tolist())
    return lambda x, weights: torch.cat(
        [F.linear(x[span], weights[expert]) for expert, span in spans]
    )
