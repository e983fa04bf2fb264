"""`scaled_grouped_mm`, in torch's two signatures and four forms."""

import pytest
import torch
import torch.nn.functional as F
from compat_support import E8M0, FORMS, case, joined, poison, to
from support import BF16, E4M3, FP32, assert_same, ints, on_each_device
from torch.nn.functional import ScalingType

import narrowgemm as ng

# What the offsets divide: M, K, N or nothing.
PAIRS = [("row", "row"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]
PAIRS += [("mxfp8", "mxfp4"), ("row", "mxfp4")]


def assert_both_calls_are_exact(each, device="cpu"):
    first = ng.compat.scaled_grouped_mm(**to(device, each.v1()), out_dtype=FP32)
    second = ng.compat.functional.scaled_grouped_mm(**to(device, each.v2()), output_dtype=FP32)
    for result in (first, second):
        assert result.is_contiguous()
        assert_same(result, each.expected())


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_and_scaling_type_is_exact_beside_poisoned_padding(form, kinds):
    assert_both_calls_are_exact(case(form, kinds))
    assert_both_calls_are_exact(case(form, kinds, spare=32))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["row", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_on_a_gpu(form, kind):
    assert_both_calls_are_exact(case(form, (kind, kind), spare=32), "cuda")


@pytest.mark.parametrize("kind", ["row", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("form", FORMS[:3])
def test_empty_groups_first_last_and_throughout(form, kind):
    for sizes, spare in [([0, 128, 256, 0], 0), ([0, 0], 32), ([0, 0], 0), ([32], 0)]:
        assert_both_calls_are_exact(case(form, (kind, kind), sizes, spare))


@pytest.mark.parametrize(("kind", "sizes"), [("row", [5, 1, 42]), ("nvfp4", [16, 80, 22])])
def test_groups_along_k_of_sizes_that_torch_refuses(kind, sizes):
    assert_both_calls_are_exact(case("2x2", (kind, kind), sizes))


@pytest.mark.parametrize("form", FORMS)
def test_unswizzled_scales(form):
    each = case(form, ("mxfp8", "mxfp4"))
    result = ng.compat.functional.scaled_grouped_mm(**each.v2(swizzle=False))
    assert_same(result, each.expected().to(BF16))


@pytest.mark.parametrize("form", FORMS)
def test_a_tensor_scale_for_each_group(form):
    each = case(form, ("tensor", "tensor"))
    arguments = each.v2()
    assert_same(ng.compat.functional.scaled_grouped_mm(**arguments), each.expected().to(BF16))


@pytest.mark.parametrize("form", FORMS)
def test_a_global_scale_for_each_group_where_an_empty_one_has_none(form):
    each = case(form, ("nvfp4", "nvfp4"))
    arguments, unused = each.v2(), 1.0 if form == "3x3" else torch.inf
    by_a, by_b = torch.tensor([0.5, unused, 2, 0.25]), torch.tensor([4, unused, 0.125, 1])
    for letter, scale in (("a", by_a), ("b", by_b)):
        arguments[f"scale_{letter}"] = [arguments[f"scale_{letter}"], scale]
        arguments[f"scale_recipe_{letter}"] = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    expected = each.expected(lambda i, product: product * (by_a * by_b).nan_to_num(0, 0)[i])
    assert_same(ng.compat.functional.scaled_grouped_mm(**arguments), expected.to(BF16))


def test_row_scales_of_an_empty_group_along_k_are_unused():
    each = case("2x2", ("row", "row"))
    arguments = each.v1()
    arguments["scale_a"].view(4, -1)[1] = torch.nan
    assert_same(ng.compat.scaled_grouped_mm(**arguments), each.expected().to(BF16))


def test_tokens_in_1x128_blocks_times_experts_in_128x128():
    each = case("2x3", ("1x128", "128x128"), n=256, k=640)
    arguments = each.v2()
    arguments["scale_b"] = F.pad(arguments["scale_b"], (0, 3), value=torch.nan).mT
    assert_same(ng.compat.functional.scaled_grouped_mm(**arguments), each.expected().to(BF16))


@pytest.mark.parametrize("kind", ["row", "mxfp8"])
@pytest.mark.parametrize("form", FORMS)
def test_bias_and_scale_result(form, kind):
    each = case(form, (kind, kind), spare=0 if form == "3x2" else 32)
    biases = [torch.randint(-64, 64, (len(b.data),)).float() for b in each.b]
    bias = torch.cat(biases) if form == "3x2" else torch.stack(biases)
    result = ng.compat.scaled_grouped_mm(
        **each.v1(), bias=bias, scale_result=torch.tensor(0.25), out_dtype=E4M3
    )
    expected = each.expected(lambda group, product: (product + biases[group]) / 4)
    assert_same(result, expected.clamp(-448, 448).to(E4M3))


def test_scale_buffers_may_be_longer_than_their_groups_need():
    each = case("2x3", ("mxfp8", "mxfp8"))
    arguments = each.v1()
    scale = arguments["scale_a"]
    arguments["scale_a"] = joined(torch.cat, [scale, poison(scale, 138, scale.shape[1])])
    assert_same(ng.compat.scaled_grouped_mm(**arguments), each.expected().to(BF16))


def test_a_group_whose_scales_are_missing_is_nan():
    each = case("2x3", ("mxfp8", "mxfp8"))
    arguments, expected = each.v1(), each.expected()
    arguments["scale_a"], expected[-5:] = arguments["scale_a"][:-128], torch.nan
    assert_same(ng.compat.scaled_grouped_mm(**arguments, out_dtype=FP32), expected)


def test_a_group_that_starts_inside_a_block_is_nan():
    each = case("2x2", ("mxfp8", "mxfp8"), [48, 48, 64])
    expected = each.expected()
    expected[1] = torch.nan
    assert_same(ng.compat.scaled_grouped_mm(**each.v1(), out_dtype=FP32), expected)


@pytest.mark.hopper
@pytest.mark.parametrize("form", FORMS)
def test_torch_agrees_on_row_scales(form):
    each = case(form, ("row", "row"), [32, 16, 144, 64], m=64)
    for ours, theirs, arguments in (
        (ng.compat.scaled_grouped_mm, torch._scaled_grouped_mm, each.v1() | {"out_dtype": BF16}),
        (ng.compat.functional.scaled_grouped_mm, F.scaled_grouped_mm, each.v2()),
    ):
        assert_same(theirs(**to("cuda", arguments)), each.expected().to(BF16))
        assert_same(ours(**to("cuda", arguments)), each.expected().to(BF16))


@on_each_device
@pytest.mark.parametrize("form", FORMS[:3])
def test_offsets_out_of_range_and_order_are_clamped(form, device):
    each = case(form, ("mxfp8", "mxfp8"), [0, 160, 0, 32], spare=0)
    arguments = to(device, each.v1() | {"offs": ints(-7, 160, 32, 2**31 - 1)})
    assert_same(ng.compat.scaled_grouped_mm(**arguments, out_dtype=FP32), each.expected())


NARROW = torch.ones(512, 3).to(E8M0)
BAD = [
    ("2x3", "row", {"offs": None}, ValueError, "offs is None"),
    ("3x3", "row", {"offs": ints(1, 2, 3, 4)}, ValueError, "offs is given"),
    ("2x3", "row", {"offs": [3, 3, 133, 138]}, TypeError, "offs is a list"),
    ("2x3", "row", {"offs": torch.ones(4)}, TypeError, "offs has dtype torch.float32"),
    ("2x3", "row", {"offs": ints(0, 3, 3, 133, 138)}, ValueError, "mat2 has 4 matrices; .* 5"),
    ("2x3", "row", {"offs": ints(1, 2, 3, 4).to("meta")}, ValueError, "offs is on meta"),
    ("2x3", "row", {"scale_a": torch.ones(4)}, ValueError, r"scale_a .* expected \(138,\)"),
    ("2x3", "row", {"scale_b": torch.ones(48, 4)}, ValueError, r"scale_b .* expected \(4, 48\)"),
    ("2x2", "row", {"scale_a": torch.ones(130)}, ValueError, r"scale_a .* expected \(520,\)"),
    ("3x2", "row", {"bias": torch.ones(4, 138)}, ValueError, r"bias .* expected \(138,\)"),
    ("2x3", "mxfp8", {"scale_a": NARROW}, ValueError, r"scale_a .*padded to 128, 8\)"),
    ("2x3", "mxfp8", {"scale_b": NARROW}, ValueError, r"scale_b .* padded to \(4, 128, 8\)"),
    ("2x2", "mxfp8", {"scale_a": NARROW}, ValueError, r"scale_a .* expected \(256, each"),
]


@pytest.mark.parametrize(("form", "kind", "changes", "error", "message"), BAD)
def test_bad_arguments_are_named(form, kind, changes, error, message):
    with pytest.raises(error, match=message):
        ng.compat.scaled_grouped_mm(**case(form, (kind, kind)).v1() | changes)


def test_groups_may_not_cut_blocks_of_128():
    with pytest.raises(ValueError, match="scale_a is fp8_1x128, whose blocks offs could cut"):
        ng.compat.functional.scaled_grouped_mm(**case("2x2", ("1x128", "1x128")).v2())
    each = case("2x3", ("128x128", "1x128"), [128])
    with pytest.raises(ValueError, match="scale_a is fp8_128x128, whose blocks offs could cut"):
        ng.compat.functional.scaled_grouped_mm(**each.v2() | {"scale_a": torch.ones(4, 1)})
