"""FP8 and MX weights on the CUDA kernels: every main loop, on both schedules."""

import pytest
import torch
from support import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    HOPPER,
    MMA,
    MULTISTAGE,
    Guarded,
    assert_same,
    assert_same_bytes,
    assert_within_contract,
    from_values,
    gaussian,
    integers,
    ints,
    offset_copy,
    on,
    replaced,
    site,
    value_of,
)

import narrowgemm as ng

BLOCKS = ("fp8_1x128", "fp8_128x128", "high")
MIXED = ("mxfp8_e5m2", "mxfp4", "fast")
DEQUANTIZED = [
    (BF16, "fp8_row", "high"),
    (FP16, E4M3, "high"),
    (FP16, E5M2, "high"),
    (BF16, "mxfp8_e5m2", "high"),
    (FP16, "mxfp8", "high"),
    ("mxfp8", "mxfp8", "high"),
    ("fp8_row", "nvfp4", "high"),
    (BF16, "fp8_128x128", "high"),
    (FP16, "fp8_1x128", "high"),
    ("mxfp8", "fp8_1x128", "high"),
    (FP16, "mxfp4", "high"),
    (FP16, "mxfp8_e5m2", "high"),
]
ON_FP8_CORES = [
    BLOCKS,
    ("fp8_row", "fp8_row", "high"),
    ("fp8_1x128", E5M2, "high"),
    (E5M2, "fp8_128x128", "high"),
    MIXED,
    ("mxfp6_e2m3", "mxfp8", "fast"),
]


def pairs(cases):
    return pytest.mark.parametrize(("first", "second", "precision"), cases, ids=str)


def check_exact(site, first, second, precision, rows):
    b = site.put(integers(second, 2, 328, 736))
    for m in rows:
        a, guarded = site.put(integers(first, 2, m, 736)), Guarded((2, m, 328), BF16, site.device)
        result = site.gemm(a, b, out=guarded.out, precision=precision)
        assert_same(result, ng.reference.gemm(a, b, out_dtype=BF16))
        guarded.assert_intact()


@pytest.mark.sanitized
@on([MMA])
@pairs(DEQUANTIZED)
def test_few_tokens(site, first, second, precision):
    check_exact(site, first, second, precision, (1, 21))


@on([MULTISTAGE, *HOPPER])
@pairs(DEQUANTIZED + ON_FP8_CORES)
def test_dense(site, first, second, precision):
    check_exact(site, first, second, precision, (5, 300))


