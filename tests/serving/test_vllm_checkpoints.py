"""Each kind of checkpoint and model gives in vLLM what `ng.from_pretrained` gives."""

import json

import pytest
import torch
from checkpoint_support import edit_json
from exporter_support import (
    EXPORTERS,
    edit_tensors,
    exported,
    exported_gpt_oss,
    saved,
    varied_model,
)
from serving_support import (
    assert_same_as,
    assert_served,
    engine,
    generate,
    import_vllm,
    packed_layers,
    reference,
)

import narrowgemm as ng

import_vllm()

OUR_FORMATS = ["nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "fp8_tensor", "fp8_row", "fp8_1x128"]
OUR_FORMATS += ["fp8_128x128"]
# Llama goes through vLLM's transformers backend, with biases and a tied head. The other is native.
PACKED_LAYERS = {"llama": 8, "qwen3_moe": 3}
on_dense_and_mixture = pytest.mark.parametrize("architecture", PACKED_LAYERS)
SHARED = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED |= {"shared_expert_intermediate_size": 64}


@on_dense_and_mixture
@pytest.mark.parametrize("format", OUR_FORMATS)
def test_our_own_folders(tmp_path, architecture, format):
    folder = saved(varied_model(architecture), tmp_path, format)
    assert len(assert_served(folder)) == PACKED_LAYERS[architecture]


@pytest.mark.quick
@on_dense_and_mixture
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_other_exporters(tmp_path, architecture, exporter):
    folder = exported(varied_model(architecture), tmp_path, exporter)
    assert len(assert_served(folder)) == PACKED_LAYERS[architecture]


@on_dense_and_mixture
@pytest.mark.parametrize(
    "exporter", ["modelopt_nvfp4", "modelopt_fp8", "modelopt_fp8_rows", "fp8_tiles"]
)
def test_activations_are_quantised_on_request(tmp_path, architecture, exporter):
    folder = exported(varied_model(architecture), tmp_path, exporter)
    assert_served(folder, activations=True)
    tokens = torch.tensor([[5, 6, 7]])
    logits = [reference(folder, activations=each)(tokens).logits for each in (False, True)]
    assert (logits[0] - logits[1]).abs().max() > 1e-2


@pytest.mark.quick
def test_gpt_oss(tmp_path):
    model = varied_model("gpt_oss", num_hidden_layers=2, sliding_window=4, swiglu_limit=1.0)
    assert len(assert_served(exported_gpt_oss(model, tmp_path))) == 2


def test_modelopts_config_in_a_file_of_its_own(tmp_path):
    folder = exported(varied_model("qwen3_moe"), tmp_path, "modelopt_nvfp4")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    old = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(old))
    assert len(assert_served(folder)) == 3


@pytest.mark.parametrize(
    ("architecture", "sizes", "count"),
    [
        ("qwen2_moe", SHARED, 5),
        ("mixtral", {}, 3),
        ("granitemoe", {}, 3),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "activation": "gelu"}, 4),
        ("gemma3_text", {"head_dim": 32}, 4),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 64}, 4),
        ("qwen3", {"head_dim": 32}, 4),
        ("phi3", {}, 4),  # q, k and v are one matrix in its checkpoint
        ("gpt2", {"activation_function": "relu"}, 4),
    ],
)
def test_other_families(tmp_path, architecture, sizes, count):
    folder = saved(varied_model(architecture, **sizes), tmp_path, "nvfp4")
    assert len(assert_served(folder)) == count


@pytest.mark.parametrize("exporter", ["modelopt_nvfp4", "fp8_tiles"])
def test_a_head_stays_packed_and_a_router_and_an_embedding_are_dequantised(tmp_path, exporter):
    also = ["lm_head", "model.layers.0.mlp.gate", "model.embed_tokens"]
    folder = exported(varied_model("qwen3_moe"), tmp_path, exporter, also)
    layers = assert_served(folder)
    assert "lm_head" in layers and len(layers) == 4


