"""Output that appears whole or not at all, and never replaces another checkpoint unasked.

Files are written to a hidden stage. A new folder then appears by one rename. Into an existing one
they go file by file, in an order that leaves a whole checkpoint after a kill at any point:

1. The stage is renamed to `REPLACEMENT`. The old checkpoint still loads.
2. The old config.json is set aside, and then the other old files. Other loaders now fail, and ours
   reads `REPLACEMENT`.
3. The new files are hard-linked into place, config.json last. The new checkpoint loads anywhere.

After an error, rather than a kill, the old files are put back.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from narrowgemm.checkpoint import hub
from narrowgemm.checkpoint.documents import read_json
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    REPLACEMENT,
    SINGLE,
    Location,
    is_half_replaced,
    own_files,
)
from narrowgemm.checkpoint.methods import KEY
from narrowgemm.checkpoint.side_files import MODULES, module_folders

_UNFINISHED = ".unfinished-"
_WEIGHTS = (INDEX, SINGLE, "model-*-of-*.safetensors")
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.*")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "tekken.json", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("spiece.model", "spm.model", "sentencepiece*.model", "*.spm", "normalizer.json"),
)
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*.jinja")
# What loaders pick up from beside the weights, and would apply to whichever model is there.
_COMPANIONS = (
    *(GENERATION_CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES, "custom_generate/generate.py"),
    *("*processor_config.json", "quantize_config.json", "quantization_config.json"),
    *(MODULES, "sentence_*_config.json", "config_sentence_transformers.json"),
    *("*mtp*.safetensors", "model.fp16.safetensors", "consolidated*.safetensors*"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"),
)


def resolve_output(folder: Location) -> Path:
    """The folder that a path means, whatever `~`, `..` or links it is spelt with."""
    folder = Path(os.path.realpath(os.path.expanduser(folder)))
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not existing.is_dir():
        kind = "a link that leads in a circle" if existing.is_symlink() else "a file"
        raise FileExistsError(f"{existing} is {kind}; expected a folder, or a name for a new one")
    if hub.is_in_cache(folder):
        raise CheckpointError(
            f"{folder} is in the Hugging Face cache, where it would pass for the hub's own files; "
            "expected another folder"
        )
    return folder


def is_occupied(folder: Location) -> bool:
    folder = resolve_output(folder)
    return folder.is_dir() and any(_UNFINISHED not in each.name for each in folder.iterdir())


@contextlib.contextmanager
def staged(folder: Location, overwrite: bool, source: Path | None = None) -> Iterator[Path]:
    """Gives a hidden folder, whose files move into `folder` if the block ends without an error.

    Args:
        overwrite: replaces the checkpoint in `folder`, and removes any adapter there.
        source: the checkpoint that the output is made from, and whose side files the stage gets.
            An output that could harm it is refused, and the old model's tokenizer, chat template
            and other companions are removed. Without a source they stay, since the caller may be
            saving a model over its own folder, or may just have put its tokenizer there.
    """
    folder = resolve_output(folder)
    if source is not None:
        check_apart(folder, source)
    _check_room(_checkpoint_files(folder) + [folder] * is_half_replaced(folder), overwrite)
    # An existing folder may be a file system of its own, into which nothing can be renamed.
    stage = _hidden_name(folder if folder.is_dir() else folder.parent)
    new_parents = [each for each in stage.parents if not each.exists()]
    try:
        stage.mkdir(parents=True)
        yield stage
        _publish(stage, folder, overwrite, with_companions=source is not None)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        _remove_empty(new_parents)


def check_apart(folder: Path, source: Path, kind: str = "model") -> None:
    """Raises if writing to `folder` could harm `source`, which holds a model or an adapter."""
    if not folder.exists():
        return
    source = Path(os.path.realpath(source))

    def refusal(relation: str) -> CheckpointError:
        return CheckpointError(f"the output, {folder}, {relation}; expected another")

    if folder.samefile(source) or (source.name == REPLACEMENT and folder.samefile(source.parent)):
        raise refusal(f"is the {kind}'s own folder")
    if _lies_in(source, folder):
        raise refusal(f"contains the {kind}'s own folder, {source}")
    is_inside = _lies_in(folder, source)
    if is_inside and is_occupied(folder) and not _is_earlier_output(folder):
        raise refusal(f"holds files of the {kind} in {source}")
    own = own_files(source)
    for file in {*own, *source.rglob("*")}:
        if is_inside and file not in own and file.is_relative_to(folder):
            continue
        if any(_lies_in(step, folder) for step in _link_chain(file)):
            raise refusal(f"holds what the {kind}'s {file} leads to")


def _lies_in(path: Path, folder: Path) -> bool:
    """By inode, since a bind mount or a case-insensitive disk gives one folder several names."""
    return any(each.exists() and each.samefile(folder) for each in (path, *path.parents))


def _link_chain(file: Path) -> list[Path]:
    """Each place on the way from a link to its file. Replacing any of them changes the file."""
    steps: list[Path] = []
    while (step := Path(os.path.realpath(file.parent), file.name)) not in steps:
        steps.append(step)
        file = step.parent / step.readlink() if step.is_symlink() else step
    return steps


def _is_earlier_output(folder: Path) -> bool:
    return KEY in _config_in(folder) or is_half_replaced(folder)


def _publish(stage: Path, folder: Path, overwrite: bool, with_companions: bool) -> None:
    for file in _files_under(stage):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    if not folder.exists():
        stage.rename(folder)
        return
    replacement = folder / REPLACEMENT
    if is_half_replaced(folder):
        _move_in(replacement, _in_the_way(replacement, folder) + _checkpoint_files(folder))
    _discard(replacement)
    old = _checkpoint_files(folder) + _in_the_way(stage, folder)
    _check_room(old, overwrite)
    if overwrite:
        old += _stale_files(stage, folder, with_companions)
    try:
        stage.rename(replacement)
        _move_in(replacement, old)
    except BaseException:
        # It is kept only if the old checkpoint could not be put back.
        if (folder / CONFIG).exists() or folder / CONFIG not in old:
            _discard(replacement)
        raise
    _discard(replacement)


def _move_in(replacement: Path, old: list[Path]) -> None:
    """Steps 2 and 3. Each change is noted before it is made, so that none escapes the undoing."""
    folder, aside = replacement.parent, _hidden_name(replacement.parent)
    moved: dict[Path, Path] = {}
    added: list[Path] = []
    try:
        aside.mkdir()
        for file in sorted(set(old), key=lambda file: (file != folder / CONFIG, file)):
            if os.path.lexists(file):
                moved[file] = aside / f"{len(moved)}-{file.name}"
                file.rename(moved[file])
        for file in sorted(_files_under(replacement), key=replacement.joinpath(CONFIG).__eq__):
            added.append(target := folder / file.relative_to(replacement))
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(file, aside / "next")
            except OSError:  # exFAT and some network file systems have no hard links
                shutil.copyfile(file, aside / "next")
            (aside / "next").rename(target)
    except BaseException:
        for file in reversed(added):
            file.unlink(missing_ok=True)
            _remove_empty([each for each in file.parents if folder in each.parents])
        for file, kept in reversed(moved.items()):
            if os.path.lexists(kept):
                file.parent.mkdir(parents=True, exist_ok=True)
                kept.rename(file)
        shutil.rmtree(aside, ignore_errors=True)
        raise
    shutil.rmtree(aside, ignore_errors=True)
    _remove_empty([file.parent for file in moved if file.parent != folder])


def _in_the_way(stage: Path, folder: Path) -> list[Path]:
    """What lies where the stage's files must go. A link is replaced, never written through."""
    found = []
    for new in stage.iterdir():
        old = folder / new.name
        if old.is_dir() and not old.is_symlink():
            if not new.is_dir():
                raise FileExistsError(f"{old} is a folder, where the checkpoint has a file")
            found += _in_the_way(new, old)
        elif os.path.lexists(old):
            found.append(old)
    return found


