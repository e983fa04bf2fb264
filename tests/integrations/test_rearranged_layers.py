"""Dense matrices that transformers splits, joins or transposes as it loads them."""

import pytest
import torch
import transformers
from family_support import BLOCKS, DECODER, TOKENS, quantized
from model_support import assert_near
from plain_transformers import outputs
from published_support import CONFIGS, float_model
from safetensors.torch import load_file

import narrowgemm as ng
from narrowgemm.calibration import generation

HRM = {"model_type": "hrm_text", "architectures": ["HrmTextForCausalLM"]}
NOMIC = {"model_type": "nomic_bert", "architectures": ["NomicBertModel"]}
FAMILIES = {
    "hrm": DECODER | HRM | {"H_cycles": 1, "L_cycles": 1},
    "nomic": TOKENS | BLOCKS | NOMIC,
    "ergo": CONFIGS["ergo"],
    "minimax_m3": CONFIGS["minimax_m3"],
}


def saved_float_model(family, folder):
    if not hasattr(transformers, FAMILIES[family]["architectures"][0]):
        pytest.skip("this release of transformers lacks the model")
    model = float_model(FAMILIES[family])
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("family", "format", "skip", "loader"),
    [
        ("hrm", "nvfp4", [], None),
        ("nomic", "nvfp4", ["k_proj"], None),
        ("ergo", "nvfp4", [], None),
        ("minimax_m3", "nvfp4", [], "vllm"),
        ("minimax_m3", "fp8_row", [], "transformers"),
    ],
)
def test_the_command_and_the_api_write_the_same_bytes(tmp_path, family, format, skip, loader):
    model = saved_float_model(family, tmp_path / "float")
    options = [*(f"--skip={each}" for each in skip), *[f"--for={loader}"] * bool(loader)]
    quantized(tmp_path / "float", tmp_path / "command", "-f", format, *options)
    ng.quantize_model(model, format, skip=skip)
    ng.save_pretrained(model, tmp_path / "api", loader=loader)
    assert weights_of(tmp_path / "command") == weights_of(tmp_path / "api")
    assert_near(outputs(ng.from_pretrained(tmp_path / "command")), outputs(model))


def test_so_they_do_with_calibration(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "LENGTH", 8)
    model = saved_float_model("hrm", tmp_path / "float")
    options = ["--calibrate", "--calibration-tokens=32", "--device=cpu"]
    quantized(tmp_path / "float", tmp_path / "command", *options)
    ng.quantize_model(model, calibration="generated", calibration_tokens=32)
    ng.save_pretrained(model, tmp_path / "api")
    assert weights_of(tmp_path / "command") == weights_of(tmp_path / "api")


@pytest.mark.parametrize("option", ["--for=vllm", "--skip=Wqkv"])
def test_a_split_matrix_can_stay_as_it_is_stored(tmp_path, option):
    saved_float_model("nomic", tmp_path / "float")
    assert "vllm" in quantized(tmp_path / "float", tmp_path / "out", option)["opens_in"]
    before, after = [load_file(tmp_path / each / "model.safetensors") for each in ("float", "out")]
    name = "encoder.layers.0.attn.Wqkv.weight"
    assert torch.equal(after[name], before[name])


def test_gate_and_up_are_saved_apart_and_resumed_together(tmp_path):
    saved, resumed = [saved_float_model("minimax_m3", tmp_path / name) for name in "ab"]
    for weight in resumed.parameters():
        weight.data.normal_()
    for model in (saved, resumed):
        ng.quantize_model(model)
    saved.save_pretrained(tmp_path / "packed")
    tensors = load_file(tmp_path / "packed" / "model.safetensors")
    assert any(name.endswith("shared_experts.up_proj.weight_packed") for name in tensors)
    resumed.load_state_dict(tensors)
    assert_near(outputs(resumed), outputs(saved))
