"""Replicas of published checkpoints run packed, and survive saving."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from checkpoint_support import compressed, write_checkpoint
from model_support import assert_near
from published_support import (
    CONFIGS,
    E8M0,
    FBGEMM,
    FP8_STATIC,
    FP8_TILES,
    MXFP8,
    beside,
    compressed_nvfp4,
    encoded,
    float_model,
    fp8,
    is_available,
    modelopt,
    mx,
    n_last,
    nvfp4,
    one_by_one,
    quark,
    quark_step,
    renamed,
    text_logits,
    torchao,
    with_factors,
    with_k_last,
)
from safetensors.torch import load_file
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.checkpoint import CheckpointError
from narrowgemm.cli.app import app

pytest.importorskip("transformers")

U8, INVERSE = torch.uint8, ".weight_scale_inv"
TILES = FP8_TILES | {"weight_block_size": [64, 64]}
BLOCKS, PROJECTIONS, STACKS = (
    fp8((64, 64), INVERSE),
    r"layers.*(_proj|_mqa|\.w\d)$",
    r"experts\.\w+$",
)
NVFP4 = beside(nvfp4(), input_scale=0.02)
NVFP4_STACKS = nvfp4("_weight_scale_2", "_weight_scale", data="")
COMPRESSED_ROWS = compressed("float-quantized", num_bits=8, strategy="channel")
COMPRESSED_NVFP4 = compressed(
    "nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16
)
LLAVA_NAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    ("^lm_head", "language_model.lm_head"),
)
V4_NAMES = (
    (r"^model\.", ""),
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.(q_a|q_b|kv|o_a|o_b)_proj", r".w\1"),
)


def mixtral_names(model, *pairs):
    views = one_by_one(model, "w1", "w3", "w2")
    names = (r"\.mlp\.(?!fc)", ".block_sparse_moe."), (r"gate\.e_score", "e_score")
    return renamed(views, *names, *pairs)


def v4_views(model):
    return renamed(one_by_one(model, "w1", "w3", "w2"), *V4_NAMES)


def m3_views(model):
    """Its shared expert's gate and up are stored apart, and are one layer in the model."""
    views = mixtral_names(model, *LLAVA_NAMES)
    for name in [name for name in views if name.endswith("shared_experts.gate_up_proj.weight")]:
        for part, half in zip(("gate", "up"), views.pop(name).chunk(2), strict=True):
            views[name.replace("gate_up", part)] = half
    return views


def step_views(model):
    """Gate and up are a stack each."""
    views = renamed(model.state_dict(), (r"mlp\.experts\.(\w+)", r"moe.\1.weight"))
    for name in [name for name in views if name.endswith("moe.gate_up_proj.weight")]:
        for part, half in zip(("gate", "up"), views.pop(name).chunk(2, 1), strict=True):
            views[name.replace("gate_up", part)] = half
    return views


def ernie_views(model):
    """The experts for images are numbered on from those for text."""
    numbered = r"vision_moe\.experts\.(\d)", lambda found: f"experts.{int(found[1]) + 2}"
    return renamed(one_by_one(model), (r"text_moe\.experts", "experts"), numbered)


def inkling_tensors(tensors):
    """Gate and up are interleaved, where the model has them in halves."""
    for name, each in tensors.items():
        if "experts.gate_up_proj" in name and each.ndim == 3:
            tensors[name] = each.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    names = (
        (r"\.experts\.gate_up_proj", ".experts.w13_weight"),
        (r"\.experts\.down_proj", ".experts.w2_weight"),
    )
    return renamed(tensors, *names)


def mistral_stacks(matrix):
    parts, values = fp8("tensor", "_scale_inv", data="")(matrix)
    return parts | {"_activation_scale": torch.tensor(0.1)}, values


class Replica(NamedTuple):
    family: str
    quantization: dict
    rules: dict
    views: Callable = one_by_one
    arrange: Callable = dict
    changes: dict | None = None  # to the config
    has_inputs: bool = True


