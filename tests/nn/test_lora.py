"""PEFT's LoRA over a packed model."""

import copy

import pytest
import torch
from model_support import assert_near, rounded_twin, tiny_model
from support import assert_same

import narrowgemm as ng

peft = pytest.importorskip("peft")
IDS = torch.arange(3, 19).view(2, 8)


def packed(kind="llama", **options):
    torch.manual_seed(1)
    model = tiny_model(kind)
    ng.quantize_model(model, **options)
    return model


def adapted(model, targets=("q_proj", "v_proj", "o_proj"), **options):
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def gradients(model):
    model(IDS, labels=IDS).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"targets": "all-linear"}), ("llama", {"use_dora": True}), ("gpt_oss", {})],
)
def test_an_adapter_gets_the_gradients_that_it_would_over_the_exact_values(kind, options):
    source = tiny_model(kind)
    model = copy.deepcopy(source)
    twin = rounded_twin(source, ng.quantize_model(model), "nvfp4")
    actual, expected = gradients(adapted(model, **options)), gradients(adapted(twin, **options))
    assert len(actual) >= 6 and actual.keys() == expected.keys()
    for name, gradient in actual.items():
        assert_near(gradient, expected[name], 1e-3)


@pytest.mark.parametrize(("kind", "activations"), [("llama", None), ("qwen3_moe", "mxfp8")])
def test_an_adapter_trains_saves_and_reloads(kind, activations, tmp_path):
    model = adapted(packed(kind, activations=activations).bfloat16())
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(12):
        optimizer.zero_grad()
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]
    model.save_pretrained(tmp_path)
    base = packed(kind, activations=activations).bfloat16()
    assert_same(peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits, model(IDS).logits)


def test_transformers_saves_an_adapter_of_its_own(tmp_path):
    model, base = packed(), packed()
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    base.load_adapter(tmp_path)
    assert_same(base(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_an_adapter_is_prepared_and_checkpointed_as_usual(reentrant):
    model = peft.prepare_model_for_kbit_training(packed("qwen3_moe").bfloat16())
    expected = gradients(adapted(copy.deepcopy(model)))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    actual = gradients(adapted(model).train())
    assert len(actual) == 6
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_loses_nothing(safe_merge, use_dora):
    model = adapted(packed(), use_dora=use_dora)
    before = model(IDS).logits
    with pytest.raises(RuntimeError, match=r"read-only.*LoRA"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same(model(IDS).logits, before)
    assert_same(model.unload()(IDS).logits, packed()(IDS).logits)


def test_an_initialisation_that_rewrites_the_weight_is_refused():
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa")
    with pytest.raises(RuntimeError, match="read-only"):
        peft.get_peft_model(packed(), config)


def config_on(*parameters, modules=("q_proj",)):
    options = {"target_modules": list(modules), "target_parameters": list(parameters) or None}
    return peft.LoraConfig(r=4, init_lora_weights=False, **options)


def with_first_adapter(model):
    return adapted(model, ["v_proj"])


WAYS_TO_ADAPT = {
    "get_peft_model": lambda model, config, folder: peft.get_peft_model(model, config),
    "mixed": lambda model, config, folder: peft.get_peft_model(model, config, mixed=True),
    "inject": lambda model, config, folder: peft.inject_adapter_in_model(config, model),
    "from_pretrained": lambda model, config, folder: peft.PeftModel.from_pretrained(model, folder),
    "add a second": lambda model, config, _: with_first_adapter(model).add_adapter("b", config),
    "load a second": lambda model, _, folder: with_first_adapter(model).load_adapter(folder, "b"),
    "transformers adds": lambda model, config, folder: model.add_adapter(config),
    "transformers loads": lambda model, config, folder: model.load_adapter(str(folder)),
}


@pytest.mark.parametrize("way", WAYS_TO_ADAPT)
@pytest.mark.parametrize(
    ("kind", "target"), [("qwen3_moe", "mlp.experts.gate_up_proj"), ("gpt_oss", "down_proj")]
)
def test_an_adapter_on_packed_experts_is_refused(kind, target, way, tmp_path):
    peft.get_peft_model(tiny_model(kind), config_on(target)).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=f"{target.split('.')[-1]} of packed experts"):
        WAYS_TO_ADAPT[way](packed(kind), config_on(target), tmp_path)


def test_a_refused_adapter_leaves_the_model_as_it_was():
    """PEFT turns these names, which are those of older checkpoints, into `target_parameters`."""
    model = packed("qwen3_moe")
    with pytest.raises(RuntimeError, match="packed experts"):
        adapted(model, ["q_proj", "gate_proj", "up_proj", "down_proj"])
    assert_same(model(IDS).logits, packed("qwen3_moe")(IDS).logits)


def test_the_weights_of_an_adapter_on_experts_are_not_dropped_as_unexpected():
    config = config_on("mlp.experts.down_proj")
    state = peft.get_peft_model_state_dict(peft.get_peft_model(tiny_model("qwen3_moe"), config))
    with pytest.raises(RuntimeError, match="adapter of packed experts"):
        peft.set_peft_model_state_dict(adapted(packed("qwen3_moe"), ["q_proj"]), state)


def test_an_adapter_on_the_parameter_of_a_packed_linear_is_refused():
    with pytest.raises(RuntimeError, match="weight of a packed layer"):
        peft.get_peft_model(packed(), config_on("v_proj.weight"))


def test_parameters_that_are_still_floats_take_an_adapter():
    config = config_on("mlp.experts.down_proj", "mlp.gate.weight")
    assert len(gradients(peft.get_peft_model(packed("qwen3_moe", skip="experts"), config))) == 6
    router = peft.get_peft_model(packed("qwen3_moe"), config_on("mlp.gate.weight"))
    assert len(gradients(router)) == 4


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.filterwarnings("ignore:all-linear leaves packed experts")
def test_all_linear_adapts_the_rest_of_a_packed_mixture(kind, tmp_path):
    model = adapted(packed(kind), "all-linear")
    assert len(gradients(model)) >= 8
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(packed(kind), tmp_path)
    assert_same(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("way", ["from_pretrained", "load a second", "transformers loads"])
@pytest.mark.filterwarnings("ignore:all-linear leaves packed experts")
def test_an_all_linear_adapter_that_was_trained_on_float_experts_is_refused(way, tmp_path):
    adapted(tiny_model("qwen3_moe"), "all-linear").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="of packed experts"):
        WAYS_TO_ADAPT[way](packed("qwen3_moe"), None, tmp_path)


def test_packing_an_adapted_model_leaves_the_adapter_trainable():
    model = adapted(tiny_model("llama"))
    report = ng.quantize_model(model)
    assert sum(reason == "it is a LoRA adapter" for reason in report.left.values()) == 6
    assert len(report.converted) == 7
    assert [bool(each.any()) for each in gradients(model).values()] == [True] * 6
