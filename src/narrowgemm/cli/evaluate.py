"""`narrowgemm evaluate`."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.table import Table
from torch import Tensor

import narrowgemm
from narrowgemm.checkpoint.adapters import open_model, tokenizer_folder
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.cli import options
from narrowgemm.cli.checkpoints import Model, Revision, handling_files, with_hub_options
from narrowgemm.cli.report import plain_table, print_parts
from narrowgemm.errors import WrongResultError, require_one_of
from narrowgemm.evaluation import texts
from narrowgemm.evaluation.scores import logits_of, score
from narrowgemm.progress import progress_bar


@with_hub_options
def evaluate(
    model: Model,
    against: Annotated[
        str | None, typer.Option(help="The float model, for the KL divergence and top-1 agreement.")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="A UTF-8 file.", show_default="Python's language reference")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=2,
            help="Read only this many.",
            show_default=f"all of --text, or else {texts.DEFAULT_TOKENS}",
        ),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(
            min=2,
            help="Tokens that the model sees at once.",
            show_default=f"{texts.WINDOW}, or the model's context if that is shorter",
        ),
    ] = None,
    activations: Annotated[
        bool, typer.Option(help="Quantise layers' inputs where the checkpoint declares it.")
    ] = True,
    dtype: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(options.MODEL_DTYPES)}.",
            show_default="float32 on a CPU, and the checkpoint's on a GPU",
        ),
    ] = None,
    revision: Revision = None,
    device: options.Device = None,
    as_json: options.Json = False,
    hub: HubOptions = DEFAULTS,
) -> None:
    """Give a model's perplexity, and its KL divergence and top-1 agreement with the float model."""
    with options.parsing(), handling_files():
        place = options.as_device(device)
        require_one_of("--dtype", dtype, (None, *options.MODEL_DTYPES))
        dtype = dtype or ("float32" if place.type == "cpu" else None)
        if text is None:
            content, tokens = texts.default_text(), tokens or texts.DEFAULT_TOKENS
        else:
            content = texts.read_text(text, tokens)
        opened = [open_model(model, revision, hub)]
        inputs = _input_formats(opened[0][0]) if activations else []
        hub = dataclasses.replace(hub, force_download=False)  # the reader has just done so
        keywords = {"activations": bool(inputs), "revision": revision, **vars(hub)}
        models = [own := _language_model(model, dtype, place, **keywords)]
        if against is not None:
            hub = hub.for_another_model()
            opened.append(open_model(against, None, hub))
            models.append(_language_model(against, own.dtype, place, **vars(hub)))
        size = _window_size(window, models)
        windows = _windows(content, [tokenizer_folder(*each) for each in opened], size, tokens)
        reference = None if against is None else functools.partial(logits_of, models[1])
        try:
            scores = score(own, _with_progress(windows), reference)
        except WrongResultError as error:
            raise options.failure(error, status=1) from None
    report = {
        "model": model,
        "against": against,
        "text": text and str(text),
        "window": size,
        "dtype": str(own.dtype).removeprefix("torch."),
        "activations": inputs,
        **scores._asdict(),
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_parts(_parts(report))


def _input_formats(reader: Reader) -> list[str]:
    weights = reader.packed.values()
    return sorted({str(each.scheme.activations) for each in weights if each.scheme.activations})


def _language_model(
    path: str, dtype: torch.dtype | str | None, device: torch.device, **keywords: Any
) -> Any:
    from narrowgemm.integrations.transformers.language import require_causal

    model = narrowgemm.from_pretrained(path, dtype, device, **keywords)
    require_causal(model)
    return model


def _window_size(wanted: int | None, models: Sequence[Any]) -> int:
    from narrowgemm.integrations.transformers.language import context_length

    size = wanted or texts.WINDOW
    for model in models:
        if (context := context_length(model) or size) < size:
            if wanted is not None:
                raise ValueError(f"--window is {wanted}, and {model.name_or_path} takes {context}")
            size = context
    return size


def _windows(text: str, folders: Sequence[Path], size: int, tokens: int | None) -> list[Tensor]:
    """One model's tokenizer is enough. If both have one, they must agree."""
    from narrowgemm.integrations.transformers.language import load_tokenizer

    cuts, faults = [], []
    for folder in folders:
        try:
            cuts.append(texts.windows_of(text, load_tokenizer(folder), size, tokens))
        except CheckpointError as fault:
            faults.append(fault)
    if not cuts:
        raise faults[0]
    if not torch.equal(torch.cat(cuts[0]), torch.cat(cuts[-1])):
        raise ValueError("the two models' tokenizers give different tokens for the text")
    return cuts[0]


def _with_progress(windows: Sequence[Tensor]) -> Iterator[Tensor]:
    with progress_bar() as progress:
        task = progress.add_task("windows", total=len(windows))
        for window in windows:
            progress.refresh()
            yield window
            progress.advance(task)


def _parts(report: dict[str, Any]) -> Iterator[Table | str]:
    headings = ["model", "perplexity"]
    rows = [[report["model"], f"{report['perplexity']:.2f}"]]
    if report["against"] is not None:
        headings += ["KL", "top-1 agreement"]
        rows[0] += [f"{report['kl']:.4f}", f"{report['top1_agreement']:.1%}"]
        rows.append([report["against"], f"{report['reference_perplexity']:.2f}", "", ""])
    yield from (plain_table(headings, rows, headings[1:]), "")
    source = report["text"] or "Python's language reference"
    yield (
        f"Predicted {report['tokens']:,} tokens of {source}, in windows of {report['window']}, "
        f"in {report['dtype']}."
    )
    if report["activations"]:
        formats = " and ".join(report["activations"])
        yield f"Inputs were quantised to {formats}, as the checkpoint declares."
