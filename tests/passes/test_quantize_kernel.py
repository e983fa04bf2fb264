"""The fused quantiser writes the bytes that the plain one does."""

import pytest
import torch
from support import (
    BF16,
    FP16,
    INTERPRETED,
    NAMES,
    UNNAMED,
    assert_same_bytes,
    awkward,
)

import narrowgemm as ng
from narrowgemm.formats.codec import code_values
from narrowgemm.formats.elements import ELEMENTS
from narrowgemm.formats.format import as_format
from narrowgemm.formats.rules import as_rule
from narrowgemm.passes.quantize import quantize as quantize_pass

each_format = pytest.mark.parametrize("format", NAMES + UNNAMED, ids=str)
KERNEL_DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * INTERPRETED]
KERNEL_CASES = [
    *[(format, {}) for format in NAMES + UNNAMED],
    *[("mxfp4", {"rule": rule}) for rule in ("floor", "ceil", "rceil", "mse")],
    *[(format, {"rule": "mse"}) for format in ("nvfp4", "mxfp8", "fp8_1x128", UNNAMED[0])],
    ("nvfp4", {"rule": "four_over_six", "dtype": BF16}),
    ("nvfp4", {"scale_layout": "swizzled", "dtype": FP16}),
    ("nvfp4", {"global_scale": torch.rand(2, 37) + 0.01}),
    ("mxfp8", {"global_scale": torch.tensor(0.3), "transposed": True}),
    ("fp8_row", {"global_scale": torch.tensor([0.3, 7.0])}),
    *[(format, {"seed": torch.tensor([123456789, 2**31 - 1])}) for format in ("nvfp4", "mxfp8")],
    *[
        (format, {"groups": ng.Groups.from_sizes(torch.tensor([5, 0, 20]))})
        for format in ("nvfp4", "fp8_tensor", UNNAMED[0])
    ],
    ("nvfp4", {"groups": ng.Groups.masked(torch.tensor([9, 30]))}),
    # Rows of whole runs, which are packed into words.
    ("nvfp4", {"columns": 160, "dtype": BF16, "global_scale": torch.tensor([-0.3, torch.inf])}),
    ("mxfp4", {"columns": 160, "groups": ng.Groups.masked(torch.tensor([9, 30]))}),
    ("mxfp6_e2m3", {"columns": 160, "dtype": FP16, "seed": torch.tensor([5, 6])}),
    ("mxfp6_e3m2", {"columns": 160, "transposed": True}),
    (ng.Format("e2m1", (256, 16), "e8m0"), {"columns": 128}),
    # Aligned FP8, which Hopper casts by itself.
    (UNNAMED[4], {"columns": 160, "dtype": BF16, "rule": "mse"}),
]


@pytest.mark.sanitized
@pytest.mark.parametrize("device", KERNEL_DEVICES)
@pytest.mark.parametrize(
    ("format", "options"),
    KERNEL_CASES,
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_the_fused_kernel_writes_the_same_bytes(format, options, device):
    format, options = as_format(format), dict(options)
    columns, dtype = options.pop("columns", 173), options.pop("dtype", torch.float32)
    x = torch.stack([awkward(columns=columns), awkward(columns=columns) * 1e30]).to(dtype)
    x[1, 20, 100], x[1, 21, 3] = torch.nan, torch.inf
    if x.dtype == BF16 and device == "cpu":
        x[x.abs() < 2.0**-126] = 0  # the interpreter misreads bf16's subnormals
    if options.pop("transposed", False):
        x = x.mT.contiguous().mT
    if "groups" in options and options["groups"].kind == "sizes":
        x = x[0]
    rule = as_rule(options.pop("rule", None), format)
    moved = {
        name: value if isinstance(value, str) else value.to(device)
        for name, value in options.items()
    }
    fused = quantize_pass(x.to(device), format, rule, **moved, fused=True)
    assert_same_bytes(fused, quantize_pass(x, format, rule, **options, fused=False))


@pytest.mark.parametrize("device", KERNEL_DEVICES)
@pytest.mark.parametrize("name", ELEMENTS)
def test_the_fused_kernel_rounds_once_at_every_tie(name, device):
    element, format = ELEMENTS[name], ng.Format(name, 32, "e8m0")
    grid = code_values(torch.arange(element.max_code + 1, dtype=torch.uint8), element)
    ties = (grid[1:] + grid[:-1]) / 2
    beyond = torch.tensor([2.0 ** (element.max_exponent + 1)]).nextafter(grid[0])
    edges = torch.cat([grid, ties, ties.nextafter(grid[0]), ties.nextafter(grid[-1]), beyond])
    x = torch.cat([edges, -edges]).repeat(128)[: 4 * 288].view(4, 288)
    # Each block of a copy gives up another column to the maximum, which keeps its scale at 1.
    x = torch.stack([x, x])
    x[0, :, 0::32] = x[1, :, 1::32] = element.max
    fused = quantize_pass(x.to(device), format, as_rule("floor", format), fused=True)
    assert fused.scale.eq(127).all() and torch.equal(fused.data.cpu(), ng.encode(x, name))


@pytest.mark.gpu
@pytest.mark.parametrize("format", NAMES)
def test_a_gpu_writes_the_cpus_bytes_for_every_bf16(format):
    ordered = torch.arange(2**16).to(torch.int16).view(BF16)
    x = torch.cat([ordered, ordered[torch.randperm(2**16)]]).view(-1, 256)
    assert_same_bytes(
        ng.quantize(x.cuda(), format, global_scale=0.37), ng.quantize(x, format, global_scale=0.37)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "rule"),
    [
        ("nvfp4", None),
        ("mxfp8", None),
        ("fp8_row", "mse"),
        ("fp8_tensor", "mse"),
        (ng.Format("e4m3", (256, 256), "fp32"), None),
    ],
    ids=str,
)
def test_a_gpu_writes_the_cpus_bytes_for_a_large_matrix(format, rule):
    x = torch.randn(1024, 2048, dtype=BF16)
    assert_same_bytes(
        ng.quantize(x.cuda(), format, scale_rule=rule), ng.quantize(x, format, scale_rule=rule)
    )
