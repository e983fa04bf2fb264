"""Packed Linear, GroupedLinear and Experts: their results and their gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from model_support import assert_near
from support import BF16, FP32, NAMES, UNNAMED, assert_same, gaussian, ints, on_each_device

import narrowgemm as ng

SIZES = (5, 0, 9)


def rounded(x, format, **options):
    return ng.quantize(x, format, **options).dequantize()


def through(x, values):
    """`values`, with the gradient of `x`."""
    return values.detach() + (x - x.detach())


def assert_same_gradients(y, expected, inputs, tolerance=2e-5):
    assert_near(y, expected, tolerance)
    dy = torch.randn_like(y)
    pairs = zip(*(torch.autograd.grad(each, inputs, dy) for each in (y, expected)), strict=True)
    for actual, wanted in pairs:
        assert_near(actual, wanted, tolerance)


@on_each_device
@pytest.mark.parametrize("format", [*NAMES, *UNNAMED], ids=str)
def test_linear_is_the_product_with_its_rounded_weight(format, device):
    source = torch.nn.Linear(75, 40, device=device)
    layer = ng.nn.Linear.from_float(source, format)
    x = torch.randn(2, 3, 75, device=device, requires_grad=True)
    expected = F.linear(x, rounded(source.weight, format), layer.bias)
    assert_same_gradients(layer(x), expected, (x, layer.bias))
    assert_same(layer.bias, source.bias)
    assert isinstance(layer, torch.nn.Linear)
    assert (layer.in_features, layer.out_features) == (75, 40)


@pytest.mark.parametrize("activations", [None, "nvfp4"])
@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 0, 64), (2, 1, 3, 64)])
def test_linear_takes_the_shapes_that_torch_does(shape, activations):
    y = ng.nn.Linear(64, 8, activations=activations)(torch.randn(shape, dtype=BF16))
    assert (y.shape, y.dtype) == ((*shape[:-1], 8), BF16)


def test_a_new_module_is_torchs_rounded():
    source = torch.nn.Linear(64, 32)
    torch.manual_seed(0)
    layer = ng.nn.Linear(64, 32, weights="mxfp8")
    assert_near(layer.weight, rounded(source.weight, "mxfp8"), 1e-6)
    assert_near(layer.bias, source.bias, 1e-6)


def test_a_packed_weight_is_not_copied():
    weight = gaussian("nvfp4", 8, 64)
    held = ng.nn.Linear.from_weight(weight).packed
    for name in ("data", "scale", "global_scale"):
        assert getattr(held, name).data_ptr() == getattr(weight, name).data_ptr()


def test_a_packed_weight_may_come_in_any_form():
    swizzled = gaussian("nvfp4", 8, 64, scale_layout="swizzled")
    rows = gaussian("fp8_row", 8, 64)
    data, scale = rows.data.view(torch.float8_e4m3fn), rows.scale.flatten().to(BF16)
    fused = ng.cat([gaussian("fp8_tensor", 4, 64), gaussian("fp8_tensor", 4, 64)])
    bare = ng.ScaledTensor(swizzled.data, swizzled.scale, "nvfp4", scale_layout="swizzled")
    for weight in (swizzled, ng.ScaledTensor(data, scale, "fp8_row"), fused, bare):
        assert_same(ng.nn.Linear.from_weight(weight).weight, weight.dequantize())


@on_each_device
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_tensor", "fp8_row"])
def test_gradients_pass_straight_through_a_quantised_input(format, device):
    layer = ng.nn.Linear(64, 32, device=device, weights="mxfp4", activations=format)
    x = torch.randn(2, 5, 64, device=device, requires_grad=True)
    seen = through(x, rounded(x.flatten(0, 1), format).view_as(x))
    y, expected = layer(x), F.linear(seen, layer.packed.dequantize(), layer.bias)
    assert_same_gradients(y, expected, (x, layer.bias), 1e-3 if device == "cuda" else 2e-5)
    with torch.no_grad():
        assert_same(layer(x), y)


def test_a_static_tensor_scale_saturates():
    layer = ng.nn.Linear.from_weight(
        torch.eye(4), weights="fp8_row", activations="fp8_tensor", input_scale=0.5
    )
    x = torch.tensor([1000.0, -3.1, 2.0**-12, 224.0])
    assert_near(layer(x), torch.tensor([224.0, -3.0, 0.0, 224.0]), 1e-6)
    assert layer(torch.full((4,), torch.nan)).isnan().all()


def test_a_static_global_scale_replaces_the_amax():
    layer = ng.nn.Linear(64, 8, activations="nvfp4", input_scale=torch.tensor([3e-4]))
    x = torch.randn(4, 64)
    seen = rounded(x, "nvfp4", global_scale=3e-4)
    assert seen.abs().max() < 1
    assert_near(layer(x), F.linear(seen, layer.weight, layer.bias))


def seen_by_group(x, format, scale):
    if format is None:
        return x
    if format == "fp8_tensor" and scale is not None:
        return through(x, (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)
    return through(x, rounded(x, format, global_scale=scale))


INPUTS = pytest.mark.parametrize(
    ("format", "static"),
    [(None, False), ("nvfp4", False), ("nvfp4", True), ("fp8_tensor", False), ("fp8_tensor", True)],
)


@INPUTS
@pytest.mark.parametrize("gathers", [False, True])
def test_grouped_linear_is_a_linear_for_each_group(format, static, gathers):
    scales = torch.tensor([1e-3, 1.0, 4e-3]) if static else None
    sources = [torch.nn.Linear(48, 16) for _ in SIZES]
    layer = ng.nn.GroupedLinear.from_float(sources, activations=format, input_scale=scales)
    x = torch.randn(16, 48, requires_grad=True)
    gather = torch.randint(16, (16,)) if gathers else None
    parts = (x[gather] if gathers else x).split([*SIZES, 2])
    expected = [
        F.linear(
            seen_by_group(parts[e], format, scales[e] if static else None),
            rounded(source.weight, "nvfp4"),
            layer.bias[e],
        )
        for e, source in enumerate(sources)
    ]
    y = layer(x, ng.Groups.from_sizes(ints(*SIZES)), gather)
    assert_same_gradients(y, torch.cat([*expected, torch.zeros(2, 16)]), (x, layer.bias))


@INPUTS
def test_masked_groups_equal_ragged_ones(format, static):
    scales = torch.tensor([1e-3, 1.0, 4e-3]) if static else None
    layer = ng.nn.GroupedLinear(3, 48, 16, activations=format, input_scale=scales)
    x, live = torch.randn(3, 9, 48), torch.arange(9) < ints(*SIZES)[:, None]
    x[~live] = torch.nan
    y = layer(x, ng.Groups.masked(ints(*SIZES)))
    assert_near(y[live], layer(x[live], ng.Groups.from_sizes(ints(*SIZES))))
    assert not y[~live].any()


def test_a_gathered_row_outside_the_input_is_zero():
    layer = ng.nn.GroupedLinear(1, 32, 8, activations="mxfp8")
    y = layer(torch.randn(2, 32), ng.Groups.from_sizes(ints(3)), ints(-1, 2, 0))
    assert_same(y[:2], layer.bias.expand(2, 8))


def experts_of(format=None, scales=None, device="cpu"):
    options = {"activations": format, "input_scale": scales, "device": device}
    return ng.nn.Experts(
        ng.nn.GroupedLinear(3, 64, 64, **options), ng.nn.GroupedLinear(3, 32, 64, **options)
    )


def routed(device="cpu"):
    ids = torch.tensor([[0, 2], [2, 3], [0, -1], [2, 0]], device=device)
    return torch.randn(4, 64, device=device), ids, torch.rand(4, 2, device=device)


@pytest.mark.parametrize(
    ("format", "static"), [(None, False), ("mxfp8", False), ("nvfp4", True), ("fp8_tensor", True)]
)
def test_experts_equal_a_loop_over_them(format, static):
    scales = torch.tensor([1e-3, 1.0, 4e-3]) if static else None
    experts, (x, ids, weights) = experts_of(format, scales), routed()
    inputs = x.requires_grad_(), weights.requires_grad_(), experts.gate_up.bias, experts.down.bias
    expected = 0
    for e in range(3):

        def project(layer, rows, e=e):
            seen = seen_by_group(rows, format, scales[e] if static else None)
            return F.linear(seen, layer.weight[e], layer.bias[e])

        gate, up = project(experts.gate_up, x).chunk(2, -1)
        share = (weights * (ids == e)).sum(1, keepdim=True)
        expected = expected + share * project(experts.down, F.silu(gate) * up)
    assert_same_gradients(experts(x, ids, weights), expected, inputs)
    with torch.no_grad():
        assert_near(experts(x, ids, weights), expected)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_experts_give_one_result_with_and_without_gradients(format):
    experts, (x, ids, weights) = experts_of(format), routed()
    x = x.to(BF16).requires_grad_()
    y = experts(x, ids, weights)
    with torch.no_grad():
        assert_same(experts(x, ids, weights), y)


def test_autocast_sets_the_products_dtype():
    layer, x = ng.nn.Linear(64, 8), torch.randn(3, 64)
    with torch.autocast("cpu", BF16):
        y = layer(x)
        assert experts_of()(*routed()).dtype == FP32
    assert y.dtype == BF16
    assert_same(y, layer(x.to(BF16)))


def test_under_a_recipe_the_weight_is_an_ordinary_parameter():
    source = torch.nn.Linear(64, 32)
    layer = ng.nn.Linear.from_float(source, recipe="mxfp8")
    assert layer.weight is source.weight
    assert layer.state_dict().keys() == source.state_dict().keys()
    layer.weight = torch.nn.Parameter(2 * source.weight.detach())
    x = torch.randn(4, 64)
    y = copy.deepcopy(layer)(x)
    assert_near(y, F.linear(rounded(x, "mxfp8"), rounded(layer.weight, "mxfp8"), source.bias))
    grouped = ng.nn.GroupedLinear(3, 64, 32, recipe="fp8_row")
    grouped(torch.randn(14, 64), ng.Groups.from_sizes(ints(*SIZES))).sum().backward()
    assert grouped.weight.grad.flatten(1).any(1).tolist() == [True, False, True]


class Block(torch.nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.first = ng.nn.Linear(64, 64, device=device)
        self.second = ng.nn.Linear(
            64, 64, device=device, weights="fp8_row", activations="fp8_tensor", input_scale=0.01
        )
        self.experts = experts_of("mxfp8", device=device)

    def forward(self, x, ids, weights):
        return self.experts(self.second(self.first(x.to(self.first.weight.dtype))), ids, weights)


def test_modules_compile_whole():
    block, (x, ids, weights) = Block(), routed()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    x.requires_grad_()
    assert_same_gradients(compiled(x, ids, weights), block(x, ids, weights), (x,))


def test_modules_export():
    block, inputs = Block(), routed()
    with torch.no_grad():
        assert_same(torch.export.export(block, inputs).module()(*inputs), block(*inputs))


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_sees_new_inputs_and_loaded_weights():
    block, other, inputs = Block("cuda"), Block("cuda"), routed("cuda")
    block(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block(*inputs)
    block.load_state_dict(other.state_dict())
    inputs[0].normal_()
    graph.replay()
    assert_same(y, other(*inputs))


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def linear(**options):
    return ng.nn.Linear(32, 8, **options)


def grouped(*sizes, **options):
    return ng.nn.GroupedLinear(*sizes, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: linear(weights="nvfp8"), "weights is 'nvfp8'"),
        (lambda: linear(activations="int8"), "activations is 'int8'"),
        (lambda: linear(input_scale=1.0), "input_scale is given, and activations is None"),
        (lambda: linear(activations="mxfp8", input_scale=1.0), "a scale for the whole input"),
        (lambda: linear(activations="nvfp4", input_scale=0.0), "input_scale is 0.0"),
        (lambda: linear(activations="nvfp4", input_scale=torch.ones(2)), r"has shape \(2,\)"),
        (lambda: linear(activations="nvfp4", input_scale="1"), "input_scale is a str"),
        (lambda: linear(recipe="mxfp8", weights="nvfp4"), "weights is given with a recipe"),
        (lambda: linear(recipe="mxfp8").packed, "not packed"),
        (lambda: linear(dtype=torch.float64), "torch.float64"),
        (lambda: linear()(torch.ones(2, 16)), "16"),
        (lambda: ng.nn.Linear.from_float(linear()), "already packed"),
        (lambda: ng.nn.Linear.from_float(Doubling(8, 8)), "a forward of its own"),
        (lambda: ng.nn.Linear.from_weight(torch.ones(2, 8, 32)), r"expected \[N, K\]"),
        (lambda: ng.nn.Linear.from_weight(torch.ones(8, 32), torch.ones(7)), "bias has shape"),
        (lambda: ng.nn.Linear.from_weight(linear().packed, weights="mxfp4"), "already packed"),
        (lambda: ng.nn.Linear.from_weight(linear().packed, recipe="mxfp8"), "a float tensor"),
        (lambda: ng.nn.GroupedLinear.from_float([]), "expected one"),
        (lambda: ng.nn.Experts(grouped(2, 32, 32), grouped(2, 32, 32)), r"expected \[2, 64, H\]"),
        (lambda: ng.nn.Experts.from_float(linear()), "no 3-D gate_up_proj"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
