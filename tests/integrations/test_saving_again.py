"""Saving loses nothing that was loaded, and never lets transformers write a packed model."""

import copy
import json
import pickle
import shutil

import pytest
import torch
import transformers
from checkpoint_support import MODELOPT, logits, modelopt_layer, tiny_model, write_checkpoint
from plain_transformers import outputs
from safetensors.torch import load_file, save_file
from support import BF16
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli.app import app

ATTENTION = "model.layers.0.self_attn"


def stored(folder):
    return load_file(folder / "model.safetensors")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def calibrated(folder, architecture, has_cache_scales=True):
    """As ModelOpt writes it, with an input scale for each layer and an FP8 KV cache."""
    tiny_model(architecture, BF16, num_hidden_layers=1).save_pretrained(folder)
    tensors = {}
    for name, tensor in stored(folder).items():
        layer = name.removesuffix(".weight")
        if not name.endswith("_proj.weight"):
            tensors[name] = tensor
            continue
        tensors |= modelopt_layer(layer, ng.quantize(tensor, "nvfp4", global_scale=2**-11))
        tensors[f"{layer}.input_scale"] = torch.tensor(2.0 ** -(5 + len(layer) % 3))
    if has_cache_scales:
        tensors[f"{ATTENTION}.k_proj.k_scale"] = torch.tensor(0.125)
        tensors[f"{ATTENTION}.v_proj.v_scale"] = torch.tensor(0.25)
    method = MODELOPT | {"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}
    return write_checkpoint(folder, tensors, method, **config_in(folder))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_input_scales_and_cache_scales_survive_a_weight_only_load(tmp_path, architecture):
    folders = [calibrated(tmp_path / "0", architecture), tmp_path / "1", tmp_path / "2"]
    before, expected = stored(folders[0]), ng.from_pretrained(folders[0], activations=True)
    model = pickle.loads(pickle.dumps(ng.from_pretrained(folders[0])))
    shutil.rmtree(folders[0])
    ng.save_pretrained(model, folders[1])
    ng.save_pretrained(ng.from_pretrained(folders[1]), folders[2])
    for folder in folders[1:]:
        after = stored(folder)
        for name in (name for name in before if name.endswith("input_scale")):
            assert after[name.replace("input_", "input_global_")] == 1 / before[name]
        assert [after[f"{ATTENTION}.{part}_scale"].item() for part in "kv"] == [0.125, 0.25]
        assert config_in(folder)["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8
        assert torch.equal(logits(ng.from_pretrained(folder, activations=True)), logits(expected))


@pytest.mark.parametrize("read", [ng.checkpoint.load, ng.checkpoint.stream])
def test_those_scales_also_survive_without_a_model(tmp_path, read):
    source = calibrated(tmp_path / "in", "qwen3_moe")
    ng.save_pretrained(ng.from_pretrained(source), tmp_path / "model")
    moved = {name: each.to("cpu") for name, each in dict(read(source)).items()}
    ng.checkpoint.save(moved, tmp_path / "dict", config=config_in(source))
    torch.testing.assert_close(
        stored(tmp_path / "dict"), stored(tmp_path / "model"), rtol=0, atol=0
    )
    configs = [config_in(tmp_path / how)["quantization_config"] for how in ("dict", "model")]
    assert configs[0] == configs[1]
    experts = {name: each for name, each in dict(read(source)).items() if "experts" in name}
    ng.checkpoint.save(experts, tmp_path / "part")
    assert not any("self_attn" in name for name in stored(tmp_path / "part"))


@pytest.mark.parametrize("has_cache_scales", [True, False])
def test_transformers_finds_the_scales_that_were_carried_over(tmp_path, has_cache_scales):
    pytest.importorskip("compressed_tensors")
    source = calibrated(tmp_path / "in", "llama", has_cache_scales)
    ng.save_pretrained(ng.from_pretrained(source), tmp_path / "out", loader="transformers")
    model, outcome = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not outcome["missing_keys"] and not outcome["unexpected_keys"]
    result = outputs(model)
    expected = outputs(ng.from_pretrained(source, activations=True))
    assert torch.cosine_similarity(result.flatten(), expected.flatten(), 0) > 0.95


@pytest.fixture
def drafted(tmp_path):
    """With one draft layer among its weights, and another in a file of its own."""
    folder = tmp_path / "float"
    tiny_model("llama", BF16).save_pretrained(folder)
    draft = {"mtp.fc.weight": torch.randn(64, 128), "mtp.norm.weight": torch.randn(64)}
    save_file(stored(folder) | draft, folder / "model.safetensors", {"format": "pt"})
    save_file({"draft.fc.weight": torch.randn(8, 32)}, folder / "model-mtp.safetensors")
    (folder / "notes.txt").write_text("not the model's")
    return folder


@pytest.mark.parametrize("how", ["narrowgemm", "transformers", "command"])
def test_draft_layers_survive_in_float(drafted, tmp_path, how):
    out = tmp_path / "out"
    if how == "command":
        assert CliRunner().invoke(app, ["quantize", str(drafted), "-o", str(out)]).exit_code == 0
    else:
        loader = ng if how == "narrowgemm" else transformers.LlamaForCausalLM
        model = loader.from_pretrained(drafted)
        ng.quantize_model(model)
        ng.save_pretrained(model, out)
    for name in ("mtp.fc.weight", "mtp.norm.weight"):
        assert torch.equal(stored(out)[name], stored(drafted)[name])
    side = "model-mtp.safetensors"
    assert (out / side).read_bytes() == (drafted / side).read_bytes()
    assert {"mtp.fc", "draft.fc"} <= set(config_in(out)["quantization_config"]["ignore"])
    assert (out / "notes.txt").exists() == (how == "command")


def test_draft_layers_survive_saving_over_the_source(drafted):
    model = ng.from_pretrained(drafted)
    ng.quantize_model(model)
    ng.save_pretrained(model, drafted, overwrite=True)
    assert "mtp.fc.weight" in stored(drafted) and (drafted / "model-mtp.safetensors").exists()
    assert {"mtp.fc", "draft.fc"} <= set(config_in(drafted)["quantization_config"]["ignore"])


def test_draft_layers_survive_fine_tuning(drafted, tmp_path):
    model = transformers.LlamaForCausalLM.from_pretrained(drafted)
    for weight in model.parameters():
        weight.data *= 1.02
    ng.quantize_model(model)
    ng.save_pretrained(model, tmp_path / "out")
    assert torch.equal(stored(tmp_path / "out")["mtp.fc.weight"], stored(drafted)["mtp.fc.weight"])


def test_draft_layers_that_are_nowhere_any_more_stop_a_save(drafted, tmp_path):
    model, other = (transformers.LlamaForCausalLM.from_pretrained(drafted) for _ in range(2))
    model.config.num_nextn_predict_layers = 1
    drafted.rename(tmp_path / "moved")
    with pytest.raises(ng.checkpoint.CheckpointError, match="num_nextn_predict_layers to 0"):
        ng.save_pretrained(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    model.name_or_path = str(tmp_path / "moved")
    ng.save_pretrained(model, tmp_path / "out")
    assert "mtp.fc.weight" in stored(tmp_path / "out")
    other.config.num_nextn_predict_layers = 0
    ng.save_pretrained(other, tmp_path / "without")
    assert "mtp.fc.weight" not in stored(tmp_path / "without")


def test_draft_layers_outlast_their_folder_once_they_are_saved(drafted):
    expected = stored(drafted)["mtp.fc.weight"].clone()
    model = transformers.LlamaForCausalLM.from_pretrained(drafted)
    model.config.num_nextn_predict_layers = 1
    ng.quantize_model(model)
    for _ in range(2):
        ng.save_pretrained(model, drafted, overwrite=True)
        assert torch.equal(stored(drafted)["mtp.fc.weight"], expected)


def test_another_models_draft_layers_are_not_taken(drafted, tmp_path):
    model = transformers.LlamaForCausalLM.from_pretrained(drafted)
    model.model.norm.weight.data += 1
    ng.save_pretrained(model, tmp_path / "out")
    assert "mtp.fc.weight" not in stored(tmp_path / "out")


def test_an_offloaded_model_is_saved_whole(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    plain = tiny_model("gpt_oss")
    offloaded = accelerate.cpu_offload(copy.deepcopy(plain), "cpu")
    for name, model in (("plain", plain), ("offloaded", offloaded)):
        ng.quantize_model(model)
        ng.save_pretrained(model, tmp_path / name)
    torch.testing.assert_close(
        stored(tmp_path / "offloaded"), stored(tmp_path / "plain"), rtol=0, atol=0
    )
    tokens = torch.arange(3, 9)[None]
    assert offloaded.lm_head.weight.is_meta
    assert torch.equal(offloaded(tokens).logits, plain(tokens).logits)


def test_nvfp4_activations_are_saved_uncalibrated_only_for_a_loader_that_needs_no_scales(tmp_path):
    model = tiny_model("llama")
    ng.quantize_model(model, "nvfp4", "nvfp4")
    for loader in (None, "vllm"):
        with pytest.raises(ng.checkpoint.CheckpointError, match="need calibration"):
            ng.save_pretrained(model, tmp_path / "out", loader=loader)
    assert not list(tmp_path.iterdir())
    ng.save_pretrained(model, tmp_path / "out", loader="narrowgemm")
    assert list(config_in(tmp_path / "out")["quantization_config"]["refused_by"]) == [
        "vllm",
        "sglang",
    ]


def by_model(source, folder, **options):
    ng.save_pretrained(ng.from_pretrained(source), folder, **options)


def by_dict(source, folder, **options):
    ng.checkpoint.save(ng.checkpoint.load(source), folder, config=config_in(source), **options)


def declared_inputs(folder):
    groups = config_in(folder)["quantization_config"]["config_groups"].values()
    return [group["input_activations"] for group in groups if group.get("input_activations")]


@pytest.mark.parametrize("save_again", [by_model, by_dict])
def test_uncalibrated_inputs_are_dropped_only_on_request(tmp_path, save_again):
    model, source = tiny_model("llama"), tmp_path / "in"
    ng.quantize_model(model, "nvfp4", "nvfp4")
    ng.save_pretrained(model, source, loader="narrowgemm")
    with pytest.raises(ng.checkpoint.CheckpointError, match="activations=False"):
        save_again(source, tmp_path / "kept")
    save_again(source, tmp_path / "kept", loader="narrowgemm")
    kept = ng.from_pretrained(tmp_path / "kept", activations=True)
    assert torch.equal(logits(kept), logits(model))
    save_again(source, tmp_path / "weights", activations=False, loader="vllm")
    assert declared_inputs(source) and not declared_inputs(tmp_path / "weights")


@pytest.mark.parametrize("save_again", [by_model, by_dict])
def test_a_calibrated_checkpoint_can_be_saved_weight_only(tmp_path, save_again):
    source, out = calibrated(tmp_path / "in", "qwen3_moe"), tmp_path / "out"
    with pytest.raises(TypeError, match="activations"):
        save_again(source, out, activations="nvfp4")
    save_again(source, out, activations=False)
    assert not declared_inputs(out) and not any(
        "input_" in name for name in stored(out) if "norm" not in name
    )
    assert torch.equal(logits(ng.from_pretrained(out)), logits(ng.from_pretrained(source)))


def test_scales_that_were_left_unshared_by_accident_stop_a_save(tmp_path):
    model = tiny_model("llama")
    ng.quantize_model(model, skip="k_proj")
    ng.quantize_model(model)
    with pytest.raises(ng.checkpoint.CheckpointError, match=r"k_proj.*different global scales"):
        ng.save_pretrained(model, tmp_path / "out")
    ng.save_pretrained(model, tmp_path / "out", share_scales=False)
    assert torch.equal(logits(ng.from_pretrained(tmp_path / "out")), logits(model))


@pytest.mark.skipif("exaone" not in transformers.CONFIG_MAPPING, reason="needs EXAONE 3")
def test_a_model_type_that_borrows_another_ones_class_survives(tmp_path):
    model = tiny_model("exaone")
    ng.quantize_model(model)
    ng.save_pretrained(model, tmp_path)
    assert "transformer.h.0.mlp.c_fc_0.weight_packed" in stored(tmp_path)
    assert torch.equal(logits(ng.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"0.self_attn.kv_scale": 0.5, "1.self_attn.kv_scale": 2}, [0.5, 0.5, 2, 2]),
        ({"0.self_attn.attn.k_scale": 0.5, "0.self_attn.attn.v_scale": 2}, [0.5, 2, 1, 1]),
        ({"1.self_attn.v_proj.v_scale": 0.5}, [1, 1, 1, 0.5]),
    ],
)
def test_every_spelling_of_cache_scales_reaches_transformers(tmp_path, given, expected):
    """It would fill a scale that it does not find with whatever its memory held."""
    pytest.importorskip("compressed_tensors")
    source = tmp_path / "in"
    tiny_model("llama", BF16, num_hidden_layers=2).save_pretrained(source)
    tensors = {name: tensor.clone() for name, tensor in stored(source).items()}
    layer = f"{ATTENTION}.o_proj"
    tensors |= modelopt_layer(layer, ng.quantize(tensors[f"{layer}.weight"], "nvfp4"))
    tensors |= {f"model.layers.{name}": torch.tensor(float(each)) for name, each in given.items()}
    method = MODELOPT | {"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}
    write_checkpoint(source, tensors, method, **config_in(source))
    ng.save_pretrained(ng.from_pretrained(source), tmp_path / "out")
    model, outcome = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not outcome["missing_keys"] and not outcome["unexpected_keys"]
    attentions = [block.self_attn for block in model.model.layers]
    assert [s.item() for each in attentions for s in (each.k_scale, each.v_scale)] == expected
