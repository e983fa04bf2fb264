"""transformers' own loader reads each folder that we write rightly, or raises, as we report."""

import json
import re

import pytest
import torch
import transformers
from checkpoint_support import edit_json
from family_support import FAMILIES, error_of, float_folder, opens, quantized
from plain_transformers import outputs, plain_loader
from safetensors.torch import load_file, save_file
from support import BF16, FP32, ROOT

import narrowgemm as ng
from narrowgemm.integrations.transformers.internals import CASTS_RENAMED_SCALES

pytest.importorskip("compressed_tensors")

LOCK = "not_for_transformers_use_narrowgemm_from_pretrained"
# The formats in which each family opens, where that is not all of these.
FORMATS = ("nvfp4", "mxfp4", "fp8_row")
OPENS_ONLY_IN = {
    **dict.fromkeys(["GPT2", "GraniteMoe", "GptOss"], ()),
    **dict.fromkeys(["T5", "Mamba", "Falcon"], ("fp8_row",)),
    **dict.fromkeys(["Qwen", "Mixtral", "Phimoe", "NemotronH"], ("mxfp4", "fp8_row")),
}

# transformers renames layers of these as it loads them.
RENAMED = ("ViT", "Gemma3", "NemotronH")


@pytest.fixture(scope="module")
def plain():
    with plain_loader() as run:
        yield run


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_opens_rightly_or_raises_as_reported(plain, tmp_path, family):
    source = float_folder(tmp_path / "float", family)
    expected = next((v for k, v in OPENS_ONLY_IN.items() if family.startswith(k)), FORMATS)
    if family.startswith(RENAMED) and not CASTS_RENAMED_SCALES:
        expected = set(expected) - {"fp8_row"}
    for format in FORMATS:
        is_claimed = (
            "transformers" in quantized(source, tmp_path / format, "-f", format)["opens_in"]
        )
        assert opens(plain, tmp_path / format, family) == is_claimed == (format in expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_command_and_the_api_write_the_same_bytes(tmp_path, family):
    source = float_folder(tmp_path / "float", family)
    cases = [("nvfp4", True)]
    if "num_experts_per_tok" in FAMILIES[family]:
        cases += [("nvfp4", False), ("fp8_tensor", True), ("fp8_128x128", True)]
    for format, share_scales in cases:
        folders = [tmp_path / f"{how}-{format}-{share_scales}" for how in ("command", "api")]
        quantized(source, folders[0], "-f", format, *["--no-share-scales"] * (not share_scales))
        model = getattr(transformers, family).from_pretrained(source)
        ng.quantize_model(model, format, share_scales=share_scales)
        ng.save_pretrained(model, folders[1])
        weights = [(folder / "model.safetensors").read_bytes() for folder in folders]
        configs = [json.loads((folder / "config.json").read_text()) for folder in folders]
        assert weights[0] == weights[1]
        assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


def manuals_table():
    page = (ROOT / "docs" / "checkpoints.md").read_text()
    return re.findall(
        r"^\| `(\w+)` \| ?`?(\w*)`? \| (\w+) \| (\w+) \| (\w+) \| (\w+) \|$", page, re.MULTILINE
    )


@pytest.fixture(scope="module")
def whole_tiles(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    families = {
        "LlamaForCausalLM": sizes,
        "Qwen3MoeForCausalLM": sizes | {"moe_intermediate_size": 128},
    }
    return {
        family: float_folder(tmp_path_factory.mktemp("float"), family, **changes)
        for family, changes in families.items()
    }


@pytest.mark.parametrize("row", manuals_table(), ids=lambda row: "-".join(filter(None, row[:2])))
def test_the_manuals_table(plain, whole_tiles, tmp_path, row):
    weights, inputs, *cells = row
    counts = dict.fromkeys(("transformers", "vllm", "sglang", "plugin"), 0)
    for family, source in whole_tiles.items():
        options = ["-f", weights, *["--activations", inputs] * bool(inputs)]
        report = quantized(source, tmp_path / family, *options)
        loaders = report["opens_in"] + ["plugin"] * (report["vllm_plugin_refusal"] is None)
        assert opens(plain, tmp_path / family, family, bool(inputs)) == ("transformers" in loaders)
        counts = {loader: count + (loader in loaders) for loader, count in counts.items()}
    assert cells == [("none", "dense", "all")[count] for count in counts.values()]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Qwen3MoeForCausalLM", ["-f", "nvfp4"]),
        ("GraniteMoeForCausalLM", ["-f", "fp8_row"]),
        ("GPT2LMHeadModel", ["-f", "mxfp4"]),
        ("NemotronHForCausalLM", ["-f", "mxfp4", "--skip", "experts"]),
    ],
)
def test_it_is_the_config_that_stops_a_silent_misreading(plain, tmp_path, family, options):
    folder = tmp_path / "out"
    quantized(float_folder(tmp_path / "float", family), folder, *options)
    assert LOCK in plain(folder, family)
    edit_json(
        folder / "config.json",
        lambda config: config["quantization_config"]["config_groups"]["group_0"].pop(LOCK),
    )
    assert not error_of(plain(folder, family), folder) < 0.1


