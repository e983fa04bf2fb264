"""The Hugging Face hub, whose client is optional."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from narrowgemm.checkpoint.faults import CheckpointError

# The oldest repositories, such as "gpt2", also answer to a name without an owner.
NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def fetch(
    name: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None
) -> Path:
    """The snapshot's folder, which is named after its commit, with the matching files in it."""
    with _client(name) as client:
        return Path(
            client.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        )


def file_names(name: str, commit: str) -> list[str]:
    with _client(name) as client:
        return list(client.list_repo_files(name, revision=commit))


def is_in_cache(path: Path) -> bool:
    """Whether a resolved path lies in the cache's copy of some repository."""
    return any(
        each.name.startswith("models--") and (each / "snapshots").is_dir()
        for each in (path, *path.parents)
    )


@contextlib.contextmanager
def _client(name: str) -> Iterator[ModuleType]:
    try:
        import huggingface_hub
    except ImportError:
        raise CheckpointError(
            f"{name!r} is no folder, and a hub name needs `pip install huggingface_hub`"
        ) from None
    try:
        yield huggingface_hub
    except Exception as error:  # the hub's own, and those of whichever HTTP client it uses
        raise CheckpointError(
            f"{name!r} is no folder, and the hub did not give it: {error}"
        ) from error
