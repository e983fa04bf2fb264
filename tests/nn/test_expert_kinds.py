"""Packing the layers that differ from `torch.nn.Linear` and from `moe`."""

import copy
import pickle

import pytest
import torch
from model_support import assert_near
from published_support import CONFIGS, float_model, is_available, text_logits, with_k_last
from support import on_each_device

import narrowgemm as ng

pytest.importorskip("transformers")

# Each has a module of experts that `moe` alone does not compute.
UNUSUAL = ("llama4", "step", "ergo")


def built(family):
    if not is_available(family):
        pytest.skip("this release of transformers lacks the model")
    return float_model(CONFIGS[family])


def experts_of(model):
    return next(each for name, each in model.named_modules() if name.endswith(".experts"))


def packed_and_twin(family):
    """The twin stays in float, with the values of the weights that were packed."""
    model = built(family)
    twin, report = copy.deepcopy(model), ng.quantize_model(model, "mxfp4")
    for name, view in with_k_last(twin).items():
        if name.rpartition(".")[0] in report.converted and not name.endswith("bias"):
            view.copy_(ng.quantize(view, "mxfp4").dequantize())
    return model, twin, report


def arguments_for(family, tokens=5):
    x = 3 * torch.randn(tokens, 64)
    weights, ids = torch.rand(tokens, 3).topk(2)
    if family != "llama4":
        return x, ids, weights
    shares = torch.zeros(tokens, 3).scatter(1, ids, weights)
    return ((shares.T[..., None] * x).flatten(0, 1),)


@pytest.mark.parametrize("family", [*UNUSUAL, "nemotron_h", "falcon"])
def test_every_layer_is_packed_and_computes_what_its_rounded_weights_do(family):
    model, twin, report = packed_and_twin(family)
    kinds = ("embed", "lm_head", "router", ".gate", "conv1d", "norm", "vision", "projector")
    assert [name for name in report.left if not any(kind in name for kind in kinds)] == []
    expected = text_logits(twin)
    assert_near(text_logits(model), expected)
    assert_near(text_logits(pickle.loads(pickle.dumps(model))), expected)
    ng.dequantize_model(model)
    assert list(map(type, model.modules())) == list(map(type, twin.modules()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(text_logits(model), expected)


@on_each_device
@pytest.mark.parametrize("family", UNUSUAL)
def test_results_and_gradients_are_the_float_modules(family, device):
    model, twin, _ = packed_and_twin(family)
    x, *routing = arguments_for(family)
    results = []
    for experts, place in ((experts_of(model).to(device), device), (experts_of(twin), "cpu")):
        leaf = x.to(place, copy=True).requires_grad_()
        y = experts(leaf, *[each.to(place) for each in routing])
        (y * x.to(place)).sum().backward()
        results.append((y, leaf.grad))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 2e-5 if device == "cpu" else 1e-2)


def test_llama_4_runs_only_the_experts_that_a_token_chose():
    experts = experts_of(packed_and_twin("llama4")[0])
    x = torch.randn(3, 2, 64)
    x[1] = 0
    expected = experts(x.view(6, 64))
    experts.down.packed.scale[1] = 0xFF  # NaN
    assert torch.equal(experts(x.view(6, 64)), expected)
    assert experts(torch.ones(6, 64))[2:4].isnan().all()


@pytest.mark.parametrize("family", UNUSUAL)
def test_from_float_shares_nothing(family):
    _, twin, _ = packed_and_twin(family)
    source, arguments = experts_of(twin), arguments_for(family)
    experts, expected = ng.nn.Experts.from_float(source, "mxfp4"), source(*arguments)
    for parameter in source.parameters():
        parameter.data.zero_()
    assert_near(experts(*arguments), expected)


def test_an_own_gate_can_be_batch_invariant():
    experts, arguments = experts_of(packed_and_twin("step")[0]), arguments_for("step", 37)
    experts.batch_invariant = True
    alone = [experts(*[each[[token]] for each in arguments]) for token in range(37)]
    assert torch.equal(torch.cat(alone), experts(*arguments))


@pytest.mark.parametrize("family", UNUSUAL)
def test_a_recipe_leaves_them(family):
    report = ng.convert_for_training(built(family), "mxfp8")
    (reason,) = [why for name, why in report.left.items() if name.endswith(".experts")]
    assert "only experts that moe computes" in reason


@pytest.mark.parametrize("family", UNUSUAL)
def test_lora_reaches_them(family):
    peft = pytest.importorskip("peft")
    model, twin, _ = packed_and_twin(family)
    names = [f"experts.{name}" for name, _ in experts_of(twin).named_parameters(recurse=False)]
    adapted = []
    for each in (model, twin):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=names, init_lora_weights=False
        )
        adapted.append(peft.get_peft_model(each, config))
    peft.set_peft_model_state_dict(adapted[0], peft.get_peft_model_state_dict(adapted[1]))
    assert_near(*map(text_logits, adapted))


@pytest.mark.parametrize("family", UNUSUAL)
def test_they_compile_as_one_graph(family):
    experts, arguments = experts_of(packed_and_twin(family)[0]), arguments_for(family)
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    with torch.no_grad():
        assert torch.equal(compiled(*arguments), experts(*arguments))


@pytest.mark.parametrize("family", UNUSUAL)
def test_expert_parallelism_refuses_them(family):
    experts = experts_of(packed_and_twin(family)[0])
    with pytest.raises((TypeError, ValueError), match=r"narrowgemm\.nn\.Experts|that moe has"):
        ng.parallel.ExpertParallel()._apply(experts, None)


class Presorted(torch.nn.Module):
    """Is called as Llama 4's experts are. `change` makes it compute something else."""

    def __init__(self, change):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(4, 32, 64))
        self.down_proj = torch.nn.Parameter(torch.randn(4, 32, 32))
        self.change = change

    def forward(self, x):
        gate, up = (x.view(4, -1, x.shape[1]) @ self.gate_up_proj).chunk(2, -1)
        return self.change(torch.nn.functional.silu(gate) * up @ self.down_proj).view_as(x)


@pytest.mark.parametrize(
    "change",
    [lambda y: y.flip(0), lambda y: y.flip(1), lambda y: y.masked_fill(y == 0, 1), torch.tanh],
)
def test_a_module_that_only_looks_like_llama_4s_is_refused(change):
    assert ng.nn.Experts.from_float(Presorted(torch.clone)).activation == ng.Gated("silu")
    with pytest.raises(ValueError, match="each expert its share of rows"):
        ng.nn.Experts.from_float(Presorted(change))