REPLICAS = {
    "Kimi-K2": Replica(
        "deepseek_v3", TILES, {PROJECTIONS: BLOCKS}, changes={"model_type": "kimi_k2"}
    ),
    "Kimi-K2.5": Replica(
        "kimi_k25",
        modelopt("NVFP4"),
        {"language_model.*mlp.*_proj$": NVFP4},
        lambda model: renamed(one_by_one(model), *LLAVA_NAMES),
        changes={"architectures": ["KimiK25ForConditionalGeneration"]},
    ),
    "DeepSeek-V4": Replica(
        "deepseek_v4",
        TILES,
        {
            r"\.experts\.": mx(scale=".scale", dtypes=(torch.int8, E8M0)),
            r"\.w\w+$|experts.*_proj$": fp8((64, 64), ".scale", E8M0),
        },
        v4_views,
        changes={"expert_dtype": "fp4"},
    ),
    "DeepSeek-V4, in tiles that span two groups of heads": Replica(
        "deepseek_v4",
        FP8_TILES,
        {r"\.w\w+$": fp8((128, 128), ".scale")},
        v4_views,
        changes={"expert_dtype": "fp8"},
    ),
    "MiniMax-M2": Replica(
        "minimax_m2", TILES | {"fmt": "float8_e4m3fn"}, {PROJECTIONS: BLOCKS}, mixtral_names
    ),
    "MiniMax-M3": Replica(
        "minimax_m3", MXFP8, {f"language_model.*{PROJECTIONS}": fp8((1, 32), INVERSE, U8)}, m3_views
    ),
    "MiniMax-M3, with gate ending inside a tile": Replica(
        "minimax_m3", TILES, {"experts": BLOCKS}, m3_views
    ),
    "MiniMax-M3, with a scale each for gate and up": Replica(
        "minimax_m3", modelopt("W8A16_FP8"), {"experts": fp8("tensor")}, m3_views, has_inputs=False
    ),
    "Mistral Small 4": Replica(
        "mistral4",
        FP8_STATIC,
        {
            r"\.experts\.": mistral_stacks,
            f"language_model.*{PROJECTIONS}": beside(
                fp8("tensor", INVERSE, shape=()), activation_scale=0.1
            ),
        },
        lambda model: renamed(model.state_dict(), *LLAVA_NAMES),
    ),
    "Qwen3-VL": Replica(
        "qwen3_vl_moe", TILES, {STACKS: fp8((64, 64), "_scale_inv", data="")}, with_k_last, n_last
    ),
    "Step-3.7": Replica("step", TILES, {r"\.moe\..*_proj$": BLOCKS}, step_views),
    "ERNIE-4.5-VL": Replica(
        "ernie_vl", COMPRESSED_ROWS, {r"\.experts\.": fp8("row")}, ernie_views, has_inputs=False
    ),
    "Inkling": Replica(
        "inkling",
        modelopt("W4A16_NVFP4"),
        {r"\.experts\.": nvfp4(".scale2", ".scale", data="")},
        with_k_last,
        inkling_tensors,
        has_inputs=False,
    ),
    "Nemotron-3": Replica(
        "nemotron_h",
        modelopt("NVFP4"),
        {r"\.(up|down|in|out)_proj$": NVFP4},
        lambda model: renamed(one_by_one(model), (r"^model\.", "backbone.")),
    ),
    "Llama 4, by Meta": Replica(
        "llama4", COMPRESSED_ROWS, {r"\.experts\.": fp8("row")}, has_inputs=False
    ),
    "Llama 4, with float experts one by one": Replica(
        "llama4", COMPRESSED_ROWS, {"o_proj": fp8("row")}, has_inputs=False
    ),
    "Llama 4, by ModelOpt": Replica(
        "llama4",
        modelopt("W4A16_NVFP4"),
        {STACKS: NVFP4_STACKS},
        with_k_last,
        n_last,
        has_inputs=False,
    ),
    "gpt-oss, by ModelOpt": Replica(
        "gpt_oss",
        modelopt("W4A16_NVFP4"),
        {STACKS: NVFP4_STACKS},
        with_k_last,
        n_last,
        has_inputs=False,
    ),
    "gpt-oss, by Quark": Replica(
        "gpt_oss",
        quark(quark_step("fp4"), quark_step("fp8_e4m3", "per_tensor")),
        {r"\.experts\.": beside(mx(), input_scale=0.1)},
        lambda model: one_by_one(model, "gate_up_proj", None),
    ),
    "gpt-oss, by llm-compressor": Replica(
        "gpt_oss",
        COMPRESSED_NVFP4,
        {r"\.experts\.": compressed_nvfp4()},
        lambda model: one_by_one(model, interleaved=True),
        has_inputs=False,
    ),
    "stacks, by llm-compressor": Replica(
        "qwen3_moe", COMPRESSED_NVFP4, {STACKS: compressed_nvfp4()}, with_k_last, has_inputs=False
    ),
    "W4A8_NVFP4_FP8": Replica(
        "qwen3_moe",
        modelopt("W4A8_NVFP4_FP8"),
        {PROJECTIONS: beside(nvfp4(group=32), input_scale=0.1)},
    ),
    "fbgemm": Replica("llama", FBGEMM, {"mlp": fp8("row")}),
    "torchao": Replica(
        "llama",
        torchao("Float8DynamicActivationFloat8WeightConfig"),
        {PROJECTIONS: fp8("row", "._weight_scale", data="._weight_qdata")},
    ),
    "Falcon": Replica("falcon", COMPRESSED_ROWS, {"dense|query": fp8("row")}, has_inputs=False),
}


