"""A benchmark's report, as a picture. matplotlib is imported only when one is asked for."""

import importlib
import io
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from narrowgemm.bench.report import BenchReport
from narrowgemm.bench.rows import ProductRow
from narrowgemm.cli.report import printable

_PANELS_ACROSS = 3
_MOST_MARKED = 8  # with more values of M, labels and markers would overlap
_US = "narrowgemm"
# Text stays text, which keeps an SVG small, and nothing in it varies between runs.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": _US,
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_METADATA: dict[str, dict[str, Any]] = {".svg": {"Date": None, "Creator": None}, ".png": {}}


def check_plot_path(path: Path) -> None:
    """Fails now, and not after minutes of measuring. It leaves an existing file as it is."""
    if path.suffix.lower() not in _METADATA:
        raise ValueError(f"--plot is {str(path)!r}; expected a name that ends in .svg or .png")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise ValueError(
            "--plot needs matplotlib; install it with `pip install matplotlib`"
        ) from None
    try:
        with path.open("r+b") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise ValueError(f"--plot cannot write {path}: {error.strerror}") from None


def write_plot(report: BenchReport, path: Path) -> None:
    import matplotlib.style

    picture, suffix = io.BytesIO(), path.suffix.lower()
    with matplotlib.style.context(["default", _STYLE]):
        _figure(report).savefig(picture, format=suffix[1:], dpi=150, metadata=_METADATA[suffix])
    path.write_bytes(picture.getvalue())


def _figure(report: BenchReport) -> Any:
    from matplotlib.figure import Figure

    rows = report.products
    panels: dict[str, list[ProductRow]] = {}
    for row in rows:
        panels.setdefault(_title(row), []).append(row)
    down = math.ceil(len(panels) / _PANELS_ACROSS)
    across = math.ceil(len(panels) / down)
    inches = max(3.4 * across, 6.8), 2.7 * down + 0.7
    figure: Any = Figure(figsize=inches, layout="constrained")
    formats = list(dict.fromkeys(row.format for row in rows))
    lines: dict[str, Any] = {}
    for place, (title, members) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, place + 1)
        _draw_frame(axes, title, members)
        lines |= _draw_lines(axes, members, formats)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        if place % across == 0:
            axes.set_ylabel(printable(f"speed over torch in {report.plain_dtype}"))
    tokens = f"{rows[0].activations} tokens, precision {report.precision}"
    tokens += ", forward plus backward" if report.backward else ""
    figure.suptitle(printable(f"{report.device}, {tokens}"))
    figure.legend(lines.values(), list(lines), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _title(row: ProductRow) -> str:
    sides = f"N = {row.n}, K = {row.k}"
    sides = f"E = {row.experts}, {sides}" if row.experts else sides
    return f"{printable(row.name)}\n{sides}" if row.name else sides


def _draw_frame(axes: Any, title: str, rows: Sequence[ProductRow]) -> None:
    tokens = sorted({row.m for row in rows})
    if len(tokens) > _MOST_MARKED:
        powers = [4**i for i in range(tokens[-1].bit_length()) if tokens[0] <= 4**i <= tokens[-1]]
        tokens = powers if len(powers) > 1 else [tokens[0], tokens[-1]]
    axes.set(xscale="log", xlabel="M")
    axes.set_title(title, fontsize=9)
    axes.set_xticks(tokens, list(map(str, tokens)))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="y", color="0.92")
    axes.axhline(1, color="0.5", linewidth=0.8)


def _draw_lines(axes: Any, rows: Sequence[ProductRow], formats: Sequence[str]) -> dict[str, Any]:
    """A format has one colour, in which its peers are dashed. Returns the lines by label."""
    lines = {}
    for colour, format in enumerate(formats):
        cells = sorted((row for row in rows if row.format == format), key=lambda row: row.m)
        peers = dict.fromkeys(peer for row in cells for peer in row.peers)
        speeds = {_US: [row.speedup for row in cells]}
        speeds |= {peer: [_peer_speed(row, peer) for row in cells] for peer in peers}
        for who, values in speeds.items():
            if not all(map(math.isnan, values)):
                (lines[printable(f"{who} {format}")],) = axes.plot(
                    [row.m for row in cells],
                    values,
                    "o-" if who == _US else "x--",
                    color=f"C{colour}",
                    linewidth=1.6 if who == _US else 1,
                    markersize=4 if len(cells) <= _MOST_MARKED else 0,
                )
    return lines


def _peer_speed(row: ProductRow, peer: str) -> float:
    """NaN leaves a gap in the line."""
    time = row.peers[peer].microseconds if peer in row.peers else None
    return row.plain_microseconds / time if time else math.nan
