"""Where a checkpoint is, and which files are its own."""

import os
import re
from pathlib import Path, PureWindowsPath

from narrowgemm.checkpoint.documents import Section, read_json
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.errors import wrong_type

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
Location = str | os.PathLike[str]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = [
    *(f"*.{ending}" for ending in ("json", "txt", "jinja", "model", "tiktoken", "md", "py")),
    "LICENSE*",
    "NOTICE*",
]


def locate(path: Location, revision: str | None = None) -> Path:
    """The folder, fetched first if `path` is a name on the Hugging Face hub."""
    if not isinstance(path, str | os.PathLike):
        raise wrong_type("path", path, "a folder, or a hub name such as 'owner/model'")
    folder = Path(path).expanduser()
    if not os.path.exists(folder):
        if isinstance(path, str) and _HUB_NAME.fullmatch(path):
            return _download(path, revision)
        raise CheckpointError(f"{folder} is neither a folder nor a hub name such as 'owner/model'")
    if revision is not None:
        raise CheckpointError(f"revision is for hub names, and {folder} is on this machine")
    if folder.is_dir():
        return folder
    if folder.name in (CONFIG, SINGLE, INDEX):
        return folder.parent
    raise CheckpointError(f"{folder} is a file; expected the folder that holds {CONFIG}")


def shard_names(folder: Path) -> dict[str, str]:
    """For each tensor that the index lists, its shard."""
    weight_map = read_json(folder / INDEX).section("weight_map")
    if not weight_map.entries:
        raise CheckpointError(f"{weight_map.file} lists no tensor")
    checked: set[str] = set()
    for tensor in weight_map.entries:
        if (shard := weight_map.get(tensor, str)) not in checked:
            _check_shard_name(weight_map, tensor, folder)
            checked.add(shard)
    return weight_map.entries


def stays_within(file: Path, folder: Path) -> bool:
    """The hub's cache keeps a snapshot's files as links into the blobs beside its snapshots."""
    home = Path(os.path.realpath(folder))
    if Path(os.path.realpath(file)).is_relative_to(home):
        return True
    if not file.is_symlink():
        return False
    store = Path(os.path.realpath((file.parent / file.readlink()).parent))
    return store.name == "blobs" and home.is_relative_to(store.parent)


def _check_shard_name(weight_map: Section, tensor: str, folder: Path) -> None:
    shard = weight_map.entries[tensor]
    parts = PureWindowsPath(shard)  # which knows both kinds of separator, and drives
    if not shard.isprintable() or len(shard.encode()) > 255 or parts.suffix != ".safetensors":
        raise weight_map.fault(tensor, "the name of a .safetensors file")
    if parts.anchor or ".." in parts.parts or not stays_within(folder / shard, folder):
        raise weight_map.fault(tensor, f"a shard inside {folder}, and this leads out of it")


def _download(name: str, revision: str | None) -> Path:
    """Repositories often hold the weights several times over, so only ours are fetched."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise CheckpointError(
            f"{name!r} is no folder, and a hub name needs `pip install huggingface_hub`"
        ) from None

    def fetch(revision: str | None, **patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, revision=revision, **patterns))  # type: ignore[call-overload]
        except Exception as error:  # the hub's own, and those of whichever HTTP client it uses
            raise CheckpointError(
                f"{name!r} is no folder, and the hub did not give it: {error}"
            ) from error

    folder = fetch(revision, allow_patterns=[*_SMALL_FILES, SINGLE], ignore_patterns=["*/*"])
    if (folder / INDEX).exists() and not (folder / SINGLE).exists():
        return fetch(folder.name, allow_patterns=sorted(set(shard_names(folder).values())))
    return folder
