"""Late scales, which multiply the accumulator: no step may leave fp32's range early."""

import pytest
import torch
from support import (
    BF16,
    FP4,
    FP8,
    FP8_BLOCKS,
    FP32,
    GENERAL,
    MMA,
    MULTISTAGE,
    WGMMA,
    WIDEN,
    assert_same,
    assert_within_contract,
    from_values,
    gaussian,
    on,
    replaced,
)

import narrowgemm as ng

# Exponents of the tokens' size and of the weights'. Every product is an ordinary number.
SIZES = [(124, -20), (120, -112), (-118, 20), (-115, 112), (100, 10), (-60, -50)]


def sized(kind, exponent, *shape):
    x = torch.randn(shape)
    x = x.abs().clamp(2.0**-6, 3).copysign(x) * 2.0**exponent
    return x.to(kind) if isinstance(kind, torch.dtype) else ng.quantize(x, kind)


def check(site, a, b, **options):
    result = site.gemm(a, b, out_dtype=FP32, **options)
    assert result.isfinite().all()
    assert_within_contract(result, a, b, fp8_cores=site.has_fp8_cores and "fp8_" in str(a))


@on(FP4)
def test_huge_tokens_times_ordinary_weights(site):
    a, b = torch.full((1, 64), 2.0**120, dtype=BF16), ng.quantize(torch.ones(1, 64), "nvfp4")
    assert site.gemm(a, b).item() == 2.0**126


@on(FP4)
@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize(
    ("first", "second"), [(BF16, "nvfp4"), ("nvfp4", "nvfp4"), ("nvfp4", "mxfp4")], ids=str
)
def test_global_scales_of_any_size(site, first, second, m):
    for tokens, weights in SIZES:
        check(site, sized(first, tokens, m, 128), sized(second, weights, 32, 128))


@on(FP4)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_each_row_of_weights_has_its_own_extreme(site, format):
    exponents = torch.tensor([-126, -110, -60, -8, -7, -6, 0, 1, 30, 100, 121, 123]).repeat(3)
    b = from_values(torch.full((36, 64), 1.5), 2.0**-4, format, global_scale=1.5 * 2.0**exponents)
    a = (torch.ones(1, 64) * 2.0 ** -exponents[:, None].clamp(-120, 120)).to(BF16)
    assert_same(site.gemm(a, b, out_dtype=FP32).diag(), ng.reference.gemm(a, b).diag())


@on(FP4)
@pytest.mark.parametrize(("scale", "global_scale"), [(127, -120), (-127, 120)])
def test_a_global_scale_brings_e8m0_back_from_either_end(site, scale, global_scale):
    b = from_values(torch.full((8, 64), 6.0), 2.0**scale, "mxfp4", global_scale=2.0**global_scale)
    a = gaussian(BF16, 8, 64)
    check(site, a, b)
    check(site, b, gaussian("nvfp4", 8, 64))


@on([MMA, MULTISTAGE, WGMMA])
def test_fp32_scales_on_the_cuda_kernels(site):
    for format in ("fp8_row", "fp8_128x128", "fp8_1x128"):
        for tokens, weights in SIZES:
            check(site, sized(BF16, tokens, 16, 256), sized(format, weights, 32, 256))


@on([*GENERAL, WIDEN])
@pytest.mark.parametrize(("first", "second"), [(BF16, "fp8_row"), ("fp8_tensor", BF16)], ids=str)
def test_fp32_scales_beside_plain_values(site, first, second):
    for tokens, weights in SIZES:
        check(site, sized(first, tokens, 16, 128), sized(second, weights, 32, 128))


@on([*GENERAL, FP8, MULTISTAGE, WGMMA])
@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_row"])
def test_two_fp32_scales(site, format):
    for tokens, weights in SIZES:
        check(site, sized(format, tokens, 16, 128), sized(format, weights, 32, 128))


@on([*GENERAL, FP8_BLOCKS, MULTISTAGE, WGMMA])
def test_two_fp32_scales_for_each_block(site):
    for tokens, weights in [*SIZES, (-60, -58)]:
        check(site, sized("fp8_1x128", tokens, 16, 256), sized("fp8_128x128", weights, 128, 256))


@on(GENERAL)
@pytest.mark.parametrize("first", [BF16, "fp8_row", "fp8_1x128"], ids=str)
def test_a_global_scale_undoes_block_scales(site, first):
    b = replaced(sized("fp8_1x128", 110, 32, 256), global_scale=2.0**-120)
    check(site, sized(first, 100, 16, 256), b)


@on(FP4)
def test_two_tiny_global_scales_do_not_underflow_together(site):
    a = ng.quantize(torch.full((1, 4096), 1e-20), "nvfp4")
    assert_within_contract(site.gemm(a, a, out_dtype=FP32), a, a)


@on(GENERAL)
@pytest.mark.parametrize("format", ["fp8_row", "fp8_1x128"])
def test_two_tiny_fp32_scales_do_not_underflow_together(site, format):
    a = ng.quantize(torch.full((1, 4096), 2e-19), format)
    assert_within_contract(site.gemm(a, a, out_dtype=FP32, precision="exact"), a, a)


@on(FP4)
def test_alpha_does_not_meet_a_global_scale(site):
    a, b = sized(BF16, 120, 4, 64), sized("nvfp4", -100, 8, 64)
    result = site.gemm(a, b, epilogue=ng.Epilogue(alpha=2.0**-100), out_dtype=FP32)
    assert_within_contract(result * 2.0**100, a, b)
