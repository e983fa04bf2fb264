"""`from_pretrained` with another class or config than the checkpoint's."""

import json

import pytest
import torch
import transformers
from checkpoint_support import edit_json, logits, packed_formats, tiny_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import narrowgemm as ng

CheckpointError = ng.checkpoint.CheckpointError
TOKENS = torch.arange(3, 9)[None]


def saved(model, folder):
    ng.quantize_model(model)
    ng.save_pretrained(model, folder)
    return model, folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return saved(tiny_model("llama", tie_word_embeddings=False), tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize("kind", [AutoModel, transformers.MixtralModel])
def test_the_base_model_loads_alone(kind, tmp_path):
    model, folder = saved(tiny_model("mixtral"), tmp_path)
    with pytest.warns(UserWarning, match="no place for 1 .*lm_head"):
        base = ng.from_pretrained(folder, model_class=kind)
    assert type(base) is type(model.model) and packed_formats(base) == packed_formats(model.model)
    assert torch.equal(base(TOKENS)[0], model.model(TOKENS)[0])


@pytest.mark.filterwarnings("ignore:.*no place for")
def test_a_new_head_is_initialised_saved_and_resized(dense, tmp_path):
    model, folder = dense
    with pytest.warns(UserWarning, match=r"score\.weight, which are newly initialised"):
        classifier = ng.from_pretrained(
            folder, model_class=AutoModelForSequenceClassification, id2label=dict(enumerate("abc"))
        )
    weight = classifier.score.weight
    assert weight.shape == (3, 64) and weight.requires_grad and 0.15 < weight.std() < 0.25
    expected = model.model(TOKENS)[0][:, -1] @ weight.T
    torch.testing.assert_close(classifier(TOKENS).logits, expected)

    ng.save_pretrained(classifier, tmp_path)
    assert "lm_head.weight" not in ng.checkpoint.load(tmp_path)
    assert torch.equal(ng.from_pretrained(tmp_path).score.weight, weight)
    with pytest.raises(CheckpointError, match=r"score\.weight.* needs \(5, 64\)"):
        ng.from_pretrained(tmp_path, num_labels=5)
    with pytest.warns(UserWarning, match=r"score\.weight, which are newly"):
        wider = ng.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert wider(TOKENS).logits.shape == (1, 5)


def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path):
    text = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model, folder = saved(transformers.Qwen3_5ForConditionalGeneration(config).eval(), tmp_path)
    with pytest.warns(UserWarning, match="no place for .*visual"):
        loaded = ng.from_pretrained(
            folder, model_class=AutoModelForCausalLM, text_config={"rms_norm_eps": 1e-6}
        )
    assert type(loaded) is transformers.Qwen3_5ForCausalLM and packed_formats(loaded)
    torch.testing.assert_close(logits(loaded), logits(model))


def test_overrides_change_the_model_as_in_transformers(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    overrides = {"rms_norm_eps": 0.5, "use_cache": False, "torch_dtype": torch.bfloat16}
    habits = {"trust_remote_code": True, "low_cpu_mem_usage": True, "token": None}
    ours = ng.from_pretrained(tmp_path, **overrides, **habits)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, **overrides)
    assert ours.dtype == torch.bfloat16 and not ours.generation_config.use_cache
    assert torch.equal(logits(ours), logits(theirs))
    assert not torch.equal(logits(ours), logits(ng.from_pretrained(tmp_path, "bfloat16")))


def test_a_config_may_be_an_object_a_file_or_a_folder(dense, tmp_path):
    _, folder = dense
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    config.save_pretrained(tmp_path)
    before, expected = config.to_dict(), logits(ng.from_pretrained(folder, rms_norm_eps=0.5))
    for given in (config, tmp_path, str(tmp_path / "config.json")):
        assert torch.equal(logits(ng.from_pretrained(folder, config=given)), expected)
    assert config.to_dict() == before


def test_layers_may_be_left_out_but_not_invented(dense):
    model, folder = dense
    with pytest.warns(UserWarning, match=r"no place for .*layers\.1"):
        short = ng.from_pretrained(folder, num_hidden_layers=1)
    hidden = model(TOKENS, output_hidden_states=True).hidden_states[1]
    assert torch.equal(short(TOKENS).logits, model.lm_head(model.model.norm(hidden)))
    with pytest.raises(CheckpointError, match=r"no tensor for the model's .model\.layers\.2"):
        ng.from_pretrained(folder, num_hidden_layers=3)


def test_draft_layers_go_with_the_layers_that_are_left_out(tmp_path):
    saved(tiny_model("llama", num_hidden_layers=3), tmp_path)
    changes = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    edit_json(tmp_path / "config.json", lambda config: config.update(changes))
    with pytest.warns(UserWarning, match="no place for"):
        short = ng.from_pretrained(tmp_path, num_hidden_layers=1)
    ng.save_pretrained(short, tmp_path / "out")
    assert not any(".layers.2." in name for name in ng.checkpoint.load(tmp_path / "out"))


@pytest.mark.parametrize("lost", ["lm_head.weight", "model.norm.weight"])
def test_a_request_excuses_no_damage(dense, tmp_path, lost):
    tensors = load_file(dense[1] / "model.safetensors")
    del tensors[lost]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((dense[1] / "config.json").read_bytes())
    with pytest.raises(CheckpointError, match=f"no tensor for the model's '{lost}'"):
        ng.from_pretrained(tmp_path, model_class=AutoModelForCausalLM, use_cache=False)


class Subclass(transformers.LlamaForCausalLM):
    pass


def test_a_class_of_the_callers_own_loads_what_it_saved(tmp_path):
    model, folder = saved(Subclass(tiny_model("llama").config).eval(), tmp_path)
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["Subclass"]
    edit_json(folder / "config.json", lambda config: config.update(model_type="own"))
    loaded = ng.from_pretrained(folder, model_class=Subclass)
    assert type(loaded) is Subclass and torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_lables": 3}, TypeError, "Did you mean 'num_labels'"),
        ({"devicemap": "auto"}, TypeError, "Did you mean 'device_map'"),
        ({"to_dict": 1}, TypeError, "'to_dict'"),
        ({"quantization_config": {}}, ValueError, "NarrowConfig"),
        ({"model_class": "AutoModel"}, TypeError, "model_class is a str"),
        ({"model_class": transformers.GPT2Model}, ValueError, "takes a GPT2Config"),
        ({"config": {"use_cache": False}}, TypeError, "config is a dict"),
    ],
)
def test_a_bad_keyword_is_an_error(dense, options, error, message):
    with pytest.raises(error, match=message):
        ng.from_pretrained(dense[1], **options)
