"""A finite value dequantises to one that is finite in the dtype it came from."""

import pytest
import torch
from support import (
    BF16,
    FP16,
    FP32,
    GENERAL,
    INTERPRETED,
    MMA,
    MULTISTAGE,
    NAMES,
    UNNAMED,
    WGMMA,
    assert_same,
    assert_same_bytes,
    on,
)

import narrowgemm as ng
from narrowgemm.formats.elements import ELEMENTS
from narrowgemm.formats.format import as_format
from narrowgemm.formats.rules import as_rule, rules_for
from narrowgemm.passes.quantize import quantize as quantize_pass
from narrowgemm.passes.transposing import quantize_transposed

each_format = pytest.mark.parametrize("format", NAMES + UNNAMED, ids=str)
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
KERNEL_DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * INTERPRETED]


def near_the_top(dtype, rows=48, columns=64):
    """Row 0 reaches the dtype's largest value, and the others end all over its last binade."""
    tops = torch.linspace(1, 0.45, rows, dtype=torch.float64)[:, None] * torch.finfo(dtype).max
    x = (torch.rand(rows, columns, dtype=torch.float64) * 2 - 1) * tops
    x[:, 3::32], x[:, 20::32] = tops, -tops
    return x.to(dtype)


def assert_finite(operand, dtype):
    assert operand.dequantize(dtype).isfinite().all()
    assert ng.reference.dequantize(operand).to(dtype).isfinite().all()


@pytest.mark.parametrize(
    ("value", "dtype", "format", "expected"),
    [
        (torch.finfo(BF16).min, BF16, "mxfp8", -1.875 * 2.0**127),
        (torch.finfo(FP32).max, FP32, "mxfp8_e5m2", 1.75 * 2.0**127),
        (60000, FP16, "mxfp4", 1.5 * 2.0**15),
        (65504, FP16, "mxfp6_e2m3", 1.875 * 2.0**15),
        (65504, FP16, "nvfp4", 65504),
        (65504, FP16, "fp8_row", 65504),
        # Nothing overflows in these.
        (60000, FP16, "mxfp8", 1.875 * 2.0**15),
        (60000, FP32, "mxfp4", 2.0**16),
    ],
)
def test_a_value_becomes_the_nearest_that_is_finite(value, dtype, format, expected):
    x = torch.full((1, 32), value, dtype=dtype)
    assert ng.quantize(x, format).dequantize(dtype).unique().tolist() == [expected]


@each_dtype
@each_format
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_every_rule_stays_finite(format, dtype, rounding):
    x = near_the_top(dtype)
    for rule in rules_for(as_format(format)):
        assert_finite(ng.quantize(x, format, scale_rule=rule, rounding=rounding), dtype)


@each_dtype
@each_format
def test_the_default_rule_stays_close(format, dtype):
    x = near_the_top(dtype)
    miss = (ng.quantize(x, format).dequantize(torch.float64) - x.double()).abs().max()
    last_place = 2.0 ** -(ELEMENTS[as_format(format).element].mantissa_bits + 1)
    assert miss <= 1.001 * last_place * torch.finfo(dtype).max


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_row", "fp8_1x128"])
def test_the_last_values_of_fp32_come_back_under_an_amax_scale(format):
    bits = torch.finfo(FP32).max * torch.ones(200, 1, 16)
    x = (bits.view(torch.int32) - torch.arange(200, dtype=torch.int32)[:, None, None]).view(FP32)
    torch.testing.assert_close(ng.quantize(x, format).dequantize(), x, rtol=3e-6, atol=0)


@each_dtype
@each_format
def test_any_global_scale_stays_finite(format, dtype):
    """Under a small one, the amax over it is beyond fp32. Those values saturate."""
    x = near_the_top(dtype)
    largest = torch.finfo(dtype).max
    for scale in (1e-3, 0.37, 1.0, 29.0, 3e6, largest / 2000, largest / 7):
        for rule in rules_for(as_format(format)):
            assert_finite(ng.quantize(x, format, global_scale=scale, scale_rule=rule), dtype)


