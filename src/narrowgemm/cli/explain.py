"""`narrowgemm explain`."""

import dataclasses
import json
from typing import Annotated

import typer

from narrowgemm.cli import options
from narrowgemm.cli.machine import target_facts
from narrowgemm.cli.report import printable
from narrowgemm.diagnostics.specs import DTYPES, Arrangement, Kind, ProductSpec, Size, meta_operand
from narrowgemm.enums import ACTIVATIONS, SCALE_LAYOUTS
from narrowgemm.errors import UnsupportedError, require_one_of
from narrowgemm.formats.format import NAMED_FORMATS, full_name
from narrowgemm.operands.call import LONGEST_AXIS
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.ops import products

_KINDS: dict[str, Kind] = {**NAMED_FORMATS, **DTYPES}
_KINDS_HELP = f"{options.FORMATS} Or a plain type: {', '.join(DTYPES)}."
_LAYOUTS = [layout for layout in Arrangement if layout != Arrangement.list]
_LAYOUT_ALIASES = {"rows": Arrangement.m_grouped, "depth": Arrangement.k_grouped}


def explain(
    m: Annotated[int, typer.Option("-m", min=1, max=LONGEST_AXIS, help="Rows of a.")] = 1,
    n: Annotated[int, typer.Option("-n", min=1, max=LONGEST_AXIS, help="Rows of b.")] = 4096,
    k: Annotated[int, typer.Option("-k", min=1, max=LONGEST_AXIS, help="Columns of both.")] = 4096,
    a: Annotated[
        str, typer.Option("-a", "--activations", help=f"The format of a. {_KINDS_HELP}")
    ] = "bf16",
    b: Annotated[
        str, typer.Option("-b", "--format", "-f", help=f"The format of b. {_KINDS_HELP}")
    ] = "nvfp4",
    groups: Annotated[
        int | None, typer.Option(min=1, max=2**20, help="How many groups, or matrices in a batch.")
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(_LAYOUTS)}.",
            show_default="m_grouped with --groups, else dense",
        ),
    ] = None,
    scale_layout: Annotated[
        str, typer.Option(help="linear, or swizzled for the formats that can be.")
    ] = "linear",
    activation: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(ACTIVATIONS)}.")
    ] = None,
    gated: Annotated[
        bool, typer.Option("--gated", help="Use a gated activation; by default silu.")
    ] = False,
    out: Annotated[str | None, typer.Option(help=f"The result's format. {_KINDS_HELP}")] = None,
    precision: options.PrecisionName = "high",
    backend: options.Backend = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Ask for the same bits at every M.")
    ] = False,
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
        require_one_of("--scale-layout", scale_layout, SCALE_LAYOUTS)
        kinds = _kind("--activations", a), _kind("--format", b)
        product = ProductSpec(
            *kinds, Size(m, n, k), _layout(layout, groups), groups or 1, scale_layout
        )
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
                batch_invariant=batch_invariant,
            )
        except UnsupportedError as error:
            raise options.failure(error, status=1) from None
    if as_json:
        print(json.dumps({"target": target_facts(target)} | dataclasses.asdict(plan), indent=2))
    else:
        print("\n".join(map(printable, f"On {target.arch}: {plan}".split("\n"))))


def _name(option: str, name: str) -> str:
    require_one_of(option, name := full_name(name), _KINDS)
    return name


def _kind(option: str, name: str) -> Kind:
    return _KINDS[_name(option, name)]


def _layout(layout: str | None, groups: int | None) -> Arrangement:
    layout = layout or (Arrangement.dense if groups is None else Arrangement.m_grouped)
    layout = _LAYOUT_ALIASES.get(layout, layout)
    require_one_of("--layout", layout, _LAYOUTS)
    if (layout == Arrangement.dense) != (groups is None):
        wanted = "no --groups" if groups else "--groups too"
        raise ValueError(f"--layout is {layout!r}; expected {wanted}")
    return Arrangement(layout)
