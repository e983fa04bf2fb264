"""A packed layer owns what it holds: writing to one changes nothing else but a tied layer."""

import copy
import gc
import io
import weakref

import pytest
import torch
from support import assert_same, gaussian, on_each_device

import narrowgemm as ng

FORMATS = ["nvfp4", "mxfp4", "fp8_tensor", "fp8_row"]


def values(layer):
    return layer.packed.dequantize()


def other_weight(layer, by_row=False):
    """Of another size than any in these tests, so that a stale scale shows."""
    floats = 40 * torch.randn(layer.packed.shape, device=layer.packed.device)
    scales = 0.1 + torch.rand(floats.shape[:-1], device=floats.device) if by_row else None
    return ng.quantize(floats, layer.format, global_scale=scales)


def load(layer, by_row=False, **options):
    source = type(layer).from_weight(other_weight(layer, by_row))
    layer.load_state_dict(source.state_dict(), strict=False, **options)
    assert_same(values(layer), values(source))


def reset(layer):
    layer.reset_parameters()
    assert values(layer).abs().max() == pytest.approx(layer.in_features**-0.5, rel=0.15)


WRITES = {
    "load": load,
    "load scales by row": lambda layer: load(layer, by_row=True),
    "assign": lambda layer: load(layer, assign=True),
    "reset": reset,
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def reopened(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_write
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "rows", [(slice(32), slice(32, 64)), (slice(48), slice(16, 64)), (..., ...)]
)
def test_layers_over_one_weight_leave_it_and_each_other_alone(rows, format, write):
    weight = gaussian(format, 64, 64)
    first, second = [ng.nn.Linear.from_weight(weight if r is ... else weight[r]) for r in rows]
    before = weight.dequantize()
    write(first)
    assert_same(weight.dequantize(), before)
    assert_same(values(second), before[rows[1]])


@each_write
@pytest.mark.parametrize("copied", [lambda layers: layers, copy.deepcopy, reopened])
def test_a_layer_and_one_cut_from_it_are_independent(copied, write):
    for written, other in ((0, 1), (1, 0)):
        whole = ng.nn.Linear(64, 64, False)
        layers = copied([whole, ng.nn.Linear.from_weight(whole.packed[:32])])
        before = values(layers[other])
        write(layers[written])
        assert_same(values(layers[other]), before)


@each_write
def test_experts_cut_from_one_stack_are_independent(write):
    stack = gaussian("nvfp4", 4, 16, 64)
    before = stack.dequantize()
    layers = [ng.nn.GroupedLinear.from_weight(stack[:, rows]) for rows in (slice(8), slice(8, 16))]
    write(layers[0])
    assert_same(values(layers[1]), before[:, 8:])
    assert_same(stack.dequantize(), before)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("assigned", [False, True])
def test_a_loader_that_writes_into_the_state_dict_spares_the_other_rows(format, assigned):
    """As torch's distributed checkpoints do."""
    weight = gaussian(format, 64, 64)
    first, second = [ng.nn.Linear.from_weight(weight[i : i + 32]) for i in (0, 32)]
    if assigned:
        common = {k: v for k, v in first.state_dict().items() if v.numel() == 1}
        second.load_state_dict(second.state_dict() | common, assign=True)
    before, source = values(second), ng.nn.Linear.from_weight(other_weight(first))
    for key, tensor in first.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    assert_same(values(first), values(source))
    assert_same(values(second), before)


@pytest.mark.parametrize("build", ["constructor", "from_weight", "quantize_model", "deepcopy"])
def test_memory_that_is_the_layers_alone_is_overwritten_in_place(build):
    """A captured CUDA graph reads those addresses, and a `state_dict` that is kept follows them."""
    layer = ng.nn.Linear(64, 8, activations="nvfp4", input_scale=0.5)
    if build == "from_weight":
        layer = ng.nn.Linear.from_weight(gaussian("nvfp4", 16, 64)[:8], torch.ones(8))
    elif build == "quantize_model":
        ng.quantize_model(layer := torch.nn.Linear(64, 8))
    elif build == "deepcopy":
        layer = copy.deepcopy(layer)
    kept = layer.state_dict()
    layer.load_state_dict(copy.deepcopy(kept))
    load(layer)
    reset(layer)
    for key, tensor in layer.state_dict().items():
        assert tensor.data_ptr() == kept[key].data_ptr()


def tied_layers(format="nvfp4"):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    layers[1].weight = layers[0].weight
    ng.quantize_model(layers, format)
    return layers


def through_another_device(layers):
    return layers.cuda().cpu() if torch.cuda.is_available() else layers._apply(torch.clone)


@pytest.mark.parametrize("name", ["load", "load scales by row", "reset"])
@pytest.mark.parametrize(
    "history",
    [lambda layers: layers, torch.nn.Module.half, through_another_device, copy.deepcopy, reopened],
)
def test_tied_layers_stay_tied(history, name):
    layers = history(tied_layers())
    for written, other in (layers, layers[::-1]):
        bias = other.bias.clone()
        WRITES[name](written)
        assert_same(values(other), values(written))
        assert other.weight_e2m1 is written.weight_e2m1
        assert_same(other.bias, bias)


@pytest.mark.parametrize(
    ("format", "name"), [("nvfp4", "assign"), ("fp8_row", "load scales by row")]
)
def test_a_tied_layer_that_cannot_follow_a_load_is_untouched(format, name):
    first, second = tied_layers(format)
    before = values(second)
    WRITES[name](first)
    assert_same(values(second), before)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_with_tied_layers_loads_and_then_resets_consistently(assign):
    source, layers = tied_layers(), tied_layers()
    layers.load_state_dict(source.state_dict(), assign=assign)
    assert_same(values(layers[1]), values(source[0]))
    reset(layers[0])
    assert_same(values(layers[1]), values(layers[0]))


@on_each_device
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("activations", ["nvfp4", "fp8_tensor"])
def test_each_layer_has_its_own_input_scale(activations, assign, device):
    def layers(*scales):
        options = {"activations": activations, "device": device}
        return torch.nn.ModuleList(ng.nn.Linear(32, 8, input_scale=s, **options) for s in scales)

    def scales_of(model):
        return [layer.input_scale.item() for layer in model]

    scale = torch.tensor(0.5, device=device)
    model = layers(scale, scale)
    state = model.state_dict()
    model.load_state_dict(state | {k: scale for k in state if "input" in k}, assign=assign)
    model.load_state_dict(layers(1.0, 2.0).state_dict())
    assert (scales_of(model), scale.item()) == ([1.0, 2.0], 0.5)


def test_from_float_shares_nothing_with_its_source():
    source = torch.nn.Linear(64, 8)
    source.bias.requires_grad_(False)
    bias, layer = source.bias.clone(), ng.nn.Linear.from_float(source)
    layer.half().reset_parameters()
    assert_same(source.bias, bias)
    assert not layer.bias.requires_grad


@pytest.mark.parametrize(
    "write", [reset, lambda layer: layer.load_state_dict(ng.nn.Linear(64, 8).state_dict())]
)
def test_a_bias_is_borrowed_unless_it_is_a_parameter(write):
    bias, parameter = torch.ones(8), torch.nn.Parameter(torch.ones(8))
    borrower, holder = [ng.nn.Linear.from_weight(torch.ones(8, 64), b) for b in (bias, parameter)]
    optimised = borrower.bias
    assert optimised.data_ptr() == bias.data_ptr()
    write(borrower)
    write(holder)
    assert bias.eq(1).all() and not optimised.eq(1).any()
    assert borrower.bias is optimised and holder.bias is parameter


def test_a_layer_moves_off_borrowed_memory_under_inference_mode_and_still_trains():
    weight = gaussian("nvfp4", 8, 64)
    layer, x = ng.nn.Linear.from_weight(weight), torch.randn(2, 64, requires_grad=True)
    with torch.inference_mode():
        load(layer)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, values(layer).sum(0).expand(2, -1), rtol=1e-5, atol=1e-3)


def test_dropping_a_layer_frees_its_memory_without_a_collection():
    layer = copy.deepcopy(ng.nn.Linear(64, 8))
    storages = [weakref.ref(each.untyped_storage()) for each in layer.state_dict().values()]
    assert all(storage() is not None for storage in storages)
    gc.disable()
    try:
        del layer
        assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()
