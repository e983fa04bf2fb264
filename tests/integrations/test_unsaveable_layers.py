"""`quantize_model` leaves the layers that a checkpoint could not hold, as the command does."""

import pytest
import torch
import transformers
from family_support import float_folder, quantized
from plain_transformers import outputs

import narrowgemm as ng

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("family", "changes", "format", "layer", "words"),
    [
        ("LlamaForCausalLM", {"intermediate_size": 40}, "nvfp4", DOWN, "K is 40"),
        ("LlamaForCausalLM", {"intermediate_size": 48}, "mxfp8", DOWN, "multiple of 32"),
        ("GPT2LMHeadModel", {"n_inner": 40}, "nvfp4", "transformer.h.0.mlp.c_proj", "K is 40"),
        (
            "Qwen3MoeForCausalLM",
            {"moe_intermediate_size": 24},
            "nvfp4",
            "model.layers.0.mlp.experts",
            "K is 24",
        ),
        (
            "Qwen2MoeForCausalLM",
            {"shared_expert_intermediate_size": 0},
            "fp8",
            "model.layers.0.mlp.shared_expert.up_proj",
            "its shape is (0, 64)",
        ),
    ],
)
def test_what_is_packed_by_default_can_be_saved(tmp_path, family, changes, format, layer, words):
    source = float_folder(tmp_path / "float", family, **changes)
    model = getattr(transformers, family).from_pretrained(source)
    assert words in ng.quantize_model(model, format).left[layer]
    ng.save_pretrained(model, tmp_path / "api")
    quantized(source, tmp_path / "command", "-f", format)
    files = [tmp_path / how / "model.safetensors" for how in ("api", "command")]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert torch.equal(outputs(ng.from_pretrained(tmp_path / "api")), outputs(model))


def test_a_format_that_fits_or_the_layer_alone_packs_it(tmp_path):
    source = float_folder(tmp_path, "LlamaForCausalLM", intermediate_size=40)
    model = transformers.LlamaForCausalLM.from_pretrained(source)
    with pytest.raises(ValueError, match=r"(?s)none of that can be packed.*K is 40"):
        ng.quantize_model(model, {"down_proj": "mxfp4"})
    assert "K is 40" in ng.quantize_model(model.model.layers[0].mlp).left["down_proj"]
    assert ng.quantize_model(model.get_submodule(DOWN)).converted
    model = transformers.LlamaForCausalLM.from_pretrained(source)
    assert DOWN in ng.quantize_model(model, {"down_proj": "fp8"}).converted