@on_dense_and_mixture
def test_a_packed_head_and_embedding_and_a_mix_of_formats(tmp_path, architecture):
    formats = {"*": "nvfp4", "down_proj": "fp8_row"}
    model = varied_model(architecture)
    assert_served(saved(model, tmp_path, formats, include=("head", "embeddings")))


def test_a_packed_head_that_the_config_ties_is_served_once_it_is_untied(tmp_path):
    model = varied_model("llama", tie_word_embeddings=False)
    folder = exported(model, tmp_path, "compressed_nvfp4", ["lm_head"])
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    with pytest.raises(ng.UnsupportedError, match="skip lm_head"), engine(folder):
        pass
    assert "lm_head" in assert_served(folder, hf_overrides={"tie_word_embeddings": False})


def test_a_multimodal_model_without_its_tower(tmp_path):
    import transformers

    text = varied_model("gemma", head_dim=32).config
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8, "projection_dim": 64}
    vision |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    config = transformers.PaliGemmaConfig(text_config=text, vision_config=vision, projection_dim=64)
    model = transformers.PaliGemmaForConditionalGeneration(config)
    with engine(saved(model, tmp_path, "nvfp4", include="towers"), language_model_only=True) as llm:
        assert len(llm.apply_model(packed_layers)[0]) == 4


def test_a_fused_layer_of_packed_and_float_members_is_dequantised(tmp_path):
    folder = saved(varied_model("llama"), tmp_path, "fp8_row", skip=["k_proj"])
    layers = assert_served(folder)
    assert len(layers) == 6 and not any("qkv" in name for name in layers)


def test_parameters_hold_the_checkpoints_bytes_once(tmp_path):
    folder = saved(varied_model("qwen3_moe"), tmp_path, "nvfp4")
    stored = ng.checkpoint.load(folder)
    with engine(folder) as llm:
        (held,) = llm.apply_model(lambda model: dict(model.named_parameters()))
    prefix = "model.layers.0.self_attn"
    members = [stored[f"{prefix}.{each}_proj.weight"] for each in "qkv"]
    assert len({each.global_scale.item() for each in members}) == 3
    assert torch.equal(
        held[f"{prefix}.qkv_proj.weight_packed"], torch.cat([m.data for m in members])
    )
    codes = sum(each.data.nbytes for each in stored.values() if isinstance(each, ng.ScaledTensor))
    assert sum(each.nbytes for each in held.values() if each.dtype == torch.uint8) == codes


FP8_CACHE = {"type": "float", "num_bits": 8, "dynamic": False}


@pytest.mark.parametrize(
    ("exporter", "declared", "names"),
    [
        ("modelopt_nvfp4", FP8_CACHE, ["k_proj.k_scale", "v_proj.v_scale"]),
        (
            "compressed_nvfp4",
            FP8_CACHE | {"strategy": "tensor", "symmetric": True},
            ["k_scale", "v_scale"],
        ),
    ],
)
@on_dense_and_mixture
def test_kv_scales_reach_the_attention(tmp_path, architecture, exporter, declared, names):
    model = varied_model(architecture, num_hidden_layers=1)
    folder = exported(model, tmp_path, exporter, kv_cache_scheme=declared)
    scales = {
        f"model.layers.0.self_attn.{n}": torch.tensor([s])
        for n, s in zip(names, (0.25, 0.5), strict=True)
    }
    edit_tensors(folder, lambda tensors: tensors.update(scales))

    def cache_of(model):
        attention = model.get_submodule("model.layers.0.self_attn.attn")
        return attention.kv_cache_dtype[:3], attention._k_scale.item(), attention._v_scale.item()

    with engine(folder) as llm:
        assert llm.apply_model(cache_of) == [("fp8", 0.25, 0.5)]
        assert_same_as(generate(llm), reference(folder), tolerance=0.5, same_tokens=False)
