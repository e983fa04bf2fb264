"""`narrowgemm quantize`."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from narrowgemm.checkpoint import writer as layout
from narrowgemm.checkpoint.conversion import Conversion, copy_side_files
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.planning import Role, plan
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.checkpoint.staging import is_occupied
from narrowgemm.cli import options
from narrowgemm.cli.checkpoints import (
    Model,
    Revision,
    byte_size,
    handling_files,
)
from narrowgemm.cli.report import plain_table, print_parts, printable, progress_bar
from narrowgemm.formats.format import NVFP4, Format, as_format
from narrowgemm.formats.rules import as_rule
from narrowgemm.nn.names import gathered
from narrowgemm.nn.recipes.history import is_history

_WORST = 5


def quantize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    format: Annotated[str, typer.Option("--format", "-f", help="Of the weights.")] = "nvfp4",
    scale_rule: Annotated[
        str | None, typer.Option(help="Such as mse, or four_over_six for nvfp4.")
    ] = None,
    activations: Annotated[
        str | None, typer.Option(help="Declare that inputs are quantised to this format.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Leave these layers, as in down_proj or 'layers.0'; may repeat."),
    ] = None,
    share_scales: Annotated[
        bool,
        typer.Option(
            "--share-scales", help="One global scale for q, k and v, and for gate and up."
        ),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint in the output folder.")
    ] = False,
    shard_gb: Annotated[
        float, typer.Option(help="The most that one file holds.")
    ] = layout.SHARD_BYTES / 1e9,
    revision: Revision = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Quantise a model into the compressed-tensors layout, one tensor at a time."""
    with options.parsing():
        weights, inputs = _formats(format, activations, share_scales)
        as_rule(scale_rule, weights)
        if not 1e-9 <= shard_gb < math.inf:
            raise ValueError(f"--shard-gb is {shard_gb}; expected a size above zero")
        place, output, shard_bytes = options.as_device(device), output.expanduser(), shard_gb * 1e9
    with handling_files():
        if is_occupied(output) and not overwrite:
            raise FileExistsError(f"{output} is not empty; choose another, or pass --overwrite")
        reader = Reader(model, revision)
        tensors = _float_tensors(reader, output)
        known, unpacked, note = _known_roles(reader, tensors)
    with options.parsing():
        roles = plan(tensors, known, weights, skip or [])
    left = {name: role.left_because for name, role in roles.items() if role.left_because}
    conversion = Conversion(tensors, roles, weights, scale_rule, inputs, share_scales, place)
    with handling_files():
        if len(left) == len(roles):
            reasons = "".join(f"\n{label}: {reason}" for label, reason, _ in gathered(left))
            raise CheckpointError(f"{reader.folder} has nothing to quantise{reasons}")
        with (
            layout.writing(output, reader.config.entries, overwrite, round(shard_bytes)) as writer,
            progress_bar() as progress,
        ):
            files = copy_side_files(reader.folder, writer)
            task, converted = progress.add_task("", total=len(tensors)), []
            for name in tensors:
                progress.update(task, description=printable(name), refresh=True)
                converted.append(conversion.write(name, writer))
                progress.advance(task)
            writer.unquantized |= unpacked | {roles[name].module for name in left}
    report = {
        "output": str(output),
        "format": str(weights),
        "source_bytes": reader.nbytes,
        "output_bytes": writer.shards.nbytes,
        "quantized": [each._asdict() for each in converted if each],
        "left": left,
        "dropped": [name for name in reader.entries if is_history(name)],
        "files_copied": [name for name, reason in files.items() if reason is None],
        "files_left": {name: reason for name, reason in files.items() if reason},
        "note": note,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_parts(_parts(report))


def _formats(name: str, activations: str | None, shared: bool) -> tuple[Format, Format | None]:
    weights = as_format(name, "--format")
    inputs = None if activations is None else as_format(activations, "--activations")
    if refusal := layout.format_refusal(weights) or (inputs and layout.activations_refusal(inputs)):
        raise ValueError(refusal)
    if shared and weights != NVFP4:
        raise ValueError(f"--share-scales is for nvfp4's global scales; --format is {weights}")
    return weights, inputs


def _float_tensors(reader: Reader, output: Path) -> dict[str, Stored]:
    if output.exists() and output.samefile(reader.folder):
        raise CheckpointError(f"--output is {output}, the model's own folder; expected another")
    for weight in reader.packed.values():
        raise CheckpointError(
            f"{weight} is already quantised, to {weight.scheme.format}; expected a float model, "
            "since rounding twice adds both errors"
        )
    return {
        name: entry
        for name, entry in reader.entries.items()
        if isinstance(entry, Stored) and not is_history(name)
    }


def _known_roles(
    reader: Reader, tensors: Mapping[str, Stored]
) -> tuple[Mapping[str, Role], set[str], str | None]:
    """What transformers knows of the tensors, the layers that it says to leave, or else why not."""
    try:
        from narrowgemm.integrations.transformers.skeleton import Skeleton

        skeleton = Skeleton.of(reader)
    except (ImportError, CheckpointError) as error:
        return {}, set(), f"Layers were told apart by their names alone: {error}"
    roles = {name: role for name, each in tensors.items() if (role := skeleton.role(each))}
    return roles, skeleton.left.keys() & skeleton.layers.keys(), None


def _parts(report: dict[str, Any]) -> Iterator[Table | str]:
    quantized, before, after = report["quantized"], report["source_bytes"], report["output_bytes"]
    if report["note"]:
        yield from (report["note"], "")
    if report["left"]:
        left = [(label, reason) for label, reason, _ in gathered(report["left"])]
        yield from (plain_table(["left as it was", "why"], left), "")
    worst = sorted(quantized, key=lambda each: -each["error"])[:_WORST]
    rows = [
        [each["name"], "x".join(map(str, each["shape"])), f"{each['error']:.2%}"] for each in worst
    ]
    yield from (plain_table(["worst layers", "shape", "error"], rows, ["error"]), "")
    median = statistics.median(each["error"] for each in quantized)
    yield f"Quantised {len(quantized)} weights to {report['format']}; median error {median:.2%}."
    if report["dropped"]:
        yield f"Dropped {len(report['dropped'])} amax histories, which only training reads."
    if report["files_copied"]:
        yield f"Copied {', '.join(report['files_copied'])}."
    yield from (f"Did not copy {name}: {reason}." for name, reason in report["files_left"].items())
    yield f"Wrote {report['output']}: {byte_size(after)}, from {byte_size(before)}."
