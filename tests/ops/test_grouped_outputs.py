"""Grouped products whose result is block-scaled."""

import pytest
import torch
from support import (
    BF16,
    FP4,
    FP16,
    GENERAL,
    HOPPER,
    MULTISTAGE,
    assert_same,
    gaussian,
    integers,
    ints,
    on,
)

import narrowgemm as ng


def assert_quantises(result, values, epilogue):
    """SiLU differs in its last bits between devices, which may tip a rare value over a tie."""
    format = epilogue.out_format
    expected = ng.quantize(
        values.float(),
        format,
        scale_rule="rceil" if format.scale == "e8m0" else None,
        global_scale=epilogue.out_global_scale,
        scale_layout=epilogue.out_scale_layout,
    )
    assert (result.format, result.scale_layout, result.shape) == (
        format,
        expected.scale_layout,
        values.shape,
    )
    tipped = 0.002 if epilogue.activation else 0
    assert (result.scale.cpu() != expected.scale).float().mean() <= tipped
    assert (result.dequantize().cpu() != expected.dequantize()).float().mean() <= tipped


@on([*GENERAL, MULTISTAGE, *HOPPER])
@pytest.mark.parametrize("form", ["rows", "lists"])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("scale", "layout"),
    [("e8m0", "linear"), ("e8m0", "swizzled"), ("e4m3", "linear"), ("e4m3", "swizzled")],
)
def test_mixed_mx_products_written_as_fp4(site, form, activation, scale, layout):
    def epilogue(c):
        return ng.Epilogue(
            1.0,
            0.5,
            c,
            activation,
            ng.Format("e2m1", 32, scale),
            0.75 if scale == "e4m3" else None,
            layout,
        )

    def plain(c):
        return ng.Epilogue(1.0, 0.5, c, activation)

    precision = "fast" if activation else "high"  # on Hopper, each has its own main loop
    if form == "rows":
        a, b, c = (
            integers("mxfp8_e5m2", 150, 128),
            integers("mxfp4", 3, 96, 128),
            gaussian(FP16, 150, 96),
        )
        groups = ng.Groups.from_sizes(ints(17, 0, 130))
        result = site.grouped_gemm(a, b, groups, epilogue=epilogue(c), precision=precision)
        assert_quantises(
            result, ng.reference.grouped_gemm(a, b, groups, epilogue=plain(c)), epilogue(c)
        )
        return
    shapes = [(40, 32, 96), (80, 64, 192), (40, 96, 96)]
    a = [integers("mxfp8_e5m2", m, k) for m, _, k in shapes]
    b = [integers("mxfp4", n, k) for _, n, k in shapes]
    c = [gaussian(FP16, m, n) for m, n, _ in shapes]
    results = site.grouped_gemm(a, b, epilogue=epilogue(c), precision=precision)
    for result, values in zip(
        results, ng.reference.grouped_gemm(a, b, epilogue=plain(c)), strict=True
    ):
        assert_quantises(result, values, epilogue(c))


@on(FP4)
@pytest.mark.parametrize(
    "global_scale", [None, torch.tensor([0.5, 2.0, 0.125])], ids=["dynamic", "given"]
)
def test_each_group_of_a_scaled_result_has_its_own_global_scale(site, global_scale):
    a, b, groups = (
        integers(BF16, 60, 64),
        integers("nvfp4", 3, 96, 64),
        ng.Groups.from_sizes(ints(20, 5, 30)),
    )
    gated = ng.Gated("relu")
    values = ng.reference.grouped_gemm(a, b, groups, epilogue=ng.Epilogue(activation=gated)).float()
    epilogue = ng.Epilogue(activation=gated, out_format="nvfp4", out_global_scale=global_scale)
    expected = ng.quantize(values, "nvfp4", groups=groups, global_scale=global_scale)
    assert_same(
        site.grouped_gemm(a, b, groups, epilogue=epilogue).dequantize(), expected.dequantize()
    )


@on(FP4)
@pytest.mark.parametrize("rows", [40, 600])
@pytest.mark.parametrize("activation", [None, ng.Gated("relu")], ids=["plain", "gated"])
def test_blocks_of_128(site, activation, rows):
    a, b = integers(BF16, rows, 64), integers("mxfp4", 3, 640, 64)
    groups = ng.Groups.from_sizes(ints(rows // 2, 1, rows // 3))
    values = ng.reference.grouped_gemm(a, b, groups, epilogue=ng.Epilogue(activation=activation))
    epilogue = ng.Epilogue(activation=activation, out_format="fp8_1x128")
    result = site.grouped_gemm(a, b, groups, epilogue=epilogue)
    assert_same(result.dequantize(), ng.quantize(values.float(), "fp8_1x128").dequantize())
