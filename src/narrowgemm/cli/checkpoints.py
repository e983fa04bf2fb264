"""What the commands that open a checkpoint share."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.cli.options import failure

Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face hub.")]
Revision = Annotated[str | None, typer.Option(help="Of a hub name: a branch, tag or commit.")]


@contextlib.contextmanager
def handling_files() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # as under `| head`, which is no fault
    except (CheckpointError, OSError) as error:
        raise failure(error, status=1) from None


def byte_size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} B"
