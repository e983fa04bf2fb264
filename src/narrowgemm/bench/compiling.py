"""Compiles a suite's kernels, and its peers', side by side before anything is timed."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from narrowgemm.bench.setup import Setup
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.warming import Rehearsal, rehearse


def compile_ahead(
    setup: Setup,
    rehearsals: Sequence[Rehearsal],
    products: Sequence[tuple[ScaledTensor, Sequence[int]]],
) -> None:
    """`products` has the weights that the peers will get, each with its numbers of rows."""
    with ThreadPoolExecutor() as pool:
        for peer in setup.peers:
            for weights, rows in products:
                # A peer's failure is left for the cell that meets it again, which reports it.
                with contextlib.suppress(Exception):
                    if weights.format in peer.formats and peer.takes(*weights.shape[-2:]):
                        for build in peer.builds(weights, rows):
                            pool.submit(build)
        rehearse(rehearsals, shows_progress=False)