@pytest.mark.parametrize(
    ("family", "dtype", "options", "is_opened"),
    [
        ("LlamaForCausalLM", FP32, ["-f", "nvfp4"], False),
        ("LlamaForCausalLM", FP32, ["-f", "fp8_row"], True),
        ("LlamaForCausalLM", FP32, ["-f", "mxfp8"], False),
        ("LlamaForCausalLM", BF16, ["-f", "fp8_row", "--activations", "fp8_1x128"], False),
        ("LlamaForCausalLM", BF16, ["--skip", "lm_head"], True),
        ("ViTForImageClassification", FP32, ["-f", "fp8_row"], True),
        ("CTRLLMHeadModel", BF16, ["-f", "fp8_row"], False),
        ("CTRLLMHeadModel", FP32, ["-f", "fp8_row"], True),
        ("LlamaForCausalLM", BF16, ["--no-share-scales"], True),
        ("LlamaForCausalLM", BF16, ["-f", "fp8_1x128"], True),
        ("LlamaForCausalLM", BF16, ["-f", "fp8_row", "--skip", "k_proj", "--skip", "mlp"], True),
        ("Qwen3MoeForCausalLM", BF16, ["-f", "mxfp4", "--skip", "experts"], False),
        ("Qwen3MoeForCausalLM", BF16, ["-f", "fp8_row", "--skip", "experts"], True),
        ("Gemma3ForConditionalGeneration", BF16, ["--skip", "vision_tower"], True),
    ],
)
def test_options(plain, tmp_path, family, dtype, options, is_opened):
    report = quantized(float_folder(tmp_path / "float", family, dtype), tmp_path / "out", *options)
    is_claimed = "transformers" in report["opens_in"]
    assert opens(plain, tmp_path / "out", family) == is_claimed == is_opened


def test_a_float_layer_stays_float_under_another_class(plain, tmp_path):
    source = float_folder(tmp_path / "float", "LlamaForCausalLM", FP32)
    quantized(source, tmp_path / "out", "-f", "fp8_row", "--skip", "down_proj")
    expected = outputs(ng.from_pretrained(tmp_path / "out").model)
    assert (plain(tmp_path / "out", "LlamaModel") - expected).norm() < 0.04 * expected.norm()


def test_mixed_formats_and_packed_heads(plain, tmp_path):
    family = "MixtralForCausalLM"
    model = ng.from_pretrained(float_folder(tmp_path / "float", family, num_hidden_layers=2))
    ng.quantize_model(model.model.layers[0].self_attn, "nvfp4")
    ng.quantize_model(model.lm_head, "fp8_row")
    ng.quantize_model(model, "mxfp4")
    ng.save_pretrained(model, tmp_path / "out", loader="transformers")
    assert opens(plain, tmp_path / "out", family)