def written(folder, replica):
    """The float model that has the checkpoint's values, and how many of its weights are encoded."""
    if not is_available(replica.family):
        pytest.skip("this release of transformers lacks the model")
    config = CONFIGS[replica.family]
    model = float_model(config)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    tensors = replica.arrange(encoded(replica.views(model), replica.rules))
    write_checkpoint(folder, tensors, replica.quantization, **config | (replica.changes or {}))
    changed = [
        each for name, each in model.state_dict().items() if not torch.equal(each, before[name])
    ]
    return model, len(changed)


def packed_count(model):
    return sum(isinstance(each, ng.nn.Linear | ng.nn.GroupedLinear) for each in model.modules())


@pytest.mark.parametrize("name", REPLICAS)
def test_a_replica_runs_packed_and_survives_saving(tmp_path, name):
    source, again, replica = tmp_path / "source", tmp_path / "again", REPLICAS[name]
    reference, count = written(source, replica)
    expected, model = text_logits(reference), ng.from_pretrained(source, "float32")
    assert packed_count(model) == count > 0
    assert_near(text_logits(model), expected)
    assert CliRunner().invoke(app, ["inspect", str(source)]).exit_code == 0
    ng.save_pretrained(model, again, share_scales=False)
    model = ng.from_pretrained(again)
    assert packed_count(model) == count
    assert_near(text_logits(model), expected)
    if replica.has_inputs:
        rough = text_logits(ng.from_pretrained(source, "float32", activations=True))
        assert 1e-3 < (rough - expected).norm() / expected.norm() < 0.5
        assert_near(text_logits(ng.from_pretrained(again, activations=True)), rough, 1e-3)


@pytest.mark.parametrize("layers", ["o_proj", r"experts\.1\.down_proj"])
def test_awqs_factors_unpack_only_the_layers_that_have_them(tmp_path, layers):
    rules = {layers: with_factors, PROJECTIONS: nvfp4()}
    reference, count = written(tmp_path / "a", Replica("qwen3_moe", modelopt("NVFP4_AWQ"), rules))
    with pytest.warns(UserWarning, match=f"{layers}.*AWQ left a factor"):
        model = ng.from_pretrained(tmp_path / "a", "float32")
    assert packed_count(model) == count - (1 if layers == "o_proj" else 2)
    assert_near(text_logits(model), text_logits(reference))
    ng.save_pretrained(model, tmp_path / "b", share_scales=False)
    assert_near(text_logits(ng.from_pretrained(tmp_path / "b")), text_logits(reference))


