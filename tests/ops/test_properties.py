"""Random products on every kernel: small integers exactly, and Gaussian values within the bound.

`make fuzz` runs many more. A failure names its seed, which PROPERTY_SEED and `-k` bring back.
"""

import os
import random

import emulator
import pytest
import torch
from drawing import Config, Sample
from support import (
    GENERAL,
    HOPPER,
    MMA,
    MULTISTAGE,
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
CONFIGS, SAMPLES = map(int, os.environ.get("PROPERTY_CASES", "4x3").split("x"))
IN_EMULATOR = [site_of(each.values[0].kernel, "cpu") for each in (MMA, MULTISTAGE, *HOPPER)]
SITES = {each.id: each for each in (*GENERAL, MMA, MULTISTAGE, *HOPPER, *IN_EMULATOR, *VENDOR)}


def serves(site, config, arguments):
    options = {"out_dtype": None if isinstance(config.out, ng.Format) else config.out}
    target = emulator.TARGET if site.is_emulated else ng.Target.of(site.device)
    try:
        ng.explain(
            **arguments, **options, precision=config.precision, backend=site.kernel, target=target
        )
    except ng.UnsupportedError:
        return False
    return True


def draw_config(site, source):
    """Pairs of kinds are tried first, and cheaply, since some kernels take very few."""
    while True:
        config = Config.draw(source)
        a, b = [meta_operand(side.kind, (256, 256)) for side in (config.a, config.b)]
        if serves(site, config, {"a": a, "b": b}) and serves(
            site, config, Sample(config, source, site.device, 8, 2).arguments(integers)
        ):
            return config


def draw_arguments(site, config, source, make):
    """The least tidy that the kernel takes."""
    largest = 600 if site.device == "cuda" else 140 if site.kernel.startswith("c") else 40
    for tidiness in (0, 1, 1, *[2] * 100):
        arguments = Sample(config, source, site.device, largest, tidiness).arguments(make)
        if serves(site, config, arguments):
            return arguments
    pytest.fail(f"no sample of {config} was served")


def listed(value):
    return value if isinstance(value, list) else [value]


def multiply(site, config, source, arguments):
    """The results and their truths. Plain results are written over NaN, between guard bands."""
    is_dense = config.layout in ("dense", "batched")
    truths = listed((ng.reference.gemm if is_dense else ng.reference.grouped_gemm)(**arguments))
    options, rooms = {"precision": config.precision}, []
    if not isinstance(config.out, ng.Format):
        margin = source.choice([0, 3, 16])
        rooms = [Guarded(truth.shape, config.out, site.device, margin) for truth in truths]
        options["out"] = [room.out for room in rooms] if config.layout == "list" else rooms[0].out
    results = (site.gemm if is_dense else site.grouped_gemm)(**arguments, **options)
    for room in rooms:
        room.assert_intact()
    return results, truths


def assert_exact(config, arguments, result, truth):
    if not isinstance(config.out, ng.Format):
        narrow = config.out.itemsize == 1
        rounded = (
            saturating_cast(truth.float(), config.out) if narrow else truth.float().to(config.out)
        )
        return assert_same(result, rounded)
    epilogue = arguments["epilogue"]
    expected = ng.quantize(
        truth.float(),
        config.out,
        scale_rule=output_rule(config.out),
        global_scale=epilogue.out_global_scale,
        scale_layout=epilogue.out_scale_layout,
    )
    return assert_same(result.dequantize(), expected.dequantize())


@pytest.mark.sanitized
@on(SITES.values())
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + CONFIGS))
def test_random_products(site, seed):
    source = random.Random(f"{site.kernel} {seed}")
    torch.manual_seed(seed)
    config = draw_config(site, source)
    print(config)
    is_bounded = not config.is_gated and not isinstance(config.out, ng.Format)
    for sample in range(SAMPLES):
        is_gaussian = is_bounded and sample % 3 == 2
        arguments = draw_arguments(site, config, source, gaussian if is_gaussian else integers)
        results, truths = multiply(site, config, source, arguments)
        if is_gaussian:
            ng.testing.assert_gemm_close(results, **arguments, precision=config.precision)
        else:
            for result, truth in zip(listed(results), truths, strict=True):
                assert_exact(config, arguments, result, truth)