@pytest.mark.parametrize(
    ("family", "is_opened"),
    [("BertForMaskedLM", True), ("GPT2LMHeadModel", False), ("GraniteMoeForCausalLM", False)],
)
def test_checkpoint_save_keeps_the_same_rules(plain, tmp_path, family, is_opened):
    quantized(float_folder(tmp_path / "float", family), tmp_path / "first", "-f", "fp8_row")
    config = json.loads((tmp_path / "first" / "config.json").read_text())
    ng.checkpoint.save(ng.checkpoint.stream(tmp_path / "first"), tmp_path / "second", config=config)
    assert json.loads((tmp_path / "second" / "config.json").read_text()) == config
    assert opens(plain, tmp_path / "second", family) == is_opened


def test_a_rule_for_a_tensor_that_the_model_lacks_is_reported(plain, tmp_path):
    """DINOv2 splits its gated MLP as it loads, and this one has none."""
    source = float_folder(tmp_path / "float", "Dinov2Model", FP32)
    report = quantized(source, tmp_path / "out", "-f", "fp8_row")
    assert opens(plain, tmp_path / "out", "Dinov2Model") == ("transformers" in report["opens_in"])


def test_only_we_open_a_folder_with_an_adapter(plain, tmp_path):
    peft = pytest.importorskip("peft")
    source = float_folder(tmp_path / "float", "LlamaForCausalLM")
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(source), lora)
    adapted.save_pretrained(source)
    assert quantized(source, tmp_path / "out", "-f", "fp8_row")["opens_in"] == ["narrowgemm"]
    assert LOCK in plain(tmp_path / "out", "LlamaForCausalLM")
    assert error_of(outputs(adapted), tmp_path / "out") < 0.12


def renaming(*pairs):
    def rename(name):
        for old, new in pairs:
            name = re.sub(old, new, name)
        return name

    return lambda tensors, model: {rename(name): tensor for name, tensor in tensors.items()}


SPELLINGS = {
    "a tied head stored twice": ("LlamaForCausalLM", lambda tensors, model: model.state_dict()),
    "only the tied head": ("LlamaForCausalLM", renaming(("model.embed_tokens", "lm_head"))),
    "no prefix": ("GPT2LMHeadModel", renaming((r"^transformer\.", ""))),
    "no prefix, with experts": ("MixtralForCausalLM", renaming((r"^model\.", ""))),
    "gamma": (
        "BertForMaskedLM",
        renaming(("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")),
    ),
    "the model's own names": ("MixtralForCausalLM", lambda tensors, model: model.state_dict()),
    "tied blocks": ("Zamba2ForCausalLM", renaming()),
    "tied blocks stored twice": ("Zamba2ForCausalLM", lambda tensors, model: model.state_dict()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_bytes_do_not_depend_on_how_the_source_spells_its_model(tmp_path, spelling):
    family, respell = SPELLINGS[spelling]
    source = float_folder(tmp_path / "float", family)
    model, file = (
        getattr(transformers, family).from_pretrained(source),
        source / "model.safetensors",
    )
    tensors = {name: each.clone() for name, each in respell(load_file(file), model).items()}
    ng.quantize_model(model)
    ng.save_pretrained(model, tmp_path / "api")
    expected = outputs(model)
    file.unlink()
    save_file(tensors, file, {"format": "pt"})
    quantized(source, tmp_path / "command")
    weights = [(tmp_path / how / file.name).read_bytes() for how in ("command", "api")]
    assert weights[0] == weights[1]
    assert error_of(expected, tmp_path / "command") == 0


def test_a_tied_head_that_differs_from_its_table_is_kept(tmp_path):
    file = float_folder(tmp_path / "float", "LlamaForCausalLM") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    head = 2 * tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": head}, file, {"format": "pt"})
    quantized(file.parent, tmp_path / "out")
    assert torch.equal(ng.from_pretrained(tmp_path / "out").lm_head.weight, head)


def test_saving_what_transformers_unpacked_names_the_way_out(tmp_path):
    quantized(float_folder(tmp_path / "float", "LlamaForCausalLM"), tmp_path / "out")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
    with pytest.raises(ng.checkpoint.CheckpointError, match=r"with narrowgemm\.from_pretrained"):
        ng.save_pretrained(model, tmp_path / "again")
