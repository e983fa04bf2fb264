"""`narrowgemm quantize` and `narrowgemm inspect`."""

import json
import sys

import pytest
import torch
import transformers
from checkpoint_support import (
    INDEX,
    MODELOPT,
    assert_same_values,
    edit_json,
    logits,
    modelopt_layer,
    packed_formats,
    tiny_model,
    write_checkpoint,
)
from model_support import as_in_a_model
from support import BF16, gaussian, on_each_device, replaced
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.checkpoint.conversion import Conversion
from narrowgemm.cli.app import app

load = ng.checkpoint.load


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report_of(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def quantized_names(folder):
    return {name for name, each in load(folder).items() if isinstance(each, ng.ScaledTensor)}


@pytest.fixture
def source(tmp_path):
    """Of no architecture that transformers knows."""
    shapes = {
        "embed_tokens.weight": (8, 32),
        "lm_head.weight": (8, 32),
        "norm.weight": (32,),
        "layers.0.q_proj.weight": (16, 32),
        "layers.0.k_proj.weight": (4, 32),
        "layers.0.odd.weight": (4, 24),
        "layers.0.conv.weight": (4, 2, 16),
        "layers.0.gate.weight": (2, 32),
        "layers.0.experts.0.w1.weight": (24, 32),
        "layers.0.experts.0.w2.weight": (32, 24),
    }
    tensors = {name: gaussian(BF16, *shape) for name, shape in shapes.items()}
    return write_checkpoint(tmp_path / "source", tensors, None, shards=2, model_type="unheard_of")


@on_each_device
@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "granitemoe", "gpt2"])
def test_quantize_gives_what_quantize_model_does(tmp_path, architecture, device):
    model = tiny_model(architecture)
    model.save_pretrained(tmp_path / "in")
    options = ["--scale-rule", "mse", "--device", device, "--shard-gb", 2e-5]
    report = report_of("quantize", tmp_path / "in", "-o", tmp_path / "out", *options)
    ng.quantize_model(model, scale_rule="mse")
    loaded = ng.from_pretrained(tmp_path / "out")
    assert packed_formats(loaded) == packed_formats(model)
    assert torch.equal(logits(loaded), logits(model))
    assert len(report["quantized"]) == len(packed_formats(model)) and report["note"] is None
    assert (tmp_path / "out" / INDEX).exists()


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral"])
def test_quantize_takes_experts_one_by_one_or_fused(tmp_path, architecture):
    model, results = tiny_model(architecture), []
    for name, apart in (("apart", True), ("fused", False)):
        model.save_pretrained(tmp_path / name, save_original_format=apart)
        assert any(".experts.0." in key for key in load(tmp_path / name)) == apart
        run("quantize", tmp_path / name, "-o", tmp_path / f"{name}4", "-f", "MXFP4")
        results.append(logits(ng.from_pretrained(tmp_path / f"{name}4")))
    ng.quantize_model(model, "mxfp4")
    assert all(torch.equal(result, logits(model)) for result in results)


def test_quantize_takes_a_model_that_was_trained_with_delayed_scales(tmp_path):
    model = tiny_model("mixtral")
    ng.convert_for_training(model, "fp8_delayed")
    model.save_pretrained(tmp_path / "in")
    output = run("quantize", tmp_path / "in", "-o", tmp_path / "out", "-f", "mxfp4").stdout
    assert "Dropped 6 amax histories" in output
    assert not any("amax" in name for name in load(tmp_path / "out"))
    ng.quantize_model(model, "mxfp4")
    assert torch.equal(logits(ng.from_pretrained(tmp_path / "out")), logits(model))


def test_quantize_turns_stacks_that_transformers_would(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 96, "num_experts": 2, "head_dim": 32}
    text = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text | {"vocab_size": 8, "num_experts_per_tok": 1},
        vision_config=vision | {"num_heads": 1, "patch_size": 2, "deepstack_visual_indexes": []},
        architectures=["Qwen3VLMoeForConditionalGeneration"],
    )
    state = transformers.Qwen3VLMoeForConditionalGeneration(config).state_dict()
    stored = {
        name: each.mT.contiguous() if each.ndim == 3 else each for name, each in state.items()
    }
    source = write_checkpoint(tmp_path / "in", stored, None, **config.to_dict())
    run("quantize", source, "-o", tmp_path / "out")
    name = "model.language_model.layers.0.mlp.experts"
    loaded = ng.from_pretrained(tmp_path / "out").get_submodule(name)
    for part in ("gate_up", "down"):
        expected = as_in_a_model(state[f"{name}.{part}_proj"], "nvfp4")
        assert torch.equal(getattr(loaded, part).packed.dequantize(), expected.dequantize())


