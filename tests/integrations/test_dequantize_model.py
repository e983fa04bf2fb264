"""`dequantize_model`."""

import copy
import json
import pickle

import accelerate
import pytest
import torch
import transformers
from adapter_support import (
    IDS,
    MIXTURES,
    adapted,
    float_model,
    logits,
    packed_and_twin,
    packed_model,
    perturbed,
    stacks_of,
)
from model_support import assert_near
from support import assert_same, on_each_device

import narrowgemm as ng
from narrowgemm.nn.originals import ORIGINAL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_is_the_twin(model, twin):
    assert repr(model) == repr(twin)
    assert [type(each) for each in model.modules()] == [type(each) for each in twin.modules()]
    assert list(model.state_dict()) == list(twin.state_dict())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(each.is_contiguous() and each.requires_grad for each in model.parameters())
    assert_same(logits(model), logits(twin))


def assert_saves_as_a_float_model(model, folder):
    model.save_pretrained(folder)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    loaded, outcome = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(outcome.values())
    assert_same(logits(loaded), logits(model))
    return loaded


@pytest.mark.parametrize("family", ["llama", "gpt2", *MIXTURES])
def test_a_packed_model_becomes_the_float_one_with_its_values(family, tmp_path):
    model, twin = packed_and_twin(family)
    ng.save_pretrained(model, tmp_path / "packed")
    assert ng.dequantize_model(model) is model
    assert_is_the_twin(model, twin)
    loaded = ng.dequantize_model(ng.from_pretrained(tmp_path / "packed"))
    assert_is_the_twin(loaded, twin)
    assert_saves_as_a_float_model(loaded, tmp_path / "float")


def test_a_model_that_was_packed_as_it_loaded_loses_its_quantiser(tmp_path):
    float_model("gpt_oss").save_pretrained(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "source", quantization_config=ng.NarrowConfig("mxfp4")
    )
    assert_is_the_twin(ng.dequantize_model(model), packed_and_twin("gpt_oss")[1])
    assert_saves_as_a_float_model(model, tmp_path / "float")


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize("include", [["head", "embeddings"], ["head"], ["embeddings"]])
def test_a_packed_head_and_table_stay_tied_if_their_values_do(family, include, tmp_path):
    model = float_model(family, head_dim=32)
    ng.quantize_model(model, include=include)
    ng.save_pretrained(model, tmp_path / "packed")
    expected, is_tied = logits(model), torch.equal(model.lm_head.weight, table_of(model))
    for each in (model, ng.from_pretrained(tmp_path / "packed")):
        ng.dequantize_model(each).tie_weights()
        assert repr(each) == repr(float_model(family, head_dim=32))
        assert_near(logits(each), expected, 1e-4)
        for one in (each, assert_saves_as_a_float_model(each, tmp_path / "float")):
            assert (
                (one.lm_head.weight is table_of(one)) == one.config.tie_word_embeddings == is_tied
            )


def table_of(model):
    return model.get_input_embeddings().weight


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_a_pickle_unpacks_whether_or_not_it_knows_its_classes(family):
    model, twin = packed_and_twin(family)
    assert_is_the_twin(ng.dequantize_model(pickle.loads(pickle.dumps(model))), twin)
    for module in model.modules():
        vars(module).pop(ORIGINAL, None)
    assert_is_the_twin(ng.dequantize_model(model), twin)


def test_a_model_that_trained_under_a_recipe_gets_its_first_classes_back():
    model, twin = float_model("gpt_oss"), packed_and_twin("gpt_oss")[1]
    ng.convert_for_training(model, "mxfp8")
    ng.quantize_model(model, "mxfp4")
    assert_is_the_twin(ng.dequantize_model(model), twin)


