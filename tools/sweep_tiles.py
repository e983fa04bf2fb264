"""Times every tile that the Hopper cost model ranks, beside its estimate, to refit its constants.

python tools/sweep_tiles.py bf16,nvfp4,16,8192,8192 mxfp8,mxfp4,1024,4096,4096,fast
"""

import functools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

import narrowgemm as ng
from narrowgemm.backends.cuda import Wgmma, wgmma_cost, wgmma_tiles
from narrowgemm.bench import timing
from narrowgemm.bench.checks import check_product
from narrowgemm.diagnostics.specs import DTYPES
from narrowgemm.kernels.cuda.compiler import image_of
from narrowgemm.operands.call import Call, check
from narrowgemm.ops import execution
from narrowgemm.ops.planning import forms_of
from narrowgemm.passes.relative_error import RelativeError


def sweep(cell: str, device: torch.device, target: ng.Target) -> Iterator[str]:
    """`cell` is tokens,weights,M,N,K and perhaps a precision. The model's choice gets a star."""
    tokens, weights, m, n, k, precision, *_ = *cell.split(","), "high"
    x, w = [torch.randn(int(rows), int(k), device=device) for rows in (m, n)]
    a = x.to(DTYPES[tokens]) if tokens in DTYPES else ng.quantize(x, tokens)
    copies = timing.rotation([ng.quantize(w, weights)])
    call = Call(a, copies[0], precision=precision)
    problem = forms_of(call, check(call)).plain
    work = wgmma_cost.Workload.of(problem, target, rounds_tokens=precision == "fp8")
    chosen = wgmma_tiles.fastest(work)
    tiles = [
        wgmma_tiles.refined(work, each)
        for tile in wgmma_tiles.candidates(work)
        for each in wgmma_tiles.with_and_without_help(work, tile)
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(image_of, [tile.variant([problem], target.arch, False) for tile in tiles]))

    multiply = functools.partial(ng.gemm, a, precision=precision, backend=Wgmma.name)
    times = []
    for tile in tiles:
        with mock.patch.object(Wgmma, "tile", return_value=tile):
            execution._plans.clear()
            check_product(RelativeError(), multiply(copies[0]), a, copies[0], str(tile), precision)
            calls = [functools.partial(multiply, each) for each in copies]
            times += timing.median_microseconds([calls], device, 0)
    for time, tile in sorted(zip(times, tiles, strict=True), key=lambda pair: pair[0]):
        estimate = wgmma_cost.nanoseconds(work, tile) / 1000
        star = "*" if (tile, tile.help) == (chosen, chosen.help) else " "
        yield f"{cell} {time:8.1f} us, estimated {estimate:8.1f} {star} {tile}"


if __name__ == "__main__":
    for cell in sys.argv[1:]:
        print(*sweep(cell, torch.device("cuda"), ng.Target.of("cuda")), sep="\n", flush=True)
