"""From what the command was asked to the jobs that measure it."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from narrowgemm.bench import dense, grouped, host, layers, quantizing
from narrowgemm.bench.grouped import Routing
from narrowgemm.bench.setup import Job, Setup, Shape
from narrowgemm.bench.weights import model_jobs


class Suite(StrEnum):
    dense = "dense"
    models = "models"
    grouped = "grouped"
    quantize = "quantize"
    host = "host"

    @property
    def times_products(self) -> bool:
        return self not in (Suite.quantize, Suite.host)

    @property
    def default_formats(self) -> Sequence[str]:
        return quantizing.BLOCK_FORMATS if self is Suite.quantize else ("nvfp4", "mxfp4")


class Selection(NamedTuple):
    """What is empty is left to the suite."""

    suite: Suite
    quick: bool
    weights: Path | None
    match: str
    tokens: Sequence[int]
    shapes: Sequence[Shape]
    routings: Sequence[Routing]


def jobs(setup: Setup, selection: Selection) -> tuple[list[Job], int]:
    """Also returns how many tensors of a weights file were left out."""
    _check(setup, selection)
    suite, quick, weights, match, tokens, shapes, routings = selection
    if weights is not None:
        return model_jobs(setup, weights, match, tokens or ([1] if quick else [1, 16]))
    if suite is Suite.grouped:
        products = grouped.jobs(setup, quick, tokens, routings or list(Routing))
        return products + ([] if routings else layers.jobs(setup, quick, tokens)), 0
    if suite is Suite.models:
        return dense.model_shape_jobs(setup, quick, tokens), 0
    if suite is Suite.quantize:
        return quantizing.jobs(setup, shapes), 0
    if suite is Suite.host:
        return host.jobs(setup, quick, shapes, tokens), 0
    return dense.grid_jobs(setup, quick, shapes, tokens), 0


def _check(setup: Setup, selection: Selection) -> None:
    suite, _, weights, match, tokens, shapes, routings = selection
    if weights and shapes:
        raise ValueError("--weights and --shape each set the shapes; give one")
    if (weights and suite is not Suite.dense) or (shapes and suite in ("grouped", "models")):
        other = "--weights" if weights else "--shape"
        raise ValueError(f"--suite {suite} and {other} each set the shapes; give one")
    if match != "*" and weights is None:
        raise ValueError("--match picks among the matrices of --weights; give that too")
    if routings and suite is not Suite.grouped:
        raise ValueError("--routing picks among the products of --suite grouped; give that too")
    if suite is Suite.quantize and (
        tokens or setup.activations or setup.backend or setup.precision != "high"
    ):
        raise ValueError(
            "--suite quantize runs no product, so it takes no "
            "--tokens, --activations, --backend or --precision"
        )
