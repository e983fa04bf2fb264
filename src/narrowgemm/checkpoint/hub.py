"""The Hugging Face hub, whose client is optional."""

import contextlib
import glob
import inspect
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import ModuleType
from typing import Any, Self

from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.errors import unknown_keyword, wrong_type

# The oldest repositories, such as "gpt2", also answer to a name without an owner.
NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class HubOptions:
    """The hub's usual arguments, under transformers' names. A folder takes the first two too.

    Pickled models hold this class, without the token and the proxies, which may hold passwords.
    """

    subfolder: str = ""
    variant: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False
    proxies: dict[str, str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.subfolder, str):
            raise wrong_type("subfolder", self.subfolder, "a string")
        parts = PureWindowsPath(self.subfolder)  # which knows both kinds of separator, and drives
        if parts.anchor or ".." in parts.parts:
            raise ValueError(f"subfolder is {self.subfolder!r}; expected a path inside the model's")
        if self.variant is not None and not re.fullmatch(r"[\w.-]+", str(self.variant)):
            raise ValueError(f"variant is {self.variant!r}; expected a word, such as 'fp16'")
        if not isinstance(self.token, str | bool | None):
            raise wrong_type("token", self.token, "a string or a bool")
        if isinstance(self.token, str):
            # A token that is read from a file ends in a newline. An HTTP client refuses a header
            # with that or any other odd character, and quotes the header in its error.
            object.__setattr__(self, "token", (token := self.token.strip()) or None)
            if not re.fullmatch(r"[!-~]*", token):
                raise ValueError("token holds a space, or a character that is not printable ASCII")
        if self.cache_dir is not None:  # files are fetched later too, from another working folder
            object.__setattr__(self, "cache_dir", Path(self.cache_dir).expanduser().absolute())

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> Self:
        """Removes its own from `keywords`. None stands for the default, as in transformers."""
        given = {name: keywords.pop(name, None) for name in KEYWORDS}
        return cls(**{name: value for name, value in given.items() if value is not None})

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        for name in keywords:
            if name not in KEYWORDS:
                raise unknown_keyword(name, "this function", KEYWORDS)
        return cls.take_from(dict(keywords))

    def for_another_model(self) -> Self:
        """Without the subfolder and the variant, which belong to one model."""
        return replace(self, subfolder="", variant=None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"token": False if self.token is False else None, "proxies": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def prefix(self) -> str:
        """What the names of the checkpoint's files start with, in its repository."""
        return "".join(f"{part}/" for part in PurePosixPath(self.subfolder).parts)


KEYWORDS = tuple(each.name for each in fields(HubOptions))
DEFAULTS = HubOptions()


def fetch(
    name: str,
    revision: str | None,
    patterns: list[str],
    ignored: list[str] | None = None,
    options: HubOptions = DEFAULTS,
) -> Path:
    """The checkpoint's folder in the snapshot, with the files there that match."""
    prefix = glob.escape(options.prefix)
    arguments = ("token", "cache_dir", "local_files_only", "force_download", "proxies")
    with _client(name, options) as client:
        snapshot = client.snapshot_download(
            name,
            revision=revision,
            allow_patterns=[prefix + each for each in patterns],
            ignore_patterns=ignored and [prefix + each for each in ignored],
            **_changed(options, arguments),
        )
    return Path(snapshot, options.prefix)


def commit_of(folder: Path, options: HubOptions) -> str:
    """Of a folder that `fetch` gave. A snapshot is named after its commit."""
    return folder.parts[-1 - options.prefix.count("/")]


def file_names(name: str, commit: str, options: HubOptions = DEFAULTS) -> list[str]:
    """Those in the checkpoint's folder, as paths from there."""
    with _client(name, options) as client:
        if options.local_files_only:
            raise ConnectionError("local_files_only is set")
        names = client.list_repo_files(name, revision=commit, **_changed(options, ("token",)))
    return [each.removeprefix(options.prefix) for each in names if each.startswith(options.prefix)]


def is_in_cache(path: Path) -> bool:
    """Whether a resolved path lies in the cache's copy of some repository."""
    return any(
        each.name.startswith("models--") and (each / "snapshots").is_dir()
        for each in (path, *path.parents)
    )


def _changed(options: HubOptions, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(DEFAULTS, name)}


@contextlib.contextmanager
def _client(name: str, options: HubOptions) -> Iterator[ModuleType]:
    try:
        import huggingface_hub
    except ImportError:
        raise CheckpointError(
            f"{name!r} is no folder, and a hub name needs `pip install huggingface_hub`"
        ) from None
    takes = inspect.signature(huggingface_hub.snapshot_download).parameters
    if options.proxies and "proxies" not in takes:
        raise ValueError(
            f"huggingface_hub {huggingface_hub.__version__} would ignore proxies and connect "
            "directly. Set the environment variable HTTPS_PROXY instead"
        )
    try:
        yield huggingface_hub
    except Exception as error:  # the hub's own, and those of whichever HTTP client it uses
        token = options.token
        # A server may quote the token in its answer, and a traceback would print that too.
        is_quoted = isinstance(token, str) and token in str(error)
        cause = ConnectionError(str(error).replace(str(token), "<token>")) if is_quoted else error
        raise CheckpointError(
            f"{name!r} is no folder, and the hub did not give it: {cause}"
        ) from cause
