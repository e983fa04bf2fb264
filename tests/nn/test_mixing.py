"""Which layers `quantize_model` gives which format, and which parts it leaves unless asked."""

import pytest
import torch
import transformers
from checkpoint_support import logits, packed_formats, tiny_model
from family_support import FAMILIES, RARE_FAMILIES
from support import assert_same, assert_same_bytes
from torch import nn

import narrowgemm as ng

EXPERTS = "model.layers.0.mlp.experts"


def family(name):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**(FAMILIES | RARE_FAMILIES)[name])).eval()


def in_format(model, format):
    return {name for name, each in packed_formats(model).items() if each == format}


def test_fp8_is_fp8_row():
    x = torch.randn(4, 32)
    assert_same_bytes(ng.quantize(x, "FP8"), ng.quantize(x, "fp8_row"))
    assert ng.nn.Recipe.named("fp8") == ng.nn.Recipe.named("fp8_row")
    target = ng.Target("sm_90")
    row, short = [ng.supports(f"torch.scaled_mm.{name}", target) for name in ("fp8_row", "fp8")]
    assert str(row) == str(short)


def test_the_later_of_two_names_wins_and_the_star_takes_the_rest():
    model = tiny_model("llama")
    report = ng.quantize_model(model, {"mlp": "mxfp8", "1.mlp.down_proj": "fp8", "*": "mxfp4"})
    assert in_format(model, "fp8_row") == {"model.layers.1.mlp.down_proj"}
    assert len(in_format(model, "mxfp8")) == 5 and len(in_format(model, "mxfp4")) == 8
    assert report.converted["model.layers.1.mlp.down_proj"] == "Linear with fp8_row weights"


def test_siblings_share_a_scale_only_within_a_format():
    model = tiny_model("llama")
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data *= 100
    fused = torch.cat([attention.q_proj.weight, attention.k_proj.weight])
    ng.quantize_model(model, {"v_proj": "fp8"}, scale_rule="amax")
    assert_same_bytes(attention.k_proj.packed, ng.quantize(fused, "nvfp4")[64:])


def test_a_scale_rule_serves_the_formats_that_have_it():
    model, default = tiny_model("llama"), tiny_model("llama")
    down = model.model.layers[0].mlp.down_proj
    expected = ng.quantize(down.weight, "mxfp4", scale_rule="ceil")
    ng.quantize_model(model, {"down_proj": "mxfp4"}, scale_rule="ceil")
    ng.quantize_model(default)
    assert_same_bytes(down.packed, expected)
    assert_same_bytes(*[each.model.layers[0].mlp.up_proj.packed for each in (model, default)])


@pytest.mark.parametrize(
    ("rest", "named", "asked", "expected"),
    [
        ("mxfp4", "fp8", "mxfp8", "mxfp8"),
        ("nvfp4", "fp8", "nvfp4", "fp8_row"),
        ("nvfp4", "mxfp4", "nvfp4", "mxfp8"),
        ("fp8", "nvfp4", "fp8_row", "None"),
    ],
)
def test_a_named_layer_never_pairs_nvfp4_with_another_format(rest, named, asked, expected):
    model = tiny_model("llama", tie_word_embeddings=False)
    ng.quantize_model(model, {"*": rest, "down_proj": named}, asked, include="head")
    mlp = model.model.layers[0].mlp
    assert (str(mlp.up_proj.activations), str(mlp.down_proj.activations)) == (asked, expected)
    assert model.lm_head.format is not None and model.lm_head.activations is None


@pytest.mark.parametrize(
    ("weights", "first", "second"),
    [
        ({"experts": "fp8"}, "fp8_row", "fp8_row"),
        ({"down_proj": "fp8"}, "nvfp4", "fp8_row"),
        ({"experts.*.down_proj": "fp8"}, "nvfp4", "fp8_row"),
        ({"gate_up_proj": "fp8"}, "fp8_row", "nvfp4"),
        ({"gate_proj": "fp8", "up_proj": "fp8"}, "fp8_row", "nvfp4"),
    ],
)
def test_each_stack_of_experts_has_one_format(weights, first, second):
    model = tiny_model("qwen3_moe")
    float_experts = model.get_submodule(EXPERTS)
    expected = [
        ng.quantize(float_experts.gate_up_proj, first, scale_rule="amax"),
        ng.quantize(float_experts.down_proj, second, scale_rule="amax"),
    ]
    ng.quantize_model(model, weights, scale_rule="amax")
    assert_same_bytes(model.get_submodule(EXPERTS).gate_up.packed, expected[0])
    assert_same_bytes(model.get_submodule(EXPERTS).down.packed, expected[1])
    assert logits(model).isfinite().all()


def test_skipping_a_projection_leaves_the_experts_that_have_it():
    assert ng.quantize_model(tiny_model("qwen3_moe"), skip="down_proj").left[EXPERTS]
    model = nn.Sequential(tiny_model("qwen3_moe").get_submodule(EXPERTS), nn.Linear(32, 32))
    assert list(ng.quantize_model(model, skip="1").converted) == ["0"]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"weights": {"q_prj": "fp8"}}, ValueError, "Did you mean 'q_proj'"),
        ({"weights": {"": "fp8"}}, ValueError, "is empty"),
        ({"weights": {3: "fp8"}}, TypeError, "a name in weights"),
        ({"weights": {"q_proj": "fp9"}}, ValueError, "weights is 'fp9'"),
        ({"weights": {"q_proj": "fp8", "self_attn": "mxfp4"}}, ValueError, "narrower name last"),
        ({"weights": {"gate_proj": "fp8"}}, ValueError, "experts run together"),
        ({"weights": {"experts.1": "fp8"}}, ValueError, "experts run together"),
        ({"weights": {"mlp.gate": "fp8"}}, ValueError, "none of that can be packed"),
        ({"weights": {"q_proj": "fp8"}, "skip": "self_attn"}, ValueError, "skip names"),
        ({"weights": {"q_proj": "fp8"}, "scale_rule": "even"}, ValueError, "scale_rule"),
        ({"include": "heads"}, ValueError, "Did you mean 'head'"),
    ],
)
def test_a_mix_that_would_not_do_what_it_says_is_refused(options, error, words):
    model = tiny_model("qwen3_moe")
    with pytest.raises(error, match=words):
        ng.quantize_model(model, **options)
    assert not packed_formats(model)


