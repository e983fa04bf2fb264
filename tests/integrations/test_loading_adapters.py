"""`from_pretrained` on an adapter's folder."""

import shutil

import huggingface_hub
import pytest
import torch
import transformers
from adapter_support import (
    IDS,
    adapted,
    float_model,
    logits,
    packed_and_twin,
    peft,
    perturbed,
    stacks_of,
)
from checkpoint_support import edit_json
from model_support import assert_near
from support import on_each_device

import narrowgemm as ng
from narrowgemm.checkpoint import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def saved_base(folder, family="llama"):
    """Writes the packed model, and returns its float twin."""
    model, twin = packed_and_twin(family)
    ng.save_pretrained(model, folder / "base")
    twin.name_or_path = str(folder / "base")
    return twin


def saved_adapter(folder, model, *targets, **options):
    model = perturbed(adapted(model, *targets, **options)).eval()
    model.save_pretrained(folder / "adapter")
    return model


def name_base(folder, name, **others):
    changes = {"base_model_name_or_path": name, **others}
    edit_json(folder / "adapter" / "adapter_config.json", lambda each: each.update(changes))


@on_each_device
@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("qwen3_moe", ["all-linear"], {}),
        ("gpt_oss", [["q_proj"], stacks_of("gpt_oss")], {"bias": "all"}),
        ("llama", [["q_proj", "embed_tokens"]], {"use_dora": True}),
        ("llama", [["q_proj"]], {"modules_to_save": ["lm_head", "o_proj"]}),
        ("llama", [["q_proj"]], {"trainable_token_indices": [3, 9]}),
    ],
)
def test_an_adapter_loads_with_its_packed_base(family, targets, options, device, tmp_path):
    expected = saved_adapter(tmp_path, saved_base(tmp_path, family), *targets, **options)
    model = ng.from_pretrained(tmp_path / "adapter", device=device)
    assert any(isinstance(module, ng.nn.Linear) for module in model.modules())
    assert model.name_or_path == str(tmp_path / "base")
    assert_near(logits(model), logits(expected), 1e-4)


@pytest.mark.parametrize("way", ["named", "transformers", "NarrowConfig", "only the head"])
def test_an_adapter_of_a_model_packed_in_memory_loads_only_on_the_packed_base(way, tmp_path):
    source = float_model("llama", tie_word_embeddings=False)
    if way == "only the head":
        ng.quantize_model(source)
        ng.save_pretrained(source, tmp_path / "base")
        model = ng.from_pretrained(tmp_path / "base")
    else:
        source.save_pretrained(tmp_path / "base")
        config = ng.NarrowConfig() if way == "NarrowConfig" else None
        model = type(source).from_pretrained(tmp_path / "base", quantization_config=config)
    if way != "NarrowConfig":
        ng.quantize_model(model, include="head")
    ng.save_pretrained(model, tmp_path / "packed")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    if way == "transformers":
        model.add_adapter(lora)
    else:
        model = peft.get_peft_model(model, lora, "adapter" if way == "named" else "default")
    model.eval().save_pretrained(tmp_path if way == "named" else tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=r"packed in memory.*nvfp4"):
        ng.from_pretrained(tmp_path / "adapter")
    name_base(tmp_path, str(tmp_path / "packed"))
    assert_near(logits(ng.from_pretrained(tmp_path / "adapter")), logits(model), 1e-4)