def test_quantize_accounts_for_every_matrix_and_file(source, tmp_path):
    (source / "tokenizer.json").write_text("tokens")
    (source / "pytorch_model.bin").write_text("pickle")
    (source / "original").mkdir()
    (source / "original" / "consolidated.00.pth").write_text("pickle")
    (tmp_path / "private").write_text("not the model's")
    (source / "notes.txt").symlink_to(tmp_path / "private")
    out = tmp_path / "out"
    report, before, after = report_of("quantize", source, "-o", out), load(source), load(out)
    names = ["layers.0.k_proj.weight", "layers.0.q_proj.weight"]
    assert [each["name"] for each in report["quantized"]] == names
    fused = as_in_a_model(torch.cat([before[name] for name in names]), "nvfp4")
    assert_same_values(after, before | {names[0]: fused[:4], names[1]: fused[4:]})
    assert report["left"].keys() == before.keys() - {*names, "norm.weight"}
    assert "K is 24" in report["left"]["layers.0.experts.0.w1.weight"]
    assert "names alone" in report["note"]
    original = before[names[0]].double()
    error = (after[names[0]].dequantize() - original).norm() / original.norm()
    assert report["quantized"][0]["error"] == pytest.approx(float(error))
    assert report["output_bytes"] == sum(each.nbytes for each in after.values())
    assert report["source_bytes"] == sum(each.nbytes for each in before.values())
    assert report["files_left"].keys() == {"pytorch_model.bin", "original", "notes.txt"}
    assert {each.name for each in out.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert (out / "tokenizer.json").read_text() == "tokens"
    text = run("quantize", source, "-o", tmp_path / "text").stdout
    assert all(word in text for word in (*report["left"], *report["files_left"], f"{error:.2%}"))


def test_quantize_shows_its_progress_on_a_terminal(source, tmp_path, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    result = run("quantize", source, "-o", tmp_path / "out", "--json")
    assert all(name in result.stderr for name in load(source))
    assert json.loads(result.stdout)["quantized"]


def test_quantize_needs_no_transformers(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    edit_json(source / "config.json", lambda config: config.update(model_type="llama"))
    assert "names alone" in report_of("quantize", source, "-o", tmp_path / "out")["note"]
    assert len(quantized_names(tmp_path / "out")) == 2


def test_quantize_options(source, tmp_path):
    run("quantize", source, "-o", tmp_path / "a", "--skip", "k_proj", "--activations", "mxfp8")
    assert quantized_names(tmp_path / "a") == {"layers.0.q_proj.weight"}
    assert {each["activations"] for each in report_of("inspect", tmp_path / "a")["tensors"]} == {
        None,
        "mxfp8",
    }
    run("quantize", source, "-o", tmp_path / "b", "--share-scales")
    fused = [
        [load(each)[f"layers.0.{part}_proj.weight"] for part in "qk"]
        for each in (source, tmp_path / "b")
    ]
    assert torch.equal(
        ng.cat(fused[1]).dequantize(), as_in_a_model(torch.cat(fused[0]), "nvfp4").dequantize()
    )
    run("quantize", source, "-o", tmp_path / "c", "--no-share-scales")
    apart = {
        name: as_in_a_model(load(source)[name], "nvfp4") for name in quantized_names(tmp_path / "c")
    }
    assert_same_values(load(tmp_path / "c"), load(source) | apart)


def test_quantize_ends_with_the_loaders_that_open_its_output(tmp_path):
    tiny_model("granitemoe", BF16).save_pretrained(tmp_path / "in")
    lines = run("quantize", tmp_path / "in", "-o", tmp_path / "out").stdout.splitlines()
    assert lines[-3].startswith("Does not open in transformers: it finds none of this model's")
    assert lines[-2].startswith("Does not open in SGLang: its nvfp4 experts need sizes")
    assert lines[-1].startswith("Opens in: narrowgemm, vLLM.")


def test_quantize_fails_early_on_tensors_that_do_not_fit_their_model(source, tmp_path):
    edit_json(source / "config.json", lambda config: config.update(model_type="llama"))
    assert "config.json" in run("quantize", source, "-o", tmp_path / "out", status=1).stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("pattern", "packed"), [("up[0]", ["up1", "down"]), ("up[01]", ["up[0]", "down"])]
)
def test_skip_names_the_layers_that_it_does_in_quantize_model(tmp_path, pattern, packed):
    model = torch.nn.ModuleDict(
        {name: torch.nn.Linear(32, 8, bias=False) for name in ("up[0]", "up1", "down")}
    )
    source = write_checkpoint(tmp_path / "in", model.state_dict(), None, model_type="unheard_of")
    run("quantize", source, "-o", tmp_path / "out", "--skip", pattern)
    assert quantized_names(tmp_path / "out") == {f"{name}.weight" for name in packed}
    assert list(ng.quantize_model(model, skip=pattern).converted) == packed


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["-f", "nvfp"], 2, "Did you mean 'nvfp4'"),
        (["-f", "mxfp6_e3m2"], 2, "no layout for mxfp6_e3m2"),
        (["--activations", "fp8_128x128"], 2, "cannot describe"),
        (["--scale-rule", "even"], 2, "'four_over_six'"),
        (["--for", "tgi"], 2, "'sglang'"),
        (["-f", "mxfp8", "--for", "sglang"], 1, "SGLang would not open it: it has no kernel"),
        (["--activations", "nvfp4"], 1, "need calibration"),
        (["--shard-gb", "1e308"], 2, "--shard-gb"),
        (["--skip", "k_prj"], 2, "Did you mean 'k_proj'"),
        (["--shard-gb", "nan"], 2, "--shard-gb"),
        (["--skip", "layers"], 1, "nothing to quantise"),
    ],
)
def test_quantize_refuses_before_it_writes(source, tmp_path, arguments, status, words):
    assert (
        words in run("quantize", source, "-o", tmp_path / "out", *arguments, status=status).stderr
    )
    assert list(tmp_path.iterdir()) == [source]


