"""Grouped products and whole mixture-of-experts layers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm import reference
from narrowgemm.bench.checks import (
    RelativeError,
    WrongResultError,
    add_quantization_error,
    check_product,
)
from narrowgemm.bench.rows import Job, Row, Setup, activations_name, nbytes_of, rotation
from narrowgemm.bench.timing import median_microseconds
from narrowgemm.formats.format import Format, element_of
from narrowgemm.hardware.target import Target, capability
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.experts import moe
from narrowgemm.ops.products import explain, grouped_gemm
from narrowgemm.ops.quantization import quantize

Stack = tuple[int, int, int]  # experts, N, K
Layer = tuple[int, int, int, int]  # experts, inner width, hidden width, top k
PlainGrouped = Callable[[Tensor, Tensor], Tensor]


def jobs(setup: Setup, quick: bool, tokens: Sequence[int]) -> list[Job]:
    """`tokens`, if given, replaces both the products' rows and the layers' tokens."""
    stacks: list[Stack] = [(128, 1536, 2048), (32, 4096, 7168)]
    layers: list[Layer] = [(128, 768, 2048, 8), (32, 2880, 2880, 4)]  # Qwen3-30B-A3B, gpt-oss-20b
    rows, layer_tokens = [64, 1024, 32768], [1, 64, 4096]
    if setup.device.type == "cpu":
        stacks, layers, rows, layer_tokens = (
            [(32, 1024, 1024)],
            [(32, 512, 1024, 8)],
            [8, 512],
            [1, 64],
        )
    rows, layer_tokens, count = [*tokens] or rows, [*tokens] or layer_tokens, 1 if quick else None
    return [
        Job(
            f"{format} {stack[0]} experts",
            2 * len(rows),
            functools.partial(_products, setup, stack, format, rows),
        )
        for stack, format in itertools.product(stacks[:count], setup.formats)
    ] + [
        Job(
            f"{format} layer",
            len(layer_tokens),
            functools.partial(_layers, setup, layer, format, layer_tokens),
        )
        for layer, format in itertools.product(layers[:count], setup.formats)
    ]


def _quantized(plain: Tensor, format: Format, error: RelativeError) -> ScaledTensor:
    packed = quantize(plain, format)
    for expert in range(len(plain)):
        add_quantization_error(error, plain[expert], packed[expert])
    return packed


def _products(setup: Setup, stack: Stack, format: Format, all_rows: Sequence[int]) -> Iterator[Row]:
    experts, n, k = stack
    quantization_error, plain = RelativeError(), rotation([setup.randn(*stack)])
    packed = rotation([_quantized(plain[0], format, quantization_error)])
    for routing, rows in itertools.product(("uniform", "skewed"), all_rows):
        chosen = torch.randint(experts, (rows,))
        if routing == "skewed":
            chosen[: rows // 2] = 0
        sizes = chosen.bincount(minlength=experts)
        x = setup.randn(rows, k)
        a, groups = setup.tokens_from(x), Groups.from_sizes(sizes.to(setup.device))
        multiply = functools.partial(
            grouped_gemm, a, groups=groups, out_dtype=setup.dtype, backend=setup.backend
        )
        kernel = explain(a, packed[0], groups, out_dtype=setup.dtype, backend=setup.backend).kernel
        error, result = RelativeError(), multiply(packed[0])
        for expert, span in _spans(sizes.tolist()):
            check_product(error, result[span], a[span], packed[0][expert], kernel)

        plain_multiply = _plain_grouped(setup, sizes)
        ours = [functools.partial(multiply, weights) for weights in packed]
        theirs = [functools.partial(plain_multiply, x, weights) for weights in plain]
        times = median_microseconds([ours, theirs], setup.device, setup.seconds)
        bits = 8 * packed[0].nbytes / plain[0].numel()
        shape = (experts, rows, n, k)
        yield Row(
            routing,
            str(format),
            activations_name(setup),
            *shape,
            kernel,
            bits,
            quantization_error.value,
            error.value,
            *times,
        )


def _layers(setup: Setup, layer: Layer, format: Format, all_tokens: Sequence[int]) -> Iterator[Row]:
    experts, inner, hidden, top_k = layer
    gate_up = setup.randn(experts, 2 * inner, hidden) * hidden**-0.5
    down = setup.randn(experts, hidden, inner) * inner**-0.5
    quantization_error, plain = RelativeError(), rotation([(gate_up, down)])
    packed = rotation([[_quantized(each, format, quantization_error) for each in plain[0]]])
    for tokens in all_tokens:
        x = setup.randn(tokens, hidden)
        # Each call routes anew, or the few experts of a few tokens would stay in a cache.
        routings = [setup.randn(tokens, experts).softmax(-1).topk(top_k) for _ in range(16)]
        calls = range(max(len(routings), len(packed), len(plain)))
        run = functools.partial(moe, x, input_format=setup.activations, backend=setup.backend)
        ours = [
            functools.partial(run, *packed[i % len(packed)], *routings[i % 16][::-1]) for i in calls
        ]
        theirs = [
            _plain_layer(setup, x, *plain[i % len(plain)], *routings[i % 16][::-1]) for i in calls
        ]

        groups = Groups.from_sizes(routings[0].indices.new_empty(experts))
        kernel = explain(
            setup.tokens_from(x),
            packed[0][0],
            groups,
            gather=routings[0].indices.flatten(),
            epilogue=Epilogue(activation=Gated()),
            backend=setup.backend,
        ).kernel
        error = _checked_layer(setup, ours[0](), x, packed[0], routings[0], kernel)
        times = median_microseconds([ours, theirs], setup.device, setup.seconds)
        bits = 8 * nbytes_of(packed[0]) / (gate_up.numel() + down.numel())
        shape = (experts, tokens, inner, hidden)
        yield Row(
            f"moe top {top_k}",
            str(format),
            activations_name(setup),
            *shape,
            kernel,
            bits,
            quantization_error.value,
            error,
            *times,
        )


def _spans(sizes: list[int]) -> list[tuple[int, slice]]:
    ends = itertools.accumulate(sizes)
    return [
        (i, slice(end - size, end))
        for i, (size, end) in enumerate(zip(sizes, ends, strict=True))
        if size
    ]


def _plain_grouped(setup: Setup, sizes: Tensor) -> PlainGrouped:
    """torch's fused product where it has one; elsewhere a loop, told the sizes for free."""
    if setup.dtype == torch.bfloat16 and capability(Target.of(setup.device)) in (90, 100, 103):
        ends = sizes.cumsum(0).to(setup.device, torch.int32)
        return lambda x, weights: F.grouped_mm(x, weights.mT, offs=ends)
    spans = _spans(sizes.tolist())
    return lambda x, weights: torch.cat(
        [F.linear(x[span], weights[expert]) for expert, span in spans]
    )


def _plain_layer(
    setup: Setup, x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gains: Tensor
) -> Callable[[], Tensor]:
    """Its routing is not timed, though ours is."""
    order = ids.flatten().argsort(stable=True)
    tokens, places = order // ids.shape[1], order.argsort().view(ids.shape)
    multiply = _plain_grouped(setup, ids.flatten().bincount(minlength=len(down)))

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