@each_format
def test_only_what_would_overflow_is_changed(format):
    """The same values as fp32 have room to round up."""
    x = near_the_top(FP16)
    free, held = [ng.quantize(each, format).dequantize() for each in (x.float(), x)]
    fits = free.half().isfinite()
    assert_same(held[fits], free[fits])


@pytest.mark.parametrize("device", KERNEL_DEVICES)
@pytest.mark.parametrize(
    ("format", "dtype", "rule", "options"),
    [
        *[
            (format, (FP32, FP16, BF16)[i % 3], None, {})
            for i, format in enumerate(NAMES + UNNAMED)
        ],
        ("mxfp8", BF16, None, {}),
        ("mxfp8", FP16, None, {"seed": [1, 2]}),
        ("mxfp4", FP32, "ceil", {"global_scale": 0.37}),
        ("mxfp4", FP16, "mse", {"global_scale": -3.3}),
        ("mxfp6_e2m3", FP16, None, {"global_scale": torch.inf}),
        ("nvfp4", FP16, None, {"global_scale": 29.0}),
        ("nvfp4", FP16, None, {"global_scale": 3e6}),
        ("nvfp4", BF16, None, {"global_scale": 1e-3}),
        ("nvfp4", FP16, "four_over_six", {"seed": [1, 2]}),
        ("fp8_1x128", FP32, None, {"global_scale": 29.0}),
        ("fp8_1x128", FP32, "mse", {}),
    ],
    ids=str,
)
def test_the_kernel_writes_the_same_bytes(format, dtype, rule, options, device):
    format, x = as_format(format), near_the_top(dtype)

    def run(device, fused):
        tensors = {name: torch.tensor(value, device=device) for name, value in options.items()}
        return quantize_pass(x.to(device), format, as_rule(rule, format), **tensors, fused=fused)

    assert_same_bytes(run(device, True), run("cpu", False))


@pytest.mark.parametrize("device", KERNEL_DEVICES)
@each_dtype
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4"])
def test_a_transpose_stays_finite(name, dtype, device):
    x, format = near_the_top(dtype), as_format(name)
    for fused in (False, True):
        transposed = quantize_transposed(x.T.contiguous().to(device), format, fused=fused)
        assert_same_bytes(transposed, ng.quantize(x, format))


@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_the_hadamard_transform_may_leave_the_dtype_of_its_input(device):
    signs = torch.tensor([-1.0 if sign == "-" else 1.0 for sign in "+++-+------+-+--"])
    x = (signs.repeat(2)[:, None] * 49152).expand(32, 16).to(device, FP16)
    for fused in (False, True):
        rotated = quantize_transposed(x, as_format("mxfp4"), rotates=True, fused=fused)
        assert rotated.dequantize().max() == 4 * 49152


@on([*GENERAL, MMA, MULTISTAGE, WGMMA])
@pytest.mark.parametrize(
    ("format", "global_scale"),
    [
        ("mxfp4", None),
        ("mxfp8", None),
        ("mxfp8", 0.37),
        ("nvfp4", 1e-3),
        ("nvfp4", 1.45e35),
        ("fp8_1x128", None),
    ],
)
def test_a_quantised_result_stays_finite(site, format, global_scale):
    x = near_the_top(BF16, columns=128)
    identity = ng.quantize(torch.eye(128), "mxfp4")
    epilogue = ng.Epilogue(out_format=format, out_global_scale=global_scale)
    result = site.gemm(x, identity, epilogue=epilogue)
    assert_finite(result, FP32)
    rule = "rceil" if as_format(format).scale == "e8m0" else None
    assert_same_bytes(
        result, ng.quantize(x.float(), format, scale_rule=rule, global_scale=global_scale)
    )
