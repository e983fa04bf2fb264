"""A benchmark's report, as text."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.table import Table

from narrowgemm.bench.report import LIMIT, PLAIN, BenchReport, Summary, summarize
from narrowgemm.bench.rows import HostRow, PerplexityRow, ProductRow, QuantizeRow, SpeedRow
from narrowgemm.bench.training import TrainingRow
from narrowgemm.cli.report import plain_table, print_parts, printable

Columns = dict[str, Callable[[Any], str]]

_LONGEST_NOTE = 300  # a peer's failure may carry a compiler's log, which the JSON keeps whole


def print_report(report: BenchReport) -> None:
    first = report.results[0]
    if isinstance(first, QuantizeRow):
        subject, parts = f"from {report.plain_dtype}", _quantize_parts(report)
    elif isinstance(first, TrainingRow):
        subject, parts = f"{report.plain_dtype} tensors", _training_parts(report)
    elif isinstance(first, PerplexityRow):
        subject, parts = f"{report.model} in {report.plain_dtype}", _perplexity_parts(report)
    elif isinstance(first, SpeedRow):
        subject, parts = report.model or "a random Llama", _speed_parts(report)
    else:
        subject = f"{first.activations} tokens, precision {report.precision}"
        parts = _host_parts(report) if isinstance(first, HostRow) else _product_parts(report)
    print_parts([f"{report.device}, torch {report.torch}, {subject}", "", *parts])


def _table(rows: Sequence[Any], words: Columns, numbers: Columns) -> Table:
    cells = [[cell(row) for cell in (words | numbers).values()] for row in rows]
    return plain_table(list(words | numbers), cells, numbers)


def _product_parts(report: BenchReport) -> Iterator[Table | str]:
    rows = report.products
    words: Columns = {"case": lambda row: row.name} if any(row.name for row in rows) else {}
    words |= {
        "format": lambda row: row.format,
        "E x M x N x K" if rows[0].experts else "M x N x K": lambda row: row.shape,
        "kernel": lambda row: row.kernel,
    }
    numbers: Columns = {
        "bits/\nweight": lambda row: f"{row.bits_per_weight:.2f}",
        "quant.\nerror": lambda row: f"{row.quantization_error:.1%}",
        "product\nerror": lambda row: f"{row.product_error:.1e}",
        "time": lambda row: _duration(row.microseconds),
        "speed": lambda row: f"{row.speedup:.2f}x",
        "share of\nlimit": _share,
    }
    is_invariant = all(row.default_microseconds for row in rows)
    if is_invariant:
        numbers["speed over\ndefault"] = lambda row: f"{row.speedup_over_default:.2f}x"
    for peer in dict.fromkeys(peer for row in rows for peer in row.peers):
        numbers |= _peer_columns(peer)
    yield from (_table(rows, words, numbers), "", _summary(report), "")
    yield f"Every product was checked against float64. Speed is over torch in {report.plain_dtype}."
    if report.seed is not None:
        yield f"Seed {report.seed} drew the layers and the token counts."
    if is_invariant:
        yield "The layers are batch-invariant, which was checked. The default ones are not."
    if report.backward:
        yield "Times are of forward plus backward through a frozen layer."
    yield from _ceilings(report)
    if versions := [f"{peer} {version}" for peer, version in report.peers.items() if version]:
        yield f"Peers: {', '.join(versions)}."
    yield from _peer_notes(rows)


def _peer_columns(peer: str) -> Columns:
    def time(row: ProductRow) -> str:
        result = row.peers.get(peer)
        if result is None or result.status == "refused":
            return ""
        if result.microseconds is None:
            return result.status
        return f"{result.mode} " * (len(result.modes) > 1) + _duration(result.microseconds)

    def ratio(row: ProductRow) -> str:
        speedup = row.speedup_over(peer) if peer in row.peers else None
        return f"{speedup:.2f}x" if speedup else ""

    return {f"{printable(peer)}\ntime": time, f"speed over\n{printable(peer)}": ratio}


def _peer_notes(rows: Sequence[ProductRow]) -> Iterator[str]:
    cells: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer, result in row.peers.items():
            if result.note:
                cell = f"{row.name} {row.format} {row.shape}".strip()
                cells.setdefault((peer, result.note), []).append(cell)
    for (peer, note), names in cells.items():
        others = f" and {len(names) - 1} more" * (len(names) > 1)
        yield f"At {names[0]}{others}, {peer} {note[:_LONGEST_NOTE]}"


def _summary(report: BenchReport) -> Table:
    summaries = sorted(summarize(report), key=lambda each: each.against != PLAIN)
    words: Columns = {"case": lambda each: each.case} if summaries[0].case else {}
    words |= {"format": lambda each: each.format, "speed over": lambda each: each.against}
    numbers: Columns = {
        "cells": lambda each: f"{each.cells} of {each.cells + each.cells_left_out}",
        "geometric mean": lambda each: _ratio(each, each.geometric_mean),
        "worst": lambda each: _ratio(each, each.worst),
        "at": lambda each: each.worst_cell,
    }
    return _table(summaries, words, numbers)


def _ratio(summary: Summary, value: float) -> str:
    return f"{value:.0%}" if summary.against == LIMIT else f"{value:.2f}x"


def _quantize_parts(report: BenchReport) -> Iterator[Table | str]:
    words: Columns = {"format": lambda row: row.format, "shape": lambda row: f"{row.n}x{row.k}"}
    numbers: Columns = {
        "moved": lambda row: f"{row.bytes_moved / 1e6:.1f} MB",
        "time": lambda row: _duration(row.microseconds),
        "copy": lambda row: _duration(row.plain_microseconds),
        "speed": lambda row: f"{row.speedup:.2f}x",
        "share of limit": _share,
    }
    yield from (_table(report.results, words, numbers), "")
    yield "The last rows' bytes equal the CPU's. Speed is over a copy that moves as many bytes."
    yield from _ceilings(report)


def _host_parts(report: BenchReport) -> Iterator[Table | str]:
    words: Columns = {
        "format": lambda row: row.format,
        "M x N x K": lambda row: f"{row.m}x{row.n}x{row.k}",
        "kernel": lambda row: row.kernel,
    }
    numbers: Columns = {
        "eager call": lambda row: _duration(row.microseconds),
        "F.linear": lambda row: _duration(row.plain_microseconds),
        "first call,\nempty cache": lambda row: _seconds(row.first_call_seconds),
        "first call,\nfilled cache": lambda row: _seconds(row.cached_call_seconds),
        "warm_up to M,\nempty cache": lambda row: _seconds(row.warm_up_seconds),
        "warm_up to M,\nfilled cache": lambda row: _seconds(row.cached_warm_up_seconds),
    }
    yield from (_table(report.results, words, numbers), "")
    yield "Times are the host's. Those in seconds each had a new process, whose start is left out."


def _training_parts(report: BenchReport) -> Iterator[Table | str]:
    words: Columns = {
        "recipe": lambda row: row.format,
        "M x N x K": lambda row: f"{row.m}x{row.n}x{row.k}",
        "kernels": lambda row: ", ".join(dict.fromkeys(row.kernels)),
    }
    numbers: Columns = {
        "errors of y, dx, dw": lambda row: " ".join(f"{error:.1%}" for error in row.errors),
        "time": lambda row: _duration(row.microseconds),
        "F.linear": lambda row: _duration(row.plain_microseconds),
        "speed": lambda row: f"{row.speedup:.2f}x",
    }
    yield from (_table(report.results, words, numbers), "")
    yield "Times are of forward plus backward, quantisers included. Errors are against float64."


def _perplexity_parts(report: BenchReport) -> Iterator[Table | str]:
    words: Columns = {"weights": lambda row: row.format, "rule": lambda row: row.scale_rule or ""}
    if report.results[-1].activations:
        words["inputs"] = lambda row: row.activations or ""
    numbers: Columns = {"model": _model_size, "perplexity": lambda row: f"{row.perplexity:.2f}"}
    yield from (_table(report.results, words, numbers), "")
    yield "The text is Python's help topics, in windows of 512 tokens. Gaps near 1% are noise."


def _speed_parts(report: BenchReport) -> Iterator[Table | str]:
    words: Columns = {
        "weights": lambda row: row.format,
        "inputs": lambda row: row.activations,
        "as": lambda row: row.mode,
    }
    numbers: Columns = {
        "model": _model_size,
        "a token": lambda row: _duration(row.microseconds),
        "tokens/s": lambda row: f"{1e6 / row.microseconds:.1f}",
        "speed": lambda row: f"{row.speedup:.2f}x",
    }
    yield from (_table(report.results, words, numbers), "")
    yield "One sequence, greedy, its prompt left out. Speed is over the fastest float model."


def _model_size(row: PerplexityRow | SpeedRow) -> str:
    return f"{row.model_bytes / 1e6:,.0f} MB"


def _ceilings(report: BenchReport) -> Iterator[str]:
    if ceilings := report.ceilings:
        fp8 = f", {_rate(ceilings.fp8_flops, 'FLOP')} in FP8" if ceilings.fp8_flops else ""
        bandwidth, plain = _rate(ceilings.bytes_per_second, "B"), _rate(ceilings.flops, "FLOP")
        source = "as given" if report.given_ceilings else "from this run"
        yield f"The limit is {source}: {bandwidth}, {plain} in a plain product{fp8}."


def _rate(per_second: float, unit: str) -> str:
    prefix, size = ("T", 1e12) if per_second >= 1e12 else ("G", 1e9)
    return f"{per_second / size:.4g} {prefix}{unit}/s"


def _share(row: ProductRow | QuantizeRow) -> str:
    return f"{row.share_of_limit:.0%}" if row.share_of_limit else ""


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.3f} s"


def _duration(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"
