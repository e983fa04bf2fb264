"""Output that appears whole or not at all, and never replaces another unasked."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from narrowgemm.checkpoint.folders import CONFIG, INDEX, MODELOPT_CONFIG, SINGLE

_UNFINISHED = ".unfinished-"
_CHECKPOINT_FILES = (CONFIG, MODELOPT_CONFIG, INDEX, SINGLE, "model-*-of-*.safetensors")


def is_occupied(folder: Path) -> bool:
    return folder.is_dir() and any(_UNFINISHED not in each.name for each in folder.iterdir())


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a hidden folder, whose files move into `folder` if the block ends without an error.

    With `overwrite`, an older checkpoint there goes. Files that are no part of one always stay.
    """
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; expected a folder, or a name for a new one")
    _check_room(_checkpoint_files(folder), overwrite)
    # An existing folder may be a file system of its own, into which nothing can be renamed.
    home = folder if folder.is_dir() else folder.parent
    stage = home / f"{_UNFINISHED}{uuid.uuid4().hex[:8]}"
    stage.mkdir(parents=True)
    try:
        yield stage
        _publish(stage, folder, overwrite)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _publish(stage: Path, folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        stage.rename(folder)
        return
    # Nothing loads without a config, so it is the first to go and the last to come.
    names = sorted((each.name for each in stage.iterdir()), key=lambda name: name == CONFIG)
    older = _checkpoint_files(folder)
    _check_room([*older, *filter(os.path.lexists, (folder / name for name in names))], overwrite)
    for file in older:
        file.unlink()
    for name in names:
        (stage / name).replace(folder / name)


def _checkpoint_files(folder: Path) -> list[Path]:
    return [file for pattern in _CHECKPOINT_FILES for file in folder.glob(pattern)]


def _check_room(taken: list[Path], overwrite: bool) -> None:
    if taken and not overwrite:
        raise FileExistsError(f"{taken[0]} exists; choose another folder, or ask to overwrite")
