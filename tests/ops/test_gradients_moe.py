"""The gradients of `moe`, against float64 autograd through a loop over tokens."""

import pytest
import torch
from support import BF16, DEVICES, FP32, INTERPRETED, assert_same, gaussian, on_each_device

import narrowgemm as ng
from narrowgemm.passes import route

TOKENS, EXPERTS, HIDDEN, INNER = 13, 4, 64, 32
IDLE = 2  # the expert that gets no token


def layer(dtype=FP32, kind=None):
    ids = torch.tensor([0, 1, 3, -1])[torch.rand(TOKENS, 4).argsort(1)[:, :2]]
    ids[5] = -1
    return {
        "x": gaussian(dtype, TOKENS, HIDDEN) / 4,
        "gate_up": gaussian(kind or dtype, EXPERTS, 2 * INNER, HIDDEN),
        "down": gaussian(kind or dtype, EXPERTS, HIDDEN, INNER),
        "topk_ids": ids,
        "topk_weights": torch.rand(TOKENS, 2),
        "gate_up_bias": torch.randn(EXPERTS, 2 * INNER),
        "down_bias": torch.randn(EXPERTS, HIDDEN),
    }


def by_token(x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias, input_format=None):
    def rounded(values):
        if input_format is None:
            return values
        return values + (ng.quantize(values.float(), input_format).dequantize() - values).detach()

    def exact(weight):
        return weight if isinstance(weight, torch.Tensor) else ng.reference.dequantize(weight)

    gate_up, down, rows = exact(gate_up), exact(down), []
    for token, ids, weights in zip(rounded(x), topk_ids.tolist(), topk_weights, strict=True):
        total = torch.zeros_like(token)
        for expert, weight in zip(ids, weights, strict=True):
            if expert >= 0:
                gate, up = (gate_up[expert] @ token + gate_up_bias[expert]).chunk(2)
                hidden = rounded(torch.nn.functional.silu(gate) * up)
                total = total + weight * (down[expert] @ hidden + down_bias[expert])
        rows.append(total)
    return torch.stack(rows)


def differentiate(function, inputs, incoming, device="cpu", dtype=None, **options):
    inputs = {name: value.to(device) for name, value in inputs.items()}
    leaves = {
        name: value.detach().to(dtype).requires_grad_()
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    result = function(**inputs | leaves, **options)
    found = torch.autograd.grad(result, list(leaves.values()), incoming.to(result))
    return {"result": result.detach().cpu()} | {
        name: gradient.cpu() for name, gradient in zip(leaves, found, strict=True)
    }


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "kind", "input_format"),
    [(FP32, None, None), (BF16, None, None), (BF16, "nvfp4", None), (FP32, None, "mxfp8")],
    ids=str,
)
def test_every_input(dtype, kind, input_format, device):
    inputs, incoming = layer(dtype, kind), gaussian(dtype, TOKENS, HIDDEN)
    options = {"input_format": input_format}
    found = differentiate(ng.moe, inputs, incoming, device, **options)
    expected = differentiate(by_token, inputs, incoming, dtype=torch.float64, **options)
    for name, gradient in found.items():
        miss = (gradient - expected[name]).norm() / expected[name].norm()
        # Up to five roundings to bf16 lie between the result and an input.
        assert miss <= (2e-5 if dtype == FP32 else 2.0**-7), name
        if name.startswith(("gate_up", "down")):
            assert not gradient[IDLE].any()


@on_each_device
@pytest.mark.parametrize("input_format", [None, "nvfp4", "mxfp4", "fp8_tensor"])
def test_wanting_a_gradient_leaves_the_result_as_it_was(input_format, device):
    inputs = {name: value.to(device) for name, value in layer(BF16, "nvfp4").items()}
    found = differentiate(
        ng.moe, inputs, torch.ones(TOKENS, HIDDEN), device, input_format=input_format
    )
    assert_same(found["result"], ng.moe(**inputs, input_format=input_format))


@on_each_device
@pytest.mark.parametrize("input_format", [None, "nvfp4"])
def test_nan_in_a_token_that_reaches_no_expert_reaches_no_gradient(input_format, device):
    inputs, incoming = layer(), torch.randn(TOKENS, HIDDEN)
    clean = differentiate(ng.moe, inputs, incoming, device, input_format=input_format)
    inputs["x"][5] = incoming[5] = inputs["topk_weights"][inputs["topk_ids"] < 0] = torch.nan
    poisoned = differentiate(ng.moe, inputs, incoming, device, input_format=input_format)
    assert all(torch.equal(poisoned[name], clean[name]) for name in clean)


@on_each_device
@pytest.mark.parametrize(("kind", "input_format"), [(None, None), ("nvfp4", "mxfp8")])
def test_compiled_it_has_eagers_bits(kind, input_format, device):
    inputs, incoming = layer(BF16, kind), torch.randn(TOKENS, HIDDEN)
    compiled = torch.compile(ng.moe, fullgraph=True, backend="aot_eager")
    found, expected = [
        differentiate(function, inputs, incoming, device, input_format=input_format)
        for function in (compiled, ng.moe)
    ]
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_no_tokens():
    inputs = layer()
    inputs |= {name: inputs[name][:0] for name in ("x", "topk_ids", "topk_weights")}
    assert not any(x.any() for x in differentiate(ng.moe, inputs, torch.ones(0, HIDDEN)).values())


@pytest.mark.sanitized
@pytest.mark.parametrize("device", DEVICES[0 if INTERPRETED else 1 :])
def test_the_kernels_agree_with_plain_pytorch(device):
    places = route.route(layer()["topk_ids"], EXPERTS, None, False).places
    rows, incoming = [torch.randint(-4, 5, (n, 1100)).to(BF16) for n in (2 * TOKENS, TOKENS)]
    given = incoming, rows, places, torch.rand(TOKENS, 2)
    fused = route.combine_gradients(*[x.to(device) for x in given], True)
    for found, expected in zip(fused, route.combine_gradients(*given, False), strict=True):
        assert_same(found, expected)
    gather = torch.randint(-1, 8, (2 * TOKENS,), dtype=torch.int32)
    assert_same(
        route.sum_into_rows(rows.to(device), gather.to(device), 7, True),
        route.sum_into_rows(rows, gather, 7, False),
    )


@pytest.mark.gpu
def test_a_graph_replays_both_passes_with_new_routing():
    inputs = {name: value.to("cuda") for name, value in layer(BF16, "nvfp4").items()}

    def step():
        x = inputs["x"].detach().requires_grad_()
        return torch.autograd.grad(ng.moe(**inputs | {"x": x}).sum(), x)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradient = step()
    inputs["topk_ids"].copy_(torch.randint(EXPERTS, (TOKENS, 2)))
    graph.replay()
    assert torch.equal(gradient, step())
