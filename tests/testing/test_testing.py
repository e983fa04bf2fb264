"""The reference, the integer operands and the checker, which all other tests lean on."""

import math

import pytest
import torch
from support import (
    BF16,
    E4M3,
    E5M2,
    FLOAT8,
    FP16,
    FP32,
    NAMES,
    UNNAMED,
    assert_same,
    from_values,
    gaussian,
    ints,
    on_each_device,
    replaced,
)

import narrowgemm as ng
from narrowgemm.testing import assert_gemm_close, integer_operand, integer_operands


def right(a, b, dtype=FP32, **options):
    return ng.reference.gemm(a, b, out_dtype=dtype, **options)


def complaint(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        assert_gemm_close(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "kinds",
    [
        (BF16, FP16),
        (torch.float64, E4M3),
        ("nvfp4", "nvfp4"),
        ("mxfp8", "mxfp4"),
        (FP32, "fp8_row"),
    ],
    ids=str,
)
def test_the_reference_takes_any_operands_and_returns_float64(kinds, batch):
    a, b = [gaussian(kind, *batch, rows, 70) for kind, rows in zip(kinds, (5, 6), strict=True)]
    x, w = [v.double() if torch.is_tensor(v) else v.dequantize(torch.float64) for v in (a, b)]
    torch.testing.assert_close(ng.reference.gemm(a, b), x @ w.mT, rtol=1e-13, atol=1e-13)
    assert ng.reference.gemm(a, b, out_dtype=FP16).dtype == FP16


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_the_reference_saturates_narrow_types(dtype):
    result = right(torch.tensor([[1e9], [-math.inf], [math.nan]]), torch.ones(1, 1), dtype)
    largest = torch.finfo(dtype).max
    assert result.dtype == dtype
    assert_same(result[:, 0], torch.tensor([largest, -largest, math.nan]))


@pytest.mark.parametrize("kind", [BF16, E5M2, *NAMES, *UNNAMED], ids=str)
def test_integer_products_are_exact_in_any_order(kind):
    a, b = integer_operands(kind, kind, 3, 4, 2**11 + 3)
    terms = (ng.reference.dequantize(a)[:, None] * ng.reference.dequantize(b)).float()
    units = terms * (16 if getattr(a, "global_scale", None) else 4)
    assert units.abs().max() <= 144 and (units % 1 == 0).all() and units.unique().numel() > 8
    for order in (terms.sort().values, terms.flip(-1)):
        assert_same(torch.from_numpy(order.numpy().cumsum(-1)[..., -1]), ng.reference.gemm(a, b))


@on_each_device
def test_integer_operands_follow_their_generator_to_any_device_and_layout(device):
    def make(**options):
        generator = torch.Generator().manual_seed(3)
        return integer_operand("NVFP4", (2, 5, 77), generator=generator, **options)

    moved = make(device=device, scale_layout="swizzled")
    assert (moved.shape, moved.device.type, moved.scale_layout) == ((2, 5, 77), device, "swizzled")
    assert_same(moved.dequantize(), make().dequantize())
    assert make().scale.unique().numel() == 3 and make().global_scale == 0.5


@on_each_device
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, *FLOAT8], ids=str)
def test_right_results_pass(dtype, device):
    a, b = gaussian(BF16, 2, 9, 100).to(device) * 64, gaussian("nvfp4", 2, 20, 100).to(device)
    assert_gemm_close(ng.gemm(a, b, out_dtype=dtype, backend="eager").cpu(), a, b)


@pytest.fixture(params=["integers", "gaussian"])
def nvfp4(request):
    if request.param == "integers":
        return integer_operands("nvfp4", "nvfp4", 16, 24, 1024)
    return gaussian("nvfp4", 16, 1024), gaussian("nvfp4", 24, 1024)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_it_catches_swapped_nibbles(nvfp4, dtype):
    a, b = nvfp4
    swapped = replaced(b, data=b.data << 4 | b.data >> 4)
    assert "from [0, 0] to [15, 23]" in complaint(right(a, swapped, dtype), a, b)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_it_catches_one_misplaced_scale(nvfp4, dtype):
    a, b = nvfp4
    scale = b.scale.clone()
    scale[7, scale[7].argmin()] = scale[7].max()
    message = complaint(right(a, replaced(b, scale=scale), dtype), a, b)
    assert message.count(", 7]") == 3 and "global scale" not in message


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("factor", [2, 1.05])
def test_it_catches_a_wrong_global_scale(nvfp4, dtype, factor):
    a, b = nvfp4
    result = right(a, replaced(b, global_scale=b.global_scale * factor), dtype)
    assert f"is {factor} times float64's, as from a wrong global scale" in complaint(result, a, b)


@pytest.mark.parametrize(
    ("kind", "options", "more"),
    [
        (BF16, {}, 0),
        (BF16, {"fp8_cores": True}, 2.0**-6),
        ("fp8_row", {}, 2.0**-6),
        ("fp8_row", {"precision": "exact"}, 0),
        (E4M3, {"fp8_cores": False}, 0),
        ("mxfp8", {}, 0),
        ("mxfp8", {"precision": "fast"}, 2.0**-6),
    ],
    ids=str,
)
def test_the_bound_is_the_contracts(kind, options, more):
    a, b = integer_operands(kind, kind, 4, 5, 112)
    x, w = ng.reference.dequantize(a), ng.reference.dequantize(b)
    bound = (128 * 2.0**-23 + more) * (x.abs() @ w.abs().T)
    assert_gemm_close(x @ w.T - 0.999 * bound, a, b, **options)
    assert "20 of 20" in complaint(x @ w.T + 1.001 * bound, a, b, **options)


