"""The convention of nvFuser and SGLang."""

import pytest
import torch
import torch.nn.functional as F
from compat_support import (
    ALPHA,
    EXPERT_SIZES,
    FP4,
    assert_same_bits,
    experts,
    joined,
    offsets_of,
    poison,
    swizzled,
    to,
)
from support import BF16, E4M3, FP16, FP32, assert_same, ints, on_each_device

import narrowgemm as ng


@on_each_device
@pytest.mark.parametrize("with_total", [False, True])
@pytest.mark.parametrize("spare", [0, 32])
def test_the_product_is_exact_and_spare_rows_are_zero(spare, with_total, device):
    arguments, expected = experts(spare=spare, with_total=with_total)
    assert_same(ng.compat.nvfp4_grouped_mm(**to(device, arguments), out_dtype=FP32), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("sizes", [[0, 128, 129, 0], [0, 0, 0, 0]])
def test_bytes_by_position_with_empty_experts(sizes, dtype):
    arguments, expected = experts(sizes, spare=2)
    raw = [x.view(torch.uint8) if x.element_size() == 1 else x for x in arguments.values()]
    assert_same(ng.compat.nvfp4_grouped_mm(*raw, dtype), expected.to(dtype))


def test_offsets_are_followed_where_they_leave_gaps():
    arguments, expected = experts()
    scale = arguments["a_scale"]
    arguments["a_scale"] = joined(torch.cat, [scale[:128], poison(scale, 256, 12), scale[128:]])
    arguments["blockscale_offsets"] = ints(0, 128, 384, 640)
    arguments["problem_sizes"][2, 0], expected[103:133] = 100, 0
    assert_same(ng.compat.nvfp4_grouped_mm(**arguments, out_dtype=FP32), expected)


@pytest.mark.parametrize("origin", [-128, 512, 2**31 - 1])
def test_an_expert_whose_scales_lie_outside_the_buffer_is_nan(origin):
    arguments, expected = experts()
    arguments["blockscale_offsets"][0], expected[:3] = origin, torch.nan
    assert_same(ng.compat.nvfp4_grouped_mm(**arguments, out_dtype=FP32), expected)


def test_quantising_multiplies_by_the_encode_scale():
    x = torch.zeros(2, 32)
    x[0, :2], x[1, 16:18] = torch.tensor([0.25, 3.0]), torch.tensor([-12.0, 4.0])
    data, scale = ng.compat.nvfp4_quantize(x, 8.0)
    assert (data.dtype, scale.dtype) == (FP4, E4M3)
    codes = torch.zeros(2, 16, dtype=torch.uint8)
    codes[0, 0], codes[1, 8] = 0x71, 0x4F
    assert_same_bits(data, codes)
    assert_same_bits(scale, swizzled(torch.tensor([[4.0, 0], [0, 16]]).to(E4M3), 0).view(128, 4))


def test_zeros_stay_zeros_under_the_infinite_encode_scale_of_their_amax():
    x = torch.zeros(2, 32)
    for part in ng.compat.nvfp4_quantize(x, 2688 / x.abs().max()):
        assert not part.view(torch.uint8).any()


def quantised_apart(parts, encode):
    packed = [
        ng.quantize(x, "nvfp4", global_scale=1 / g) for x, g in zip(parts, encode, strict=True)
    ]
    return [each.data for each in packed], [swizzled(each.scale, 0) for each in packed]


@on_each_device
def test_a_stack_is_quantised_matrix_by_matrix(device):
    x, encode = torch.randn(3, 130, 96).to(BF16), torch.tensor([300.0, 41.5, 7.0])
    data, scale = ng.compat.nvfp4_quantize(x.to(device), encode.to(device))
    datas, scales = quantised_apart(x, encode)
    assert_same_bits(data, torch.stack(datas))
    assert_same_bits(scale, torch.stack(scales).view(3, 256, 8))


@on_each_device
@pytest.mark.parametrize("given", ["starts", "total", "derived"])
def test_experts_are_quantised_apart_with_zeros_for_padding(given, device):
    x, encode = torch.randn(138, 96).to(BF16), torch.tensor([300.0, torch.inf, 41.5, 7.0])
    datas, scales = quantised_apart(x.split(EXPERT_SIZES), encode)
    offsets = offsets_of(EXPERT_SIZES, given == "total")
    if given == "total":
        x = F.pad(x, (0, 0, 0, 6), value=torch.nan)
        datas.append(torch.zeros(6, 48, dtype=torch.uint8))
    if given == "derived":
        del offsets["blockscale_offsets"]
    data, scale = ng.compat.nvfp4_quantize(x.to(device), encode.to(device), **to(device, offsets))
    assert_same_bits(data, torch.cat(datas))
    assert len(scale) == (512 if device == "cpu" else 640)
    assert_same_bits(scale[:512], torch.cat(scales).view(512, 8))
    assert not scale[512:].view(torch.uint8).any()


def test_one_encode_scale_beside_two_offsets_serves_two_experts():
    x = torch.randn(8, 32)
    data, scale = ng.compat.nvfp4_quantize(x, torch.tensor([64.0]), ints(0, 3))
    datas, scales = quantised_apart(x.split([3, 5]), [64.0, 64.0])
    assert_same_bits(data, torch.cat(datas))
    assert_same_bits(scale, torch.cat(scales).view(256, 4))


@pytest.mark.parametrize("with_total", [False, True])
def test_quantised_experts_multiply_to_nearly_the_true_product(with_total):
    x, weights = torch.randn(138, 256), torch.randn(4, 64, 256) * ALPHA[:, None, None]
    by_x, by_weight = 2688 / x.abs().max(), 2688 / weights.abs().amax((1, 2))
    offsets = offsets_of(EXPERT_SIZES, with_total)
    a, a_scale = ng.compat.nvfp4_quantize(x, by_x, **offsets)
    b, b_scale = ng.compat.nvfp4_quantize(weights, by_weight)
    sizes = ints(*[(size, 64, 256) for size in EXPERT_SIZES])
    result = ng.compat.nvfp4_grouped_mm(
        a, b.mT, a_scale, b_scale, 1 / (by_x * by_weight), sizes, **offsets, out_dtype=FP32
    )
    for part, rows, weight in zip(
        result.split(EXPERT_SIZES), x.split(EXPERT_SIZES), weights, strict=True
    ):
        # Each operand is off by about a tenth.
        assert (part - rows @ weight.T).norm() <= 0.17 * (rows @ weight.T).norm()


BAD_PRODUCTS = [
    ({"a": torch.ones(138, 80)}, TypeError, "a has dtype torch.float32"),
    ({"b": torch.ones(4, 48, 80, dtype=torch.uint8)}, ValueError, "K is 160 and 96"),
    ({"b": torch.ones(4, 80, 80, dtype=torch.uint8)}, ValueError, "b has strides .* transposed"),
    ({"b": torch.ones(80, 48, dtype=torch.uint8)}, ValueError, r"expected \[E, K / 2, N\]"),
    ({"a_scale": torch.ones(512, 12)}, TypeError, "a_scale has dtype torch.float32"),
    ({"a_scale": torch.ones(512, 5).to(E4M3)}, ValueError, r"a_scale .*padded to 128, 12\)"),
    ({"b_scale": torch.ones(4, 48, 10).to(E4M3)}, ValueError, r"b_scale .* \(4, 128, 12\)"),
    ({"alpha": torch.ones(3)}, ValueError, r"alpha has shape \(3,\).*\(4,\)"),
    ({"problem_sizes": torch.ones(3, 3).int()}, ValueError, r"problem_sizes .* \(4, 3\)"),
    ({"expert_offsets": ints(0, 3)}, ValueError, "expert_offsets has 2 entries; expected 4 or 5"),
    ({"blockscale_offsets": torch.ones(4)}, TypeError, "blockscale_offsets has dtype"),
    ({"blockscale_offsets": ints(0, 0, 0, 0).to("meta")}, ValueError, "offsets is on meta"),
    ({"out_dtype": torch.int32}, TypeError, "out_dtype has dtype torch.int32"),
]
BAD_QUANTISING = [
    ({"x": torch.ones(4, 33)}, ValueError, "x has shape .* an even K"),
    ({"x": torch.ones(2, 4, 32), "expert_offsets": ints(0, 2)}, ValueError, "with offsets"),
    ({"encode_scale": 0.0}, ValueError, "encode_scale is 0.0"),
    ({"encode_scale": None}, TypeError, "encode_scale is a NoneType"),
    ({"encode_scale": torch.ones(4)}, ValueError, "encode_scale .* one element"),
    ({"encode_scale": torch.ones(1, device="meta")}, ValueError, "encode_scale is on meta"),
    ({"encode_scale": torch.ones(4), "expert_offsets": ints(0, 2)}, ValueError, r"\(2,\) for one"),
    ({"blockscale_offsets": ints(0, 128)}, ValueError, "expected expert_offsets too"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_PRODUCTS)
def test_bad_arguments_of_the_product_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ng.compat.nvfp4_grouped_mm(**experts()[0] | changes)


@pytest.mark.parametrize(("changes", "error", "message"), BAD_QUANTISING)
def test_bad_arguments_of_the_quantiser_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ng.compat.nvfp4_quantize(**{"x": torch.ones(4, 32), "encode_scale": 1.0} | changes)
