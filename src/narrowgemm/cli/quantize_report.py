"""What `narrowgemm quantize` prints, from the report that `--json` gives."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.table import Table

from narrowgemm.checkpoint.contents import Loader
from narrowgemm.cli.checkpoints import byte_size
from narrowgemm.cli.report import plain_table
from narrowgemm.nn.names import gathered

_WORST = 5


def report_parts(report: dict[str, Any]) -> Iterator[Table | str]:
    quantized, before, after = report["quantized"], report["source_bytes"], report["output_bytes"]
    if report["note"]:
        yield from (report["note"], "")
    if report["left"]:
        left = [(label, reason) for label, reason, _ in gathered(report["left"])]
        yield from (plain_table(["left as it was", "why"], left), "")
    calibration = report["calibration"]
    yield from _ranking(quantized, calibration) if calibration else _errors(quantized)
    (format, count), *others = Counter(each["format"] for each in quantized).most_common()
    rest = "".join(f", {count} to {format}" for format, count in others)
    if report["merged"]:
        yield f"Merged the adapter into {len(report['merged'])} tensors."
    if calibration:
        yield f"Quantised {count} weights to {format}{rest}: {calibration['bits']:.2f} bits each."
        resumed = ", resuming an earlier run" * calibration["resumed"]
        tokens, seed = calibration["tokens"], calibration["seed"]
        yield f"Calibrated on {tokens:,} tokens with seed {seed}{resumed}."
    else:
        median = statistics.median(each["error"] for each in quantized)
        yield f"Quantised {count} weights to {format}{rest}; median error {median:.2%}."
    if report["dropped"]:
        yield f"Dropped {len(report['dropped'])} amax histories, which only training reads."
    if report["files_copied"]:
        yield f"Copied {', '.join(report['files_copied'])}."
    yield from (f"Did not copy {name}: {reason}." for name, reason in report["files_left"].items())
    yield f"Wrote {report['output']}: {byte_size(after)}, from {byte_size(before)}."
    for loader, reason in report["refused_by"].items():
        yield f"Does not open in {loader.label}: {reason}."
    if refusal := report["vllm_plugin_refusal"]:
        yield f"Does not open in vLLM with --quantization narrowgemm: {refusal}."
    elif Loader.vllm not in report["opens_in"]:
        yield "vLLM opens it with --quantization narrowgemm, if it has the architecture."
    has_server = not {Loader.vllm, Loader.sglang}.isdisjoint(report["opens_in"])
    labels = ", ".join(loader.label for loader in report["opens_in"])
    yield f"Opens in: {labels}." + " A server must also have the architecture." * has_server


def _errors(quantized: list[dict[str, Any]]) -> Iterator[Table | str]:
    worst = sorted(quantized, key=lambda each: -each["error"])[:_WORST]
    rows = [
        [each["name"], "x".join(map(str, each["shape"])), f"{each['error']:.2%}"] for each in worst
    ]
    yield from (plain_table(["worst layers", "shape", "error"], rows, ["error"]), "")


def _ranking(quantized: list[dict[str, Any]], calibration: dict[str, Any]) -> Iterator[Table | str]:
    """Layers by their effect on the model's output, and those that were not calibrated."""
    if uncalibrated := calibration["uncalibrated"]:
        reasons = [(label, reason) for label, reason, _ in gathered(uncalibrated)]
        yield from (plain_table(["rounded to nearest", "why"], reasons), "")
    formats, kl = {each["layer"]: each["format"] for each in quantized}, calibration["kl"]
    if total := sum(kl.values()):
        rows = [
            [name, formats[name], f"{kl[name]:.2g}", f"{kl[name] / total:.1%}"]
            for name in list(kl)[:_WORST]
        ]
        numbers = ["estimated KL", "share"]
        yield from (plain_table(["worst layers", "format", *numbers], rows, numbers), "")
