"""`narrowgemm quantize`."""

import importlib.util
import json
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from narrowgemm.checkpoint.contents import Contents, Loader, Outcome
from narrowgemm.checkpoint.conversion import Conversion, Options
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.kv_cache import converted_cache
from narrowgemm.checkpoint.loaders import as_loader, judge
from narrowgemm.checkpoint.model_view import ModelView
from narrowgemm.checkpoint.parts import HELD_FORMATS, activations_refusal, format_refusal
from narrowgemm.checkpoint.planning import Role, plan
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.checkpoint.side_files import copy_side_files
from narrowgemm.checkpoint.staging import is_occupied, resolve_output
from narrowgemm.checkpoint.writer import SHARD_BYTES, Writer, writing
from narrowgemm.cli import options
from narrowgemm.cli.checkpoints import Model, Revision, byte_size, handling_files
from narrowgemm.cli.report import plain_table, print_parts, printable
from narrowgemm.formats.format import NAMED_FORMATS, Format, as_format
from narrowgemm.formats.rules import as_rule
from narrowgemm.integrations.loadable import check_loadable
from narrowgemm.nn.names import gathered
from narrowgemm.nn.recipes.history import is_history
from narrowgemm.progress import progress_bar

_WORST = 5
_INPUT_FORMATS = [name for name, each in NAMED_FORMATS.items() if not activations_refusal(each)]


def quantize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    format: Annotated[
        str,
        typer.Option("--format", "-f", help=f"Of the weights. One of {', '.join(HELD_FORMATS)}."),
    ] = "nvfp4",
    scale_rule: Annotated[
        str | None, typer.Option(help="Such as mse, or four_over_six for nvfp4.")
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
    share_scales: Annotated[
        bool,
        typer.Option(
            help="Give one nvfp4 global scale to layers that servers fuse, such as q, k and v. "
            "Without it, vLLM and SGLang refuse the output."
        ),
    ] = True,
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
) -> None:
    """Quantise a model into the compressed-tensors layout, one tensor at a time."""
    with options.parsing():
        weights, inputs = _formats(format, activations)
        as_rule(scale_rule, weights)
        wanted = as_loader(loader, "--for")
        if not 1e-9 <= shard_gb <= 1e6:
            raise ValueError(f"--shard-gb is {shard_gb}; expected a size from 1e-9 to 1e6")
        chosen = Options(weights, scale_rule, inputs, share_scales, options.as_device(device))
    with handling_files():
        output = resolve_output(output)
        if is_occupied(output) and not overwrite:
            raise FileExistsError(f"{output} is not empty; choose another, or pass --overwrite")
        reader = Reader(model, revision)
        tensors = _float_tensors(reader)
        view, known, note = _ask_transformers(reader, tensors)
    with options.parsing():
        layers = view.float_layers(Contents(reader.config.entries))
        roles = plan(tensors, known, weights, skip or [], layers)
    left = {name: role.left_because for name, role in roles.items() if role.left_because}
    with handling_files():
        if len(left) == len(roles):
            reasons = "".join(f"\n{label}: {reason}" for label, reason, _ in gathered(left))
            raise CheckpointError(f"{reader.folder} has nothing to quantise{reasons}")
        conversion = Conversion(reader, tensors, roles, view, chosen)
        judge(conversion.contents, view, wanted, None)  # so that a refusal comes before the work
        config, shard_bytes = reader.config.entries, round(shard_gb * 1e9)
        with writing(output, config, overwrite, shard_bytes, reader.folder) as writer:
            files = copy_side_files(reader.folder, writer.stage, reader.hub_name)
            _write_tensors(reader, conversion, writer)
            verdicts = writer.finish(view, wanted, () if share_scales else None)
            check_loadable(writer.stage)
            reader.check_unchanged()
    report = {
        "output": str(output),
        "format": str(weights),
        "source_bytes": reader.nbytes,
        "output_bytes": writer.shards.nbytes,
        "quantized": [
            {"name": name, "shape": tensor.shape, "error": conversion.errors[name]}
            for name, tensor in tensors.items()
            if name in conversion.errors
        ],
        "left": left,
        "dropped": [name for name in reader.entries if is_history(name)],
        "files_copied": files.copied,
        "files_left": files.left,
        "note": note,
        "opens_in": [each for each in Loader if verdicts[each].outcome == Outcome.opens],
        "refused_by": {
            each: verdict.reason for each, verdict in verdicts.items() if verdict.reason
        },
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_parts(_parts(report))


def _formats(name: str, activations: str | None) -> tuple[Format, Format | None]:
    weights = as_format(name, "--format")
    inputs = None if activations is None else as_format(activations, "--activations")
    if refusal := format_refusal(weights) or (inputs and activations_refusal(inputs)):
        raise ValueError(refusal)
    return weights, inputs


def _float_tensors(reader: Reader) -> dict[str, Stored]:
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


def _ask_transformers(
    reader: Reader, tensors: Mapping[str, Stored]
) -> tuple[ModelView, Mapping[str, Role], str | None]:
    """What transformers knows of the model and of each tensor, or else a note that it does not."""
    why = "transformers is not installed"
    if importlib.util.find_spec("transformers") is not None:
        from narrowgemm.integrations.transformers.configs import is_known
        from narrowgemm.integrations.transformers.placement import place_entries
        from narrowgemm.integrations.transformers.skeleton_view import SkeletonView

        why = "transformers lacks this architecture"
        if is_known(reader.config):
            view = SkeletonView.of(reader)
            place_entries(reader, view.skeleton)  # which raises unless the tensors fit the model
            roles = {name: view.skeleton.role(tensor) for name, tensor in tensors.items()}
            return view, {name: role for name, role in roles.items() if role}, None
    return ModelView(), {}, f"Layers were told apart by their names alone, since {why}."


def _write_tensors(reader: Reader, conversion: Conversion, writer: Writer) -> None:
    with progress_bar() as progress:
        task = progress.add_task("", total=len(conversion.names))
        for name in conversion.names:
            progress.update(task, description=printable(name), refresh=True)
            conversion.write(name, writer)
            progress.advance(task)
    if method := reader.method:
        scales = {each.name: each.read() for each in reader.cache_scales}
        writer.add_cache(
            converted_cache(method.name, method.cache_scheme, scales, conversion.names)
        )
    writer.close_shards()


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
    for loader, reason in report["refused_by"].items():
        yield f"Does not open in {loader.label}: {reason}."
    has_server = not {Loader.vllm, Loader.sglang}.isdisjoint(report["opens_in"])
    labels = ", ".join(loader.label for loader in report["opens_in"])
    yield f"Opens in: {labels}." + " A server must also have the architecture." * has_server
