"""Block scales that 16-bit weights cannot hold: wide ones, and E8M0 beside fp16 tokens."""

import pytest
import torch
from support import (
    BF16,
    FP16,
    FP32,
    HOPPER,
    MMA,
    MULTISTAGE,
    SM_90,
    WGMMA,
    assert_same,
    assert_within_contract,
    from_values,
    gaussian,
    integers,
    ints,
    meta,
    offset_copy,
    on,
    plan,
    replaced,
    value_of,
)

import narrowgemm as ng
from narrowgemm.formats.format import NAMED_FORMATS

each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
each_mx = pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8"])


def one_block_each(dtype, k, block):
    """Token i meets only block i, so no larger block hides an error in it. The last meets all."""
    is_met = torch.arange(k) // block == torch.arange(k // block + 1)[:, None]
    is_met[-1] = True
    return (torch.randn(is_met.shape) * is_met).to(dtype)


def check(site, a, b):
    ng.testing.assert_gemm_close(site.gemm(a, b, out_dtype=FP32), a, b, fp8_cores=False)


@on([MULTISTAGE, *HOPPER])
@each_dtype
@pytest.mark.parametrize("format", ["fp8_128x128", "fp8_1x128"])
def test_many_rescalings_stay_within_the_contract(site, dtype, format):
    a, b = gaussian(dtype, 20, 8192), gaussian(format, 136, 8192)
    assert_within_contract(site.gemm(a, b, out_dtype=FP32, precision="exact"), a, b)


@pytest.mark.sanitized
@on([MMA, MULTISTAGE, WGMMA])
@each_dtype
def test_any_wide_scale_may_follow_any_other(site, dtype):
    sizes = [0, 2.0**-149, 2.0**-130, 1e-35, -3e-25, 1e-9, 0.0037, -1, 255, 257, 7e9, 1e20, 1e33]
    scales = torch.cartesian_prod(*[torch.tensor(sizes)] * 2)[:, [0, 1, 0]]
    b = from_values(torch.randint(1, 9, (len(scales), 384)).float(), scales, "fp8_1x128")
    check(site, one_block_each(dtype, 384, 128), b)


@on([MULTISTAGE, WGMMA])
@each_dtype
def test_the_largest_wide_scales(site, dtype):
    scales = torch.tensor([[2.0**60, 3e38], [3e38, 2.0**100], [2.0**126, 1.5 * 2.0**127]])
    b = from_values(torch.full((3, 256), 2.0**-9), scales, "fp8_1x128")
    check(site, one_block_each(dtype, 256, 128), b)


@on([MULTISTAGE, WGMMA])
@each_dtype
def test_a_nan_stays_in_its_column_even_under_a_scale_of_zero(site, dtype):
    b = from_values(torch.ones(8, 384), 0.3, "fp8_1x128")
    b.scale[1, 0], b.scale[2, 2], b.scale[3:5, 1] = torch.nan, torch.nan, 0
    b.data.view(torch.uint8)[4:6, 200] = 0x7F
    result = site.gemm(gaussian(dtype, 3, 384), b)
    assert result.isnan().tolist() == [[row in (1, 2, 4, 5) for row in range(8)]] * 3


