"""Offsets stay on the device, so calls compile whole and CUDA graphs replay with new ones."""

import pytest
import torch
from compat_support import (
    ALPHA,
    FORMS,
    assert_same_bits,
    case,
    experts,
    offsets_of,
    operands,
    to,
    v1,
    v2,
)
from support import BF16, FP32, assert_same, ints, on_each_device
from torch.fx.experimental.proxy_tensor import make_fx

import narrowgemm as ng


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


@on_each_device
def test_row_major_weights_and_dynamic_rows_give_what_eager_gives(device):
    def product(**arguments):
        return ng.compat.scaled_mm(**arguments, out_dtype=BF16)

    # Inductor's C++ takes longer to start than all the other tests here take to run.
    function = compiled(product, "inductor" if device == "cuda" else "aot_eager")
    for m, stance in ((16, "default"), (40, "fail_on_recompile")):
        a, b, expected = operands(("row", "row"), m, 24, 32)
        arguments = to(device, v1(a, b) | {"mat2": b.data.T.contiguous()})
        for name in ("input", "scale_a"):
            torch._dynamo.mark_dynamic(arguments[name], 0)
        with torch.compiler.set_stance(stance):
            result = function(**arguments)
        assert (result.dtype, result.stride()) == (BF16, product(**arguments).stride())
        assert_same(result, expected.to(BF16))


@pytest.mark.parametrize("kinds", [("1x128", "128x128"), ("mxfp8", "nvfp4")], ids="-".join)
def test_declared_scaling_types_compile_under_the_patch(kinds):
    a, b, expected = operands(kinds, 5, 16, 160)
    with ng.compat.patch_torch():
        function = compiled(lambda arguments: torch.nn.functional.scaled_mm(**arguments))
        assert_same(function(v2(a, b)), expected.to(BF16))


@pytest.mark.parametrize(
    ("form", "kind"), [("2x3", "mxfp8"), ("2x2", "row"), ("2x2", "nvfp4"), ("3x2", "row")]
)
def test_grouped_calls_compile_once_for_all_offsets(form, kind):
    function = compiled(ng.compat.scaled_grouped_mm)
    for sizes, stance in (([32, 0, 160], "default"), ([160, 32, 0], "fail_on_recompile")):
        each = case(form, (kind, kind), sizes, m=8)
        with torch.compiler.set_stance(stance):
            assert_same(function(**each.v1()), each.expected().to(BF16))


def quantised_product(x, encode_scale, arguments):
    offsets = arguments["expert_offsets"], arguments["blockscale_offsets"]
    a, a_scale = ng.compat.nvfp4_quantize(x, encode_scale, *offsets)
    return a, ng.compat.nvfp4_grouped_mm(**arguments | {"a": a, "a_scale": a_scale})


@on_each_device
def test_quantising_and_multiplying_experts_compile_together(device):
    # Encode scales that differed by powers of two would hide a row given to the wrong expert.
    arguments = to(device, (torch.randn(138, 160), 100 * torch.rand(4), experts()[0]))
    function = compiled(quantised_product, "inductor" if device == "cuda" else "aot_eager")
    for actual, expected in zip(function(*arguments), quantised_product(*arguments), strict=True):
        assert_same_bits(actual, expected)


def test_no_traced_search_is_of_a_slice():
    """Before torch 2.13, Inductor on a GPU would search from the start of its storage."""
    graph = make_fx(quantised_product)(torch.randn(138, 160), ALPHA, experts()[0]).graph
    searches = graph.find_nodes(op="call_function", target=torch.ops.aten.searchsorted.Tensor)
    assert searches
    assert not any(each.args[0].target.is_view for each in searches)


def captured(function):
    """Capturing fails if anything reads back to the host."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["row", "mxfp8"])
@pytest.mark.parametrize("form", FORMS[:3])
def test_a_graph_replays_with_new_offsets(form, kind):
    before, after = [case(form, (kind, kind), sizes) for sizes in ([32, 0, 160], [160, 32, 0])]
    arguments = to("cuda", before.v1())
    graph, result = captured(lambda: ng.compat.scaled_grouped_mm(**arguments, out_dtype=FP32))
    for name, value in after.v1().items():
        arguments[name].copy_(value)
    graph.replay()
    assert_same(result, after.expected())


@pytest.mark.gpu
def test_a_graph_quantises_and_multiplies_with_new_experts():
    x, encode, arguments = to("cuda", (torch.randn(138, 160), ALPHA * 100, experts()[0]))
    graph, (_, result) = captured(lambda: quantised_product(x, encode, arguments))
    sizes = [1, 135, 1, 1]
    for name, value in offsets_of(sizes).items():
        arguments[name].copy_(value)
    arguments["problem_sizes"][:, 0] = ints(*sizes).cuda()
    graph.replay()
    assert result.isfinite().all()
    assert_same(result, quantised_product(x, encode, arguments)[1])
