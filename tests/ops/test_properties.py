"""Random products on every kernel: small integers exactly, and Gaussian values within the bound.

`make fuzz` runs many more. A failure names its seed, which PROPERTY_SEED and `-k` bring back.
"""

import os
import random

import emulator
import pytest
import torch
from drawing import Plot, Scene
from support import (
    GENERAL,
    HOPPER,
    MMA,
    VENDOR,
    Guarded,
    assert_same,
    gaussian,
    integers,
    on,
)
from support import site as site_of

import narrowgemm as ng
from narrowgemm.diagnostics.specs import meta_operand
from narrowgemm.formats.codec import saturating_cast
from narrowgemm.formats.rules import output_rule

FIRST_SEED = int(os.environ.get("PROPERTY_SEED", 0))
PLOTS, SCENES = map(int, os.environ.get("PROPERTY_CASES", "4x3").split("x"))
IN_EMULATOR = [site_of(each.values[0].kernel, "cpu") for each in (MMA, *HOPPER)]
SITES = {each.id: each for each in (*GENERAL, MMA, *HOPPER, *IN_EMULATOR, *VENDOR)}


def serves(site, plot, arguments):
    options = {"out_dtype": None if isinstance(plot.out, ng.Format) else plot.out}
    target = emulator.TARGET if site.is_emulated else ng.Target.of(site.device)
    try:
        ng.explain(
            **arguments, **options, precision=plot.precision, backend=site.kernel, target=target
        )
    except ng.UnsupportedError:
        return False
    return True


def draw_plot(site, source):
    """Pairs of kinds are tried first, and cheaply, since some kernels take very few."""
    while True:
        plot = Plot.draw(source)
        a, b = [meta_operand(side.kind, (256, 256)) for side in (plot.a, plot.b)]
        if serves(site, plot, {"a": a, "b": b}) and serves(
            site, plot, Scene(plot, source, site.device, 8, 2).arguments(integers)
        ):
            return plot


def draw_arguments(site, plot, source, make):
    """The least tidy that the kernel takes."""
    largest = 600 if site.device == "cuda" else 140 if site.kernel.startswith("c") else 40
    for tidiness in (0, 1, 1, *[2] * 100):
        arguments = Scene(plot, source, site.device, largest, tidiness).arguments(make)
        if serves(site, plot, arguments):
            return arguments
    pytest.fail(f"no scene of {plot} was served")


def listed(value):
    return value if isinstance(value, list) else [value]


def multiply(site, plot, source, arguments):
    """The results and their truths. Plain results are written over NaN, between guard bands."""
    is_dense = plot.layout in ("dense", "batched")
    truths = listed((ng.reference.gemm if is_dense else ng.reference.grouped_gemm)(**arguments))
    options, rooms = {"precision": plot.precision}, []
    if not isinstance(plot.out, ng.Format):
        margin = source.choice([0, 3, 16])
        rooms = [Guarded(truth.shape, plot.out, site.device, margin) for truth in truths]
        options["out"] = [room.out for room in rooms] if plot.layout == "list" else rooms[0].out
    results = (site.gemm if is_dense else site.grouped_gemm)(**arguments, **options)
    for room in rooms:
        room.assert_intact()
    return results, truths


def assert_exact(plot, arguments, result, truth):
    if not isinstance(plot.out, ng.Format):
        narrow = plot.out.itemsize == 1
        rounded = saturating_cast(truth.float(), plot.out) if narrow else truth.float().to(plot.out)
        return assert_same(result, rounded)
    epilogue = arguments["epilogue"]
    expected = ng.quantize(
        truth.float(),
        plot.out,
        scale_rule=output_rule(plot.out),
        global_scale=epilogue.out_global_scale,
        scale_layout=epilogue.out_scale_layout,
    )
    return assert_same(result.dequantize(), expected.dequantize())


@pytest.mark.sanitized
@on(SITES.values())
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + PLOTS))
def test_random_products(site, seed):
    source = random.Random(f"{site.kernel} {seed}")
    torch.manual_seed(seed)
    plot = draw_plot(site, source)
    print(plot)
    is_bounded = not plot.is_gated and not isinstance(plot.out, ng.Format)
    for scene in range(SCENES):
        is_gaussian = is_bounded and scene % 3 == 2
        arguments = draw_arguments(site, plot, source, gaussian if is_gaussian else integers)
        results, truths = multiply(site, plot, source, arguments)
        if is_gaussian:
            ng.testing.assert_gemm_close(results, **arguments, precision=plot.precision)
        else:
            for result, truth in zip(listed(results), truths, strict=True):
                assert_exact(plot, arguments, result, truth)
