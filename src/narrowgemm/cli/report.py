"""How the commands print: text that stays text, tables, progress, and a benchmark's rows."""

import dataclasses
import json
import platform
from collections.abc import Callable, Collection, Sequence

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from narrowgemm import __version__
from narrowgemm.bench.rows import Row, Setup, activations_name


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def plain_console() -> Console:
    """Wide enough for any table: a narrow terminal wraps the lines, and never cuts a figure."""
    return Console(width=10_000, markup=False, highlight=False, emoji=False)


def plain_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[str] = ()
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numbers else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def progress_bar() -> Progress:
    """Refreshed by hand, since a thread that redraws would disturb a timing."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )


def print_json(setup: Setup, rows: Sequence[Row]) -> None:
    results = [dataclasses.asdict(row) | {"speedup": row.speedup} for row in rows]
    report = {
        "narrowgemm": __version__,
        "torch": torch.__version__,
        "device": device_name(setup.device),
    }
    print(json.dumps(report | {"plain_dtype": _plain_name(setup), "results": results}, indent=2))


def print_table(setup: Setup, rows: Sequence[Row]) -> None:
    named: dict[str, Callable[[Row], str]] = {"case": lambda row: row.name}
    words = (named if any(row.name for row in rows) else {}) | {
        "format": lambda row: row.format,
        "E x M x N x K" if rows[0].experts else "M x N x K": _shape,
        "kernel": lambda row: row.kernel,
    }
    numbers: dict[str, Callable[[Row], str]] = {
        "bits/\nweight": lambda row: f"{row.bits_per_weight:.2f}",
        "quant.\nerror": lambda row: f"{row.quantization_error:.1%}",
        "product\nerror": lambda row: f"{row.product_error:.1e}",
        "time": lambda row: _duration(row.microseconds),
        "speed": lambda row: f"{row.speedup:.2f}x",
    }
    cells = [[cell(row) for cell in (words | numbers).values()] for row in rows]
    table, console = plain_table(list(words | numbers), cells, numbers), plain_console()
    machine = f"{device_name(setup.device)}, torch {torch.__version__}"
    console.print(f"{machine}, {activations_name(setup)} tokens\n")
    console.print(table)
    console.print(
        f"\nEvery product was checked against float64. Speed is over torch in {_plain_name(setup)}."
    )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def _plain_name(setup: Setup) -> str:
    return str(setup.dtype).removeprefix("torch.")


def _shape(row: Row) -> str:
    return "x".join(str(size) for size in (row.experts, row.m, row.n, row.k) if size)


def _duration(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"
