"""Dense products against float64: formats, shapes and strides."""

import itertools

import pytest
import torch
from support import (
    BF16,
    CPU,
    E4M3,
    E5M2,
    EAGER,
    FLOAT8,
    FP4,
    FP8,
    FP8_BLOCKS,
    FP16,
    FP32,
    GENERAL,
    MMA,
    MULTISTAGE,
    NAMES,
    TRITON,
    UNNAMED,
    WGMMA,
    WIDEN,
    Guarded,
    assert_same,
    assert_within_contract,
    gaussian,
    integers,
    is_fp8,
    offset_copy,
    on,
    on_each_device,
    ones,
    replaced,
)

import narrowgemm as ng

KINDS = [BF16, FP16, FP32, *FLOAT8, *NAMES, *UNNAMED]
# Every kind on either side, with several partners: a GPU compiles a kernel for each pair.
SOME_PAIRS = [
    *[(BF16, kind) for kind in KINDS],
    *[(kind, KINDS[(7 * i + 3) % len(KINDS)]) for i, kind in enumerate(KINDS)],
    *[(FP16, kind) for kind in ("nvfp4", "mxfp4", "mxfp8", "fp8_128x128")],
    *[(kind, kind) for kind in ("nvfp4", "mxfp8", "fp8_row", "fp8_tensor")],
    ("fp8_1x128", "fp8_128x128"),
    (E5M2, E5M2),
]
fp4_formats = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def check(site, a, b, **options):
    result = site.gemm(a, b, **{"out_dtype": FP32, **options})
    fp8_cores = (
        site.has_fp8_cores and is_fp8(a) and is_fp8(b) and options.get("precision") != "exact"
    )
    assert_within_contract(result, site.put(a), site.put(b), fp8_cores=fp8_cores)


@on([*CPU, *EAGER])
def test_every_pair(site):
    tokens = [
        gaussian(kind, m, 141) for kind, m in zip(KINDS, itertools.cycle([3, 19]), strict=False)
    ]
    for b in [gaussian(kind, 21, 141) for kind in KINDS]:
        for a in tokens:
            check(site, a, b)


@on(TRITON)
@pytest.mark.parametrize(("first", "second"), dict.fromkeys(SOME_PAIRS), ids=str)
def test_pairs(site, first, second):
    check(site, gaussian(first, 13, 141), gaussian(second, 21, 141))


@on(TRITON)
@pytest.mark.parametrize(
    ("first", "second"),
    [(BF16, "nvfp4"), ("mxfp8", "mxfp4"), ("fp8_1x128", "fp8_128x128"), (FP16, "mxfp6_e3m2")],
    ids=str,
)
def test_large_tiles_are_exact_on_small_integers(site, first, second):
    n = 2200 if site.device == "cuda" else 70
    a, b = integers(first, n // 2 + 100, 256), integers(second, n, 256)
    assert_same(site.gemm(a, b, out_dtype=FP32, precision="exact"), ng.reference.gemm(a, b))


@on(TRITON[:1])
@pytest.mark.parametrize(
    ("m", "n"), [(9, 70), (16, 8000), (30, 16000), (60, 8000), (200, 70), (200, 4000), (200, 8000)]
)
@pytest.mark.parametrize(
    ("first", "second", "k"),
    [
        ("mxfp4", "nvfp4", 512),
        ("mxfp6_e2m3", "mxfp6_e3m2", 512),
        (BF16, "mxfp4", 200),
        (FP16, "mxfp4", 192),
        ("nvfp4", ng.Format("e2m1", 32, "fp32"), 192),
        ("fp8_row", "fp8_row", 512),
        (BF16, "fp8_128x128", 512),
        (BF16, "mxfp8", 512),
    ],
    ids=str,
)
def test_every_triton_tiling(site, first, second, k, m, n):
    """Triton lays each out differently, and has laid some out wrongly."""
    a, b = site.put(integers(first, m, k)), site.put(integers(second, n, k))
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on([MMA, MULTISTAGE, WGMMA, WIDEN])
@fp4_formats
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 1, 32),
        (3, 136, 2880),
        (16, 520, 1024),
        (50, 77, 576),
        (129, 264, 2048),
        (700, 4500, 160),
    ],
)
def test_fp4_weights(site, format, dtype, m, n, k):
    a, b = gaussian(dtype, m, k), gaussian(format, n, k)
    if (site.kernel, format, dtype) == ("vendor.widen", "mxfp4", FP16):
        with pytest.raises(ng.UnsupportedError, match="no 16-bit type holds"):
            site.gemm(a, b)
    else:
        check(site, a, b)


@on([MMA, MULTISTAGE, WGMMA, WIDEN])
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp6_e2m3", E4M3, "mxfp8"], ids=str)
def test_narrow_tokens_meet_fp4_weights(site, kind):
    precision = "fast" if kind == "mxfp8" else "exact"
    check(site, gaussian(kind, 37, 288), gaussian("nvfp4", 100, 288), precision=precision)


