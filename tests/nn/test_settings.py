"""`precision` and `batch_invariant` on modules, and `configure`."""

import copy
import io

import pytest
import torch
from invariance_support import assert_invariant, bits, mixture, tokens
from model_support import tiny_model
from support import FP32, ints

import narrowgemm as ng
from narrowgemm.nn import Experts, GroupedLinear, Linear, configure
from narrowgemm.nn.warming import rehearsals_of
from narrowgemm.ops.product_operator import meta_calls

M, SIZES = 40, (1, 1, 3, 13, 33)
INPUTS = [{}, {"activations": "mxfp8"}] + [
    {"activations": format, "input_scale": 0.02} for format in ("nvfp4", "fp8_tensor")
]


def experts_of(**options):
    return Experts(GroupedLinear(4, 128, 96, **options), GroupedLinear(4, 48, 128, **options))


def settings_of(calls):
    return {(call.precision, call.batch_invariant) for call in calls}


@pytest.mark.parametrize("options", INPUTS, ids=str)
@pytest.mark.parametrize("has_gradient", [False, True])
def test_layers_are_invariant(options, has_gradient):
    x, (*_, ids, weights) = tokens(M, 128, FP32), mixture("nvfp4", 4, 128, 48, M)
    linear = Linear(128, 53, batch_invariant=True, **options)
    experts = experts_of(batch_invariant=True, **options)
    with torch.set_grad_enabled(has_gradient):
        assert_invariant(lambda at: linear(x[at]), M, SIZES)
        assert_invariant(lambda at: experts(x[at], ids[at], weights[at]), M, SIZES)


@pytest.mark.parametrize("options", INPUTS, ids=str)
def test_every_product_of_every_module_takes_the_settings(options):
    with torch.device("meta"), torch.no_grad(), meta_calls() as calls:
        model = torch.nn.ModuleList([Linear(128, 8, **options), experts_of(**options)])
        configure(model, precision="exact", batch_invariant=True)
        x = torch.empty(3, 128)
        model[0](x)
        model[1](x, ints([0], [1], [2]), torch.empty(3, 1))
        model[1].gate_up(x, ng.Groups.from_sizes(ints(1, 1, 1, 0)))
    assert len(calls) == 4 and settings_of(calls) == {("exact", True)}


@torch.no_grad()
def test_a_change_is_not_hidden_by_the_plan_of_an_earlier_call():
    layer, x = Linear(2048, 53), tokens(1, 2048, FP32)
    for invariant in (False, True, True, False):
        layer.batch_invariant = invariant
        expected = ng.gemm(x, layer.packed, bias=layer.bias, batch_invariant=invariant)
        assert torch.equal(bits(layer(x)), bits(expected))
    assert not torch.equal(
        layer(x), ng.gemm(x, layer.packed, bias=layer.bias, batch_invariant=True)
    )


def test_settings_are_shown_and_survive_copies():
    layer = Linear.from_float(torch.nn.Linear(64, 8), precision="fast", batch_invariant=True)
    assert repr(layer).endswith("precision=fast, batch_invariant=True)")
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(layer), loaded, layer.bfloat16()):
        assert (twin.precision, twin.batch_invariant) == ("fast", True)
    assert (Linear(64, 8).precision, Linear(64, 8).batch_invariant) == ("high", False)


def test_experts_share_their_settings_with_their_layers():
    experts = Experts(GroupedLinear(2, 64, 64), GroupedLinear(2, 32, 64), batch_invariant=True)
    experts.precision = "fast"
    for each in (experts, experts.gate_up, experts.down):
        assert (each.precision, each.batch_invariant) == ("fast", True)
    experts.down.batch_invariant = False
    with pytest.raises(ValueError, match=r"gate_up has .* and down has .*; expected the same"):
        experts(torch.ones(1, 64), ints([0]), torch.ones(1, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "nvfp4"}, "activations is nvfp4.* expected a calibrated input_scale, or"),
        ({"activations": "fp8_tensor"}, "is fp8_tensor.* expected a calibrated input_scale, or"),
        ({"activations": "fp8_128x128"}, "spans 128 tokens; expected a format"),
        ({"recipe": "mxfp8"}, "trains under a recipe cannot be batch-invariant"),
    ],
)
def test_a_layer_that_cannot_be_invariant_is_refused_and_nothing_changes(options, message):
    with pytest.raises(ValueError, match=message):
        Linear(128, 8, batch_invariant=True, **options)
    model = torch.nn.Sequential(Linear(128, 128), Linear(128, 8, **options))
    with pytest.raises(ValueError, match=f"in 1, .*{message}"):
        configure(model, batch_invariant=True)
    with pytest.raises(ValueError, match=message):
        model[1].batch_invariant = True
    assert not any(layer.batch_invariant for layer in model)


