"""The short table of speeds with which `narrowgemm check` ends."""

from collections.abc import Sequence
from typing import Any

import torch

from narrowgemm.bench import serving
from narrowgemm.bench.rows import ProductRow
from narrowgemm.bench.serving_set import DrawnLayer, Projection
from narrowgemm.bench.setup import Setup
from narrowgemm.formats.format import NAMED_FORMATS, Format
from narrowgemm.hardware.target import Target, architecture_of

_FORMATS = [NAMED_FORMATS[name] for name in ("nvfp4", "mxfp4", "fp8_128x128")]
_LAYERS = {
    "cuda": DrawnLayer(Projection("", 6144, 4096), (1, 24, 200, 1000)),
    "cpu": DrawnLayer(Projection("", 2048, 2048), (1, 24)),
}


def measure(device: torch.device, formats: Sequence[Format]) -> list[dict[str, Any]]:
    """As `narrowgemm bench --suite sweep` does, with the fewest rounds."""
    gpu_dtype = (
        torch.bfloat16 if architecture_of(Target.of(device)).multiplies_16_bits else torch.half
    )
    setup = Setup(
        device=device,
        dtype=gpu_dtype if device.type == "cuda" else torch.float32,
        formats=formats or _FORMATS,
        activations=None,
        backend=None,
        seconds=0,
        settle_seconds=0.05,
    )
    jobs = serving.jobs(setup, [_LAYERS[device.type]], backward=False)
    names = "format", "activations", "m", "n", "k", "kernel", "microseconds", "speedup"
    return [
        {name: getattr(row, name) for name in names}
        for job in jobs
        for row in job.run()
        if isinstance(row, ProductRow)
    ]


def table(rows: Sequence[dict[str, Any]]) -> list[str]:
    first = rows[0]
    lines = [
        f"A layer of {first['n']} x {first['k']}, beside torch's in {first['activations']}:",
        f"{'weights':<12} {'tokens':>6} {'microseconds':>13} {'speedup':>8}  kernel",
    ]
    return lines + [
        "{format:<12} {m:>6} {microseconds:>13.1f} {speedup:>7.2f}x  {kernel}".format(**row)
        for row in rows
    ]