@on(CPU)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "mxfp6_e2m3"])
def test_every_edge_of_the_cpus_tiles(site, format):
    for m, n, k in [
        *[(m, 17, 4133) for m in range(1, 14)],
        (1, 17, 4160),
        (1, 2, 64),
        (16, 97, 257),
        (17, 5, 31),
        (270, 200, 520),
    ]:
        a, b = integers(FP32, m, k), integers(format, n, k)
        assert_same(site.gemm(a, b), ng.reference.gemm(a, b))


@on(CPU)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_whole_layer_in_c_gives_the_bits_of_its_passes(site, dtype):
    """A tensor alpha of one sends the call through passes."""
    b, bias = gaussian("nvfp4", 37, 192), gaussian(BF16, 37)
    bias[:3] = torch.tensor([torch.nan, torch.inf, 3.39e38])
    for a in (gaussian(dtype, 1, 1, 192), gaussian(dtype, 192, 9).T, gaussian(dtype, 2, 16, 192)):
        passes = site.gemm(a, b, bias=bias, epilogue=ng.Epilogue(alpha=torch.ones(())))
        assert_same(site.gemm(a, b, bias=bias), passes)


@on([FP8])
@pytest.mark.parametrize("m", [1, 257])
@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fp8_tensor", "fp8_tensor"),
        ("fp8_row", "fp8_row"),
        (E5M2, "fp8_row"),
        ("fp8_tensor", "fp8_row"),
        (E4M3, E5M2),
    ],
    ids=str,
)
def test_vendor_fp8(site, first, second, out_dtype, m):
    a, b = gaussian(first, m, 128), gaussian(second, 48, 128)
    for precision in ("high", "fast"):
        check(site, a, b, out_dtype=out_dtype, precision=precision)


@on([FP8_BLOCKS])
@pytest.mark.parametrize("k", [128, 640, 2048, 2944])
@pytest.mark.parametrize("weights", ["fp8_128x128", "fp8_1x128"])
@pytest.mark.parametrize("precision", ["high", "fast"])
def test_vendor_fp8_blocks_whatever_their_count(site, weights, k, precision):
    check(site, gaussian("fp8_1x128", 36, k), gaussian(weights, 384, k), precision=precision)
    a, b = gaussian("fp8_1x128", 37, k), gaussian(weights, 128, k)
    check(site, a, b, out_dtype=BF16, precision=precision)
    check(
        site,
        replaced(gaussian("fp8_1x128", 3, k), global_scale=3.0),
        gaussian(weights, 128, k),
        out_dtype=BF16,
    )


@on([WIDEN])
def test_widening_in_pieces(site):
    check(
        site,
        site.put(gaussian(BF16, 8, 8192)),
        ng.quantize(torch.randn(4400, 8192, device="cuda"), "nvfp4"),
    )


@on(FP4)
@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 1, 3, 64)], ids=str)
def test_leading_axes(site, shape):
    b = integers("nvfp4", 24, 64)
    swizzled = gaussian("nvfp4", *shape, scale_layout="swizzled")
    for a in (
        gaussian(BF16, *shape),
        gaussian(BF16, *shape[::-1]).permute(*range(len(shape))[::-1]),
        gaussian("nvfp4", *shape),
        swizzled,
    ):
        check(site, a, b)


@on(FP4)
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_batches(site, layout):
    check(site, gaussian(BF16, 3, 21, 96), gaussian("nvfp4", 3, 140, 96, scale_layout=layout))


@on(GENERAL)
def test_empty_products(site):
    for m, n, k in [(0, 8, 32), (4, 0, 32), (4, 8, 0), (4, 8, 32)]:
        result = site.gemm(ones(BF16, m, k), ones("nvfp4", n, k), bias=torch.ones(n))
        assert_same(result, torch.full((m, n), k + 1))
    assert site.gemm(ones(BF16, 0, 4, 32), ones("nvfp4", 0, 8, 32)).shape == (0, 4, 8)


@on(FP4)
@pytest.mark.parametrize("m", [1, 33])
def test_poisoned_scale_padding_changes_nothing(site, m):
    a, b = integers(BF16, m, 96), integers("nvfp4", 129, 96).with_scale_layout("swizzled")
    poisoned = replaced(b, scale=b.scale.masked_fill(b.scale == 0, 0x7F))
    assert_same(site.gemm(a, poisoned, out_dtype=FP32), ng.reference.gemm(a, b))


@on(GENERAL)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e2m3"])
def test_poisoned_row_padding_changes_nothing(site, format):
    a, b = integers(format, 5, 33), integers(format, 7, 33)
    expected = ng.reference.gemm(a, b)
    for operand in (a, b):
        operand.data[:, -1] |= 0xF0
    assert_same(site.gemm(a, b, out_dtype=FP32), expected)


