"""Eager calls skip the operator, and must differ from it in nothing but speed."""

import sys
import weakref

import pytest
import torch
from support import BF16, FP32, gaussian, ints, on_each_device
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import narrowgemm as ng


class Operators(TorchDispatchMode):
    """Any dispatch mode sends calls through the operators. This one notes which ran."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.namespace)
        return func(*args, **(kwargs or {}))


def leaf(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype).requires_grad_()


def packed(*shape, format="nvfp4"):
    return ng.quantize(torch.randn(shape), format)


def dense():
    x, weight, bias = leaf(2, 3, 64), packed(8, 64), leaf(8)
    return lambda: ng.gemm(x, weight, bias=bias), [x, bias]


def with_epilogue():
    a, b, c, alpha = leaf(3, 64), leaf(8, 64), leaf(3, 8), leaf(dtype=FP32)
    epilogue = ng.Epilogue(alpha, 0.5, c, ng.Gated(limit=7.0))
    return lambda: ng.gemm(a, b, epilogue=epilogue), [a, b, c, alpha]


def grouped():
    a, b, gather = leaf(4, 64), leaf(2, 8, 64), ints(3, 0, 0, 1, 2)
    groups = ng.Groups.from_starts(ints(0, 2), 4)
    return lambda: ng.grouped_gemm(a, b, groups, gather=gather), [a, b]


def lists():
    a, b = [leaf(3, 64), leaf(2, 32)], [packed(8, 64), leaf(8, 32)]
    return lambda: torch.cat(ng.grouped_gemm(a, b)), [*a, b[1]]


def twice_and_into_out():
    a = leaf(3, 64)
    return lambda: ng.gemm(a, a, out=a.new_empty(3, 3)), [a]


def moe(input_format=None):
    x, gains, ids = leaf(5, 64), leaf(5, 2, dtype=FP32), torch.randint(-1, 2, (5, 2))
    weights = packed(2, 64, 64), leaf(2, 64, 32)
    return lambda: ng.moe(x, *weights, ids, gains, input_format=input_format), [
        x,
        gains,
        weights[1],
    ]


def layer(**options):
    module, x = ng.nn.Linear(64, 8, dtype=BF16, **options), leaf(2, 3, 64)
    module.eval()  # so that no amax history grows between the runs that are compared
    return lambda: module(x), [x, *(each for each in module.parameters() if each.requires_grad)]


CASES = {
    **{case.__name__: case for case in (dense, with_epilogue, grouped, lists, twice_and_into_out)},
    "moe": moe,
    "moe_quantized": lambda: moe("mxfp8"),
    "packed_layer": lambda: layer(weights="fp8_row"),
    "quantized_input": lambda: layer(weights="nvfp4", activations="nvfp4"),
    "recipe": lambda: layer(recipe="nvfp4"),
    "delayed_recipe": lambda: layer(recipe="fp8_delayed"),
}
each_case = pytest.mark.parametrize("case", CASES)


def step(forward, leaves):
    """The result, the gradients, and what was saved."""
    saved = []
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append((x.shape, x.dtype)) or x.clone(), lambda x: x
    ):
        result = forward()
    return [result, *torch.autograd.grad(result, leaves, torch.randn_like(result))], saved


def assert_equal(found, expected):
    for each, wanted in zip(found, expected, strict=True):
        assert each.dtype == wanted.dtype and torch.equal(each, wanted)


@on_each_device
@each_case
def test_the_bits_and_the_saved_tensors_are_the_operators(case, device):
    with torch.device(device):
        forward, leaves = CASES[case]()
    with Operators() as mode:
        expected, expected_saved = step(forward, leaves)
    assert "narrowgemm" in mode.seen
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found, saved = step(forward, leaves)
        assert not [event for event in profile.events() if event.name.startswith("narrowgemm::")]
        assert_equal(found, expected)
        assert saved == expected_saved


@pytest.mark.parametrize("reentrant", [False, True])
@each_case
def test_checkpointing_changes_no_bit(case, reentrant):
    forward, leaves = CASES[case]()

    def gradients(run):
        torch.manual_seed(1)
        for each in leaves:
            each.grad = None
        run().square().sum().backward()
        return [each.grad for each in leaves]

    again = gradients(lambda: checkpoint(lambda _: forward(), leaves[0], use_reentrant=reentrant))
    assert_equal(again, gradients(forward))


def test_a_cached_plan_takes_each_calls_own_numbers():
    a, b, starts = leaf(4, 64), leaf(2, 8, 64), ints(0, 1)

    def forward(alpha, total):
        groups = ng.Groups.from_starts(starts, total)
        return ng.grouped_gemm(a, b, groups, epilogue=ng.Epilogue(alpha)).sum()

    numbers = [(0.5, 4), (0.25, 4), (0.5, 2), (0.5, 4)]
    losses = [forward(*each) for each in numbers]
    for loss, each in zip(losses, numbers, strict=True):
        with Operators():
            expected = torch.autograd.grad(forward(*each), [a, b])
        assert_equal(torch.autograd.grad(loss, [a, b]), expected)


def test_a_cached_plan_follows_which_tensors_need_gradients():
    tensors = [leaf(3, 64), leaf(8, 64), leaf(8)]
    expected = torch.autograd.grad(ng.gemm(*tensors[:2], bias=tensors[2]).sum(), tensors)
    for which in (0, 1, 2, 0):
        a, b, bias = [x if i == which else x.detach() for i, x in enumerate(tensors)]
        (found,) = torch.autograd.grad(ng.gemm(a, b, bias=bias).sum(), tensors[which])
        assert torch.equal(found, expected[which])


def test_saved_tensors_are_version_checked_and_then_released():
    x, weight = leaf(3, 64), packed(8, 64)
    for _ in range(2):
        result = ng.gemm(x, weight)
        weight.data.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    result, codes = ng.gemm(x, weight).relu_(), weakref.ref(weight.data)
    del weight
    assert codes() is not None
    result.sum().backward()
    assert codes() is None
    with pytest.raises(RuntimeError, match="second time"):
        result.sum().backward()


@pytest.mark.parametrize("case", ["dense", "moe", "recipe"])
def test_gradients_that_are_more_than_their_memory(case):
    forward, leaves = CASES[case]()
    result = forward()
    incoming = torch.randn_like(result)

    def gradients(given):
        torch.manual_seed(1)
        return torch.autograd.grad(result, leaves, given, retain_graph=True)

    assert_equal(gradients(torch._neg_view(-incoming)), gradients(incoming))
    # The gradient of sgn is one of autograd's zero tensors.
    assert not any(each.any() for each in torch.autograd.grad(result.sgn().sum(), leaves))


@each_case
def test_a_gradient_of_a_gradient_raises(case):
    forward, leaves = CASES[case]()
    (first,) = torch.autograd.grad(forward().square().sum(), leaves[0], create_graph=True)
    with pytest.raises(ng.UnsupportedError, match="no gradient"):
        first.sum().backward()


def test_compiled_autograd_traces_an_eager_backward_pass():
    forward, leaves = dense()
    expected = torch.autograd.grad(forward().sum(), leaves)
    loss = forward().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_equal([each.grad for each in leaves], expected)


def test_a_gradient_adds_few_python_calls():
    """Through the operator it took 98."""
    x, weight, calls = leaf(1, 64), packed(8, 64), []
    ng.gemm(x, weight)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        ng.gemm(x, weight)
    finally:
        sys.setprofile(None)
    assert len(calls) <= 25, calls


def functions():
    weight, experts = gaussian("nvfp4", 8, 64), (packed(2, 64, 64), packed(2, 64, 32))
    routing = torch.zeros(2, 1, dtype=torch.int64), torch.ones(2, 1)
    return {
        "gemm": lambda x: ng.gemm(x, weight),
        "moe": lambda x: ng.moe(x, *experts, *routing, input_format="mxfp8"),
        "layer": ng.nn.Linear.from_weight(weight),
        "quantized_input": ng.nn.Linear.from_weight(weight, activations="mxfp8"),
        "recipe": ng.nn.Linear(64, 8, recipe="mxfp8"),
    }


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


TRANSFORMS = {
    "torch.jit.trace": lambda function, x: torch.jit.trace(function, x),
    "torch.vmap": lambda function, x: torch.vmap(function)(x[None]),
    "torch.func.grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "vectorize=True": lambda function, x: torch.autograd.functional.jacobian(
        function, x, vectorize=True
    ),
    "forward mode": with_tangent,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["gemm", "moe", "layer", "quantized_input", "recipe"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_that_cannot_work_is_named(transform, name):
    function, x = functions()[name], torch.randn(2, 64)
    expected = function(x)
    with pytest.raises(ng.UnsupportedError, match=transform):
        TRANSFORMS[transform](function, x)
    assert torch.equal(function(x), expected)


def test_transforms_pass_over_a_product_that_they_do_not_reach():
    x, weight, heads = torch.randn(2, 64), packed(8, 64), torch.randn(3, 8)
    features = ng.gemm(x, weight)

    def loss(head):
        return (ng.gemm(x, weight) * head).sum()

    assert torch.equal(torch.vmap(torch.func.grad(loss))(heads), features.sum(0).expand(3, 8))
    assert torch.equal(torch.func.functionalize(ng.gemm)(x, weight), features)
