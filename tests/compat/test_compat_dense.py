"""`scaled_mm`, in torch's two signatures."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from compat_support import (
    E8M0,
    SWIZZLED,
    UNSWIZZLED,
    matrix,
    operands,
    swizzled,
    to,
    v1,
    v2,
)
from support import BF16, E4M3, E5M2, FLOAT8, FP16, FP32, assert_same, offset_copy, on_each_device
from torch.nn.functional import ScalingType

import narrowgemm as ng

PAIRS = [
    ("tensor", "tensor"),
    ("row", "row"),
    ("1x128", "1x128"),
    ("1x128", "128x128"),
    ("128x128", "1x128"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("mxfp8", "mxfp4"),
]
REFUSED_BY_TORCH = [("row", "tensor"), ("128x128", "128x128"), ("row", "nvfp4")]
TENSOR = ScalingType.TensorWise
NEEDS_CPU_ROW_SCALES = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")


def assert_both_calls_give(expected, a, b, device="cpu"):
    first = ng.compat.scaled_mm(**to(device, v1(a, b)), out_dtype=FP32)
    second = ng.compat.functional.scaled_mm(**to(device, v2(a, b)), output_dtype=FP32)
    for result in (first, second):
        assert result.dtype == FP32 and result.is_contiguous()
        assert_same(result, expected)


@on_each_device
@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_each_scaling_type_is_exact_whatever_its_padding_holds(kinds, device):
    a, b, expected = operands(kinds)
    assert_both_calls_give(expected, a, b, device)


@pytest.mark.parametrize("kinds", PAIRS + REFUSED_BY_TORCH, ids="-".join)
def test_sizes_at_which_scaling_types_look_alike_or_that_torch_refuses(kinds):
    shapes = [(1, 1, 128), (1, 16, 256), (128, 128, 128), (2, 2, 256), (256, 256, 256)]
    for shape in [*shapes, (3, 250, 138), (0, 16, 64), (4, 0, 64), (4, 16, 0)]:
        a, b, expected = operands(kinds, *shape)
        assert_both_calls_give(expected, a, b)


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("kind", ["row", "mxfp8"])
def test_every_float8_dtype(kind, dtype):
    a, b = matrix(kind, 5, 64, dtype), matrix(kind, 16, 64, dtype)
    assert_both_calls_give(a.values @ b.values.T, a, b)


@pytest.mark.parametrize(
    ("device", "kinds"),
    [
        ("cpu", PAIRS[0]),
        pytest.param("cpu", PAIRS[1], marks=NEEDS_CPU_ROW_SCALES),
        *[pytest.param("cuda", kinds, marks=pytest.mark.hopper) for kinds in PAIRS[:5]],
    ],
    ids=str,
)
def test_torch_agrees_where_it_runs(device, kinds):
    a, b, expected = operands(kinds, 256, 384, 1024)
    arguments = to(device, v1(a, b))
    assert_same(torch._scaled_mm(**arguments, out_dtype=BF16), expected.to(BF16))
    assert_same(ng.compat.scaled_mm(**arguments, out_dtype=BF16), expected.to(BF16))


@pytest.mark.hopper
@pytest.mark.parametrize("kinds", PAIRS[:5], ids="-".join)
def test_torch_agrees_on_declared_scaling_types_with_k_padded(kinds):
    a, b, expected = operands(kinds, 256, 384, 640)
    arguments = v2(a, b)
    for name in ("scale_a", "scale_b"):
        arguments[name] = arguments[name].nan_to_num(0.0)
    assert_same(F.scaled_mm(**to("cuda", arguments)), expected.to(BF16))
    assert_same(ng.compat.functional.scaled_mm(**to("cuda", arguments)), expected.to(BF16))


@pytest.mark.parametrize("swizzle", [SWIZZLED, [SWIZZLED, UNSWIZZLED]])
def test_nvfp4_takes_its_global_scale_second_in_a_list(swizzle):
    a, b, expected = operands(("nvfp4", "nvfp4"), 5, 16, 96)
    levels = [ScalingType.BlockWise1x16, TENSOR]
    result = ng.compat.functional.scaled_mm(
        a.data,
        b.data.T,
        [swizzled(a.scale), torch.tensor(0.5)],
        levels,
        [swizzled(b.scale).view(128, 8), torch.tensor([0.125])],
        levels,
        swizzle,
        swizzle,
    )
    assert_same(result, (expected / 16).to(BF16))


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4"])
def test_unswizzled_scales_of_the_size_that_swizzled_ones_have(kind):
    a, b, expected = operands((kind, kind), 128, 128, 256)
    for swizzle, shape in [(None, (128, 8)), (UNSWIZZLED, (128, 8)), (UNSWIZZLED, (-1,))]:
        scales = a.scale.view(shape), a.kind.scaling_type, b.scale.view(shape), b.kind.scaling_type
        result = ng.compat.functional.scaled_mm(a.data, b.data.T, *scales, swizzle, swizzle)
        assert_same(result, expected.to(BF16))


def test_a_rocm_build_reads_v1_mx_scales_unswizzled_as_torch_does(monkeypatch):
    a, b, expected = operands(("mxfp8", "mxfp8"), 16, 128, 256)
    padded = F.pad(a.scale.view(torch.uint8), (0, 0, 0, 112), value=0xFF).view(E8M0)
    monkeypatch.setattr(torch.version, "hip", "7.1.25421")
    assert_same(ng.compat.scaled_mm(a.data, b.data.T, padded, b.scale, out_dtype=FP32), expected)


@pytest.mark.parametrize("kind", ["row", "mxfp8"])
def test_row_major_weights_and_unaligned_storage(kind):
    a, b, expected = operands((kind, kind), 33, 24, 128)
    arguments = {name: offset_copy(value) for name, value in v1(a, b).items()}
    assert arguments["mat2"].is_contiguous()
    assert_same(ng.compat.scaled_mm(**arguments, out_dtype=FP32), expected)


def test_names_and_defaults_are_those_of_torch():
    for name in ("scaled_mm", "scaled_grouped_mm"):
        ours, theirs = [
            [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
            for function in (getattr(ng.compat.functional, name), getattr(F, name))
        ]
        assert ours == theirs
        schema = getattr(torch.ops.aten, f"_{name}").default._schema.arguments
        parameters = list(inspect.signature(getattr(ng.compat, name)).parameters)
        assert parameters[:9][: len(schema)] == ["input", *[each.name for each in schema[1:]]]


def test_result_dtypes_default_as_in_torch_and_fp8_saturates():
    a, b = matrix("row", 8, 64, E5M2), matrix("row", 16, 64)
    assert ng.compat.scaled_mm(**v1(a, b)).dtype == E5M2
    assert ng.compat.functional.scaled_mm(**v2(a, b)).dtype == BF16
    assert ng.compat.functional.scaled_mm(**v2(a, b), output_dtype=None).dtype == E5M2
    ones, one = torch.ones(16, 512).to(E4M3), torch.ones(())
    assert (ng.compat.scaled_mm(ones, ones.T, one, one).float() == 448).all()


@on_each_device
def test_scale_result_multiplies_an_fp8_result_with_its_bias_and_no_other(device):
    ones, one = torch.ones(16, 32, device=device).to(E4M3), torch.ones((), device=device)
    bias = torch.full((16,), 8.0, dtype=BF16, device=device)
    arguments = (ones, ones.T, one, one)
    assert (ng.compat.scaled_mm(*arguments, None, one / 2).float() == 16).all()
    assert (ng.compat.scaled_mm(*arguments, bias, one / 2).float() == 20).all()
    assert (ng.compat.scaled_mm(*arguments, bias, one / 2, BF16) == 40).all()


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_bias_and_options_that_change_nothing(dtype):
    a, b, product = operands(("nvfp4", "nvfp4"), 5, 16, 64)
    bias = torch.randint(-8, 8, (1, 16)).to(dtype)
    first = ng.compat.scaled_mm(**v1(a, b), bias=bias, out_dtype=dtype, use_fast_accum=True)
    second = ng.compat.functional.scaled_mm(
        **v2(a, b), bias=bias[0], output_dtype=dtype, contraction_dim=(1, 0), use_fast_accum=True
    )
    assert_same(first, (product + bias).to(dtype))
    assert_same(second, first)


@pytest.mark.parametrize("shape", [(5, 16), (0,)])
def test_out_sets_the_dtype_and_is_resized_if_empty(shape):
    a, b, expected = operands(("mxfp4", "mxfp4"), 5, 16, 64)
    out = torch.full(shape, torch.nan)
    assert ng.compat.scaled_mm(**v1(a, b), out=out) is out
    assert_same(out, expected)


BYTES = torch.zeros(512, dtype=torch.uint8)
BAD_V1 = [
    ("row", {"input": torch.ones(4, 256)}, TypeError, "input has dtype torch.float32"),
    ("row", {"mat2": torch.ones(1, 256, 16).to(E4M3)}, ValueError, "mat2 has shape .* a matrix"),
    ("row", {"mat2": torch.ones(128, 16).to(E4M3)}, ValueError, "K is 256 and 128"),
    ("row", {"scale_a": 1.0}, TypeError, "scale_a is a float"),
    ("row", {"scale_a": torch.ones(4)}, ValueError, r"scale_a has shape \(4,\).*\(4, 1\) for row"),
    ("row", {"scale_b": torch.ones(16, 1)}, ValueError, r"scale_b .*\(1, 16\) for row"),
    ("row", {"scale_b": torch.ones(1, device="meta")}, ValueError, "scale_b is on meta"),
    ("row", {"bias": torch.ones(4)}, ValueError, r"bias has shape \(4,\); expected \(16,\)"),
    ("row", {"bias": 1.0}, TypeError, "bias is a float"),
    ("row", {"scale_result": torch.ones(2)}, ValueError, "scale_result .* one element"),
    ("row", {"out_dtype": torch.int8}, TypeError, "out_dtype has dtype torch.int8"),
    ("row", {"out": torch.empty(4, 8)}, ValueError, r"out has shape \(4, 8\)"),
    ("row", {"out": torch.empty(4, 16), "out_dtype": BF16}, ValueError, "the dtype of out"),
    ("row", {"use_fast_accum": "yes"}, TypeError, "use_fast_accum is a str"),
    ("mxfp8", {"scale_a": BYTES}, TypeError, "scale_a has dtype torch.uint8"),
    ("mxfp8", {"scale_a": BYTES[:32].view(E8M0).view(4, 8)}, ValueError, "1024 swizzled scales"),
    ("mxfp8", {"scale_b": BYTES.repeat(2).view(E8M0).view(128, 8).T}, ValueError, "contiguous"),
    ("mxfp8", {"scale_a": BYTES.view(E4M3)}, TypeError, "input, for BlockWise1x16 scales,"),
    ("nvfp4", {}, TypeError, "out_dtype is None.*torch.bfloat16"),
]
BAD_V2 = [
    ("row", {"scale_recipe_a": "row"}, TypeError, "scale_recipe_a is a str; .* ScalingType"),
    ("row", {"scale_recipe_a": UNSWIZZLED}, TypeError, "scale_recipe_a is a .*SwizzleType"),
    ("row", {"scale_recipe_a": 6}, ValueError, "scale_recipe_a is 6"),
    ("row", {"scale_recipe_a": TENSOR}, ValueError, "scale_a .* one element"),
    ("row", {"scale_recipe_b": [TENSOR, ScalingType.RowWise]}, ValueError, "followed by Tensor"),
    ("row", {"swizzle_b": SWIZZLED}, ValueError, "swizzle_b swizzles an fp32 scale"),
    ("row", {"contraction_dim": (1, 1)}, ValueError, r"contraction_dim is \(1, 1\)"),
    ("row", {"output_dtype": torch.float64}, TypeError, "output_dtype has dtype"),
    ("1x128", {"scale_b": torch.ones(2, 16)}, ValueError, r"scale_b .* expected \(16, 2\)"),
    ("128x128", {"scale_b": torch.ones(2, 1)}, ValueError, r"scale_b .* expected \(4, 1\)"),
    ("mxfp8", {"swizzle_a": None}, ValueError, "swizzle_a is not given"),
    ("mxfp8", {"scale_a": BYTES.view(E4M3)}, TypeError, "scale_a, for BlockWise1x32,"),
    ("nvfp4", {"scale_recipe_a": [2, 0]}, ValueError, "scale_a holds 1 tensors; expected 2"),
]


@pytest.mark.parametrize(("kind", "changes", "error", "message"), BAD_V1)
def test_bad_v1_arguments_are_named(kind, changes, error, message):
    a, b, _ = operands((kind, kind), 4, 16, 256)
    with pytest.raises(error, match=message):
        ng.compat.scaled_mm(**v1(a, b) | changes)


@pytest.mark.parametrize(("kind", "changes", "error", "message"), BAD_V2)
def test_bad_v2_arguments_are_named(kind, changes, error, message):
    a, b, _ = operands((kind, kind), 4, 16, 256)
    with pytest.raises(error, match=message):
        ng.compat.functional.scaled_mm(**v2(a, b) | changes)


def test_a_square_grid_of_tiles_cannot_be_passed_transposed():
    a, b, _ = operands(("1x128", "128x128"), 4, 512, 512)
    with pytest.raises(ValueError, match="scale_b has stride 4 along K"):
        ng.compat.scaled_mm(**v1(a, b) | {"scale_b": b.scale})
    with pytest.raises(ValueError, match="scale_b has stride 4 along K"):
        ng.compat.functional.scaled_mm(**v2(a, b) | {"scale_b": b.scale})