def test_joined_layers_keep_their_global_scales_through_saving(tmp_path):
    replica = Replica("minimax_m3", modelopt("NVFP4"), {"experts": NVFP4}, m3_views)
    reference, count = written(tmp_path / "a", replica)
    model = ng.from_pretrained(tmp_path / "a", "float32")
    assert packed_count(model) == count
    assert_near(text_logits(model), text_logits(reference))
    ng.save_pretrained(model, tmp_path / "b", share_scales=False)
    assert_near(text_logits(ng.from_pretrained(tmp_path / "b")), text_logits(reference))


def test_a_table_in_shards_under_one_scale_stays_packed(tmp_path):
    def in_shards(tensors):
        (table,) = [name for name in tensors if name.endswith("ngram_embedding.weight")]
        for index, shard in enumerate(tensors.pop(table).chunk(2)):
            tensors[table.replace(".weight", f".shard_{index}.weight")] = shard
        return tensors

    config = TILES | {"modules_to_convert": ["ngram_embedding"]}
    rules = {"ngram_embedding$": fp8("tensor", shape=(1,)), r"\.experts\.": BLOCKS}
    reference, _ = written(tmp_path / "a", Replica("qwen4_exp", config, rules, arrange=in_shards))
    model = ng.from_pretrained(tmp_path / "a", "float32")
    assert any(isinstance(each, ng.nn.Embedding) for each in model.modules())
    assert_near(text_logits(model), text_logits(reference))
    ng.save_pretrained(model, tmp_path / "b")
    assert_near(text_logits(ng.from_pretrained(tmp_path / "b")), text_logits(reference))


def without(ending):
    return lambda tensors: {
        name: each for name, each in tensors.items() if not name.endswith(ending)
    }


@pytest.mark.parametrize(
    ("replica", "words"),
    [
        (
            REPLICAS["gpt-oss, by Quark"]._replace(arrange=without("1.down_proj.bias")),
            r"experts\.1\.down_proj\.bias' is missing",
        ),
        (
            REPLICAS["Step-3.7"]._replace(rules={r"moe\.(up|down)_proj": BLOCKS}),
            "the model cannot run",
        ),
        (
            Replica("gpt_oss", COMPRESSED_NVFP4, {STACKS: compressed_nvfp4()}, with_k_last),
            "in what order",
        ),
        (
            Replica(
                "qwen3_moe",
                COMPRESSED_ROWS,
                {"experts": fp8("row")},
                lambda model: one_by_one(model, "a", "b", "c"),
            ),
            "unknown to narrowgemm",
        ),
    ],
)
def test_experts_that_cannot_be_placed_are_refused(tmp_path, replica, words):
    written(tmp_path, replica)
    with pytest.raises(CheckpointError, match=words):
        ng.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "family", ["llama4", "nemotron_h", "falcon", "step", "inkling", "ernie_vl"]
)
def test_the_command_packs_what_quantize_model_does(tmp_path, family):
    if not is_available(family):
        pytest.skip("this release of transformers lacks the model")
    model = float_model(CONFIGS[family])
    model.save_pretrained(tmp_path / "float")
    words = ["quantize", str(tmp_path / "float"), "-f", "nvfp4", "-o", str(tmp_path / "command")]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    ng.quantize_model(model, "nvfp4")
    ng.save_pretrained(model, tmp_path / "function")
    saved, expected = (
        load_file(tmp_path / each / "model.safetensors") for each in ("command", "function")
    )
    layer = "query_key_value" if family == "falcon" else "experts.1.down_proj"
    assert any(name.endswith(f"{layer}.weight_packed") for name in saved)
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    assert_near(text_logits(ng.from_pretrained(tmp_path / "command")), text_logits(model))
