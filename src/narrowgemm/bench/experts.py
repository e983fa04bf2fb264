"""Whole `moe` layers of real models at drawn token counts, and their products beside the peers."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from narrowgemm.bench import expert_set
from narrowgemm.bench.compiling import compile_ahead
from narrowgemm.bench.contest import Contest
from narrowgemm.bench.expert_set import DrawnExperts, ExpertShape
from narrowgemm.bench.grouped import product_row
from narrowgemm.bench.layers import drawn_routings, layer_options, layer_row, stack_shapes
from narrowgemm.bench.rows import ProductRow
from narrowgemm.bench.setup import BenchJob, Setup
from narrowgemm.bench.stacks import TimedStack
from narrowgemm.formats.format import Format
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.experts import moe
from narrowgemm.ops.products import grouped_gemm
from narrowgemm.ops.quantization import quantize
from narrowgemm.ops.warming import Rehearsal

# A row's name ends in one of these.
LAYER, PRODUCTS = "layer", ("gate-up", "down")
_QUICK_LAYERS = 1
_CPU_MOST_EXPERTS, _CPU_MOST_INNER, _CPU_MOST_TOKENS = 16, 512, 146
# A timed loop has calls until it has read this many bytes of weights, within these counts.
_LOOP_BYTES, _LEAST_CALLS, _MOST_CALLS = 1e9, 2, 16


def drawn_layers(setup: Setup, quick: bool, seed: int) -> list[DrawnExperts]:
    """A CPU gets a part of each layer, and its smaller token counts."""
    layers = expert_set.draw(seed)[: _QUICK_LAYERS if quick else None]
    if setup.device.type != "cpu":
        return layers
    return [
        DrawnExperts(
            shape._replace(
                name=f"part of {shape.name}",
                experts=min(shape.experts, _CPU_MOST_EXPERTS),
                inner=min(shape.inner, _CPU_MOST_INNER),
            ),
            [count for count in tokens if count <= _CPU_MOST_TOKENS],
        )
        for shape, tokens in layers
    ]


def jobs(setup: Setup, layers: Sequence[DrawnExperts]) -> list[BenchJob]:
    """The first job measures nothing: it compiles every other job's kernels at once."""
    rows_per_count = 1 + len(PRODUCTS) * bool(setup.peers)
    return [
        BenchJob("compiling", 0, functools.partial(_compile, setup, layers)),
        *(
            BenchJob(
                f"{format} {layer.shape.name}",
                len(layer.tokens) * rows_per_count,
                functools.partial(_measure, setup, layer, format),
            )
            for layer in layers
            for format in setup.formats
        ),
    ]


def _measure(setup: Setup, layer: DrawnExperts, format: Format) -> Iterator[ProductRow]:
    shape = layer.shape
    stacks = [TimedStack(setup, each, format) for each in stack_shapes(shape)]
    for tokens in layer.tokens:
        routings = drawn_routings(setup, shape, tokens, _calls(stacks, tokens * shape.top_k))
        yield layer_row(setup, f"{shape.name} {LAYER}", stacks, routings)
    for part, stack in zip(PRODUCTS, stacks if setup.peers else (), strict=False):
        contest = Contest(setup, stack.packed)
        for tokens in layer.tokens:
            routings = drawn_routings(setup, shape, tokens, _calls([stack], tokens * shape.top_k))
            sizes = [ids.flatten().bincount(minlength=shape.experts) for ids, _ in routings]
            yield product_row(setup, f"{shape.name} {part}", stack, contest, sizes, thorough=False)


def _calls(stacks: Sequence[TimedStack], rows: int) -> int:
    live_bytes = sum(stack.live_bytes(min(rows, stack.shape[0])) for stack in stacks)
    return min(_MOST_CALLS, max(_LEAST_CALLS, math.ceil(_LOOP_BYTES / live_bytes)))


def _compile(setup: Setup, layers: Sequence[DrawnExperts]) -> Iterator[ProductRow]:
    rehearsals, products = [], []
    for shape, tokens in layers:
        counts, rows = sorted(set(tokens)), sorted({count * shape.top_k for count in tokens})
        for format in setup.formats:
            both = [quantize(setup.randn(*each), format) for each in stack_shapes(shape)]
            run_layer = functools.partial(_rehearse_layer, setup, shape)
            rehearsals.append(Rehearsal(run_layer, both, both[0].device, counts))
            for weights in both if setup.peers else ():
                run_product = functools.partial(_rehearse_product, setup)
                rehearsals.append(Rehearsal(run_product, weights, weights.device, rows))
                products.append((weights, rows))
    compile_ahead(setup, rehearsals, products)
    yield from ()


def _rehearse_layer(
    setup: Setup, shape: ExpertShape, m: int, device: torch.device, both: Sequence[ScaledTensor]
) -> Tensor:
    x = torch.zeros(m, shape.hidden, dtype=setup.dtype, device=device)
    ids = torch.zeros(m, shape.top_k, dtype=torch.int64, device=device)
    return moe(x, both[0], both[1], ids, ids.to(setup.dtype), **layer_options(setup))


def _rehearse_product(setup: Setup, m: int, device: torch.device, weights: ScaledTensor) -> object:
    x = torch.zeros(m, weights.shape[-1], dtype=setup.dtype, device=device)
    groups = Groups.from_sizes(torch.zeros(len(weights), dtype=torch.int64, device=device))
    return grouped_gemm(setup.tokens_from(x), weights, groups, **setup.options)
