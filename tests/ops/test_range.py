"""The ends of each format's range, its special codes, and what precision forbids."""

import pytest
import torch
from support import (
    BF16,
    E4M3,
    FLOAT8,
    FP4,
    FP8,
    FP16,
    FP32,
    GENERAL,
    MMA,
    MULTISTAGE,
    WGMMA,
    assert_same,
    assert_within_contract,
    from_values,
    gaussian,
    on,
    ones,
    replaced,
)

import narrowgemm as ng

ALL_BYTES = torch.arange(256, dtype=torch.uint8)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@on(FP4)
@pytest.mark.parametrize("m", [32, 200])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_e4m3_scale_under_every_code(site, dtype, m):
    b = from_values(FP4_VALUES.repeat(256, 2), 1.0, "nvfp4")
    b = replaced(b, scale=torch.stack([ALL_BYTES, ALL_BYTES.roll(100)], 1))
    a = torch.eye(m, 32).to(dtype)
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on(FP4)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_smallest_and_largest_nvfp4_scales(site, dtype):
    b = from_values(torch.ones(2, 64), [[2.0**-9], [448]], "nvfp4")
    assert site.gemm(ones(dtype, 1, 64), b).tolist() == [[0.125, 28672]]


@on(FP4)
@pytest.mark.parametrize("m", [32, 200])
@pytest.mark.parametrize(
    ("codes", "activation"),
    [(slice(0, 128), 2.0**100), (slice(128, 256), 2.0**-100)],
    ids=["low", "high"],
)
def test_every_e8m0_scale_under_every_code(site, codes, activation, m):
    values = FP4_VALUES.repeat(256, 2)
    values[253:] = values[253:].clamp(-1.5, 1.5)  # beyond this, fp32 itself overflows
    b = replaced(from_values(values, 1.0, "mxfp4"), scale=ALL_BYTES[:, None])[codes]
    a = (torch.eye(m, 32) * activation).to(BF16)
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on(FP4)
def test_scale_codes_0_and_255(site):
    b = replaced(ones("mxfp4", 2, 32), scale=torch.tensor([[0], [255]], dtype=torch.uint8))
    result = site.gemm(torch.full((1, 32), 2.0**100, dtype=BF16), b)
    assert_same(result, torch.tensor([[2.0**-22, torch.nan]]))


@on([*GENERAL, MMA, MULTISTAGE, WGMMA])
def test_fp16_tokens_keep_every_bit_against_any_mxfp4_scale(site):
    a = torch.diag(torch.tensor([1 + 2.0**-10, 65504, 2.0**-24, -2047 / 1024]).repeat(8)).to(FP16)
    b = from_values(
        torch.full((5, 32), 1.5), [[2.0**power] for power in (-90, -30, 0, 30, 90)], "mxfp4"
    )
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on(GENERAL)
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_fp8_code(site, dtype):
    b = torch.zeros(256, 32, dtype=torch.uint8)
    b[:, 5] = ALL_BYTES
    assert_same(
        site.gemm(ones(BF16, 1, 32), b.view(dtype), out_dtype=FP32),
        ALL_BYTES.view(dtype)[None].float(),
    )


@on([*GENERAL, MMA, MULTISTAGE, WGMMA])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2"])
def test_fp8_under_scales_that_bf16_cannot_follow(site, format):
    data = torch.arange(1, 33, dtype=torch.uint8).repeat(12, 1)
    tiny = ng.ScaledTensor(data, ALL_BYTES[:12, None], format)
    huge = (torch.eye(32) * 2.0**100).to(BF16)
    packed = ng.quantize(huge, "mxfp4") if site.kernel.startswith("cuda") else huge
    for a, b in ((huge, tiny), (tiny, packed)):
        assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on([*GENERAL, FP8, MULTISTAGE, WGMMA])
def test_a_long_fp8_accumulator_is_promoted(site):
    x = torch.ones(16, 16384)
    x[:, 0] = 256
    result = site.gemm(x.to(E4M3), x.to(E4M3), out_dtype=FP32)
    assert ((result / 81919 - 1).abs() < 0.002).all()