@pytest.mark.sanitized
@on([MULTISTAGE, WGMMA])
@pytest.mark.parametrize("stored_as", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("format", ["fp8_128x128", "fp8_1x128"])
def test_wide_scales_in_any_type_and_layout(site, stored_as, format):
    a, b = site.put([integers(BF16, 9, 544), integers(format, 300, 544)])
    scale = b.scale.to(stored_as)
    each_row = 2.0 ** torch.randint(-3, 4, (300,), device=site.device)
    for changes in (
        {"scale": offset_copy(scale), "global_scale": 0.25},
        {"scale": scale.T.contiguous().T, "global_scale": each_row},
        {"scale": scale.repeat(1, 3)[:, 1::3], "global_scale": 4.0},
    ):
        weights = replaced(b, **changes)
        assert_same(site.gemm(a, weights, out_dtype=FP32), ng.reference.gemm(a, weights))


@on([MULTISTAGE, WGMMA])
def test_gate_and_up_may_share_a_block_of_scales(site):
    a, b = integers(BF16, 40, 256), integers("fp8_128x128", 2 * 176, 256)
    options = {"epilogue": ng.Epilogue(activation=ng.Gated("relu")), "out_dtype": FP32}
    assert_same(site.gemm(a, b, **options), ng.reference.gemm(a, b, **options))


@pytest.mark.sanitized
@on([MMA, MULTISTAGE, WGMMA])
@each_mx
def test_fp16_meets_e8m0_scales_at_any_distance(site, format):
    """In each row, one block of codes with the lowest bit set lies further below the others."""
    distances = torch.tensor([*range(18, 30), 60, 100, 130, 200]).repeat(4)
    exponents = torch.full((64, 16), 90.0)
    exponents[torch.arange(64), torch.randint(16, (64,))] -= distances
    exponents[-8:] = torch.tensor([-110.0, -60, -1, 30, 100, 0, -110, 90])[:, None]
    exponents[-8:, 8:] = 0
    elements = value_of(torch.randint(4, (64, 512)) * 2 + 1, format)
    check(site, one_block_each(FP16, 512, 32), from_values(elements, 2.0**exponents, format))


@on([MMA, MULTISTAGE, WGMMA])
@each_mx
def test_blocks_of_zeros_need_no_recomputing(site, format):
    """fp32 loses the middle term and fp64 keeps it, so a recomputed result would differ."""
    elements, scales = torch.ones(16, 768), torch.full((16, 24), 2.0**-7)
    elements[:, 256:512], scales[8:, 8:16] = -0.0, 2.0**-127
    elements[:, 32:64], scales[8:, 1] = -0.0, 2.0**-127
    a = torch.zeros(1, 768, dtype=FP16)
    a[0, :3] = torch.tensor([2.0**15, 2.0**-20, -(2.0**15)])
    b = from_values(elements, scales, format)
    result = site.gemm(a, b, out_dtype=FP32)
    assert result.unique().numel() == 1 and result[0, 0].item() != 2.0**-27


@on([MMA, MULTISTAGE, WGMMA])
@each_mx
def test_fp16_meets_the_ends_of_e8m0(site, format):
    b = from_values(torch.ones(4, 256), 1.0, format)
    scale = b.scale.view(torch.uint8)
    scale[0], scale[1, 3], scale[2] = 0, 255, 254
    a = torch.zeros(2, 256, dtype=FP16)
    a[0, 5], a[1, 200] = 0.5, 1
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on([MMA])
def test_a_k_grouped_product_relates_only_the_scales_of_its_own_group(site):
    a, b = integers(FP16, 5, 416), integers("mxfp4", 40, 416)
    b.scale.view(torch.uint8)[3, 3] = 255
    groups = ng.Groups.from_ends(ints(70, 70, 130, 416), "k")
    result = site.grouped_gemm(a, b, groups, out_dtype=FP32)
    assert_same(result, ng.reference.grouped_gemm(a, b, groups))


@each_dtype
@pytest.mark.parametrize("format", NAMED_FORMATS)
@pytest.mark.parametrize("m", [1, 16, 58, 131, 2804])
def test_every_named_format_has_a_cuda_kernel_on_hopper(dtype, format, m):
    assert plan(dtype, format, m, n=6144).backend == "cuda"
    groups = ng.Groups.from_sizes(torch.empty(32, dtype=torch.int32, device="meta"))
    a, b = meta(dtype, 8 * m, 2880), meta(format, 32, 5760, 2880)
    epilogue = ng.Epilogue(activation=ng.Gated())
    assert ng.explain(a, b, groups, epilogue=epilogue, target=SM_90).backend == "cuda"
