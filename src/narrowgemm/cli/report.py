"""How the commands print text and tables."""

import platform
from collections.abc import Collection, Iterable, Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Escapes control characters: names come from files, and could hold terminal commands."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def plain_console() -> Console:
    """Wide enough for any table: a narrow terminal wraps the lines, and never cuts a figure."""
    return Console(width=10_000, markup=False, highlight=False, emoji=False)


def print_parts(parts: Iterable[Table | str]) -> None:
    console = plain_console()
    for part in parts:
        console.print(printable(part) if isinstance(part, str) else part)


def plain_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[str] = ()
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numbers else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} {'thread' if threads == 1 else 'threads'}"
