"""Compiles multistage.cu's menus for other cards, and names each tile that spills registers.

    python tools/find_spills.py                 # about 1,100 builds for each architecture
    python tools/find_spills.py sm_80 sm_120

It needs no GPU. `_SPILLING`, in backends/cuda/multistage_tiles.py, takes such tiles off the menus.
"""

import argparse
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm.backends.cuda import multistage_tiles
from narrowgemm.backends.cuda.mma_cost import MmaWorkload
from narrowgemm.hardware.target import architecture_of
from narrowgemm.kernels.cuda import compiler
from narrowgemm.kernels.cuda.main_loops import rounding_main_loop
from narrowgemm.operands.call import Call, check
from narrowgemm.ops.planning import forms_of

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "sm_121"]
# Tokens, weights and precision, for each main loop and each way that scales take.
_BY_BF16 = ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "fp8_128x128")
_OPERANDS = [
    *((torch.bfloat16, weights, "high") for weights in _BY_BF16),
    (torch.float16, "mxfp4", "high"),
    ("fp8_1x128", "fp8_128x128", "high"),
    ("mxfp8", "mxfp8", "fast"),
    (torch.bfloat16, "nvfp4", "fp8"),
]


def meta(kind: Any, *shape: int) -> Any:
    if isinstance(kind, torch.dtype):
        return torch.empty(shape, dtype=kind, device="meta")
    return ng.quantize(torch.empty(shape, device="meta"), kind)


def calls() -> Iterator[tuple[str, Call]]:
    """The products of a dense layer and of a layer of experts."""
    groups, gate = ng.Groups.from_sizes(meta(torch.int32, 8)), ng.Epilogue(activation=ng.Gated())
    for first, second, precision in _OPERANDS:
        a, dense, stack = (
            meta(first, 100, 4096),
            meta(second, 4096, 4096),
            meta(second, 8, 4096, 4096),
        )
        uses = {
            "dense": Call(a, dense),
            "gated": Call(a, dense, epilogue=gate),
            "grouped": Call(a, stack, groups),
            "gathered": Call(a, stack, groups, epilogue=gate, gather=meta(torch.int32, 100)),
        }
        for use, call in uses.items():
            yield f"{first} x {second}, {precision}, {use}", call._replace(precision=precision)


def builds(target: ng.Target) -> Iterator[tuple[str, compiler.Variant]]:
    for name, call in calls():
        problem = forms_of(call, check(call)).asked
        rounding = rounding_main_loop(problem) if architecture_of(target).has_fp8_mma_sync else None
        loop = rounding or multistage_tiles.usual_loop(problem, target)
        for tile in multistage_tiles.menu(MmaWorkload.of(problem, target, loop)):
            yield f"{name}: {tile}", tile.variant([problem], target.arch, is_list=False)


def spilled_bytes(variant: compiler.Variant) -> int:
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", compiler.build(variant).log)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    has_spilled = False
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for arch in parser.parse_args().architectures:
            names, variants = zip(*builds(ng.Target(arch)), strict=True)
            for name, spilled in zip(names, pool.map(spilled_bytes, variants), strict=True):
                if spilled:
                    has_spilled = True
                    print(f"{arch} spills {spilled} bytes: {name}", flush=True)
    raise SystemExit(has_spilled)


if __name__ == "__main__":
    main()
