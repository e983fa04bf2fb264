"""The commands, gathered."""

from typing import Annotated

import typer

from narrowgemm import __version__
from narrowgemm.cli.bench import bench
from narrowgemm.cli.chat import chat
from narrowgemm.cli.check import check
from narrowgemm.cli.doctor import doctor
from narrowgemm.cli.evaluate import evaluate
from narrowgemm.cli.explain import explain
from narrowgemm.cli.inspect import inspect
from narrowgemm.cli.quantize import quantize

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (quantize, chat, inspect, evaluate, doctor, explain, check, bench):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Scaled and grouped matrix multiplication in NVFP4, MXFP4, MXFP6, MXFP8 and FP8."""


def main() -> None:
    app(prog_name="narrowgemm")