def test_quantize_never_overwrites_unasked_nor_its_source(source, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "mine.txt").write_text("kept")
    assert "--overwrite" in run("quantize", source, "-o", out, status=1).stderr
    assert "is a file" in run("quantize", source, "-o", out / "mine.txt", status=1).stderr
    assert "own folder" in run("quantize", source, "-o", source, "--overwrite", status=1).stderr
    run("quantize", source, "-o", out, "--overwrite")
    assert (out / "mine.txt").read_text() == "kept" and quantized_names(out)
    assert "already quantised" in run("quantize", out, "-o", tmp_path / "twice", status=1).stderr


def test_a_run_that_stops_leaves_nothing(source, tmp_path, monkeypatch):
    tensors = load(source)
    tensors["layers.0.q_proj.weight"][3, 3] = torch.nan
    broken = write_checkpoint(tmp_path / "broken", tensors, None)
    message = run("quantize", broken, "-o", tmp_path / "out", status=1).stderr
    assert "'layers.0.q_proj.weight' in" in message and "NaN" in message
    write = Conversion.write

    def interrupted(self, name, writer):
        if name == "norm.weight":
            raise KeyboardInterrupt
        return write(self, name, writer)

    monkeypatch.setattr(Conversion, "write", interrupted)
    run("quantize", source, "-o", tmp_path / "out", "--shard-gb", 1e-6, status=130)
    assert set(tmp_path.iterdir()) == {source, broken}


def test_inspect_shows_formats_bits_and_suspicious_scales(tmp_path):
    sound = gaussian("nvfp4", 4, 32)

    def with_scales(code, count):
        scale = sound.scale.clone()
        scale.view(-1)[:count] = code
        return replaced(sound, scale=scale)

    cases = {
        "": sound,
        "1 of 8 scales are NaN or Inf": with_scales(0x7F, 1),
        "2 of 8 scales are negative": with_scales(0xB8, 2),
        "3 of 8 scales are zero": with_scales(0, 3),
        "4 of 8 scales are subnormal": with_scales(3, 4),
        "weights reach": replaced(sound, global_scale=1 / sound.global_scale),
        "no weight exceeds": replaced(sound, global_scale=1e-12),
        "the input scale is not finite": sound,
    }
    tensors = {"norm.weight": torch.ones(4), "7.input_scale": torch.zeros(())}
    for number, weight in enumerate(cases.values()):
        tensors |= modelopt_layer(str(number), weight)
    report = report_of("inspect", write_checkpoint(tmp_path, tensors, MODELOPT), status=1)
    *layers, norm = report["tensors"]
    assert (report["method"], norm["format"], norm["bits_per_weight"]) == (
        "modelopt",
        "float32",
        32,
    )
    for words, layer in zip(cases, layers, strict=True):
        assert (layer["format"], layer["shape"], layer["bits_per_weight"]) == (
            "nvfp4",
            [4, 32],
            4.75,
        )
        assert [each[: len(words)] for each in layer["suspicious"]] == [words] * bool(words)
    assert "7 of 8 quantised weights" in run("inspect", tmp_path, status=1).stdout


def test_inspect_shows_a_checkpoint_that_would_not_load_and_says_so(tmp_path):
    tensors = modelopt_layer("a", replaced(gaussian("nvfp4", 4, 32), global_scale=0.0))
    result = run("inspect", write_checkpoint(tmp_path, tensors, MODELOPT), status=1)
    assert "global scale" in result.stdout and "'a.weight_scale_2' in" in result.stderr
    assert "neither a folder" in run("inspect", tmp_path / "absent", status=1).stderr


def test_names_are_printed_as_text(tmp_path):
    names = ["[bold red]a[/nope].weight", ":smile:\x1b[2J.weight", "[link=x]embed.weight"]
    source = write_checkpoint(tmp_path / "in", dict.fromkeys(names, torch.ones(2, 16)), None)
    for result in (
        run("quantize", source, "-o", tmp_path / "out"),
        run("inspect", tmp_path / "out"),
    ):
        assert "\x1b" not in result.output
        assert all(name.replace("\x1b", r"\x1b") in result.stdout for name in names)
