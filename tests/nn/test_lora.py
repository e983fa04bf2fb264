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


def test_parameters_that_are_still_floats_take_an_adapter():
    config = config_on("mlp.experts.down_proj", "mlp.gate.weight")
    assert len(gradients(peft.get_peft_model(packed("qwen3_moe", skip="experts"), config))) == 6
    router = peft.get_peft_model(packed("qwen3_moe"), config_on("mlp.gate.weight"))
    assert len(gradients(router)) == 4


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_all_linear_adapts_a_packed_mixture(kind, tmp_path):
    model = adapted(packed(kind), "all-linear")
    assert len(gradients(model)) >= 8
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(packed(kind), tmp_path)
    assert_same(loaded(IDS).logits, model(IDS).logits)


def test_packing_an_adapted_model_leaves_the_adapter_trainable():
    model = adapted(tiny_model("llama"))
    report = ng.quantize_model(model)
    assert sum(reason == "it is a LoRA adapter" for reason in report.left.values()) == 6
    assert len(report.converted) == 7
    assert [bool(each.any()) for each in gradients(model).values()] == [True] * 6
