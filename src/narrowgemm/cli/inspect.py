"""`narrowgemm inspect`."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.table import Table

from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry, Reader
from narrowgemm.checkpoint.suspicion import suspicions
from narrowgemm.cli import options
from narrowgemm.cli.checkpoints import Model, Revision, byte_size, handling_files, with_hub_options
from narrowgemm.cli.report import plain_table, print_parts, printable
from narrowgemm.integrations.loadable import check_loadable
from narrowgemm.progress import progress_bar


@with_hub_options
def inspect(
    path: Model,
    revision: Revision = None,
    as_json: options.Json = False,
    hub: HubOptions = DEFAULTS,
) -> None:
    """Show each layer's format, bits and suspicious scales. Exits with 1 if it would not load."""
    with handling_files():
        reader, tensors = Reader(path, revision, hub), []
        with progress_bar() as progress:
            task = progress.add_task("", total=len(reader.entries))
            for name, entry in reader.entries.items():
                progress.update(task, description=printable(name), advance=1, refresh=True)
                tensors.append(_describe(name, entry))
        report = {
            "path": str(reader.folder),
            "method": reader.method and reader.method.name,
            "bytes": reader.nbytes,
            "tensors": tensors,
            "cache_scales": [each.name for each in reader.cache_scales],
        }
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            print_parts(_parts(report))
        check_loadable(reader.folder, hub.variant)


def _describe(name: str, entry: Entry) -> dict[str, Any]:
    count = math.prod(entry.shape)
    if isinstance(entry, PackedWeight):
        format, inputs = str(entry.scheme.format), entry.scheme.activations
    else:
        format, inputs = str(entry.dtype).removeprefix("torch."), None
    return {
        "name": name,
        "shape": entry.shape,
        "format": format,
        "quantized": isinstance(entry, PackedWeight),
        "activations": inputs and str(inputs),
        "bytes": entry.nbytes,
        "bits_per_weight": 8 * entry.nbytes / count if count else 0.0,
        "suspicious": suspicions(entry) if isinstance(entry, PackedWeight) else [],
    }


def _parts(report: dict[str, Any]) -> Iterator[Table | str]:
    tensors = report["tensors"]
    rows = [
        [
            each["name"],
            "x".join(map(str, each["shape"])),
            each["format"],
            f"{each['bits_per_weight']:.2f}",
            each["activations"] or "",
            "; ".join(each["suspicious"]),
        ]
        for each in tensors
    ]
    headings = ["tensor", "shape", "format", "bits", "inputs", "suspicious"]
    yield from (plain_table(headings, rows, ["bits"]), "")
    sizes: Counter[str] = Counter()
    for each in tensors:
        sizes[each["format"]] += each["bytes"]
    shares = ", ".join(f"{byte_size(size)} in {format}" for format, size in sizes.most_common())
    yield f"{report['path']}: {report['method'] or 'not quantised'}; {shares}."
    if report["cache_scales"]:
        yield f"{len(report['cache_scales'])} scales for a quantised KV cache are not applied."
    if quantized := sum(each["quantized"] for each in tensors):
        flagged = sum(bool(each["suspicious"]) for each in tensors)
        yield f"{flagged} of {quantized} quantised weights have suspicious scales."
