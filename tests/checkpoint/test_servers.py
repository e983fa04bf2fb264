"""What a written config tells vLLM and SGLang, by the rules in their source."""

import json
import re

import pytest
import torch
from checkpoint_support import assert_same_values
from safetensors.torch import load_file
from support import gaussian

import narrowgemm as ng

CheckpointError = ng.checkpoint.CheckpointError
BLOCK = "model.layers.0"
QKV = [f"{BLOCK}.self_attn.{part}_proj" for part in "qkv"]
EXPERT = [f"{BLOCK}.mlp.experts.0.{part}_proj" for part in ("gate", "up", "down")]


def saved(folder, layers, model_type="a_new_model", **options):
    """`layers` gives each a format, or None for a float one. All share a global scale of 1."""

    def weight(format):
        if not isinstance(format, str | ng.Format):
            return torch.randn(128, 128) if format is None else format
        return gaussian(format, 128, 128, **({"global_scale": 1.0} if format == "nvfp4" else {}))

    tensors = {f"{name}.weight": weight(format) for name, format in layers.items()}
    ng.checkpoint.save(tensors, folder, config={"model_type": model_type}, **options)
    assert_same_values(ng.checkpoint.load(folder), tensors)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def raising_servers(config):
    """Those that raise as they parse the config."""
    empty = [each["targets"] for each in config["config_groups"].values() if "weights" not in each]
    vllm_keeps = [each for each in empty if not (len(each) == 1 and each[0].endswith("Attention"))]
    is_sparse = config.get("sparsity_config", {}).get("targets")
    return {"vllm"} & {"vllm" if vllm_keeps or is_sparse else ""} | ({"sglang"} if empty else set())


def is_ignored(config, name):
    return any(
        re.match(each[3:], name) if each.startswith("re:") else f".{name}".endswith(f".{each}")
        for each in config["ignore"]
    )


BOTH = {"vllm", "sglang"}


@pytest.mark.parametrize(
    ("layers", "model_type", "expected"),
    [
        (dict.fromkeys(QKV + EXPERT, "nvfp4"), "a_new_model", set()),
        (dict.fromkeys(EXPERT, "nvfp4"), "gpt_oss", BOTH),
        (dict.fromkeys(EXPERT, "mxfp4"), "qwen3_moe", {"sglang"}),
        (dict.fromkeys(EXPERT, "mxfp4"), "deepseek_v3", set()),
        (dict.fromkeys([*EXPERT, f"{BLOCK}.mlp.gate"], "fp8_row"), "a_new_model", BOTH),
        ({f"{BLOCK}.mlp.gate": "fp8_row"}, "a_new_model", set()),
        (dict.fromkeys([*QKV, "lm_head"], "fp8_row"), "a_new_model", {"sglang"}),
        (dict.fromkeys(QKV, "fp8_row") | {QKV[1]: None}, "a_new_model", BOTH),
        (dict.fromkeys(QKV, "fp8_row") | {QKV[1]: "mxfp4"}, "a_new_model", BOTH),
        (dict.fromkeys(QKV, ng.Format("e4m3", (64, 64), "fp32")), "a_new_model", BOTH),
        (dict.fromkeys(QKV, "nvfp4"), "llama4_text", {"sglang"}),
        (dict.fromkeys(QKV, "fp8_128x128"), "llama4_text", BOTH),
        (dict.fromkeys(QKV, "fp8_tensor"), "llama4_text", set()),
        (dict.fromkeys([*QKV, "model.embed_tokens"], "fp8_row"), "a_new_model", BOTH),
        ({f"{BLOCK}.attn.wq": "fp8_row", f"{BLOCK}.attn.wk": "mxfp4"}, "a_new_model", BOTH),
        (dict.fromkeys(QKV, "nvfp4") | {f"{BLOCK}.mixer": "fp8_row"}, "a_new_model", {"sglang"}),
        ({"h.0.attn.c_proj": "fp8_row"}, "gpt2", BOTH),
        ({f"{BLOCK}.self_attn.indexer.wk": "fp8_row"}, "a_new_model", BOTH),
    ],
)
def test_a_server_that_would_misread_a_folder_raises_on_it(tmp_path, layers, model_type, expected):
    config = saved(tmp_path / "out", layers, model_type)
    assert raising_servers(config) == expected == config.get("refused_by", {}).keys() & BOTH
    for loader in expected:
        with pytest.raises(CheckpointError, match="would not open it: it "):
            saved(tmp_path / loader, layers, model_type, loader=loader)
    assert [each.name for each in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("names", [QKV, EXPERT[:2]], ids=["attention", "expert"])
def test_unshared_global_scales_are_saved_only_on_request(tmp_path, names):
    layers = {name: gaussian("nvfp4", 16, 32) for name in names}
    with pytest.raises(CheckpointError, match=f"{names[0]}.* different global.*share_scales=False"):
        saved(tmp_path / "out", layers)
    assert not list(tmp_path.iterdir())
    assert raising_servers(saved(tmp_path / "out", layers, share_scales=False)) == BOTH


@pytest.mark.parametrize(("length", "strategy"), [(256, "group"), (160, "block")])
def test_blocks_along_k_are_never_taken_for_tiles(tmp_path, length, strategy):
    """The servers have no scheme for FP8 weights in groups, and so refuse them unaided."""
    config = saved(tmp_path, {QKV[0]: gaussian("fp8_1x128", 16, length)})
    assert config["config_groups"]["group_0"]["weights"]["strategy"] == strategy
    assert raising_servers(config) == (BOTH if strategy == "block" else set())


def test_a_second_format_names_the_fused_layers(tmp_path):
    """SGLang tries the class Linear before it looks at a fused layer's parts."""
    others = [f"{BLOCK}.mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj", "extra")]
    config = saved(tmp_path, dict.fromkeys(others, "nvfp4") | dict.fromkeys(QKV, "fp8_row"))
    targets = [group["targets"] for group in config["config_groups"].values()]
    names = sorted([*QKV, f"{BLOCK}.self_attn.qkv_proj"])
    assert [targets[0], targets[1][:4]] == [["Linear"], names]
    patterns = [re.compile(each.removeprefix("re:")) for each in targets[1][4:]]
    for name in names + others:  # under the prefix that a server gives a multimodal model's layers
        assert any(each.match(f"language_model.{name}") for each in patterns) == (name in names)


