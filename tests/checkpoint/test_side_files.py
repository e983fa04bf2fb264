"""Every file beside a checkpoint is copied, or listed with a reason."""

import fnmatch
import os
import shutil

import pytest
import torch
from checkpoint_support import write_checkpoint
from safetensors.torch import save_file

from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.side_files import copy_side_files

TEXTS = ["tokenizer.json", "1_Pooling/config.json", "2_Dense/pytorch_model.bin", "art/a [1].png"]
COPIED = {*TEXTS, "modules.json", "model-mtp.safetensors", "draft/model.safetensors"}
LEFT = {
    ".gitattributes": "hidden",
    "pytorch_model.bin": "another format",
    "onnx": "another format",
    "original": "another copy",
    "consolidated.safetensors": "another copy",
    "model.fp16.safetensors": "another copy",
    "backup.safetensors": "another copy",
    "checkpoint-500": "another copy",
}


@pytest.fixture
def source(tmp_path):
    weights = {"a.weight": torch.ones(2, 2), "b.weight": torch.ones(2)}
    folder = write_checkpoint(tmp_path / "source", weights, None, shards=2)
    others = [".gitattributes", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json"]
    for name in (*TEXTS, *others, "original/params.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "modules.json").write_text('[{"path": "1_Pooling"}, {"path": "2_Dense"}]')
    for name, tensors in {
        "model-mtp.safetensors": {"mtp.fc.weight": torch.ones(2)},
        "draft/model.safetensors": {"a.weight": torch.ones(1, 1)},
        "consolidated.safetensors": {"renamed": torch.ones(2)},
        "model.fp16.safetensors": weights,
        "backup.safetensors": weights,
        "checkpoint-500/model.safetensors": weights,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        save_file(tensors, folder / name)
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def assert_accounted_for(outcome, source, stage, left):
    assert set(outcome.copied) == files_in(stage) == COPIED
    assert all((stage / name).read_bytes() == (source / name).read_bytes() for name in COPIED)
    assert outcome.left.keys() == left.keys()
    assert all(words in outcome.left[name] for name, words in left.items())


@pytest.mark.parametrize("stage", ["stage", "source/.stage", "source/packed/.stage"])
def test_each_file_is_copied_or_listed(source, tmp_path, stage):
    (tmp_path / "private").write_text("not the model's")
    (source / "notes.txt").symlink_to(tmp_path / "private")
    (source / "loop").symlink_to(source)
    os.mkfifo(source / "pipe")
    (stage := tmp_path / stage).mkdir(parents=True)
    odd = {"notes.txt": "link out", "loop": "not a regular file", "pipe": "not a regular file"}
    assert_accounted_for(copy_side_files(source, stage), source, stage, LEFT | odd)


def test_what_the_stage_holds_is_not_replaced(source, tmp_path):
    (stage := tmp_path / "stage").mkdir()
    (stage / "tokenizer.json").write_text("newer")
    assert "tokenizer.json" not in copy_side_files(source, stage).copied
    assert (stage / "tokenizer.json").read_text() == "newer"


@pytest.mark.parametrize("name", ["owner/model", "gpt2"])
def test_side_files_are_fetched_from_the_hub_and_other_formats_are_not(
    source, tmp_path, monkeypatch, name
):
    snapshot = tmp_path / "cache" / "abc"

    def download(repository, revision, allow_patterns, ignore_patterns):
        assert repository == name and revision in (None, "abc")
        for file in files_in(source):
            is_allowed, is_ignored = (
                any(fnmatch.fnmatch(file, pattern) for pattern in patterns or ())
                for patterns in (allow_patterns, ignore_patterns)
            )
            if is_allowed and not is_ignored and not (snapshot / file).exists():
                (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: files_in(source))
    reader = Reader(name)
    assert "model-mtp.safetensors" not in files_in(snapshot)
    (stage := tmp_path / "stage").mkdir()
    outcome = copy_side_files(reader.folder, stage, reader.hub_name)
    assert_accounted_for(outcome, source, stage, LEFT)
    assert not files_in(snapshot) & {"pytorch_model.bin", "onnx/model.onnx", "original/params.json"}
