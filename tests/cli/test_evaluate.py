"""`narrowgemm evaluate`."""

import json
import math
import shutil
import string

import pytest
import torch
import torch.nn.functional as F
import transformers
from model_support import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli.app import app
from narrowgemm.evaluation import texts

LETTERS = {letter: i for i, letter in enumerate("^?" + string.ascii_letters + " .,\n")}
TEXT = "The quick brown fox jumps over the lazy dog.\nPack my box, with five dozen liquor jugs."
IDS = [LETTERS[letter] for letter in TEXT]


def run(*arguments, status=0):
    arguments = ["evaluate", *map(str, arguments), "--device", "cpu"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report_of(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def save_tokenizer(folder, letters=LETTERS, starts=False):
    tokenizer = Tokenizer(models.WordLevel(letters, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    if starts:
        tokenizer.post_processor = processors.TemplateProcessing("^ $A", None, [("^", 0)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="^")
    wrapped.save_pretrained(folder)


def saved(model, folder):
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture
def plain(tmp_path):
    return saved(tiny_model("llama"), tmp_path / "plain")


@pytest.fixture
def packed(plain, tmp_path):
    model = ng.from_pretrained(plain)
    ng.quantize_model(model, "mxfp4", "mxfp8")
    ng.save_pretrained(model, tmp_path / "packed")
    return tmp_path / "packed"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@torch.no_grad()
def predictions(folder, windows, **options):
    model = ng.from_pretrained(folder, "float32", **options)
    return torch.cat([model(torch.tensor([each])).logits[0, :-1] for each in windows]).double()


def perplexity(logits, windows):
    targets = torch.tensor([token for each in windows for token in each[1:]])
    return pytest.approx(math.exp(F.cross_entropy(logits, targets)), rel=1e-5)


@pytest.mark.parametrize("activations", [True, False])
def test_the_figures_are_means_over_the_predicted_tokens(plain, packed, text, activations):
    windows = [IDS[:40], IDS[40:80], IDS[80:]]
    own, truth = predictions(packed, windows, activations=activations), predictions(plain, windows)
    kl = F.kl_div(own.log_softmax(1), truth.softmax(1), reduction="batchmean").item()
    arguments = [packed, "--against", plain, "--text", text, "--window", 40]
    arguments += ["--no-activations"] * (not activations)
    report = report_of(*arguments)
    assert report["tokens"] == len(IDS) - 3
    assert report["perplexity"] == perplexity(own, windows)
    assert report["reference_perplexity"] == perplexity(truth, windows)
    assert report["kl"] == pytest.approx(kl, rel=1e-4)
    assert 0 < report["top1_agreement"] == (own.argmax(1) == truth.argmax(1)).double().mean() < 1
    assert report["activations"] == ["mxfp8"] * activations
    printed = run(*arguments).stdout
    assert f"{report['perplexity']:.2f}" in printed and f"{kl:.4f}" in printed
    assert ("quantised to mxfp8" in printed) == activations


def test_a_model_is_no_distance_from_itself(plain):
    report = report_of(plain, "--against", plain, "--tokens", 600)
    assert (report["tokens"], report["kl"], report["top1_agreement"]) == (598, 0, 1)


def test_each_window_starts_as_the_tokenizer_starts_a_text(plain, text):
    save_tokenizer(plain, starts=True)
    windows = [[0, *IDS[:9]], [0, *IDS[9:12]]]
    report = report_of(plain, "--text", text, "--window", 10, "--tokens", 12)
    assert report["tokens"] == 12 and report["kl"] is None
    assert report["perplexity"] == perplexity(predictions(plain, windows), windows)


def test_the_window_fits_a_short_context(tmp_path, text):
    folder = saved(tiny_model("gpt2"), tmp_path / "short")
    assert report_of(folder, "--text", text)["window"] == 16
    assert "takes 16" in run(folder, "--window", 17, status=2).stderr


def test_a_dtype_that_no_model_runs_in_is_refused(plain):
    assert "--dtype" in run(plain, "--dtype", "int8", status=2).stderr


def test_a_file_from_windows_gives_the_same_figure(plain, text):
    expected = report_of(plain, "--text", text)
    text.write_text(TEXT + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert report_of(plain, "--text", text) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "text.txt holds no text"),
        (TEXT.encode("utf-16"), "text.txt is not UTF-8"),
        (b"a", "leaves none to predict"),
    ],
)
def test_a_bad_text_is_named(plain, text, content, cause):
    text.write_bytes(content)
    assert cause in run(plain, "--text", text, status=2).stderr


def test_a_missing_text_is_named(plain):
    assert "nowhere.txt" in run(plain, "--text", "nowhere.txt", status=1).stderr


def test_a_long_text_needs_a_count(plain, text, monkeypatch):
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 20)
    assert "over 20 characters" in run(plain, "--text", text, status=2).stderr
    assert report_of(plain, "--text", text, "--tokens", 8)["tokens"] == 7


def test_the_models_must_read_the_text_alike(plain, text, tmp_path):
    other = shutil.copytree(plain, tmp_path / "other")
    save_tokenizer(other, LETTERS | {"a": LETTERS["b"], "b": LETTERS["a"]})
    assert "different tokens" in run(plain, "--against", other, status=2).stderr
    wider = tiny_model("llama")
    wider.resize_token_embeddings(128)
    other = saved(wider, tmp_path / "wider")
    assert "96 and 128" in run(plain, "--against", other, "--text", text, status=2).stderr


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_a_folder_without_a_tokenizer_borrows_the_float_models(kind, plain, text, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "bare")
    assert "has no tokenizer" in run(tmp_path / "bare", status=1).stderr
    assert report_of(tmp_path / "bare", "--against", plain, "--text", text)["kl"] > 0


def test_a_tokenizer_of_another_model_is_refused(plain, text):
    save_tokenizer(plain, {"^": 0, "?": 1, "a": 2, "b": 3, "T": 96})
    assert "token 96" in run(plain, "--text", text, status=2).stderr


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertLMHeadModel"])
def test_a_model_that_sees_ahead_has_no_perplexity(name, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    folder = saved(getattr(transformers, name)(config), tmp_path / "bert")
    assert "expected a causal language model" in run(folder, status=1).stderr


def test_nan_is_an_error_that_names_the_model(tmp_path, text):
    model = tiny_model("llama")
    model.model.norm.weight.data[0] = torch.nan
    folder = saved(model, tmp_path / "spoilt")
    assert "spoilt gives NaN" in run(folder, "--text", text, status=1).stderr