@on(FP4)
@fp4_formats
def test_views_of_wider_tensors(site, format):
    """What lies beside the views is NaN."""
    a, b = site.put(integers(BF16, 9, 608)), site.put(integers(format, 70, 608))
    a[:, :32], a[:, 576:] = torch.nan, torch.nan
    blocks = b.scale.shape[1] // 19
    b.scale[:, :blocks], b.scale[:, 18 * blocks :] = 0xFF, 0xFF
    a, b = a[:, 32:576], b.narrow(1, 32, 544)[3::2]
    guarded = Guarded((9, 34), FP32, site.device, margin=3)
    assert site.gemm(a, b, out=guarded.out) is guarded.out
    assert_same(guarded.out, ng.reference.gemm(a, b))
    guarded.assert_intact()


@on(GENERAL)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e3m2", "fp8_128x128"])
def test_column_major_and_broadcast_operands(site, format):
    a, b = site.put(integers(BF16, 1, 160)).expand(5, 160), site.put(integers(format, 20, 160))
    b = replaced(b, data=b.data.T.contiguous().T, scale=b.scale.T.contiguous().T)
    out = torch.empty(20, 5, device=site.device).T
    assert_same(site.gemm(a, b, out=out), ng.reference.gemm(a, b))


@on_each_device
@pytest.mark.parametrize(
    ("first", "second"),
    [("fp8_row", "fp8_row"), ("fp8_tensor", "fp8_tensor"), (BF16, "nvfp4")],
    ids=str,
)
def test_a_misaligned_call_straight_after_an_aligned_one(first, second, device):
    a, b = integers(first, 33, 128).to(device), integers(second, 48, 128).to(device)
    expected, out = (
        ng.reference.gemm(a, b, out_dtype=BF16),
        torch.empty(33, 48, dtype=BF16, device=device),
    )
    shifted_a = (
        offset_copy(a)
        if first == BF16
        else replaced(a, data=offset_copy(a.data), scale=offset_copy(a.scale))
    )
    for each_a, each_b, each_out in [
        (a, b, out),
        (shifted_a, b, out),
        (a, replaced(b, data=offset_copy(b.data)), out),
        (a, replaced(b, scale=offset_copy(b.scale)), out),
        (a, b, offset_copy(out)),
    ]:
        assert_same(ng.gemm(each_a, each_b, out=each_out.fill_(torch.nan)), expected)


@on([*GENERAL, FP8])
def test_ragged_fp8_stays_between_its_guards(site):
    a, b = integers("fp8_row", 257, 128), integers("fp8_row", 48, 128)
    guarded = Guarded((257, 48), BF16, site.device)
    assert_same(site.gemm(a, b, out=guarded.out), ng.reference.gemm(a, b, out_dtype=BF16))
    guarded.assert_intact()


@pytest.mark.full_size
@on([TRITON[0], MMA, MULTISTAGE, WGMMA, WIDEN])
def test_a_result_past_two_to_the_31(site):
    a, b = site.put(integers(BF16, 131073, 32)), site.put(integers("nvfp4", 16384, 32))
    result = site.gemm(a, b)
    for rows in (slice(0, 2), slice(65535, 65537), slice(-2, None)):
        assert_same(result[rows], ng.reference.gemm(a[rows], b, out_dtype=BF16))
    del result
    torch.cuda.empty_cache()


@on_each_device
@fp4_formats
def test_a_row_keeps_its_bound_at_any_m_and_a_call_its_bits(format, device):
    row, b = (
        gaussian(BF16, 1, 2048).to(device),
        ng.quantize(torch.randn(2048, 2048, device=device), format),
    )
    for m in (1, 2, 17, 33, 257):
        a = torch.cat([gaussian(BF16, m - 1, 2048).to(device), row])
        result = ng.gemm(a, b, out_dtype=FP32)
        assert_within_contract(result[-1:], row, b)
        assert torch.equal(ng.gemm(a, b, out_dtype=FP32), result)


@pytest.mark.gpu
@fp4_formats
@pytest.mark.parametrize("m", [1, 16, 64, 256, 1100])
def test_the_tuned_tiles_at_full_size(format, m):
    b = ng.quantize(torch.randn(8192, 8192, device="cuda"), format)
    a = gaussian(BF16, m, 8192).cuda()
    result = ng.gemm(a, b, out_dtype=FP32)
    assert_within_contract(result, a, b)
    assert all(torch.equal(ng.gemm(a, b, out_dtype=FP32), result) for _ in range(20))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (FP16, "nvfp4", FP16),
        ("mxfp8", FP32, FP32),
        ("mxfp8", "mxfp4", BF16),
        (E4M3, E4M3, BF16),
        (E4M3, FP16, FP16),
    ],
    ids=str,
)
def test_the_default_dtype(first, second, expected):
    assert ng.gemm(ones(first, 2, 32), ones(second, 3, 32)).dtype == expected


def test_a_lazily_negated_view_keeps_its_sign():
    b = torch.complex(torch.zeros(3, 32), torch.ones(3, 32)).conj().imag
    assert (ng.gemm(ones(FP32, 2, 32), b) == -32).all()
