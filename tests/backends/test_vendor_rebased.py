"""MX operands on torch's FP8 product, under one exponent for each row."""

import pytest
import torch
from support import (
    BF16,
    E4M3,
    FP32,
    REBASED,
    Guarded,
    assert_same,
    assert_within_contract,
    from_values,
    gaussian,
    integers,
    on,
)

import narrowgemm as ng
from narrowgemm.backends.vendor import rebased
from narrowgemm.ops import execution

pytestmark = on([REBASED])
with_and_without_epilogue = pytest.mark.parametrize(
    "out_dtype", [BF16, FP32], ids=["direct", "epilogue"]
)
each_piece = pytest.mark.parametrize("piece_bytes", [1 << 26, 1], ids=["whole", "in pieces"])


@with_and_without_epilogue
@each_piece
def test_small_integers_are_exact(site, piece_bytes, out_dtype, monkeypatch):
    monkeypatch.setattr(rebased, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(execution, "_plans", {})
    b = site.put(integers("mxfp4", 592, 200).with_scale_layout("swizzled"))
    for m in (1, 131):
        a = site.put(integers("mxfp8_e5m2", m, 200))
        guarded = Guarded((m, 592), out_dtype, site.device, margin=0)
        result = site.gemm(a, b, out=guarded.out, precision="fast")
        assert_same(result, ng.reference.gemm(a, b, out_dtype=out_dtype))
        guarded.assert_intact()


def test_the_accumulator_is_promoted(site):
    a, b = gaussian("mxfp8", 70, 8192), gaussian("mxfp8", 256, 8192)
    result = site.gemm(a, b, out_dtype=FP32, precision="fast")
    assert_within_contract(result, a, b, fp8_cores=True)


@with_and_without_epilogue
def test_it_loses_only_what_underflows(site, out_dtype):
    """Each row's second block lies further below its first."""
    scales = torch.stack([torch.ones(48), 2.0 ** -torch.arange(48.0)], 1).repeat(1, 2)
    values = torch.tensor([0.5, -1, 1.5, 2, -3, 4, 6, 0]).repeat(48, 16)
    a, b = from_values(torch.eye(128), 1.0, "mxfp8"), from_values(values, scales, "mxfp4")
    expected = (b.dequantize() * 64).to(E4M3).float().T / 64
    assert_same(site.gemm(a, b, out_dtype=out_dtype, precision="fast"), expected)


@with_and_without_epilogue
def test_a_nan_stays_in_its_row_and_column(site, out_dtype):
    x, w = torch.randn(70, 128), torch.randn(48, 128)
    x[9, 100], w[30, 3] = torch.nan, torch.inf
    a, b = ng.quantize(x, "mxfp8"), ng.quantize(w, "mxfp4")
    result = site.gemm(a, b, out_dtype=out_dtype, precision="fast")
    assert torch.equal(result.isnan().cpu(), ng.reference.gemm(a, b).isnan())


@with_and_without_epilogue
@pytest.mark.parametrize("powers", [(100, -100), (-100, 120), (127, -118)], ids=str)
def test_scales_from_opposite_ends(site, powers, out_dtype):
    a, b = [from_values(torch.ones(16, 128), 2.0**power, "mxfp8") for power in powers]
    assert_same(site.gemm(a, b, out_dtype=out_dtype, precision="fast"), ng.reference.gemm(a, b))


@each_piece
def test_each_pair_of_scales_overflows_only_if_its_result_does(site, piece_bytes, monkeypatch):
    monkeypatch.setattr(rebased, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(execution, "_plans", {})
    powers = torch.arange(592)[:, None].expand(-1, 4) % 246 - 118
    b = from_values(torch.ones(592, 128), 2.0**powers, "mxfp8")
    a, expected = b[:530], ng.reference.gemm(b[:530], b, out_dtype=BF16)
    # Below that, the two scales' product is subnormal, and `fast` may lose it.
    normal = expected >= 2.0**-103
    assert_same(site.gemm(a, b, precision="fast").cpu()[normal], expected[normal])
