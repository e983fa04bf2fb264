"""The options of `narrowgemm quantize`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from narrowgemm.calibration.settings import DEFAULT_TOKENS
from narrowgemm.checkpoint.contents import Loader
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.checkpoint.loaders import as_loader
from narrowgemm.checkpoint.parts import HELD_FORMATS, activations_refusal, format_refusal
from narrowgemm.checkpoint.writer import SHARD_BYTES
from narrowgemm.cli import options
from narrowgemm.cli.checkpoints import Model, Revision, with_hub_options
from narrowgemm.cli.quantize_calibration import calibration_job
from narrowgemm.cli.quantize_report import report_parts
from narrowgemm.cli.quantize_run import Job, run
from narrowgemm.cli.report import print_parts
from narrowgemm.formats.format import NAMED_FORMATS
from narrowgemm.formats.rules import MODEL_RULES
from narrowgemm.nn.options import INCLUDABLE, OTHER_LAYERS, ArgumentNames, Options

_FLAGS = ArgumentNames("--format", "--activations", "--skip", "--include")
_INPUT_FORMATS = [name for name, each in NAMED_FORMATS.items() if not activations_refusal(each)]
_CALIBRATION = "Calibration"


@with_hub_options
def quantize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    format: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            "-f",
            help=f"Of the weights. One of {', '.join(HELD_FORMATS)}. May repeat as NAME=FORMAT, "
            "for the layers that NAME covers, as in --skip.",
            show_default="nvfp4",
        ),
    ] = None,
    adapter: Annotated[
        str | None,
        typer.Option(help="A LoRA adapter to merge in first: a folder, or a name on the hub."),
    ] = None,
    scale_rule: Annotated[
        str | None,
        typer.Option(
            help="Such as amax, which is several times faster than mse on a CPU.",
            show_default=f"mse for {', '.join(MODEL_RULES)}",
        ),
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(
            help=f"Declare that inputs are quantised. One of {', '.join(_INPUT_FORMATS)}."
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Leave these layers, as in down_proj or 'layers.0'; may repeat."),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(help=f"Also pack these. One of {', '.join(INCLUDABLE)}; may repeat."),
    ] = None,
    share_scales: Annotated[
        bool,
        typer.Option(
            help="Give one nvfp4 global scale to layers that servers fuse, such as q, k and v. "
            "Without it, vLLM and SGLang refuse the output."
        ),
    ] = True,
    calibrate: Annotated[
        bool,
        typer.Option(
            "--calibrate",
            help="Round so that the model's output changes least, on text that it writes itself.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = False,
    calibration_data: Annotated[
        Path | None,
        typer.Option(
            help="Calibrate on this file: plain text, or JSON lines of texts or chats.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = None,
    calibration_tokens: Annotated[
        int, typer.Option(help="How many to write, or to draw.", rich_help_panel=_CALIBRATION)
    ] = DEFAULT_TOKENS,
    seed: Annotated[
        int, typer.Option(help="The same seed gives the same bytes.", rich_help_panel=_CALIBRATION)
    ] = 0,
    bits: Annotated[
        float | None,
        typer.Option(
            help="Keep the most sensitive layers in FP8, up to this mean for each packed weight.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = None,
    loader: Annotated[
        str | None,
        typer.Option(
            "--for", help=f"Write nothing unless this loader opens it. One of {', '.join(Loader)}."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint in the output folder.")
    ] = False,
    shard_gb: Annotated[float, typer.Option(help="The most that one file holds.")] = SHARD_BYTES
    / 1e9,
    revision: Revision = None,
    device: options.Device = None,
    as_json: options.Json = False,
    hub: HubOptions = DEFAULTS,
) -> None:
    """Quantise a model into the compressed-tensors layout, one tensor at a time."""
    with options.parsing():
        chosen = Options.of(
            _mix(format or []),
            activations,
            skip=skip or [],
            include=include or [],
            scale_rule=scale_rule,
            share_scales=share_scales,
            arguments=_FLAGS,
        )
        _check_held(chosen)
        if not 1e-9 <= shard_gb <= 1e6:
            raise ValueError(f"--shard-gb is {shard_gb}; expected a size from 1e-9 to 1e6")
        job = Job(
            model=model,
            adapter=adapter,
            revision=revision,
            hub=hub,
            output=output,
            options=chosen,
            device=options.as_device(device),
            loader=as_loader(loader, "--for"),
            overwrite=overwrite,
            shard_bytes=round(shard_gb * 1e9),
            calibration=calibration_job(
                calibrate, calibration_data, calibration_tokens, seed, bits
            ),
        )
    report = run(job)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_parts(report_parts(report))


def _mix(formats: list[str]) -> dict[str, str]:
    """Each is FORMAT or NAME=FORMAT. A name that repeats counts where it comes last."""
    mix: dict[str, str] = {}
    for each in formats:
        name, equals, format = each.rpartition("=")
        name = name if equals else OTHER_LAYERS
        mix.pop(name, None)
        mix[name] = format
    return mix


def _check_held(chosen: Options) -> None:
    refusals = [format_refusal(format) for format in chosen.formats]
    if chosen.activations is not None:
        refusals.append(activations_refusal(chosen.activations))
    for refusal in filter(None, refusals):
        raise ValueError(refusal)