@pytest.mark.sanitized
@on([MMA, MULTISTAGE, *HOPPER])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("format", ["mxfp6_e2m3", "mxfp6_e3m2"])
def test_every_fp6_code_in_every_place(site, dtype, format):
    """K ends inside a K block, and the rows go on with other codes. Half have large scales."""
    codes = (torch.arange(128)[:, None] + torch.arange(384) * 5) % 64
    values = value_of(codes, format)
    exponents = torch.randint(-6, 1, (128, 12)) + 9 * (torch.arange(128)[:, None] // 64)
    whole = site.put(from_values(values, 2.0**exponents, format))
    b = ng.ScaledTensor(whole.data[:, :216], whole.scale[:, :9], format)
    result = site.gemm(torch.eye(288, dtype=dtype), b, out_dtype=FP32)
    assert_same(result, ng.reference.dequantize(b).T)


@on([MULTISTAGE, *HOPPER])
@pairs([BLOCKS, MIXED, ("mxfp8", "mxfp8", "fast")])
def test_fp8_partial_products_are_promoted(site, first, second, precision):
    a, b = gaussian(first, 70, 8192), gaussian(second, 256, 8192)
    result = site.gemm(a, b, out_dtype=FP32, precision=precision)
    assert_within_contract(result, a, b, fp8_cores=True)


@pytest.mark.sanitized
@on([MULTISTAGE, *HOPPER])
@pairs(
    [
        BLOCKS,
        MIXED,
        ("mxfp8_e5m2", "mxfp4", "high"),
        (BF16, "fp8_128x128", "high"),
        (FP16, "mxfp4", "high"),
    ]
)
@pytest.mark.parametrize("rows", [40, 700])
def test_groups(site, first, second, precision, rows):
    a, b = integers(first, rows, 288), integers(second, 3, 512, 288)
    groups = ng.Groups.from_sizes(ints(rows // 2, 0, rows // 3))
    options = {"bias": integers(FP16, 3, 512), "out_dtype": BF16}
    result = site.grouped_gemm(a, b, groups, precision=precision, **options)
    assert_same(result, ng.reference.grouped_gemm(a, b, groups, **options))

    gather, gated = torch.randint(-1, rows + 1, (rows,)), ng.Gated("relu")
    values = ng.reference.grouped_gemm(
        a, b, groups, gather=gather, epilogue=ng.Epilogue(activation=gated)
    )
    epilogue = ng.Epilogue(activation=gated, out_format="mxfp4")
    result = site.grouped_gemm(a, b, groups, gather=gather, epilogue=epilogue, precision=precision)
    assert_same_bytes(result, ng.quantize(values.float(), "mxfp4", scale_rule="rceil"))


@on([MULTISTAGE, *HOPPER])
def test_block_scales_as_checkpoints_and_other_libraries_hold_them(site):
    a, b = site.put(integers("fp8_1x128", 40, 640)), site.put(integers("fp8_128x128", 256, 640))
    a = replaced(a, data=offset_copy(a.data), scale=a.scale.T.contiguous().T, global_scale=0.5)
    b = replaced(b, scale=b.scale.to(BF16), global_scale=4.0)
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on([MULTISTAGE, *HOPPER])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_rebasing_loses_only_what_underflows(site, format):
    """Each row's second block lies further below its first."""
    scales = torch.stack([torch.ones(40), 2.0 ** -torch.arange(40.0)], 1).repeat(1, 2)
    values = torch.tensor([0.5, -1, 1.5, 2, -3, 4, 6, 0]) * (64 if format == "mxfp8" else 1)
    b = from_values(values.repeat(40, 16), scales * 2.0**-20, format)
    a = from_values(torch.eye(128), 1.0, "mxfp8")
    unit = 2.0**-20 / (64 if format == "mxfp4" else 1)
    expected = (b.dequantize() / unit).to(E4M3).float().T * unit
    assert_same(site.gemm(a, b, out_dtype=FP32, precision="fast"), expected)


@on([MULTISTAGE, *HOPPER])
@pairs([BLOCKS, MIXED, ("mxfp8", "mxfp8", "high")])
@pytest.mark.parametrize("size", [2.0**-55, 2.0**59])
def test_results_that_overflow_their_boost_are_recomputed(site, first, second, precision, size):
    x, w = torch.randn(200, 128), torch.randn(256, 128) * size
    x[150] *= size
    a, b = ng.quantize(x, first), ng.quantize(w, second)
    result = site.gemm(a, b, precision=precision)
    assert result.isfinite().all()
    assert_within_contract(result, a, b, fp8_cores=True)


@on([MULTISTAGE, *HOPPER])
@pairs([BLOCKS, MIXED])
def test_a_nan_stays_in_its_row_and_column(site, first, second, precision):
    x, w = torch.randn(70, 256), torch.randn(256, 256)
    x[9, 200], w[130, 3] = torch.nan, torch.inf
    a, b = ng.quantize(x, first), ng.quantize(w, second)
    result = site.gemm(a, b, precision=precision)
    assert torch.equal(result.isnan().cpu(), ng.reference.gemm(a, b).isnan())


@on([*HOPPER, site("cuda.wgmma", "cpu")])
def test_a_single_row_of_fp6_may_end_between_chunks(site):
    a, b = integers(BF16, 20, 32), integers("mxfp6_e2m3", 1, 32)
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))
