"""`narrowgemm explain`."""

import dataclasses
import json
from typing import Annotated

import typer

from narrowgemm.bench.products import DTYPES, LAYOUTS, Kind, Product, Size, meta_operand
from narrowgemm.cli import options
from narrowgemm.cli.machine import target_facts
from narrowgemm.cli.report import printable
from narrowgemm.errors import UnsupportedError, require_one_of
from narrowgemm.formats.format import NAMED_FORMATS
from narrowgemm.operands.call import LONGEST_AXIS
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.ops import products

_KINDS: dict[str, Kind] = {**NAMED_FORMATS, **DTYPES}
_LAYOUTS = [layout for layout in LAYOUTS if layout != "list"]


def explain(
    m: Annotated[int, typer.Option("-m", min=1, max=LONGEST_AXIS, help="Rows of a.")] = 1,
    n: Annotated[int, typer.Option("-n", min=1, max=LONGEST_AXIS, help="Rows of b.")] = 4096,
    k: Annotated[int, typer.Option("-k", min=1, max=LONGEST_AXIS, help="Their length.")] = 4096,
    a: Annotated[
        str, typer.Option("-a", "--activations", help="A format, or a type such as bf16 or e4m3.")
    ] = "bf16",
    b: Annotated[str, typer.Option("-b", "--format", "-f", help="Likewise, of b.")] = "nvfp4",
    groups: Annotated[
        int | None, typer.Option(min=1, max=2**20, help="How many groups, or matrices in a batch.")
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(_LAYOUTS)}.", show_default="rows with --groups, else dense"),
    ] = None,
    scale_layout: Annotated[
        str, typer.Option(help="linear, or swizzled for the formats that can be.")
    ] = "linear",
    activation: Annotated[str | None, typer.Option(help="relu, gelu, gelu_tanh or silu.")] = None,
    gated: Annotated[bool, typer.Option("--gated", help="Gate; by default with silu.")] = False,
    out: Annotated[str | None, typer.Option(help="The result's type or format.")] = None,
    precision: Annotated[str, typer.Option(help="exact, high or fast.")] = "high",
    backend: Annotated[str | None, typer.Option(help="Force a backend or a kernel.")] = None,
    as_json: options.Json = False,
    device: options.Device = None,
    arch: options.Arch = None,
    cuda: options.Cuda = None,
    cublas: options.Cublas = None,
    rocm: options.Rocm = None,
    torch: options.Torch = None,
) -> None:
    """Say which kernel would serve a @ b.T, and why each of the others would not."""
    with options.parsing():
        target = options.as_target(arch, device, cuda=cuda, cublas=cublas, rocm=rocm, torch=torch)
        require_one_of("--scale-layout", scale_layout, ("linear", "swizzled"))
        kinds = _kind("--activations", a), _kind("--format", b)
        product = Product(*kinds, Size(m, n, k), _layout(layout, groups), groups or 1, scale_layout)
        result = "" if out is None else _name("--out", out)
        epilogue = Epilogue(
            activation=Gated(activation or "silu") if gated else activation,
            out_format=NAMED_FORMATS.get(result),
        )
        try:
            plan = products.explain(
                **product.arguments(meta_operand, "meta"),
                target=target,
                epilogue=epilogue,
                out_dtype=DTYPES.get(result),
                precision=precision,
                backend=backend,
            )
        except UnsupportedError as error:
            raise options.failure(error, status=1) from None
    if as_json:
        print(json.dumps({"target": target_facts(target)} | dataclasses.asdict(plan), indent=2))
    else:
        print("\n".join(map(printable, f"On {target.arch}: {plan}".split("\n"))))


def _name(option: str, name: str) -> str:
    require_one_of(option, name.lower(), _KINDS)
    return name.lower()


def _kind(option: str, name: str) -> Kind:
    return _KINDS[_name(option, name)]


def _layout(layout: str | None, groups: int | None) -> str:
    layout = layout or ("dense" if groups is None else "rows")
    require_one_of("--layout", layout, _LAYOUTS)
    if (layout == "dense") != (groups is None):
        wanted = "no --groups" if groups else "--groups too"
        raise ValueError(f"--layout is {layout!r}; expected {wanted}")
    return layout
