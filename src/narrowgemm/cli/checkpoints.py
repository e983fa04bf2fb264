"""What the commands that open a checkpoint share."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

import typer
from rich.table import Table

from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.cli.options import failure
from narrowgemm.cli.report import plain_console, printable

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


def print_parts(parts: Iterable[Table | str]) -> None:
    console = plain_console()
    for part in parts:
        console.print(printable(part) if isinstance(part, str) else part)


def gathered(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    """One line for the tensors that differ only in the number of their layer or expert."""
    alike = defaultdict(list)
    for name, reason in reasons.items():
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), reason].append(name)
    return [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", reason)
        for (pattern, reason), names in alike.items()
    ]


def byte_size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} B"