def _checkpoint_files(folder: Path) -> list[Path]:
    return _removable([*own_files(folder), *_matching(folder, _WEIGHTS)])


def _stale_files(stage: Path, folder: Path, with_companions: bool) -> list[Path]:
    """The old model's other files, which would change what loads beside the new one."""
    stale = _matching(folder, ADAPTER_FILES)
    if with_companions and _checkpoint_files(folder):
        stale += _matching(folder, _COMPANIONS)
        if any(folder.glob("consolidated*.safetensors")):
            stale.append(folder / "params.json")  # the config of Mistral's own layout
        stale += [file for name in module_folders(folder) for file in _files_under(folder / name)]
    elif (old := _config_in(folder)) and old | {KEY: None} != _config_in(stage) | {KEY: None}:
        stale.append(folder / GENERATION_CONFIG)
    return _removable(stale)


def _removable(files: list[Path]) -> list[Path]:
    """Neither a folder, which may hold anything, nor a file that is reached through a link."""
    return [
        file
        for file in files
        if (file.is_symlink() or file.is_file()) and file.parent.resolve() == file.parent
    ]


def _config_in(folder: Path) -> dict[str, object]:
    with contextlib.suppress(CheckpointError):
        return read_json(folder / CONFIG).entries
    return {}


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _files_under(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if not file.is_dir()]


def _hidden_name(home: Path) -> Path:
    return home / f"{_UNFINISHED}{uuid.uuid4().hex[:8]}"


def _discard(replacement: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
    if replacement.exists():
        shutil.rmtree(replacement.rename(_hidden_name(replacement.parent)), ignore_errors=True)


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _check_room(taken: list[Path], overwrite: bool) -> None:
    if taken and not overwrite:
        raise FileExistsError(f"{taken[0]} exists; choose another folder, or pass overwrite=True")
