"""`narrowgemm bench`: its options, and its jobs."""

import contextlib
import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from narrowgemm.bench import dense, grouped
from narrowgemm.bench.checks import WrongResultError
from narrowgemm.bench.products import DTYPES
from narrowgemm.bench.rows import Job, Row, Setup
from narrowgemm.bench.weights import WeightsError, model_jobs
from narrowgemm.cli import options
from narrowgemm.cli.report import print_json, print_table, printable, progress_bar
from narrowgemm.dispatch import BACKEND_NAMES
from narrowgemm.errors import CompileError, UnsupportedError, require_one_of
from narrowgemm.formats.format import as_format


class Suite(StrEnum):
    dense = "dense"
    grouped = "grouped"


class Dtype(StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"


def bench(
    quick: Annotated[bool, typer.Option("--quick", help="Fewer shapes: under a minute.")] = False,
    as_json: options.Json = False,
    suite: Annotated[
        Suite, typer.Option(help="Dense products, or grouped ones and MoE layers.")
    ] = Suite.dense,
    weights: Annotated[
        Path | None,
        typer.Option(
            help="A safetensors file, whose matrices replace the built-in shapes.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    match: Annotated[
        str, typer.Option(help="Only the matrices of --weights with such names.")
    ] = "*",
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format", "-f", help="Of the weights; may repeat.", show_default="nvfp4, mxfp4"
        ),
    ] = None,
    activations: Annotated[
        str | None, typer.Option(help="A format to quantise the tokens to.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option("--tokens", "-m", min=1, help="M; may repeat.")
    ] = None,
    shapes: Annotated[
        list[str] | None, typer.Option("--shape", help="Weights, as NxK; may repeat.")
    ] = None,
    device: options.Device = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            help="Of the tokens and the plain product.", show_default="bf16 on a GPU, fp32 on a CPU"
        ),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Force a backend or a kernel.")] = None,
) -> None:
    """Quantise weights, check their products against float64, and time them beside torch's."""
    with options.parsing():
        place = options.as_device(device)
        if backend is not None:
            require_one_of("--backend", backend, BACKEND_NAMES)
        setup = Setup(
            place,
            DTYPES[dtype or (Dtype.fp32 if place.type == "cpu" else Dtype.bf16)],
            [as_format(name, "--format") for name in formats or ("nvfp4", "mxfp4")],
            None if activations is None else as_format(activations, "--activations"),
            backend,
            seconds=0.1 if place.type == "cuda" else 0.3 if quick or weights else 1.5,
        )
        jobs = _jobs(
            setup,
            suite,
            quick,
            weights,
            match,
            tokens or [],
            [_shape(each) for each in shapes or ()],
        )
    rows: list[Row] = []
    try:
        _run(jobs, setup, rows)
    except (
        WrongResultError,
        WeightsError,
        UnsupportedError,
        CompileError,
        torch.OutOfMemoryError,
    ) as error:
        raise options.failure(error, status=1) from None
    finally:
        if rows:
            (print_json if as_json else print_table)(setup, rows)


def _shape(text: str) -> dense.Shape:
    sides = re.fullmatch(r"([1-9]\d{0,6})x([1-9]\d{0,6})", text)
    if not sides:
        raise ValueError(f"--shape is {text!r}; expected NxK, such as 4096x14336")
    return int(sides[1]), int(sides[2])


def _jobs(
    setup: Setup,
    suite: Suite,
    quick: bool,
    weights: Path | None,
    match: str,
    tokens: Sequence[int],
    shapes: Sequence[dense.Shape],
) -> list[Job]:
    if sum(map(bool, (suite is Suite.grouped, weights, shapes))) > 1:
        raise ValueError("--suite grouped, --weights and --shape each set the shapes; give one")
    if match != "*" and weights is None:
        raise ValueError("--match picks among the matrices of --weights; give that too")
    if suite is Suite.grouped:
        return grouped.jobs(setup, quick, tokens)
    if weights is None:
        default_shapes, default_tokens = dense.default_grid(setup, quick)
        return dense.random_jobs(setup, shapes or default_shapes, tokens or default_tokens)
    jobs, skipped = model_jobs(setup, weights, match, tokens or ([1] if quick else [1, 16]))
    if skipped:
        typer.echo(f"Left out: {skipped} of the tensors, which are not float matrices.", err=True)
    return jobs


def _run(jobs: Sequence[Job], setup: Setup, rows: list[Row]) -> None:
    """Appends to `rows`, so that an interruption keeps what was measured."""
    progress = progress_bar()
    torch.manual_seed(0)
    with (
        progress,
        torch.cuda.device(setup.device)
        if setup.device.type == "cuda"
        else contextlib.nullcontext(),
    ):
        task = progress.add_task("", total=sum(job.row_count for job in jobs))
        for job in jobs:
            progress.update(task, description=printable(job.label), refresh=True)
            for row in job.run():
                rows.append(row)
                progress.update(task, advance=1, refresh=True)