@on_each_device
@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("gpt_oss", [["q_proj"], stacks_of("gpt_oss")], {}),
        ("qwen3_moe", ["all-linear"], {}),
        ("gpt2", [["c_attn", "c_proj"]], {"use_dora": True}),
    ],
)
def test_peft_then_merges_as_usual(family, targets, options, device, tmp_path):
    model = perturbed(adapted(packed_model(family), *targets, **options)).to(device)
    expected, trained = logits(model), model.get_nb_trainable_parameters()[0]
    ng.dequantize_model(model)
    assert model.get_nb_trainable_parameters()[0] == trained
    assert_near(logits(model), expected, 1e-4)
    merged = model.merge_and_unload().cpu()
    assert_near(logits(assert_saves_as_a_float_model(merged, tmp_path)), expected, 1e-4)


def test_dora_on_gpt2_survives_packing():
    model, twin = float_model("gpt2"), packed_and_twin("gpt2")[1]
    model, twin = [adapted(each, ["c_proj"], use_dora=True) for each in (model, twin)]
    twin.load_state_dict({k: v for k, v in model.state_dict().items() if "lora" in k}, strict=False)
    ng.quantize_model(model, "mxfp4")
    assert_near(logits(model), logits(twin), 1e-4)


class Described(torch.nn.Linear):
    def extra_repr(self):
        return "described"


def test_subclasses_ties_hooks_and_biases_are_kept():
    model = torch.nn.Sequential(Described(32, 32), torch.nn.Linear(32, 32), ng.nn.Linear(32, 8))
    model[1].weight = model[0].weight
    ng.quantize_model(model, activations="mxfp8")
    model.bfloat16()[1].register_forward_hook(lambda module, inputs, y: y * 0)
    biases, values = [each.bias for each in model], model[2].packed.dequantize(torch.bfloat16)
    ng.dequantize_model(model)
    assert [type(each) for each in model] == [Described, torch.nn.Linear, torch.nn.Linear]
    assert model[0].weight is model[1].weight
    assert all(layer.bias is bias for layer, bias in zip(model, biases, strict=True))
    assert_same(model[2].weight, values)
    assert_same(model(torch.ones(32, dtype=torch.bfloat16)), biases[2])
    assert len(ng.quantize_model(model).converted) == 3


def test_a_frozen_model_stays_frozen():
    model = ng.dequantize_model(packed_model().requires_grad_(False))
    assert not any(each.requires_grad for each in model.parameters())


def test_what_cannot_be_unpacked_is_refused_before_any_change():
    experts = ng.nn.Experts(ng.nn.GroupedLinear(4, 64, 64), ng.nn.GroupedLinear(4, 32, 64))
    model = torch.nn.Sequential(ng.nn.Linear(64, 64), experts)
    with pytest.raises(ValueError, match="1 was built as a packed Experts"):
        ng.dequantize_model(model)
    assert type(model[0]) is ng.nn.Linear
    model = packed_model()
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu"))
    with pytest.raises(ValueError, match="q_proj is offloaded"):
        ng.dequantize_model(offloaded)
    assert_same(offloaded(IDS).logits, logits(model))
    with pytest.raises(TypeError, match="model"):
        ng.dequantize_model("folder")


@pytest.mark.parametrize("part", ["", "model.layers"])
def test_packing_again_forgets_the_inputs_that_the_old_checkpoint_declared(tmp_path, part):
    packed_model("mixtral", weights="mxfp4", activations="mxfp8").save_pretrained(tmp_path)
    model = ng.from_pretrained(tmp_path)
    ng.dequantize_model(model.get_submodule(part))
    ng.quantize_model(model, "fp8")
    model.save_pretrained(tmp_path)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert not any(each.get("input_activations") for each in groups["config_groups"].values())


def test_a_part_that_transformers_keeps_no_ties_for():
    class Part(transformers.PreTrainedModel):
        """Like Inkling's audio model, it never calls `post_init`."""

    model, twin = packed_and_twin("llama")
    model.part = Part(transformers.PreTrainedConfig())
    assert_same(logits(ng.dequantize_model(model)), logits(twin))
