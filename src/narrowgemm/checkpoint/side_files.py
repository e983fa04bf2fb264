"""The files beside a checkpoint's weights: its tokenizer, draft layers, pooling and the like."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from narrowgemm.checkpoint import hub
from narrowgemm.checkpoint.documents import read_json, read_json_list
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import CONFIG, own_files, stays_within
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.checkpoint.shards import find_tensors, tensors_in

# sentence-transformers lists here the sub-folders that hold its pooling and projection layers.
MODULES = "modules.json"
# The model's weights once more: stale shards, a variant such as fp16, or Mistral's own layout.
_SECOND_COPY = re.compile(
    r"(model(\.\w+)?(-\d+-of-\d+)?|consolidated.*)\.safetensors(\.index(\.\w+)?\.json)?"
    r"|params\.json|original"
)
_OTHER_FORMAT = re.compile(
    r".*\.(bin|pth?|ckpt|pkl|gguf|h5|msgpack|ot|tflite|mlmodel|nemo|onnx\w*)(\.index\.json)?"
)


class SideFiles(NamedTuple):
    """Paths from the source folder. A sub-folder that is left whole is listed once."""

    copied: list[str]
    left: dict[str, str]  # with the reason for each


def copy_side_files(
    source: Path,
    stage: Path,
    hub_name: str | None = None,
    is_wanted: Callable[[str], bool] = lambda name: True,
    options: HubOptions = DEFAULTS,
) -> SideFiles:
    """Copies into `stage` the wanted files that `source` holds apart from its checkpoint.

    A file that `stage` already has is neither replaced nor listed. Given the `hub_name` that
    `source` is a snapshot of, the side files that loading did not need are fetched first.
    """
    own = {file.relative_to(source).as_posix() for file in own_files(source, options.variant)}
    left = _fetch(hub_name, source, own, is_wanted, options) if hub_name else {}
    names = [name for name in _walk(source, source, stage) if name not in own and is_wanted(name)]
    left |= _left_by_name(names, source)
    left |= _left_by_content([name for name in names if not _is_left(name, left)], source)
    copied = [name for name in names if not _is_left(name, left) and not (stage / name).exists()]
    for name in copied:
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, stage / name)
    return SideFiles(copied, dict(sorted(left.items())))


def module_folders(folder: Path) -> set[str]:
    """The sub-folders that sentence-transformers loads as layers of the model."""
    with contextlib.suppress(CheckpointError):
        paths = [module.get("path", str, "") for module in read_json_list(folder / MODULES)]
        return {path for path in paths if re.fullmatch(r"\w[\w.-]*", path)}
    return set()


def _fetch(
    hub_name: str,
    snapshot: Path,
    own: Collection[str],
    is_wanted: Callable[[str], bool],
    options: HubOptions,
) -> dict[str, str]:
    """Returns why each of the repository's other files was not fetched."""
    commit = hub.commit_of(snapshot, options)
    try:
        names = [name for name in hub.file_names(hub_name, commit, options) if name not in own]
    except CheckpointError:  # as offline, where the cached files must do
        return {"any file that is not in the cache": "the hub could not be asked for a list"}
    left = _left_by_name(names, snapshot)
    if wanted := [
        glob.escape(name) for name in filter(is_wanted, names) if not _is_left(name, left)
    ]:
        hub.fetch(hub_name, commit, wanted, options=options)
    return left


def _walk(folder: Path, source: Path, stage: Path) -> Iterator[str]:
    """Enters no hidden folder, no link, and neither the stage nor an output folder around it."""
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder and (path.samefile(stage) or (stage.name in os.listdir(path))):
            continue
        if is_folder and not path.name.startswith("."):
            yield from _walk(path, source, stage)
        else:
            yield path.relative_to(source).as_posix()


def _left_by_name(names: Collection[str], source: Path) -> dict[str, str]:
    modules, left = module_folders(source), {}
    for name in names:
        top, last = name.partition("/")[0], PurePosixPath(name).name
        if last.startswith(".") or top.startswith("."):
            left[top if top.startswith(".") else name] = "it is hidden"
        elif _SECOND_COPY.fullmatch(top):
            left[top] = "it belongs to another copy of the weights"
        elif _OTHER_FORMAT.fullmatch(last) and top not in modules:
            left[top] = "it holds weights in another format, or a pickle"
    return left


def _left_by_content(names: Collection[str], source: Path) -> dict[str, str]:
    left = {}
    for name in names:
        if not stays_within(source / name, source):
            left[name] = "it is a link out of the folder"
        elif not (source / name).is_file():
            left[name] = "it is not a regular file"
        elif name.endswith(".safetensors") and _repeats_weights(source / name, source):
            left[name.partition("/")[0]] = "it belongs to another copy of the weights"
    return left


def _repeats_weights(file: Path, source: Path) -> bool:
    """Servers read every safetensors file at the top, where one repeated name replaces a weight.

    A sub-folder may hold a second model, such as a draft one, which has the same names in other
    shapes.
    """
    try:
        side, own = tensors_in(file), find_tensors(read_json(source / CONFIG))
    except CheckpointError:
        return False
    repeated = side.keys() & own.keys()
    if file.parent == source:
        return bool(repeated)
    return bool(repeated) and all(side[name].shape == own[name].shape for name in repeated)


def _is_left(name: str, left: Collection[str]) -> bool:
    return name in left or name.partition("/")[0] in left
