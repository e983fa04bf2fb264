"""The hub's arguments, through the real client."""

import copy
import json
import pickle
import traceback

import pytest
import torch
from checkpoint_support import logits, tiny_model
from hub_support import TOKEN, WORDS, files_of, save_tokenizer, serving
from safetensors.torch import save_file
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli.app import app

CheckpointError = ng.checkpoint.CheckpointError
NAME, DRAFT = "owner/model", "model-mtp.safetensors"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A model, and the files of its sharded checkpoint."""
    model, folder = tiny_model("llama", num_hidden_layers=1), tmp_path_factory.mktemp("packed")
    ng.quantize_model(model)
    ng.save_pretrained(model, folder, shard_bytes=12_000)
    save_file({"mtp.norm.weight": torch.ones(3)}, folder / DRAFT)
    return model, files_of(folder)


def assert_same(loaded, model):
    assert torch.equal(logits(loaded), logits(model))


def test_a_token_opens_a_private_model_and_is_never_written(hub, packed, tmp_path):
    model, files = packed
    hub.publish(NAME, files)
    with pytest.raises(CheckpointError, match="401"):
        ng.from_pretrained(NAME, token="")
    loaded = ng.from_pretrained(NAME, token=f"{TOKEN}\n", cache_dir=tmp_path / "cache")
    assert_same(loaded, model)
    assert loaded.name_or_path == NAME and DRAFT not in hub.downloads

    ng.save_pretrained(copy.deepcopy(loaded), tmp_path / "out")  # which fetches the draft layers
    assert (tmp_path / "out" / DRAFT).read_bytes() == files[DRAFT]
    assert not (tmp_path / "default-cache").exists()
    shown = repr(vars(loaded)).encode(), pickle.dumps(loaded), *files_of(tmp_path).values()
    assert not any(TOKEN.encode() in each for each in shown)


@pytest.mark.parametrize("token", ["hf_wrongSecret", "hf_wrong\nSecret", "hf_wrongSecreté"])
def test_no_error_shows_the_token(hub, token):
    with pytest.raises(ValueError) as raised:
        ng.checkpoint.load(NAME, token=token)
    assert "Secret" not in "".join(traceback.format_exception(raised.value))


def test_the_cache_serves_without_a_request_unless_a_download_is_forced(hub, packed):
    model, files = packed
    hub.publish(NAME, files)
    with pytest.raises(CheckpointError, match="local_files_only"):
        ng.checkpoint.load(NAME, local_files_only=True)
    assert not hub.requests
    ng.checkpoint.load(NAME, token=TOKEN)
    first, hub.downloads = sorted(hub.downloads), []
    ng.checkpoint.load(NAME, token=TOKEN)
    assert not hub.downloads
    ng.checkpoint.load(NAME, token=TOKEN, force_download=True)
    assert sorted(hub.downloads) == first
    hub.requests.clear()
    assert_same(ng.from_pretrained(NAME, local_files_only=True), model)
    assert not hub.requests


def as_variant(files):
    """As transformers names them."""
    renamed = {name.replace("model-0", "model.fp4-0"): data for name, data in files.items()}
    index = renamed.pop("model.safetensors.index.json").replace(b"model-0", b"model.fp4-0")
    return renamed | {"model.safetensors.index.fp4.json": index, "model.safetensors": b"another"}


def test_a_revision_a_subfolder_and_a_variant_choose_the_files(hub, packed, tmp_path):
    model, files = packed
    inside = {f"a/[b]/{name}": data for name, data in as_variant(files).items()}
    others = {"config.json": b"{}", "a/[b]/deeper/config.json": b"{}"}
    hub.publish(NAME, others)
    hub.publish(NAME, inside | others, "v2")
    options = {"subfolder": "a/[b]/", "variant": "fp4"}
    loaded = ng.from_pretrained(NAME, revision="v2", token=TOKEN, **options)
    assert_same(loaded, model)
    assert set(hub.downloads) == inside.keys() - {"a/[b]/model.safetensors", f"a/[b]/{DRAFT}"}
    ng.save_pretrained(loaded, tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").glob("model*")} == {DRAFT, "model.safetensors"}

    (snapshot,) = tmp_path.glob("default-cache/*/snapshots/*")
    assert_same(ng.from_pretrained(snapshot, **options), model)
    with pytest.raises(CheckpointError, match=r"neither model\.fp8\.safetensors nor"):
        ng.from_pretrained(snapshot, subfolder="a/[b]", variant="fp8")
    with pytest.raises(CheckpointError, match="subfolder is 'c'"):
        ng.from_pretrained(snapshot, subfolder="c")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subfolder": "../other"}, "inside the model's"),
        ({"variant": "a/b"}, "expected a word"),
        ({"cachedir": "x"}, "Did you mean 'cache_dir'"),
        ({"proxies": {"https": "unused"}}, "HTTPS_PROXY"),
    ],
)
def test_a_bad_argument_is_refused_before_any_request(hub, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ng.checkpoint.load(NAME, **options)
    assert not hub.requests


def test_the_commands_take_them(hub, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "source" / "float", variant="fp32")
    save_tokenizer(tmp_path / "source" / "float")
    save_file({"mtp.norm.weight": torch.ones(3)}, tmp_path / "source" / "float" / DRAFT)
    hub.publish(NAME, files_of(tmp_path / "source"))
    (text := tmp_path / "text").write_text(WORDS)

    def run(*arguments):
        flags = ["--subfolder", "float", "--variant", "fp32", "--cache-dir", tmp_path / "cache"]
        result = CliRunner().invoke(app, list(map(str, [*arguments, *flags, "--json"])))
        assert result.exit_code == 0 and TOKEN not in result.output, result.output
        return json.loads(result.stdout)

    run("quantize", NAME, "-o", tmp_path / "out", "--token", TOKEN, "--device", "cpu")
    ng.quantize_model(model)
    assert_same(ng.from_pretrained(tmp_path / "out"), model)
    assert {DRAFT, "tokenizer.json"} < files_of(tmp_path / "out").keys()
    hub.requests.clear()
    assert run("inspect", NAME, "--local-files-only")["method"] is None
    report = run(
        "evaluate", NAME, "--against", tmp_path / "out", "--text", text, "--local-files-only"
    )
    assert report["kl"] > 0 and not hub.requests and not (tmp_path / "default-cache").exists()