def test_a_packed_head_is_named_for_vllm(tmp_path):
    """It matches the target Linear against a layer's class, which for a head is another."""
    layers = dict.fromkeys([*QKV, "lm_head"], "fp8_row")
    config = saved(tmp_path / "llama", layers, loader="narrowgemm")
    assert config["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    with pytest.raises(CheckpointError, match="it may build lm_head in float"):
        saved(tmp_path / "unknown", layers, loader="vllm")


def test_servers_need_one_format_for_a_blocks_experts(tmp_path):
    layers = dict.fromkeys(EXPERT, "nvfp4") | {EXPERT[2]: "mxfp8"}
    with pytest.raises(CheckpointError, match="one format for all projections"):
        saved(tmp_path, layers, loader="vllm")


def test_float_layers_are_ignored_under_the_servers_names_too(tmp_path):
    floats = ["model.visual.blocks.0.attn.qkv", "mtp.fc", f"{BLOCK}.moe.experts.1.w1"]
    floats += [f"{BLOCK}.attention.{name}" for name in ("query", "key", "value")]
    packed = [*QKV, f"{BLOCK}.moe.gate_proj", f"{BLOCK}.attention.dense", "model.layers.10.mlp.a"]
    floats += [f"{BLOCK}.moe.gate", "model.layers.1.mlp.a"]
    config = saved(tmp_path, dict.fromkeys(floats) | dict.fromkeys(packed, "fp8_row"))
    renamed = ["visual.blocks.0.attn.qkv_proj", "model.mtp.fc", f"{BLOCK}.attention.qkv_proj"]
    renamed += [f"language_model.{BLOCK}.moe.gate", f"{BLOCK}.moe.experts.0.gate_proj"]
    assert [name for name in floats + renamed if not is_ignored(config, name)] == []
    fused = [f"{BLOCK}.self_attn.qkv_proj", f"{BLOCK}.moe.gate_up_proj"]
    assert [name for name in packed + fused if is_ignored(config, name)] == []


def test_vllms_rule_for_fused_layers_changes_no_value(tmp_path):
    """It concatenates the parts' codes and block scales, and divides by the largest divisor."""
    attention = torch.nn.ModuleDict({f"{part}_proj": torch.nn.Linear(32, 16) for part in "qkv"})
    attention.k_proj.weight.data *= 9
    ng.quantize_model(attention)
    weights = {f"{name}.weight": layer.packed for name, layer in attention.items()}
    ng.checkpoint.save(weights, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    data, scale, divisors = [
        torch.cat([stored[f"{name}.weight_{part}"] for name in attention])
        for part in ("packed", "scale", "global_scale")
    ]
    fused = ng.ScaledTensor(data, scale, "nvfp4", global_scale=1 / divisors.max())
    assert torch.equal(fused.dequantize(), ng.cat(list(weights.values())).dequantize())


def test_a_model_that_cannot_be_checked_is_closed_to_transformers_unless_it_is_named(tmp_path):
    assert "refused_by" not in saved(tmp_path / "like llama", dict.fromkeys(QKV, "fp8_row"))
    unusual = {"blocks.0.mixer": "fp8_row"}
    assert list(saved(tmp_path / "closed", unusual)["refused_by"]) == ["transformers"]
    assert "refused_by" not in saved(tmp_path / "named", unusual, loader="Transformers")
    with pytest.raises(ValueError, match="Did you mean 'vllm'"):
        saved(tmp_path / "typo", unusual, loader="vlm")


def test_a_float_layers_name_is_not_taken_for_the_end_of_a_packed_ones(tmp_path):
    """SGLang matches a plain entry of `ignore` against the end of a name."""
    kept, packed = f"{BLOCK}.mlp.down_proj", f"draft.{BLOCK}.mlp.down_proj"
    config = saved(tmp_path / "out", {kept: None, packed: "fp8_row"})
    assert is_ignored(config, kept) and not is_ignored(config, packed)
