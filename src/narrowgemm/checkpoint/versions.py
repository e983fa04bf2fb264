"""Tells whether a file is still the one that was opened, so that two models are never mixed."""

import os
from pathlib import Path
from typing import NamedTuple

from narrowgemm.checkpoint.faults import CheckpointError


class Version(NamedTuple):
    """A file at one moment. The change time counts, since a copy can preserve all the rest."""

    file: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path, status: os.stat_result | None = None) -> "Version":
        try:
            status = status or file.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointError(f"{file} is missing") from None
        return cls(file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def matches(self, status: os.stat_result) -> bool:
        return self == Version.of(self.file, status)

    def check(self) -> None:
        if self != Version.of(self.file):
            raise CheckpointError(f"{self.file} was replaced or changed while it was being read")
