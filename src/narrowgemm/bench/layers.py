"""Whole mixture-of-experts layers."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm import reference
from narrowgemm.bench.grouped import plain_grouped, quantized_stack
from narrowgemm.bench.rows import ProductRow
from narrowgemm.bench.setup import BenchJob, Setup
from narrowgemm.bench.timing import median_microseconds, nbytes_of, rotation
from narrowgemm.errors import WrongResultError
from narrowgemm.formats.format import Format, element_of
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.experts import moe
from narrowgemm.ops.products import explain
from narrowgemm.passes.relative_error import RelativeError


class LayerShape(NamedTuple):
    experts: int
    inner: int
    hidden: int
    top_k: int


_LAYERS = {
    "cuda": [
        LayerShape(experts=128, inner=768, hidden=2048, top_k=8),  # Qwen3-30B-A3B
        LayerShape(experts=32, inner=2880, hidden=2880, top_k=4),  # gpt-oss-20b
    ],
    "cpu": [LayerShape(experts=32, inner=512, hidden=1024, top_k=8)],
}
_TOKENS = {"cuda": [1, 64, 4096], "cpu": [1, 64]}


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


def _measure(
    setup: Setup, layer: LayerShape, format: Format, all_tokens: Sequence[int]
) -> Iterator[ProductRow]:
    experts, inner, hidden, top_k = layer
    gate_up = setup.randn(experts, 2 * inner, hidden) * hidden**-0.5
    down = setup.randn(experts, hidden, inner) * inner**-0.5
    quantization_error, plain = RelativeError(), rotation([(gate_up, down)])
    packed = rotation([[quantized_stack(each, format, quantization_error) for each in plain[0]]])
    choices: dict[str, Any] = {"precision": setup.precision, "backend": setup.backend}
    for tokens in all_tokens:
        x = setup.randn(tokens, hidden)
        # Each call routes anew, or the few experts of a few tokens would stay in a cache.
        routings = [setup.randn(tokens, experts).softmax(-1).topk(top_k) for _ in range(16)]
        calls = range(max(len(routings), len(packed), len(plain)))
        run = functools.partial(moe, x, input_format=setup.activations, **choices)
        ours = [
            functools.partial(run, *packed[i % len(packed)], *routings[i % 16][::-1]) for i in calls
        ]
        theirs = [
            _plain_layer(setup, x, *plain[i % len(plain)], *routings[i % 16][::-1]) for i in calls
        ]

        a, groups = setup.tokens_from(x), Groups.from_sizes(routings[0].indices.new_empty(experts))
        kernel = explain(
            a,
            packed[0][0],
            groups,
            gather=routings[0].indices.flatten(),
            epilogue=Epilogue(activation=Gated()),
            **choices,
        ).kernel
        error = _checked_layer(setup, ours[0](), x, packed[0], routings[0], kernel)
        microseconds, plain_microseconds = median_microseconds(
            [ours, theirs], setup.device, setup.seconds
        )
        elements, nbytes = gate_up.numel() + down.numel(), nbytes_of(packed[0])
        used = statistics.mean(len(each.indices.unique()) for each in routings)
        moved, operations = (
            nbytes * used / experts + x.nbytes,
            2 * tokens * top_k * elements / experts,
        )
        yield ProductRow(
            name=f"moe top {top_k}",
            format=str(format),
            activations=setup.activations_name,
            experts=experts,
            m=tokens,
            n=inner,
            k=hidden,
            kernel=kernel,
            bits_per_weight=8 * nbytes / elements,
            quantization_error=quantization_error.value,
            product_error=error,
            microseconds=microseconds,
            plain_microseconds=plain_microseconds,
            limit_microseconds=setup.limit(a, packed[0][0], moved, operations),
        )


def _plain_layer(
    setup: Setup, x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gains: Tensor
) -> Callable[[], Tensor]:
    """The same layer in plain torch. Sorting the tokens by expert is not timed, though ours is."""
    order = ids.flatten().argsort(stable=True)
    tokens, places = order // ids.shape[1], order.argsort().view(ids.shape)
    multiply = plain_grouped(setup, ids.flatten().bincount(minlength=len(down)))

    def run() -> Tensor:
        gate, up = multiply(x[tokens], gate_up).chunk(2, -1)
        return torch.bmm(gains[:, None], multiply(F.silu(gate) * up, down)[places])[:, 0]

    return run


def _checked_layer(
    setup: Setup,
    result: Tensor,
    x: Tensor,
    weights: Sequence[ScaledTensor],
    routing: Sequence[Tensor],
    kernel: str,
) -> float:
    (gate_up, down), (gains, ids) = weights, routing
    tokens, expected = setup.tokens_from(x), torch.zeros_like(result, dtype=torch.float64)
    for expert in ids.unique().tolist():
        token, choice = (ids == expert).nonzero(as_tuple=True)
        inner = reference.gemm(
            tokens[token], gate_up[expert], epilogue=Epilogue(activation=Gated())
        )
        weighted = inner @ reference.dequantize(down[expert]).T * gains[token, choice, None]
        expected.index_add_(0, token, weighted)
    error = RelativeError()
    error.add(result, expected)
    # The layer rounds three times, the first to the activations' format if there is one.
    allowed = 2e-5 + 1.5 * torch.finfo(setup.dtype).eps
    if setup.activations is not None:
        allowed += 2.0 ** -element_of(setup.activations).mantissa_bits / 2
    if not error.value <= allowed:
        raise WrongResultError(
            f"moe on {kernel} is off by {error.value:.2e}, where {allowed:.2e} is allowed"
        )
    return error.value
