"""The options that several commands share, and how a command ends on an error."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from narrowgemm.cli.report import printable
from narrowgemm.dispatch import BACKEND_NAMES
from narrowgemm.enums import PRECISIONS
from narrowgemm.errors import require_one_of
from narrowgemm.formats.format import NAMED_FORMATS
from narrowgemm.hardware.target import Target

# These end the help of every option that takes a format, or a backend.
FORMATS = f"One of {', '.join(NAMED_FORMATS)}."
BACKENDS = f"One of {', '.join(BACKEND_NAMES)}."
MODEL_DTYPES = ("float32", "bfloat16", "float16")

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the text.")]
Backend = Annotated[
    str | None, typer.Option("--backend", help=f"Force a backend or a kernel. {BACKENDS}")
]
PrecisionName = Annotated[str, typer.Option("--precision", help=f"One of {', '.join(PRECISIONS)}.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
]
Arch = Annotated[
    str | None,
    typer.Option("--target", help="Another machine's architecture, such as sm_120 or gfx950."),
]
Cuda = Annotated[str | None, typer.Option("--cuda", help="Assume this version of CUDA.")]
Cublas = Annotated[str | None, typer.Option("--cublas", help="Assume this version of cuBLAS.")]
Rocm = Annotated[str | None, typer.Option("--rocm", help="Assume this version of ROCm.")]
Torch = Annotated[str | None, typer.Option("--torch", help="Assume this version of torch.")]


def failure(error: Exception, status: int) -> typer.Exit:
    typer.echo("error: " + "\n".join(map(printable, str(error).splitlines())), err=True)
    return typer.Exit(status)


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise failure(error, status=2) from None


def as_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = name or ("cuda" if gpus else "cpu")
    require_one_of("--device", name, ["cpu", *["cuda"] * bool(gpus), *gpus])
    return torch.device(name)


def as_target(arch: str | None, device: str | None, **versions: str | None) -> Target:
    """With `arch`, the target is another machine, and takes no version from this one."""
    if arch is not None and device is not None:
        raise ValueError("--target and --device each name the hardware; give one")
    target = Target.of(as_device(device)) if arch is None else Target(arch)
    given = {name: version for name, version in versions.items() if version is not None}
    return dataclasses.replace(target, **given)  # type: ignore[arg-type]
