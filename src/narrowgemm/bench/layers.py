"""Whole mixture-of-experts layers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm import reference
from narrowgemm.bench import timing
from narrowgemm.bench.checks import E4M3_ROUNDING, check_rows, grouped_truth
from narrowgemm.bench.expert_set import ExpertShape
from narrowgemm.bench.grouped import live_experts, plain_grouped
from narrowgemm.bench.rows import ProductRow
from narrowgemm.bench.setup import BenchJob, Setup
from narrowgemm.bench.stacks import StackShape, TimedStack
from narrowgemm.formats.format import Format, element_of
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.ops.experts import moe
from narrowgemm.ops.products import explain

_LAYERS = {
    "cuda": [
        ExpertShape("Qwen3 30B", experts=128, hidden=2048, inner=768, top_k=8),
        ExpertShape("gpt-oss 20B", experts=32, hidden=2880, inner=2880, top_k=4),
    ],
    "cpu": [ExpertShape("", experts=32, hidden=1024, inner=512, top_k=8)],
}
_TOKENS = {"cuda": [1, 64, 4096], "cpu": [1, 64]}
_ROUTINGS = 16


class Choices(NamedTuple):
    """What a router gives: for each token, its experts and the weights of their results."""

    ids: Tensor
    gains: Tensor


def jobs(setup: Setup, quick: bool, tokens: Sequence[int]) -> list[BenchJob]:
    tokens = tokens or _TOKENS[setup.device.type]
    return [
        BenchJob(
            f"{format} layer",
            len(tokens),
            functools.partial(_measure, setup, layer, format, tokens),
        )
        for layer in _LAYERS[setup.device.type][: 1 if quick else None]
        for format in setup.formats
    ]


def stack_shapes(layer: ExpertShape) -> tuple[StackShape, StackShape]:
    """Of the gate-up and the down weights."""
    _, experts, hidden, inner, _ = layer
    return (experts, 2 * inner, hidden), (experts, hidden, inner)


def layer_options(setup: Setup) -> dict[str, Any]:
    """For `moe`."""
    return {
        "input_format": setup.activations,
        "precision": setup.precision,
        "backend": setup.backend,
    }


def drawn_routings(setup: Setup, layer: ExpertShape, tokens: int, count: int) -> list[Choices]:
    """Uniform ones. Each call routes anew, or a few tokens' few experts would stay in a cache."""
    scores = torch.randn(count, tokens, layer.experts, device=setup.device).softmax(-1)
    gains, ids = scores.topk(layer.top_k)
    return [Choices(ids[i].clone(), gains[i].to(setup.dtype, copy=True)) for i in range(count)]


def _measure(
    setup: Setup, layer: ExpertShape, format: Format, all_tokens: Sequence[int]
) -> Iterator[ProductRow]:
    stacks = [TimedStack(setup, each, format) for each in stack_shapes(layer)]
    for tokens in all_tokens:
        routings = drawn_routings(setup, layer, tokens, _ROUTINGS)
        yield layer_row(setup, f"moe top {layer.top_k}", stacks, routings)


def layer_row(
    setup: Setup, name: str, stacks: Sequence[TimedStack], routings: Sequence[Choices]
) -> ProductRow:
    """Its limit counts the live experts' weights, and none of the tokens' bytes."""
    (gate_up, down), ids = stacks, routings[0].ids
    (experts, hidden, inner), weights = down.shape, gate_up.packed[0]
    x = setup.randn(len(ids), hidden)
    run = functools.partial(moe, x, **layer_options(setup))
    packed = timing.in_turn([[(a, b) for b in down.packed] for a in gate_up.packed])
    plain = timing.in_turn([[(a, b) for b in down.plain] for a in gate_up.plain])
    ours = timing.in_turn(
        [[functools.partial(run, *both, *each) for both in packed] for each in routings]
    )
    plain_layers = [_plain_layer(setup, x, experts, *each) for each in routings]
    theirs = timing.in_turn(
        [[functools.partial(each, *both) for both in plain] for each in plain_layers]
    )

    sizes = [each.ids.flatten().bincount(minlength=experts) for each in routings]
    a = setup.tokens_from(x)
    kernel = explain(
        a,
        weights,
        Groups.from_sizes(sizes[0]),
        gather=ids.flatten(),
        epilogue=Epilogue(activation=Gated()),
        precision=setup.precision,
        backend=setup.backend,
    ).kernel
    truth = _true_layer(reference.dequantize(a), stacks, routings[0], sizes[0])
    error = check_rows(ours[0](), truth, _allowed_error(setup), f"moe on {kernel}")
    samplers = [
        timing.device_sampler(each, setup.device, setup.calls_per_graph) for each in (ours, theirs)
    ]
    microseconds, plain_microseconds = setup.medians(samplers)
    live, per_expert = live_experts(sizes), 3 * hidden * inner
    live_bytes = sum(stack.live_bytes(live) for stack in stacks)
    errors = [stack.quantization_error for stack in stacks]
    return ProductRow(
        name=name,
        format=str(down.format),
        activations=setup.activations_name,
        experts=experts,
        m=len(ids),
        n=inner,
        k=hidden,
        kernel=kernel,
        bits_per_weight=8 * live_bytes / (live * per_expert),
        quantization_error=math.sqrt(sum(e.missed for e in errors) / sum(e.total for e in errors)),
        product_error=error,
        microseconds=microseconds,
        plain_microseconds=plain_microseconds,
        limit_microseconds=setup.ceilings.least_microseconds(
            live_bytes, 2 * ids.numel() * per_expert, setup.may_use_fp8_cores(a, weights)
        ),
    )


def _plain_layer(
    setup: Setup, x: Tensor, experts: int, ids: Tensor, gains: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """The same layer in plain torch. Sorting the tokens by expert is not timed, though ours is."""
    tokens, places = _sorted(ids)
    multiply = plain_grouped(setup, ids.flatten().bincount(minlength=experts))

    def run(gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = multiply(x[tokens], gate_up).chunk(2, -1)
        return torch.bmm(gains[:, None], multiply(F.silu(gate) * up, down)[places])[:, 0]

    return run


def _sorted(ids: Tensor) -> tuple[Tensor, Tensor]:
    """With the rows in the order of their experts: each row's token, and each choice's row."""
    order = ids.flatten().argsort(stable=True)
    return order // ids.shape[1], order.argsort().view(ids.shape)


def _true_layer(x: Tensor, stacks: Sequence[TimedStack], routing: Choices, sizes: Tensor) -> Tensor:
    tokens, places = _sorted(routing.ids)
    gate, up = grouped_truth(x[tokens], stacks[0].values, sizes).double().chunk(2, -1)
    rows = grouped_truth(F.silu(gate) * up, stacks[1].values, sizes)
    return torch.bmm(routing.gains[:, None].double(), rows[places].double())[:, 0]


def _allowed_error(setup: Setup) -> float:
    """The layer rounds three times, the first to the activations' format if there is one."""
    allowed = 2e-5 + 1.5 * torch.finfo(setup.dtype).eps
    if setup.activations is not None:
        allowed += 2.0 ** -element_of(setup.activations).mantissa_bits / 2
    return allowed + 2 * E4M3_ROUNDING * (setup.precision == "fp8")
