"""The suites of `narrowgemm bench` that run a whole model, or a training step."""

import json

import pytest
import torch
import transformers
from checkpoint_support import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.bench import decoding, language, timing
from narrowgemm.cli.app import app
from narrowgemm.errors import WrongResultError


def bench(*arguments, status=0):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_LEAST_ROUNDS", 1)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("llama", num_hidden_layers=1).save_pretrained(folder)
    letters = {letter: number for number, letter in enumerate("?<>abcdefghijklmnopqrstuvwxyz ")}
    tokenizer = Tokenizer(models.WordLevel(letters, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def test_perplexity_is_that_of_the_models_own_loss(folder, tmp_path):
    options = ["-f", "nvfp4", "-f", "mxfp4", "--scale-rule", "floor", "--quick", "--device", "cpu"]
    text = bench("--suite", "perplexity", "--model", folder, *options, "--json").stdout
    rows = json.loads(text)["results"]
    cases = [(row["format"], row["scale_rule"]) for row in rows]
    assert cases == [("float32", None), ("nvfp4", "mse"), ("mxfp4", "floor")]
    model, window = ng.from_pretrained(folder), language.LanguageModel(folder).windows[0][None]
    for row in rows[0], rows[2]:
        if row["scale_rule"]:
            ng.quantize_model(model, "mxfp4", scale_rule="floor")
        with torch.no_grad():
            expected = float(model(window, labels=window).loss.exp())
        assert row["perplexity"] == pytest.approx(expected, rel=1e-5)
    (tmp_path / "saved.json").write_text(text)
    assert f"{rows[2]['perplexity']:.2f}" in bench("--report", tmp_path / "saved.json").stdout


def test_generation_is_held_against_the_faster_float_model(folder, tmp_path):
    options = ["--model", folder, "--quick", "--device", "cpu", "--json"]
    text = bench("--suite", "generate", *options).stdout
    rows = json.loads(text)["results"]
    assert [row["format"] for row in rows] == ["bfloat16", "float32", "nvfp4", "nvfp4"]
    fastest = min(row["microseconds"] for row in rows[:2])
    assert all(row["speedup"] == fastest / row["microseconds"] for row in rows)
    assert rows[2]["model_bytes"] < rows[0]["model_bytes"] / 2
    (tmp_path / "saved.json").write_text(text)
    assert "tokens/s" in bench("--report", tmp_path / "saved.json").stdout


@pytest.mark.parametrize(
    ("device", "mode"), [("cpu", "eager"), pytest.param("cuda", "graph", marks=pytest.mark.gpu)]
)
def test_decode(device, mode):
    text = bench("--suite", "decode", "--quick", "--device", device, "--json").stdout
    plain, packed = json.loads(text)["results"]
    assert (packed["format"], packed["mode"], plain["speedup"]) == ("nvfp4", mode, 1)
    assert packed["model_bytes"] < plain["model_bytes"]


@pytest.mark.parametrize(
    ("activations", "compiled", "replayed", "fault"),
    [
        (None, 1.1, 1.0, None),
        (None, 1.5, 1.0, "compiled: .* 0.5"),
        ("nvfp4", 1.5, 1.0, None),
        ("nvfp4", -1.0, 1.0, "compiled: .* 2"),
        ("nvfp4", 1.5, 1.5, "compiled graph: .* 0.5"),
    ],
)
def test_only_compiling_may_move_the_logits_by_the_noise_of_quantised_inputs(
    activations, compiled, replayed, fault, monkeypatch
):
    model = tiny_model("llama", num_hidden_layers=1)
    ng.quantize_model(model, activations=activations)
    decoder = decoding.Decoder(model, torch.arange(3, 9)[None], steps=2)

    def replay():
        decoder.step()
        decoder.logits *= replayed

    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *inputs: f(*inputs) * compiled)
    monkeypatch.setattr(decoding, "_captured", lambda _: replay)
    if fault is None:
        assert decoding._sampler(decoder, "compiled graph")() > 0
    else:
        with pytest.raises(WrongResultError, match=fault):
            decoding._sampler(decoder, "compiled graph")


def test_training(tmp_path):
    options = ["--recipe", "mxfp8", "--shape", "64x128", "-m", 32, "--device", "cpu", "--json"]
    text = bench("--suite", "training", *options).stdout
    (row,) = json.loads(text)["results"]
    assert (row["format"], row["m"], row["n"], row["k"]) == ("mxfp8", 32, 64, 128)
    (tmp_path / "saved.json").write_text(text)
    assert f"{row['errors'][2]:.1%}" in bench("--report", tmp_path / "saved.json").stdout


class NoHostTraffic(TorchDispatchMode):
    """What a CUDA graph cannot capture: reading a value, or making a tensor from one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.__name__.split(".")[0] not in ("_local_scalar_dense", "nonzero", "lift_fresh")
        return func(*args, **(kwargs or {}))


def test_a_decoding_step_is_generates_and_can_be_captured_and_compiled():
    model, prompt = tiny_model("llama", num_hidden_layers=1), torch.arange(3, 9)[None]
    ng.quantize_model(model)
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, 6:].tolist()
    decoder = decoding.Decoder(model, prompt, steps=4)

    def decoded(step):
        decoder.start()
        return [step() or int(decoder.token) for _ in range(4)]

    def guarded_step():
        with NoHostTraffic():
            decoder.step()

    assert decoded(guarded_step) == expected
    decoder.forward = torch.compile(decoder.forward, fullgraph=True, backend="aot_eager")
    assert decoded(decoder.step) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--recipe", "nvfp4"], "--recipe picks"),
        (["--suite", "training", "-f", "nvfp4"], "takes no --format"),
        (["--suite", "training", "--recipe", "nvfp"], "Did you mean 'nvfp4'"),
        (["--model", "x"], "--model is for"),
        (["--suite", "decode", "--scale-rule", "mse"], "--scale-rule picks"),
        (["--suite", "generate", "-m", "4"], "takes no --tokens"),
        (["--suite", "generate", "--model", "./absent"], "neither a folder"),
        (["--suite", "decode", "--peers"], "takes neither"),
    ],
)
def test_options_that_do_not_fit(arguments, words):
    assert words in bench(*arguments, status=2).stderr