def test_a_wider_name_packs_no_head_router_or_table():
    model = nn.ModuleDict({name: nn.Linear(32, 8) for name in ("gate", "experts", "lm_head")})
    model["embed"] = nn.Embedding(8, 32)
    assert list(ng.quantize_model(nn.ModuleDict({"a": model}), {"a": "fp8"}).converted) == [
        "a.experts"
    ]
    assert list(ng.quantize_model(model, {"gate": "fp8"}).converted) == ["gate"]


@pytest.mark.parametrize(
    "options",
    [{"weights": {"lm_head": "fp8"}}, {"weights": {"embed_tokens": "fp8"}}, {"include": "head"}],
)
def test_asking_for_one_side_of_a_tie_packs_the_one_table(options):
    model = tiny_model("llama")
    ng.quantize_model(model, **options)
    expected = logits(model)
    model.tie_weights()
    assert model.lm_head.packed.data.is_set_to(model.model.embed_tokens.packed.data)
    assert_same(logits(model), expected)


def test_a_table_whose_head_is_skipped_is_left():
    report = ng.quantize_model(tiny_model("llama"), include="embeddings", skip="lm_head")
    assert report.left["model.embed_tokens"] == "its weight is tied to lm_head.weight"


def test_embeddings_means_those_of_tokens():
    report = ng.quantize_model(family("BertForMaskedLM"), include="embeddings")
    tables = [name for name in report.converted if "embeddings" in name]
    assert tables == ["bert.embeddings.word_embeddings"]
    assert "cls.predictions.decoder" in report.converted
    assert "cls.predictions.transform.dense" in report.left


@pytest.mark.parametrize(
    ("name", "towers"),
    [
        ("Gemma3ForConditionalGeneration", {"vision_tower"}),
        ("LlavaForConditionalGeneration", {"vision_tower", "multi_modal_projector"}),
        ("Qwen2AudioForConditionalGeneration", {"audio_tower", "multi_modal_projector"}),
        ("Idefics3ForConditionalGeneration", {"vision_model", "connector"}),
        ("GitForCausalLM", {"image_encoder", "visual_projection"}),
        ("ViTForImageClassification", set()),
        ("WhisperForConditionalGeneration", set()),
        ("CLIPModel", set()),
    ],
)
def test_towers_are_left_only_beside_a_language_model(name, towers):
    with torch.device("meta"):
        default, asked = family(name), family(name)
    packed = ng.quantize_model(default, "fp8").converted.keys()
    extra = ng.quantize_model(asked, "fp8", include="towers").converted.keys() - packed
    assert {each.split(".")[1] for each in extra} == towers
    assert not any(tower in each for each in packed for tower in towers)
    assert name != "CLIPModel" or any("vision_model" in each for each in packed)


def test_a_towers_layers_are_packed_only_by_a_name_of_the_tower():
    def fp8_layers(weights):
        model = family("LlavaForConditionalGeneration")
        ng.quantize_model(model, weights)
        return {name.split(".")[1] for name in in_format(model, "fp8_row")}, model

    assert fp8_layers({"q_proj": "fp8"})[0] == {"language_model"}
    parts, model = fp8_layers({"vision_tower": "fp8"})
    assert parts == {"vision_tower"}
    assert not any(isinstance(each, ng.nn.Embedding) for each in model.modules())


def test_a_state_dict_with_packed_towers_loads_whole():
    """As 7be7fe4 wrote it, which packed towers by default."""
    stored, fresh = [family("LlavaForConditionalGeneration") for _ in range(2)]
    ng.quantize_model(stored, "mxfp4", "mxfp8", include="towers")
    ng.quantize_model(fresh, "mxfp4", "mxfp8")
    fresh.load_state_dict(stored.state_dict())
    images = torch.randn(1, 3, 16, 16)
    features = [each.model.get_image_features(images).pooler_output[0] for each in (stored, fresh)]
    assert packed_formats(fresh) == packed_formats(stored)
    assert_same(*features)


@pytest.mark.parametrize(
    ("format", "rule"),
    [
        ("nvfp4", "mse"),
        ("fp8", "mse"),
        ("fp8_1x128", "mse"),
        ("fp8_tensor", "amax"),
        ("mxfp4", "even"),
    ],
)
def test_a_model_has_its_own_default_scale_rule(format, rule):
    layer = nn.Linear(64, 64)
    weight, by_hand = layer.weight, ng.nn.Linear.from_float(layer, format)
    ng.quantize_model(layer, format)
    assert_same_bytes(layer.packed, ng.quantize(weight, format, scale_rule=rule))
    assert_same_bytes(by_hand.packed, ng.quantize(weight, format))
    assert torch.equal(layer.packed.dequantize(), by_hand.packed.dequantize()) == (rule != "mse")
