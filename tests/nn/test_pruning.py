"""torch's pruning, norms and parametrisations, on packed and recipe layers."""

import pytest
import torch
from module_support import experts, inputs_for, run
from support import assert_same
from torch.nn.utils import parametrizations, parametrize, prune

import narrowgemm as ng

# How to apply each to a tensor, and how to make it permanent.
TOOLS = {
    "prune": (lambda m, name: prune.l1_unstructured(m, name, 0.5), prune.remove),
    "weight_norm": (torch.nn.utils.weight_norm, torch.nn.utils.remove_weight_norm),
    "parametrised norm": (parametrizations.weight_norm, parametrize.remove_parametrizations),
    "spectral_norm": (parametrizations.spectral_norm, parametrize.remove_parametrizations),
    "old spectral_norm": (torch.nn.utils.spectral_norm, torch.nn.utils.remove_spectral_norm),
    "parametrisation": (
        lambda m, name: parametrize.register_parametrization(m, name, torch.nn.Tanh()),
        parametrize.remove_parametrizations,
    ),
}
each_tool = pytest.mark.parametrize("tool", TOOLS)
old_weight_norm = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")


@each_tool
@old_weight_norm
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("groups", [(), (2,)])
def test_a_recipe_trains_a_computed_tensor(groups, name, tool):
    (apply, remove), kind = TOOLS[tool], ng.nn.GroupedLinear if groups else ng.nn.Linear
    layer = kind(*groups, 64, 32, recipe="mxfp8").eval()
    apply(layer, name)
    for parameter in layer.parameters():
        parameter.data.mul_(1.5)
    y = run(layer)
    plain = kind.from_weight(layer.weight.detach(), layer.bias.detach(), recipe="mxfp8")
    assert_same(y, run(plain))
    actual = torch.autograd.grad(y.sum(), list(layer.parameters()), retain_graph=True)
    run(plain).sum().backward()
    tensors, gradients = (layer.weight, layer.bias), (plain.weight.grad, plain.bias.grad)
    torch.testing.assert_close(
        actual, torch.autograd.grad(tensors, list(layer.parameters()), gradients)
    )
    assert "in_features=64" in repr(layer)
    remove(layer, name)
    assert type(layer) is kind and layer.state_dict().keys() == {"weight", "bias"}
    assert_same(run(layer), y)


@old_weight_norm
@pytest.mark.parametrize("tool", [tool for tool in TOOLS if tool != "old spectral_norm"])
def test_a_packed_weight_refuses_to_be_computed_and_stays_whole(tool):
    layer = ng.nn.Linear(64, 32)
    before, keys = run(layer), layer.state_dict().keys()
    with pytest.raises((RuntimeError, ValueError), match=r"read-only|nvfp4.*does not have"):
        TOOLS[tool][0](layer, "weight")
    assert_same(run(layer), before)
    assert layer.state_dict().keys() == keys


@each_tool
@old_weight_norm
@torch.no_grad()
def test_a_packed_layer_adds_a_computed_bias(tool):
    layer = ng.nn.Linear(64, 32).eval()
    TOOLS[tool][0](layer, "bias")
    for _ in range(3):
        y, (x,) = run(layer), inputs_for(layer)
        assert_same(y, ng.gemm(x, layer.packed, bias=layer.bias))


@pytest.mark.parametrize("tool", ["prune", "parametrised norm"])
def test_a_computed_weight_compiles(tool):
    layer = ng.nn.Linear(64, 32, recipe="mxfp8")
    TOOLS[tool][0](layer, "weight")
    assert_same(torch.compile(layer, backend="aot_eager")(*inputs_for(layer)), run(layer))


def test_pruned_biases_of_experts_follow_their_parameters():
    module = experts()
    prune.l1_unstructured(module.down, "bias", 0.5)
    module.down.bias_orig.data.mul_(3)
    y = run(module)
    prune.remove(module.down, "bias")
    assert_same(y, run(module))