@on(GENERAL)
@pytest.mark.parametrize(
    ("first", "second"),
    [("fp8_row", "fp8_row"), (FP32, "nvfp4"), (FP16, "mxfp4"), (BF16, "fp8_128x128")],
    ids=str,
)
def test_exact_means_exact_at_the_longest_promised_k(site, first, second):
    a, b = gaussian(first, 16, 8192), gaussian(second, 32, 8192)
    assert_within_contract(site.gemm(a, b, out_dtype=FP32, precision="exact"), a, b)


@on(FP4)
def test_fused_weights_keep_their_global_scales(site):
    fused = ng.cat(
        [replaced(ones("nvfp4", 8, 64), global_scale=scale) for scale in (1.0, 0.5, 0.25)]
    )
    assert site.gemm(ones(BF16, 1, 64), fused).tolist() == [[64] * 8 + [32] * 8 + [16] * 8]


@on(FP4)
def test_a_nan_stays_in_its_row_and_column(site):
    a, b = gaussian(BF16, 5, 64), gaussian("nvfp4", 9, 64)
    a[2, 40], b.scale[7, 1] = torch.nan, 0x7F
    result = site.gemm(a, b, epilogue=ng.Epilogue(activation="relu"))
    assert torch.equal(result.isnan().cpu(), ng.reference.gemm(a, b).isnan())


@on(FP4)
def test_torchs_settings_cannot_loosen_a_product(site):
    a, b = gaussian(FP16, 20, 256), gaussian("nvfp4", 32, 256)
    expected = site.gemm(a, b, out_dtype=FP32)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(site.device, dtype=BF16):
            assert torch.equal(site.gemm(a, b, out_dtype=FP32), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@on([MMA, MULTISTAGE, WGMMA])
@pytest.mark.parametrize("tokens", [BF16, FP16], ids=str)
@pytest.mark.parametrize("dtype", FLOAT8[:2], ids=str)
def test_every_fp8_code_on_16_bit_tensor_cores(site, dtype, tokens):
    b = torch.zeros(256, 32, dtype=torch.uint8)
    b[ALL_BYTES.long(), ALL_BYTES.long() % 31] = ALL_BYTES
    result = site.gemm(ones(tokens, 1, 32), b.view(dtype), out_dtype=FP32)
    assert_same(result, ALL_BYTES.view(dtype)[None].float())


@on([*GENERAL, MMA, MULTISTAGE, WGMMA])
def test_mxfp8_at_the_top_of_the_range(site):
    huge = from_values(torch.full((3, 64), 448.0), 2.0**119, "mxfp8")
    small = from_values(torch.ones(5, 64), 2.0**-100, "mxfp8")
    for a, b in ((huge, small), (small, huge)):
        assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on([*GENERAL, MMA, MULTISTAGE, WGMMA])
def test_fp16_meets_the_least_e5m2_value(site):
    b = ng.ScaledTensor(torch.ones(1, 32, dtype=torch.uint8), ALL_BYTES[None, :1], "mxfp8_e5m2")
    assert site.gemm(torch.full((1, 32), 32768, dtype=FP16), b, out_dtype=FP32).item() == 2.0**-123


@on(FP4)
@pytest.mark.parametrize("size", [2.0**-100, 1.0, 2.0**100])
def test_one_token_under_every_e4m3_scale(site, size):
    a, b = gaussian(BF16, 1, 1344) * size, gaussian("nvfp4", 259, 1344)
    b.scale[:256, 3], b.scale[3:, 83] = ALL_BYTES, ALL_BYTES
    result, numbers = site.gemm(a, b, out_dtype=FP32).cpu(), ~ng.reference.gemm(a, b)[0].isnan()
    assert torch.equal(~result[0].isnan(), numbers) and numbers.sum() == 255
    assert_within_contract(result[:, numbers], a, b[numbers])