def packed_layers(model):
    return [each for each in model.modules() if isinstance(each, Linear | GroupedLinear)]


def test_quantize_model_sets_every_packed_layer():
    model = tiny_model("qwen3_moe")
    ng.quantize_model(model, skip="experts")
    ng.quantize_model(model, "mxfp4", "mxfp8", precision="fast", batch_invariant=True)
    ng.quantize_model(model, include="head")
    *layers, head = packed_layers(model)
    assert len(layers) == 6 and settings_of(layers) == {("fast", True)}
    assert settings_of([head]) == {("high", False)}


def test_quantize_model_refuses_before_it_changes_anything():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), Linear(64, 64, recipe="mxfp8"))
    for options, message in (
        ({"activations": "nvfp4", "batch_invariant": True}, "activations is nvfp4, which cannot"),
        ({"skip": "1", "batch_invariant": True}, "in 1, a layer that trains under a recipe"),
        ({"precision": "low"}, "precision is 'low'"),
    ):
        with pytest.raises(ValueError, match=message):
            ng.quantize_model(model, **options)
        assert type(model[0]) is torch.nn.Linear
    ng.quantize_model(model, batch_invariant=True)
    x = tokens(M, 64, FP32)
    assert_invariant(lambda at: model(x[at]), M, SIZES)


def test_from_pretrained_sets_every_packed_layer(tmp_path):
    model = tiny_model("qwen3_moe")
    ng.quantize_model(model, "nvfp4", "nvfp4")
    ng.save_pretrained(model, tmp_path, loader="narrowgemm")
    layers = packed_layers(ng.from_pretrained(tmp_path, precision="fast", batch_invariant=True))
    assert len(layers) == 6 and settings_of(layers) == {("fast", True)}
    assert settings_of(packed_layers(ng.from_pretrained(tmp_path))) == {("high", False)}
    with pytest.raises(
        ValueError, match=r"in model\.layers\.0.*activations is nvfp4, which cannot"
    ):
        ng.from_pretrained(tmp_path, activations=True, batch_invariant=True)
    with pytest.raises(ValueError, match="precision is 'low'"):
        ng.from_pretrained(tmp_path / "not even read", precision="low")


@pytest.mark.parametrize("options", INPUTS[1:3], ids=str)
def test_layers_that_quantise_their_inputs_compile_whole(options):
    x, (*_, ids, weights) = tokens(M, 128, FP32), mixture("nvfp4", 4, 128, 48, M)
    experts = experts_of(batch_invariant=True, **options)
    compiled = torch.compile(experts, backend="eager", fullgraph=True)
    with torch.no_grad():
        expected = bits(experts(x, ids, weights))
        assert torch.equal(bits(compiled(x[:2], ids[:2], weights[:2])), expected[:2])


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="precision is 'low'; expected one of"):
        configure(torch.nn.ReLU(), precision="low")
    with pytest.raises(TypeError, match=r"batch_invariant is .*; expected a bool"):
        Linear(64, 8, batch_invariant="yes")
    with pytest.raises(ValueError, match="the layer's recipe has 'fast'"):
        Linear(64, 8, recipe="mxfp8", precision="exact")
    with pytest.raises(ValueError, match=r"set them with nn\.configure"):
        ng.warm_up(Linear(64, 8), 4, batch_invariant=True)


def test_warm_up_rehearses_each_layer_under_its_own_settings():
    model = torch.nn.ModuleList([Linear(64, 8), Linear(64, 8, batch_invariant=True)])
    model.append(experts_of(precision="fast", batch_invariant=True))
    with torch.no_grad(), meta_calls() as calls:
        for rehearsal in rehearsals_of(model, 4, top_k=1):
            operands = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda x: x.to("meta"), rehearsal.operands
            )
            rehearsal.run(2, torch.device("meta"), operands)
    assert settings_of(calls) == {("high", False), ("high", True), ("fast", True)}
