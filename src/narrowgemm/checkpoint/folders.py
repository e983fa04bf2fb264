"""Where a checkpoint is, and which of the files there hold it."""

import contextlib
import glob
import os
from pathlib import Path, PureWindowsPath

from narrowgemm.checkpoint import hub
from narrowgemm.checkpoint.documents import Section, read_json
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.errors import wrong_type

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The key of config.json that names the weights' file or index, in place of the usual names.
WEIGHTS_KEY = "transformers_weights"
# While one checkpoint overwrites another, this sub-folder holds the whole of the new one.
REPLACEMENT = ".replacement"
Location = str | os.PathLike[str]

_SMALL_FILES = [
    *(f"*.{ending}" for ending in ("json", "txt", "jinja", "model", "tiktoken", "md", "py")),
    "LICENSE*",
    "NOTICE*",
]


def hub_name(path: Location) -> str | None:
    """`path`, if it can only mean a repository on the Hugging Face hub."""
    is_remote = isinstance(path, str) and hub.NAME.fullmatch(path) and not os.path.lexists(path)
    return str(path) if is_remote else None


class OnlyAnAdapter(CheckpointError):
    """A folder holds an adapter, and no model. `open_model` goes on to the adapter's base."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder

    def __str__(self) -> str:
        return (
            f"{self.folder} holds an adapter, and no model. from_pretrained and chat load it with "
            "its base, and `narrowgemm quantize BASE --adapter DIR` merges it"
        )


def locate(path: Location, revision: str | None = None, options: HubOptions = DEFAULTS) -> Path:
    """A model's folder, fetched first if `path` is a name on the Hugging Face hub."""
    folder = find_folder(path, revision, options)
    if _holds_only_an_adapter(folder, options.variant):
        raise OnlyAnAdapter(folder)
    return folder


def _holds_only_an_adapter(folder: Path, variant: str | None) -> bool:
    """Some trainers save the base model's config beside an adapter, without its weights."""
    if not (folder / ADAPTER_CONFIG).exists():
        return False
    if not (folder / CONFIG).exists():
        return True
    return not (folder / weights_name(read_json(folder / CONFIG), variant)).exists()


def find_folder(path: Location, revision: str | None, options: HubOptions) -> Path:
    """As `locate`, whatever the folder holds."""
    if not isinstance(path, str | os.PathLike):
        raise wrong_type("path", path, "a folder, or a hub name such as 'owner/model'")
    if name := hub_name(path):
        return _download(name, revision, options)
    # Absolute, since tensors are read later, when the working directory may be another.
    folder = Path(os.path.expanduser(path)).absolute()
    if not os.path.exists(folder):
        raise CheckpointError(f"{folder} is neither a folder nor a hub name such as 'owner/model'")
    if revision is not None:
        raise CheckpointError(f"revision is for hub names, and {folder} is on this machine")
    if options.prefix and not (folder := folder / options.prefix).is_dir():
        raise CheckpointError(f"subfolder is {options.subfolder!r}, and {folder} is no folder")
    if folder.is_dir():
        return folder / REPLACEMENT if is_half_replaced(folder) else folder
    if folder.name in (CONFIG, SINGLE, INDEX):
        return folder.parent
    raise CheckpointError(f"{folder} is a file; expected the folder that holds {CONFIG}")


def is_half_replaced(folder: Path) -> bool:
    """Whether a process was killed while it moved a new checkpoint into `folder`."""
    return not (folder / CONFIG).exists() and (folder / REPLACEMENT / CONFIG).exists()


def weights_name(config: Section, variant: str | None = None) -> str:
    """The safetensors file, or the index of several, that transformers would read."""
    if config.has(WEIGHTS_KEY):
        return _file_name(config, WEIGHTS_KEY, (".safetensors", ".safetensors.index.json"))
    folder, (single, index) = config.file.parent, usual_names(variant)
    return index if (folder / index).exists() and not (folder / single).is_file() else single


def usual_names(variant: str | None) -> tuple[str, str]:
    """Of the one file of weights, and of the index of several. A variant precedes the ending."""
    if variant is None:
        return SINGLE, INDEX
    return f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json"


def is_index(name: str) -> bool:
    return name.endswith(".json")


def shard_names(folder: Path, index: str) -> dict[str, str]:
    """For each tensor that the index lists, its shard."""
    weight_map = read_json(folder / index).section("weight_map")
    if not weight_map.entries:
        raise CheckpointError(f"{weight_map.file} lists no tensor")
    one_tensor_of = {weight_map.get(tensor, str): tensor for tensor in reversed(weight_map.entries)}
    for tensor in one_tensor_of.values():
        _file_name(weight_map, tensor, (".safetensors",), folder)
    return weight_map.entries


def own_files(folder: Path, variant: str | None = None) -> list[Path]:
    """The configs, weights and index that are read from `folder`, as far as they can be told."""
    names = [CONFIG, MODELOPT_CONFIG]
    with contextlib.suppress(CheckpointError):  # a damaged checkpoint can still be replaced
        names.append(weights := weights_name(read_json(folder / CONFIG), variant))
        names += sorted(set(shard_names(folder, weights).values())) if is_index(weights) else []
    return [folder / name for name in names if os.path.lexists(folder / name)]


def stays_within(file: Path, folder: Path) -> bool:
    """Whether `file` is in `folder` once links are followed.

    The hub's cache counts too: a snapshot's files are links into `blobs`, beside `snapshots`.
    """
    home = Path(os.path.realpath(folder))
    if Path(os.path.realpath(file)).is_relative_to(home):
        return True
    if not file.is_symlink():
        return False
    store = Path(os.path.realpath((file.parent / file.readlink()).parent))
    return store.name == "blobs" and home.is_relative_to(store.parent)


def _file_name(
    section: Section, key: str, endings: tuple[str, ...], folder: Path | None = None
) -> str:
    """The name under `key`, which must be of a file in the checkpoint's folder."""
    name, folder = section.get(key, str), folder or section.file.parent
    parts = PureWindowsPath(name)  # which knows both kinds of separator, and drives
    if not name.isprintable() or len(name.encode()) > 255 or not name.endswith(endings):
        raise section.fault(key, f"the name of a {' or '.join(endings)} file")
    if parts.anchor or ".." in parts.parts or not stays_within(folder / name, folder):
        raise section.fault(key, f"a file inside {folder}, and this leads out of it")
    return name


def _download(name: str, revision: str | None, options: HubOptions) -> Path:
    """Repositories often hold the weights in several formats, so only those read are fetched."""
    usual = usual_names(options.variant)
    folder = hub.fetch(name, revision, [*_SMALL_FILES, usual[0], ADAPTER_WEIGHTS], ["*/*"], options)
    if not (folder / CONFIG).exists():  # as for an adapter
        return folder
    commit = hub.commit_of(folder, options)
    weights = weights_name(read_json(folder / CONFIG), options.variant)
    if weights not in usual:
        hub.fetch(name, commit, [glob.escape(weights)], options=options)
    if is_index(weights):
        shards = sorted(set(shard_names(folder, weights).values()))
        hub.fetch(name, commit, list(map(glob.escape, shards)), options=options)
    return folder
