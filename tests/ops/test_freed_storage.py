"""A tensor whose storage was freed or shrunk is named in an error, and never read."""

import copy
import pickle

import pytest
import torch
from storage_support import (
    CASES,
    PRODUCTS,
    assert_named,
    bound,
    dense,
    each_loss,
    grouped,
    nvfp4,
    packed,
    spoil_each,
    warmed,
)
from support import FP32, gaussian, ints, on_each_device

import narrowgemm as ng
from narrowgemm import torch_internals
from narrowgemm.ops import execution


@on_each_device
@each_loss
@pytest.mark.parametrize("case", CASES)
def test_on_the_first_call_and_after_a_plan_is_cached(case, offset, keeps, device, monkeypatch):
    monkeypatch.setattr(execution, "_plans", {})
    spoil_each(CASES[case], device, offset, keeps, lambda call, tensors: call)
    spoil_each(CASES[case], device, offset, keeps, warmed)


@each_loss
@pytest.mark.parametrize("case", PRODUCTS)
def test_where_a_gradient_is_needed(case, offset, keeps):
    def prepare(call, tensors):
        tensors[next(name for name in ("c", "a", "x") if name in tensors)].requires_grad_()
        return warmed(call, tensors)

    spoil_each(PRODUCTS[case], "cpu", offset, keeps, prepare)


@pytest.mark.parametrize("case", PRODUCTS)
def test_without_torchs_guards(case, monkeypatch):
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(torch_internals, "_TensorGuards", None)
    spoil_each(PRODUCTS[case], "cpu", 64, lambda size: size - 1, warmed)


@pytest.mark.parametrize("function", [copy.deepcopy, pickle.dumps])
def test_a_copy_of_an_operand(function):
    def case():
        return nvfp4("ScaledTensor", 8, 64), lambda t: bound(function, packed(t, "ScaledTensor"))

    spoil_each(case, "cpu", 0, lambda size: 0, warmed)


@pytest.mark.parametrize("case", CASES)
def test_a_zero_tensor_has_a_size_and_no_memory(case):
    tensors, bind = CASES[case]()
    warmed(bind(tensors), tensors)
    # A Parameter's memory cannot be swapped for a zero tensor's.
    for name in tensors.keys() - ({"weight", "bias"} if case == "recipe" else set()):
        zero = torch._efficientzerotensor(tensors[name].shape, dtype=tensors[name].dtype)
        with pytest.raises(ValueError, match="zero tensors"):
            bind(tensors | {name: zero})()


@on_each_device
@each_loss
def test_a_layer_that_repeats_from_addresses(offset, keeps, device):
    def case():
        def bind(t):
            layer = ng.nn.Linear.from_weight(packed(t, "b"), t["bias"]).requires_grad_(False)
            layer.weight_e2m1.data, layer.scale_16_e4m3.data = t["b.data"], t["b.scale"]
            layer.global_scale.data = t["b.global_scale"].view(torch.int32)
            layer.bias.data = t["bias"]
            return bound(layer, t["a"])

        return dense()[0], bind

    spoil_each(case, device, offset, keeps, warmed)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"activations": "nvfp4"}, {"activations": "fp8_tensor", "input_scale": 0.5}],
    ids=["weights", "dynamic", "static"],
)
@pytest.mark.parametrize("kind", ["linear", "grouped", "experts"])
def test_every_tensor_of_every_packed_module(kind, options, autocasts):
    def build():
        """The call, and every tensor that it reads."""
        inputs, first = [torch.randn(3, 64)], ng.nn.GroupedLinear(2, 64, 64, **options)
        if kind == "linear":
            module, arguments = ng.nn.Linear(64, 8, **options), inputs
        elif kind == "grouped":
            inputs += [ints(1, 2), ints(2, 0, 1)]
            module, arguments = first, [inputs[0], ng.Groups.from_sizes(inputs[1]), inputs[2]]
        else:
            inputs += [torch.randint(2, (3, 2)), torch.rand(3, 2)]
            down = ng.nn.GroupedLinear(2, 32, 64, **options)
            module, arguments = ng.nn.Experts(first, down), inputs
        return bound(module, *arguments), [*inputs, *module.parameters(), *module.buffers()]

    for index in range(len(build()[1])):
        call, tensors = build()
        with torch.autocast("cpu", enabled=autocasts):
            warmed(call, tensors)
            tensors[index].untyped_storage().resize_(0)
            with pytest.raises(ValueError, match="has a storage of 0 bytes"):
                call()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["b.data", "b.scale", "bias", "groups.values", "gather", "a"])
def test_a_tensor_freed_between_the_forward_and_the_backward_pass(name, compiles):
    tensors, _ = grouped()
    tensors = {key: each.clone() for key, each in tensors.items()}
    options = {"gather": tensors["gather"], "bias": tensors["bias"]}
    options["epilogue"] = ng.Epilogue(activation="silu")
    groups = ng.Groups.from_starts(tensors["groups.values"], 4)
    call = bound(
        ng.grouped_gemm, tensors["a"].requires_grad_(), packed(tensors, "b"), groups, **options
    )
    torch.compiler.reset()
    loss = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiles else call)().sum()
    tensors[name].untyped_storage().resize_(0)
    assert_named(name, loss.backward)


def test_a_master_weight_freed_before_the_backward_pass():
    layer = ng.nn.Linear(64, 8, recipe="mxfp8")
    loss = layer(torch.randn(2, 64, requires_grad=True)).sum()
    layer.weight.untyped_storage().resize_(0)
    assert_named("b", loss.backward)


def test_memory_that_comes_back_before_the_backward_pass_serves():
    """As under FSDP, which frees a weight after the forward pass, and gathers it again."""
    a, b = torch.randn(2, 64, requires_grad=True), gaussian("mxfp4", 8, 64)
    (expected,) = torch.autograd.grad(ng.gemm(a, b).sum(), a)
    loss, codes = ng.gemm(a, b).sum(), b.data.clone()
    b.data.untyped_storage().resize_(0)
    b.data.untyped_storage().resize_(codes.nbytes)
    b.data.data.copy_(codes)
    assert torch.equal(torch.autograd.grad(loss, a)[0], expected)


def test_views_that_need_less_than_their_size_still_serve():
    row, b = torch.randn(65)[1:], torch.randn(8, 64)
    assert torch.equal(ng.gemm(row.expand(9, 64), b), ng.gemm(row.repeat(9, 1), b))
    empty = torch.randn(4, 64)[4:]
    empty.untyped_storage().resize_(0)
    assert ng.gemm(empty, b).shape == (0, 8)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("data", torch.Tensor.bfloat16),
        ("scale", lambda scale: scale.view(torch.uint8).bfloat16()),
        ("scale", lambda scale: scale[:4]),
        ("global_scale", torch.Tensor.bfloat16),
        ("global_scale", lambda scale: torch.ones(3, dtype=FP32)),
    ],
)
def test_a_part_that_was_cast_or_cut_since_it_was_checked(part, change):
    a, b = torch.randn(2, 64), gaussian("nvfp4", 8, 64)
    calls = bound(ng.gemm, a, b), bound(ng.grouped_gemm, [a], [b])
    for call in calls:
        call()
    getattr(b, part).data = change(getattr(b, part))
    for call in calls:
        with pytest.raises((TypeError, ValueError), match=rf"^b\.{part}\b"):
            call()
