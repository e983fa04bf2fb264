"""The four group layouts, against float64."""

import pytest
import torch
from support import (
    BF16,
    E4M3,
    FP4,
    FP8,
    FP8_BLOCKS,
    FP16,
    FP32,
    GENERAL,
    MMA,
    MULTISTAGE,
    TRITON,
    WGMMA,
    WIDEN,
    Guarded,
    assert_same,
    gaussian,
    integers,
    ints,
    offset_copy,
    on,
    on_each_device,
    ones,
    replaced,
)

import narrowgemm as ng

ALONG_K = [*GENERAL, MMA, WIDEN]
HUGE = 2**40


def check_exact(site, a, b, groups, **options):
    """Into an output of NaN, between guards."""
    expected = ng.reference.grouped_gemm(a, b, groups, **options)
    guarded = Guarded(expected.shape, FP32, site.device)
    site.grouped_gemm(a, b, groups, out=guarded.out, precision="exact", **options)
    assert_same(guarded.out, expected)
    guarded.assert_intact()


def test_the_reference_is_a_loop_over_groups():
    a, b = torch.randn(9, 8), torch.randn(3, 4, 8)
    x, w = a.double(), b.double()
    m_grouped = ng.reference.grouped_gemm(a, b, ng.Groups.from_starts(ints(1, 3, 3), 7))
    assert_same(
        m_grouped,
        torch.cat([torch.zeros(1, 4), x[1:3] @ w[0].T, x[3:7] @ w[2].T, torch.zeros(2, 4)]),
    )
    k_grouped = ng.reference.grouped_gemm(a, b[0], ng.Groups.from_ends(ints(3, 7), axis="k"))
    assert_same(k_grouped, torch.stack([x[:, :3] @ w[0, :, :3].T, x[:, 3:7] @ w[0, :, 3:7].T]))
    masked = ng.reference.grouped_gemm(a.view(3, 3, 8), b, ng.Groups.masked(ints(0, 2, 0)))
    assert_same(masked[1, :2], x[3:5] @ w[1].T)
    assert masked.count_nonzero() == 8


EDGES = {
    "sizes": lambda axis: ng.Groups.from_sizes(ints(33, 0, 70, 1), axis),
    "ends": lambda axis: ng.Groups.from_ends(ints(0, 64, 64, 160, dtype=torch.int64), axis),
    "starts": lambda axis: ng.Groups.from_starts(ints(5, 6, 50, 50), 131, axis),
    "bad sizes": lambda axis: ng.Groups.from_sizes(ints(-5, 20, 2**31 - 1, 2**31 - 1), axis),
    "bad ends": lambda axis: ng.Groups.from_ends(
        ints(-HUGE, 90, 40, HUGE, dtype=torch.int64), axis
    ),
    "bad starts": lambda axis: ng.Groups.from_starts(
        ints(70, -3, 900, 20), ints(10, dtype=torch.int64), axis
    ),
}


@on(FP4)
@pytest.mark.parametrize("edges", EDGES)
def test_ragged_rows(site, edges):
    a, b = integers(BF16, 160, 96), integers("nvfp4", 4, 70, 96)
    b = replaced(b, global_scale=torch.tensor([1, 2, 0.5, 4]))
    epilogue = ng.Epilogue(torch.tensor([1, -1, 2, 0.5]), 0.5, integers(FP16, 160, 70))
    check_exact(site, a, b, EDGES[edges]("m"), bias=integers(BF16, 4, 70), epilogue=epilogue)


@on(ALONG_K)
@pytest.mark.parametrize("edges", EDGES)
def test_ragged_k(site, edges):
    check_exact(
        site,
        integers(BF16, 19, 160),
        integers("nvfp4", 40, 160),
        EDGES[edges]("k"),
        bias=integers(FP32, 4, 40),
    )


@on(GENERAL)
@pytest.mark.parametrize(
    ("first", "second"), [("mxfp8", "mxfp6_e2m3"), ("fp8_1x128", "fp8_128x128")]
)
def test_ragged_k_cuts_the_blocks_of_both_operands(site, first, second):
    groups = ng.Groups.from_sizes(ints(33, 0, 130, 100), axis="k")
    check_exact(site, integers(first, 19, 301), integers(second, 40, 301), groups)


@on(ALONG_K)
def test_weight_gradients_of_empty_groups_are_zero_and_nan_stays_in_its_group(site):
    a, b = ones(BF16, 32, 128), ones("nvfp4", 64, 128)
    a[:, 112:], b.scale[:, 7] = torch.nan, 0x7F
    result = site.grouped_gemm(a, b, ng.Groups.from_sizes(ints(32, 0, 80, 0), axis="k"))
    assert_same(result, torch.tensor([32, 0, 80, 0])[:, None, None].expand(4, 32, 64))


