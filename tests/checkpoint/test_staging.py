"""No path, error or kill destroys a model, and overwriting leaves only the new one."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from checkpoint_support import INDEX, write_checkpoint

import narrowgemm as ng
from narrowgemm.checkpoint.staging import staged

CheckpointError, load = ng.checkpoint.CheckpointError, ng.checkpoint.load


def model_in(folder, value, shards=2, files=()):
    tensors = {"a": torch.full((2,), value), "b": torch.full((2,), value)}
    write_checkpoint(folder, tensors, None, shards=shards, value=value)
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(value))
    return folder


def value_in(folder):
    (value,) = torch.cat(list(load(folder).values())).unique().tolist()
    return value


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def replace(folder, source=None, overwrite=True, value=2, **options):
    with staged(folder, overwrite, source) as stage:
        model_in(stage, value, **options)


@pytest.fixture
def source(tmp_path):
    return model_in(tmp_path / "models" / "float", 1, files=["1_Pooling/config.json"])


@pytest.mark.parametrize(
    ("spelling", "words"),
    [
        ("models/float", "own folder"),
        ("models/float/new/..", "own folder"),
        ("models/float/a/b/../../.", "own folder"),
        ("~/models/float", "own folder"),
        ("link", "own folder"),
        ("link/../float", "own folder"),
        ("models", "contains"),
        ("models/float/new/../..", "contains"),
        ("link/1_Pooling", "holds files of the model"),
    ],
)
def test_no_spelling_of_a_path_replaces_the_source(source, tmp_path, monkeypatch, spelling, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("link").symlink_to(source)
    before = contents(tmp_path)
    for given in (source, Path("link")):
        with pytest.raises(CheckpointError, match=words), staged(spelling, True, given):
            pytest.fail("the refusal must come before any work")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("hops", [1, 2])
def test_the_folder_that_the_sources_links_lead_through_is_refused(source, tmp_path, hops):
    views = [source]
    for hop in range(hops):
        (view := tmp_path / f"view{hop}").mkdir()
        for file in views[-1].iterdir():
            (view / file.name).symlink_to(file)
        views.append(view)
    for output in views[:-1]:
        with pytest.raises(CheckpointError, match="leads to"):
            replace(output, views[-1])


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_to_the_source_are_replaced_and_not_written_through(source, tmp_path, link):
    (output := tmp_path / "out").mkdir()
    for file in source.iterdir():
        (link if file.is_file() else os.symlink)(file, output / file.name)
    (output / "modules.json").write_text('[{"path": "1_Pooling"}]')
    before = contents(source)
    replace(output, source, files=["1_Pooling/config.json"])
    assert contents(source) == before and value_in(output) == 2
    assert (output / "1_Pooling" / "config.json").read_text() == "2"


def test_a_new_folder_inside_the_source_harms_nothing(source):
    for value in (2, 3):
        with staged(source / "packed", True, source) as stage:
            write_checkpoint(stage, {"a": torch.tensor([value])}, {"quant_method": "fp8"})
        assert (value_in(source), value_in(source / "packed")) == (1, value)


@pytest.mark.parametrize("inside", ["snapshots/abc", "snapshots/abc/new", "blobs"])
def test_the_hubs_cache_is_never_written(tmp_path, inside):
    model_in(tmp_path / "models--owner--model" / "snapshots" / "abc", 1)
    with pytest.raises(CheckpointError, match="Hugging Face cache"):
        replace(tmp_path / "models--owner--model" / inside)


def test_a_dangling_link_gets_its_folder_and_a_bad_path_an_early_error(tmp_path):
    (tmp_path / "link").symlink_to("deep/target")
    replace(tmp_path / "link", overwrite=False)
    assert (tmp_path / "link").is_symlink() and value_in(tmp_path / "deep" / "target") == 2
    (tmp_path / "loop").symlink_to("loop")
    for path, words in (("loop", "in a circle"), ("link/config.json/new", "is a file")):
        with pytest.raises(FileExistsError, match=words), staged(tmp_path / path, True):
            pytest.fail("the refusal must come before any work")


def test_a_failure_leaves_no_new_parents(tmp_path):
    with pytest.raises(KeyError), staged(tmp_path / "a" / "b" / "c", False):
        raise KeyError
    assert not list(tmp_path.iterdir())


COMPANIONS = ["chat_template.jinja", "additional_chat_templates/tools.jinja", "vocab.txt"]
COMPANIONS += ["tokenizer.json", "model-mtp.safetensors", "preprocessor_config.json"]
STALE = ["generation_config.json", "adapter_config.json", "adapter_model.safetensors"]
STALE += ["hf_quant_config.json"]
UNRELATED = ["notes.txt", "results/eval.json", "embeddings.safetensors", "original/notes.txt"]
UNRELATED += ["model-backup.safetensors"]


def test_overwriting_from_a_source_leaves_only_the_new_models_files(source, tmp_path):
    old = [*COMPANIONS, *STALE, "consolidated.safetensors", "params.json", "2_Dense/config.json"]
    output = model_in(tmp_path / "out", 0, files=old + UNRELATED)
    (output / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}, {"path": ".."}]')
    index = json.loads((output / INDEX).read_text())
    (output / index["weight_map"]["a"]).rename(output / "overlay.safetensors")
    index["weight_map"]["a"] = "overlay.safetensors"
    (output / INDEX).write_text(json.dumps(index))
    replace(output, source, shards=1)
    expected = {"config.json", "model.safetensors", "results", "original", *UNRELATED}
    assert contents(output).keys() == expected and value_in(source) == 1


def test_overwriting_without_a_source_keeps_the_tokenizer(tmp_path):
    model_in(tmp_path, 0, files=COMPANIONS + STALE + UNRELATED)
    replace(tmp_path, shards=1)
    files = {name for name, data in contents(tmp_path).items() if data}
    assert files == {"config.json", "model.safetensors", *COMPANIONS, *UNRELATED}
    (tmp_path / "generation_config.json").write_text("of this config")
    replace(tmp_path, shards=1)
    assert (tmp_path / "generation_config.json").exists()


def test_a_tokenizer_is_no_old_models_where_there_was_no_model(source, tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "tokenizer.json").write_text("mine")
    replace(output, source)
    assert (output / "tokenizer.json").read_text() == "mine"


def test_a_folder_in_a_files_way_costs_nothing(tmp_path):
    model_in(tmp_path, 1, files=["README.md/mine.txt"])
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"README\.md is a folder"):
        replace(tmp_path, files=["README.md"])
    assert contents(tmp_path) == before


def before_each_change(patch, action):
    """Calls `action` before each change to a folder, unless `action` itself is making it."""
    is_busy = []

    def watched(real):
        def call(*arguments, **options):
            if not is_busy:
                is_busy.append(True)
                try:
                    action()
                finally:
                    is_busy.clear()
            return real(*arguments, **options)

        return call

    for name in ("rename", "link", "unlink", "mkdir", "rmdir"):
        patch.setattr(os, name, watched(getattr(os, name)))


OLD_FILES, NEW_FILES = ["vocab.txt", "notes.txt"], ["tokenizer.json", "1_Pooling/config.json"]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_kill_at_any_step_leaves_one_whole_checkpoint(source, tmp_path, monkeypatch, has_links):
    output, kills = model_in(tmp_path / "out", 1, files=OLD_FILES), []
    with monkeypatch.context() as patch:
        if not has_links:
            patch.setattr(os, "link", lambda *_: os.stat(tmp_path / "no hard links"))
        before_each_change(
            patch, lambda: kills.append(shutil.copytree(output, tmp_path / str(len(kills))))
        )
        replace(output, source, files=NEW_FILES)
    values = [value_in(left) for left in kills]
    assert values == sorted(values) and set(values) == {1, 2}
    assert not all((left / "config.json").exists() for left in kills)
    for left, value in zip(kills, values, strict=True):
        if (left / "config.json").exists():  # so that another loader would take it
            assert json.loads((left / "config.json").read_text())["value"] == value
            assert (left / "tokenizer.json").exists() == (value == 2)
            assert (left / "vocab.txt").exists() == (value == 1)
        with pytest.raises(FileExistsError):
            replace(left, overwrite=False)
        replace(left, source, value=3, shards=1)
        assert value_in(left) == 3 and (left / "notes.txt").exists()
        assert [file.name for file in left.glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("persists", [False, True])
def test_an_error_at_any_step_leaves_one_whole_checkpoint(
    source, tmp_path, monkeypatch, error, persists
):
    for step in itertools.count():
        output = model_in(tmp_path / str(step), 1, files=OLD_FILES)
        before, calls = contents(output), itertools.count()

        def fail(step=step, calls=calls):
            if (call := next(calls)) == step or (persists and call > step):
                raise error

        with monkeypatch.context() as patch:
            before_each_change(patch, fail)
            try:
                replace(output, source, files=NEW_FILES)
            except error:
                pass
            else:
                assert value_in(output) == 2
        if value_in(output) == 1 and not persists:
            assert contents(output) == before
        if next(calls) <= step:
            break
    assert step > 10