def test_an_adapter_of_a_model_that_was_unpacked_again_loads_on_a_float_base(tmp_path):
    model = ng.dequantize_model(packed_and_twin("llama")[0])
    model.save_pretrained(tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    expected = saved_adapter(tmp_path, model, ["q_proj"])
    assert_near(logits(ng.from_pretrained(tmp_path / "adapter")), logits(expected))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_a_float_base_grows_to_the_adapters_vocabulary(is_tied, options, tmp_path):
    float_model("llama", tie_word_embeddings=is_tied).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(56, mean_resizing=False)
    expected = saved_adapter(tmp_path, base, ["q_proj"], **options)
    base.config.save_pretrained(tmp_path / "adapter")  # as some trainers do
    assert_near(logits(ng.from_pretrained(tmp_path / "adapter")), logits(expected))


def offloaded(folder):
    places = dict.fromkeys(["model.embed_tokens", "model.layers", "lm_head"], "disk")
    places |= dict.fromkeys(["model.norm", "model.rotary_emb"], "cpu")
    return ng.from_pretrained(folder / "adapter", device_map=places, offload_folder=folder)


@pytest.mark.parametrize(
    ("family", "modules", "options"),
    [
        ("qwen3_moe", "all-linear", {}),
        ("llama", ["embed_tokens"], {}),
        ("llama", ["q_proj"], {"modules_to_save": ["input_layernorm", "lm_head"], "bias": "all"}),
        ("llama", ["q_proj"], {"trainable_token_indices": [3, 9]}),
    ],
)
def test_an_adapter_runs_on_an_offloaded_base(family, modules, options, tmp_path):
    expected = saved_adapter(tmp_path, saved_base(tmp_path, family), modules, **options)
    model = offloaded(tmp_path)
    for _ in range(2):  # a hook puts its tensors away after each call
        assert_near(model(IDS).logits, logits(expected), 1e-4)
    assert model.model.layers[0].post_attention_layernorm.weight.is_meta


def test_an_adapter_that_reads_offloaded_weights_is_refused(tmp_path):
    saved_adapter(tmp_path, saved_base(tmp_path), ["q_proj"], use_dora=True)
    with pytest.raises(CheckpointError, match="that the device_map offloads"):
        offloaded(tmp_path)


def test_a_loaded_adapter_is_switched_off_and_saved_as_in_transformers(tmp_path):
    base = saved_base(tmp_path, "gpt_oss")
    plain = logits(base)
    expected = saved_adapter(tmp_path, base, ["q_proj"], stacks_of("gpt_oss"))
    model = ng.from_pretrained(tmp_path / "adapter")
    model.save_pretrained(tmp_path / "again")
    assert_near(logits(ng.from_pretrained(tmp_path / "again")), logits(expected), 1e-4)
    model.disable_adapters()
    assert_near(logits(model), plain, 1e-4)


def test_another_kind_of_adapter_loads_too(tmp_path):
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    expected = perturbed(peft.get_peft_model(saved_base(tmp_path), config))
    expected.save_pretrained(tmp_path / "adapter")
    assert_near(logits(ng.from_pretrained(tmp_path / "adapter")), logits(expected), 1e-4)


@pytest.mark.filterwarnings("ignore:.*(no place for|newly initialised)")
def test_an_adapter_for_another_task_brings_its_head(tmp_path):
    saved_base(tmp_path)
    choice = {"model_class": transformers.AutoModelForSequenceClassification, "num_labels": 3}
    base = ng.from_pretrained(tmp_path / "base", **choice)
    expected = saved_adapter(tmp_path, base, ["q_proj"], task_type="SEQ_CLS")
    assert_near(logits(ng.from_pretrained(tmp_path / "adapter", **choice)), logits(expected))
    with pytest.raises(CheckpointError, match=r"'SEQ_CLS', which a LlamaForCausalLM"):
        ng.from_pretrained(tmp_path / "adapter")


def test_both_may_be_on_the_hub(tmp_path, monkeypatch):
    expected, asked = saved_adapter(tmp_path, saved_base(tmp_path), ["q_proj"]), []
    name_base(tmp_path, "owner/base", revision="v1")

    def download(name, revision, token, **patterns):
        asked.append((name, revision, token))
        return tmp_path / name.removeprefix("owner/")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = ng.from_pretrained("owner/adapter", revision="v2", token="secret")
    assert asked == [("owner/adapter", "v2", "secret"), ("owner/base", "v1", "secret")]
    assert_near(logits(model), logits(expected), 1e-4)


def test_a_base_that_cannot_be_used_is_named(tmp_path):
    saved_adapter(tmp_path, saved_base(tmp_path), ["q_proj"])
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    for name, words in [
        (None, "it names none"),
        (str(tmp_path / "gone"), "gone is neither a folder"),
        (str(tmp_path / "adapter"), "holds an adapter, and no model"),
        (str(tmp_path / "base"), "an adapter of its own"),
    ]:
        name_base(tmp_path, name)
        with pytest.raises(CheckpointError, match=f"adapter_config.json names cannot.*{words}"):
            ng.from_pretrained(tmp_path / "adapter")


def test_an_adapter_of_other_sizes_is_refused(tmp_path):
    saved_base(tmp_path)
    saved_adapter(tmp_path, float_model("llama", hidden_size=128), ["q_proj"])
    name_base(tmp_path, str(tmp_path / "base"))
    with pytest.raises(CheckpointError, match="adapter_model"):
        ng.from_pretrained(tmp_path / "adapter", torch.float32)