@pytest.mark.parametrize("dtype", [BF16, FP16, *FLOAT8], ids=str)
def test_the_next_number_of_the_results_type_is_wrong(dtype):
    a, b = torch.tensor([[1.5]]), torch.ones(1, 1)
    bits = right(a, b, dtype).view(torch.uint8 if dtype in FLOAT8 else torch.int16)
    assert "where float64 gives 1.5," in complaint((bits + 1).view(dtype), a, b)


def test_the_worst_element_is_worst_against_its_own_bound():
    a, b = torch.tensor([[1.0], [1e6], [1.0]]), torch.ones(4, 1)
    result = right(a, b)
    result[1, 3] += 100
    result[2, 1] += 0.5
    assert complaint(result, a, b) == (
        "2 of 12 elements are wrong, all from [1, 1] to [2, 3]. The worst is at [2, 1]: "
        "1.5 where float64 gives 1, off by 0.5 where 2.09e-06 is allowed."
    )
    assert "has shape (4, 3); expected (3, 4)" in complaint(result.T, a, b)


def test_nan_and_inf_must_be_just_where_float64_has_them():
    a, b = torch.tensor([[1.0], [math.nan], [math.inf], [1e5]]), torch.ones(1, 1)
    assert_gemm_close(right(a, b, FP16), a, b)
    faults = [(0, math.nan), (0, math.inf), (1, 0), (1, math.inf), (2, 6e4), (2, -math.inf)]
    for row, value in [*faults, (2, math.nan), (3, 65504), (3, -math.inf)]:
        result = right(a, b, FP16)
        result[row] = value
        assert f"worst is at [{row}, 0]" in complaint(result, a, b)
    assert "inf where" in complaint(torch.tensor([[math.inf]], dtype=FP16), b * 65504, b)


def test_addends_widen_the_bound_only_by_their_rounding():
    a, b = gaussian(BF16, 3, 6, 64), gaussian("mxfp4", 3, 8, 64)
    c, alpha = 1000 * torch.randn(3, 6, 8), torch.tensor([-0.3, 1e-6, 7])
    options = {"bias": torch.randn(3, 8), "epilogue": ng.Epilogue(alpha, -0.7, c, "relu")}
    result = ng.gemm(a, b, out_dtype=FP32, backend="eager", **options)
    assert_gemm_close(result, a, b, **options)
    result[1, 2, 3] += 1e-6 * (c[1, 2, 3].abs() + 5)
    assert "worst is at [1, 2, 3]" in complaint(result, a, b, **options)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "groups", "gather"),
    [
        ((9, 64), (2, 5, 64), ng.Groups.from_sizes(ints(3, 4)), None),
        ((4, 64), (2, 5, 64), ng.Groups.from_ends(ints(2, 3)), ints(3, -1, 0, 1)),
        ((2, 6, 64), (2, 5, 64), ng.Groups.masked(ints(6, 2)), None),
        ((6, 64), (5, 64), ng.Groups.from_sizes(ints(40, 0), axis="k"), None),
    ],
)
def test_groups(a_shape, b_shape, groups, gather):
    arguments = gaussian(BF16, *a_shape), gaussian("mxfp4", *b_shape), groups
    result = ng.grouped_gemm(*arguments, gather=gather, backend="eager")
    assert_gemm_close(result, *arguments, gather=gather)
    result.view(-1)[-1] = 2.0**-100
    message = complaint(result, *arguments, gather=gather)
    assert f"worst is at {[size - 1 for size in result.shape]}" in message and "gives 0," in message


def test_lists():
    a, b = [gaussian(BF16, m, 32) for m in (2, 3)], [gaussian("nvfp4", n, 32) for n in (4, 5)]
    results = ng.grouped_gemm(a, b, backend="eager")
    assert_gemm_close(results, a, b)
    results[1][2, 4] += 1
    assert complaint(results, a, b).startswith("In group 1 of the lists: 1 of 15")
    assert "has 1 results; expected 2" in complaint(results[:1], a, b)


def test_fast_allows_what_underflows_and_no_more():
    a = from_values(torch.ones(1, 64), torch.tensor([[2.0**20, 1]]), "mxfp8")
    b = torch.cat([torch.zeros(1, 32), torch.ones(1, 32)], 1)
    flushed = torch.zeros(1, 1)
    assert_gemm_close(flushed, a, b, precision="fast")
    assert_gemm_close(flushed, b, a, precision="fast")
    assert "gives 32" in complaint(flushed, a, b)
    assert "gives 32" in complaint(flushed - 1, a, b, precision="fast")


ONE = torch.ones(1, 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: assert_gemm_close([1], ONE, ONE), TypeError, "actual is a list"),
        (lambda: assert_gemm_close(ONE, [ONE], [ONE]), TypeError, "actual is a Tensor"),
        (lambda: assert_gemm_close(ONE.int(), ONE, ONE), TypeError, "actual has dtype"),
        (lambda: assert_gemm_close(ONE, ONE, None), TypeError, "b is a NoneType"),
        (lambda: assert_gemm_close(ONE, ONE, ONE, gather=ints(0)), ValueError, "gather is given"),
        (lambda: assert_gemm_close(ONE, ONE, ONE, precision="hi"), ValueError, "precision is"),
        (
            lambda: assert_gemm_close(ONE, ONE, ONE, epilogue=ng.Epilogue(activation="silu")),
            ValueError,
            "activation 'silu'",
        ),
        (lambda: integer_operand("nvfp5", (1, 1)), ValueError, "kind is 'nvfp5'.*mean 'nvfp4'"),
        (lambda: integer_operand(torch.int8, (1, 1)), TypeError, "kind has dtype"),
        (lambda: integer_operand(BF16, 4), ValueError, "shape is 4"),
        (lambda: integer_operands(BF16, BF16, 1, -1, 1), ValueError, r"shape is \(-1, 1\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