@on(FP4)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_masked(site, format):
    a, counts = integers(BF16, 5, 70, 64), ints(70, 0, 33, -4, 500)
    a[1], a[2, 33:] = torch.nan, torch.nan
    b = integers(format, 5, 40, 64).with_scale_layout("swizzled")
    check_exact(site, a, b, ng.Groups.masked(counts), bias=integers(BF16, 40))


@on(FP4)
@pytest.mark.parametrize("ends", [(32, 96), (128,), (0, 0)], ids=str)
def test_spare_rows_are_zero_whatever_they_held(site, ends):
    a = integers(BF16, 256, 256)
    a[ends[-1] :] = torch.nan
    check_exact(
        site,
        a,
        integers("mxfp4", len(ends), 32, 256),
        ng.Groups.from_ends(ints(*ends)),
        bias=torch.ones(32),
    )


@on(FP4)
@pytest.mark.parametrize(
    ("tokens", "rows"), [(BF16, 10), (BF16, 150), (FP16, 150), ("nvfp4", 900)], ids=str
)
def test_gather(site, tokens, rows):
    a, b = integers(tokens, 37, 288), integers("mxfp4", 3, 48, 288)
    if (site.kernel, tokens) == ("vendor.widen", FP16):
        b = integers("nvfp4", 3, 48, 288)  # it has no type for fp16 times MXFP4
    if tokens == "nvfp4":
        a = replaced(a, global_scale=2.0 ** torch.randint(-1, 2, (37,)))
    gather = torch.randint(0, 37, (rows,))
    gather[1], gather[4] = -1, HUGE
    groups = ng.Groups.from_sizes(ints(rows // 3, 2, rows // 2))
    check_exact(site, a, b, groups, gather=gather, bias=integers(FP32, 3, 48))


@on([*GENERAL, MMA, MULTISTAGE, WGMMA])
@pytest.mark.parametrize("axis", ["m", "k"])
def test_more_groups_than_a_warp_has_lanes(site, axis):
    sizes = torch.randint(0, 9, (70,)) * (torch.rand(70) < 0.6)
    if axis == "m":
        check_exact(
            site,
            integers(BF16, 300, 64),
            integers("nvfp4", 70, 24, 64),
            ng.Groups.from_sizes(sizes),
        )
    elif site.kernel in ("cuda.multistage", "cuda.wgmma"):
        with pytest.raises(ng.UnsupportedError, match="K-grouped"):
            site.grouped_gemm(
                ones(BF16, 4, 320), ones("nvfp4", 8, 320), ng.Groups.from_sizes(sizes, "k")
            )
    else:
        check_exact(
            site,
            integers(BF16, 4, 320),
            integers("nvfp4", 8, 320),
            ng.Groups.from_sizes(sizes, "k"),
        )


@on([TRITON[0], MMA, MULTISTAGE, WGMMA])
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("rows", [40, 600, pytest.param(9000, marks=pytest.mark.full_size)])
def test_many_tiles_for_each_block_with_skewed_routing(site, rows, gathers):
    a, b = site.put(integers(BF16, rows, 832)), site.put(integers("mxfp4", 24, 1544, 832))
    sizes = torch.bincount(torch.randint(0, 24, (rows // 2,)), minlength=24)
    sizes[5] += rows // 2 - 3
    gather = torch.randperm(rows, device=site.device) if gathers else None
    check_exact(site, a, b, ng.Groups.from_sizes(sizes.to(site.device)), gather=gather)


@on(GENERAL)
def test_empty_everything(site):
    for m, experts, k in [(0, 2, 32), (5, 0, 32), (5, 2, 0), (5, 2, 32)]:
        sizes = torch.full((experts,), 2)
        check_exact(
            site, ones(BF16, m, k), ones("nvfp4", experts, 8, k), ng.Groups.from_sizes(sizes)
        )
    assert site.grouped_gemm([], []) == []


@on(FP4)
def test_nvfp4_experts_with_an_alpha_each(site):
    groups = ng.Groups.from_sizes(ints(115, 144, 8, 757))
    a, b = gaussian("nvfp4", 1024, 256, groups=groups), gaussian("nvfp4", 4, 128, 256)
    epilogue = ng.Epilogue(alpha=torch.rand(4) + 0.5)
    result = site.grouped_gemm(a, b, groups, epilogue=epilogue)
    assert result.dtype == BF16
    expected = ng.reference.grouped_gemm(a, b, groups, epilogue=epilogue)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=2.0**-8, atol=1e-4)


@on([*GENERAL, FP8, FP8_BLOCKS])
def test_fp8_scaled_per_tensor_row_and_block(site):
    pairs = [("fp8_tensor", "fp8_tensor"), ("fp8_row", "fp8_row"), ("fp8_1x128", "fp8_128x128")]
    groups = ng.Groups.from_sizes(ints(100, 0, 37))
    for first, second in {"vendor.fp8": pairs[:2], "vendor.fp8_blocks": pairs[2:]}.get(
        site.kernel, pairs
    ):
        a, b = gaussian(first, 140, 640, groups=groups), gaussian(second, 3, 256, 640)
        expected = ng.reference.grouped_gemm(a, b, groups)
        miss = site.grouped_gemm(a, b, groups, out_dtype=FP32).cpu() - expected
        assert miss.norm() < (1e-3 if site.has_fp8_cores else 2e-5) * expected.norm()


@on(FP4)
def test_lists(site):
    shapes = [(5, 40, 64), (0, 8, 32), (70, 9, 288), (1, 300, 96)]
    a = [site.put(integers(BF16, m, k)) for m, _, k in shapes]
    b = [site.put(integers("nvfp4", n, k)) for _, n, k in shapes]
    a[2], b[3] = offset_copy(a[2]), replaced(b[3], scale=offset_copy(b[3].scale))
    bias = [site.put(integers(FP32, n)) for _, n, _ in shapes]
    epilogue = site.put(
        ng.Epilogue(
            torch.tensor([1, 2, 0.5, -1]), 2.0, [integers(FP16, m, n) for m, n, _ in shapes]
        )
    )
    guards = [Guarded((m, n), FP32, site.device) for m, n, _ in shapes]
    results = site.grouped_gemm(
        a, b, bias=bias, epilogue=epilogue, out=[each.out for each in guards]
    )
    expected = ng.reference.grouped_gemm(a, b, bias=bias, epilogue=epilogue)
    for result, values, guarded in zip(results, expected, guards, strict=True):
        assert result is guarded.out
        assert_same(result, values)
        guarded.assert_intact()


@on_each_device
def test_lists_may_mix_formats_and_alignments(device):
    a = [
        integers(kind, 6, k).to(device)
        for kind, k in ((BF16, 64), (BF16, 45), ("mxfp8", 64), (BF16, 0))
    ]
    b = [
        integers(kind, 9, k).to(device)
        for kind, k in (("nvfp4", 64), ("nvfp4", 45), ("fp8_row", 64), ("nvfp4", 0))
    ]
    b[0] = replaced(b[0], data=offset_copy(b[0].data))
    for result, expected in zip(
        ng.grouped_gemm(a, b, out_dtype=FP32), ng.reference.grouped_gemm(a, b), strict=True
    ):
        assert_same(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [E4M3, "mxfp4"], ids=str)
def test_the_last_expert_lies_past_two_to_the_31(format):
    last, count = integers(format, 2048, 2048).to("cuda"), 513 if format == E4M3 else 1025

    def stacked(part):
        room = torch.empty(count, *part.shape, dtype=torch.uint8, device="cuda")
        room[-1] = part.view(torch.uint8)
        return room.view(part.dtype)

    b = (
        stacked(last)
        if format == E4M3
        else ng.ScaledTensor(stacked(last.data), stacked(last.scale), format)
    )
    sizes = torch.zeros(count, dtype=torch.int32, device="cuda")
    sizes[-1] = 20
    a = integers(BF16, 20, 2048).cuda()
    assert_same(
        ng.grouped_gemm(a, b, ng.Groups.from_sizes(sizes), out_dtype=FP32),
        ng.reference.gemm(a, last),
    )


@pytest.mark.parametrize("rows", [2, 400])
def test_on_a_cpu_an_expert_without_tokens_costs_nothing(rows):
    """Multiplying, or even copying, all these experts would take hours."""
    one = ones("nvfp4", 1, 1024, 4096)
    experts = replaced(
        one, data=one.data.expand(10**6, -1, -1), scale=one.scale.expand(10**6, -1, -1), shape=None
    )
    sizes = torch.zeros(10**6, dtype=torch.int64).index_fill(0, torch.tensor([7, 300]), rows)
    assert (
        ng.grouped_gemm(ones(FP32, 2 * rows, 4096), experts, ng.Groups.from_sizes(sizes)) == 4096
    ).all()


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("bad sizes", r"sizes\[0\] is -5.*negative"),
        ("bad ends", "negative"),
        ("bad starts", r"starts\[1\] is -3"),
    ],
)
def test_validate_raises_where_products_clamp(edges, message):
    with pytest.raises(ValueError, match=message):
        EDGES[edges]("m").validate()


def test_validate_checks_order_and_extent():
    EDGES["starts"]("m").validate(131)
    with pytest.raises(ValueError, match="total reaches 131, past the end"):
        EDGES["starts"]("m").validate(130)
    with pytest.raises(ValueError, match=r"ends\[1\] is 3, which is out of order"):
        ng.Groups.from_ends(ints(4, 3)).validate()


@on(ALONG_K)
def test_an_empty_group_along_k_is_zero_even_under_nan_scales(site):
    b = replaced(ones("nvfp4", 8, 64), global_scale=torch.tensor(torch.nan))
    b.scale[:] = 0x7F
    result = site.grouped_gemm(
        ones(BF16, 4, 64), b, ng.Groups.from_starts(ints(5, 5), 2**70, axis="k")
    )
    assert not result[0].any() and result[1].isnan().all()
