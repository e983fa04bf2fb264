"""Compiled kernels on disk, shared between processes.

An entry is its payload followed by the payload's SHA-256; loaders of ELF files ignore the tail.
It is renamed into place whole, so processes need no lock, and a damaged one is built again.
"""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import platformdirs

_DIGEST_BYTES = 32


class Entry(NamedTuple):
    path: Path
    payload: bytes


def cached(suffix: str, inputs: Iterable[str], build: Callable[[], bytes]) -> Entry:
    """What `build` returns for these inputs: the sources, the compiler and its options."""
    name = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:40] + suffix
    folder = _own_folder()
    payload = _read(folder / name)
    if payload is not None:
        return Entry(folder / name, payload)
    payload = build()
    try:
        return _write(folder / name, payload)
    except OSError:
        return _write(process_folder() / name, payload)


def _own_folder() -> Path:
    """Entries are code that we run, so a folder that others can write to will not do."""
    name = os.environ.get("NARROWGEMM_CACHE_DIR") or platformdirs.user_cache_dir("narrowgemm")
    try:
        folder = Path(name).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # the latter where `~` names no home
        return process_folder()
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        return process_folder()
    return folder.absolute()


def process_folder() -> Path:
    """Private, and gone when the process ends."""
    return _temporary_folder(os.getpid())


@functools.cache
def _temporary_folder(pid: int) -> Path:
    folder = tempfile.mkdtemp(prefix="narrowgemm-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:  # a forked child inherits this handler, but not the folder
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def _write(path: Path, payload: bytes) -> Entry:
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
        file.write(payload + hashlib.sha256(payload).digest())
    os.replace(file.name, path)
    return Entry(path, payload)
