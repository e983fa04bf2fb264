"""Layouts that vLLM's own loaders do not know, against the values that the tests' encoders give."""

import pytest
import torch
from checkpoint_support import COMPRESSED_NVFP4, compressed, write_checkpoint
from exporter_support import saved, varied_model
from published_support import (
    E8M0,
    FBGEMM,
    FP8_TILES,
    MXFP8,
    beside,
    compressed_nvfp4,
    encoded,
    fp8,
    modelopt,
    mx,
    n_last,
    nvfp4,
    one_by_one,
    quark,
    quark_step,
    swizzled,
    torchao,
    with_factors,
    with_k_last,
)
from serving_support import (
    assert_same_as,
    assert_served,
    engine,
    generate,
    import_vllm,
    packed_layers,
)

import narrowgemm as ng

import_vllm()

PROJECTIONS, STACKS = r"layers.*_proj$", r"experts\.\w+$"
TILES = FP8_TILES | {"weight_block_size": [32, 32]}
ROWS = compressed("float-quantized", num_bits=8, strategy="channel")
NVFP4_STACKS = nvfp4("_weight_scale_2", "_weight_scale", data="")
TORCHAO_NVFP4 = nvfp4("._weight_per_tensor_scale", "._weight_scale", "._weight_qdata")
LLAMA4 = {"num_local_experts": 3, "num_experts_per_tok": 1, "intermediate_size_mlp": 32}
LLAMA4 |= {"head_dim": 32, "attention_chunk_size": 128, "use_qk_norm": False}


def written(folder, architecture, quantization, rules, views=one_by_one, arrange=dict):
    """Returns the float model that has the checkpoint's values."""
    model = varied_model(architecture, **LLAMA4 if architecture == "llama4_text" else {})
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    write_checkpoint(folder, arrange(encoded(views(model), rules)), quantization, **config)
    return model


# The number of layers that stay packed, and then the arguments of `written`.
LAYOUTS = {
    "fbgemm": (3, "qwen3_moe", FBGEMM, {PROJECTIONS: fp8("row")}),
    "mxfp8": (3, "qwen3_moe", MXFP8, {PROJECTIONS: fp8((1, 32), ".weight_scale_inv", torch.uint8)}),
    "int8 codes and .scale": (
        3,
        "qwen3_moe",
        TILES | {"expert_dtype": "fp4"},
        {
            r"\.experts\.": mx(scale=".scale", dtypes=(torch.int8, E8M0)),
            PROJECTIONS: fp8((32, 32), ".scale", E8M0),
        },
    ),
    "nvfp4 in groups of 32": (
        3,
        "qwen3_moe",
        modelopt("W4A8_NVFP4_FP8"),
        {PROJECTIONS: beside(nvfp4(group=32), input_scale=0.1)},
    ),
    "AWQ": (2, "qwen3_moe", modelopt("NVFP4_AWQ"), {"o_proj": with_factors, PROJECTIONS: nvfp4()}),
    "Quark": (3, "qwen3_moe", quark(quark_step("fp4")), {PROJECTIONS: mx()}),
    "torchao, swizzled": (
        3,
        "qwen3_moe",
        torchao("NVFP4DynamicActivationNVFP4WeightConfig"),
        {PROJECTIONS: swizzled(TORCHAO_NVFP4, "._weight_scale")},
    ),
    "stacks with N last": (
        1,
        "qwen3_moe",
        TILES,
        {STACKS: fp8((32, 32), "_scale_inv", data="")},
        with_k_last,
        n_last,
    ),
    "stacks by llm-compressor": (
        1,
        "qwen3_moe",
        COMPRESSED_NVFP4,
        {STACKS: compressed_nvfp4()},
        with_k_last,
    ),
    "gpt-oss by ModelOpt": (
        1,
        "gpt_oss",
        modelopt("W4A16_NVFP4"),
        {STACKS: NVFP4_STACKS},
        with_k_last,
        n_last,
    ),
    "gpt-oss by Quark": (
        1,
        "gpt_oss",
        quark(quark_step("fp4")),
        {r"\.experts\.": mx()},
        lambda model: one_by_one(model, "gate_up_proj", None),
    ),
    "gpt-oss by llm-compressor": (
        3,
        "gpt_oss",
        COMPRESSED_NVFP4,
        {PROJECTIONS: compressed_nvfp4()},
        lambda model: one_by_one(model, interleaved=True),
    ),
    "Llama 4, whose q and k vLLM reorders": (5, "llama4_text", ROWS, {PROJECTIONS: fp8("row")}),
    "Llama 4 by ModelOpt": (
        1,
        "llama4_text",
        modelopt("W4A16_NVFP4"),
        {STACKS: NVFP4_STACKS},
        with_k_last,
        n_last,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout(tmp_path, name):
    count, *arguments = LAYOUTS[name]
    model = written(tmp_path, *arguments)
    with engine(tmp_path) as llm:
        assert len(llm.apply_model(packed_layers)[0]) == count
        assert_same_as(generate(llm), model)


def test_our_own_folder_of_gpt_oss(tmp_path):
    assert len(assert_served(saved(varied_model("gpt_oss"), tmp_path, "nvfp4"))) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ("llama4_text", TILES, {PROJECTIONS: fp8((32, 32), ".weight_scale_inv")}),
            "rearranges .*qkv_proj, and its scales .* cannot follow",
        ),
        (
            ("gpt_oss", COMPRESSED_NVFP4, {STACKS: compressed_nvfp4()}, with_k_last),
            "may or may not be interleaved",
        ),
    ],
)
def test_a_layout_that_could_be_misread_is_refused(tmp_path, arguments, message):
    written(tmp_path, *arguments)
    with pytest.raises(ng.UnsupportedError, match=message), engine(tmp_path):
        pass


LATENT = {"q_lora_rank": 32, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 2, "first_k_dense_replace": 0}
LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
LATENT |= {"moe_intermediate_size": 32, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_latent_attention_and_shared_experts(tmp_path, format):
    folder = saved(varied_model("deepseek_v3", **LATENT), tmp_path, format)
    assert len(assert_served(folder)) == 7
