import pickle

import pytest
import torch
import torch.utils._pytree as pytree
from support import BF16, NAMES, UNNAMED, assert_same, assert_same_bytes, gaussian, ones, replaced

import narrowgemm as ng


def bytes_of(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize("shape", [(131, 77), (2, 3, 5, 160), (45,), (0, 32), (3, 0)], ids=str)
@pytest.mark.parametrize("format", NAMES + UNNAMED, ids=str)
def test_dequantize_agrees_with_the_reference(format, shape):
    operand = gaussian(format, *shape)
    assert operand.shape == shape
    assert_same(operand.dequantize(torch.float64), ng.reference.dequantize(operand))
    torch.testing.assert_close(
        operand.dequantize().double(), ng.reference.dequantize(operand), rtol=2e-7, atol=0
    )
    assert_same(operand.dequantize(BF16), operand.dequantize().to(BF16))
    assert_same_bytes(replaced(operand), operand)


def test_it_takes_torchs_narrow_dtypes_without_a_copy():
    operand = gaussian("nvfp4", 8, 64)
    data, scale = operand.data.view(torch.float4_e2m1fn_x2), operand.scale.view(torch.float8_e4m3fn)
    typed = ng.ScaledTensor(data, scale, "NVFP4", global_scale=operand.global_scale.reshape(1))
    assert typed.data is data and typed.scale is scale
    assert_same(typed[[5, 1]].dequantize(), operand.dequantize()[[5, 1]])
    assert typed.nbytes == 8 * 32 + 8 * 4 + 4


@pytest.mark.parametrize(
    ("format", "scale_shape"),
    [("fp8_row", (2, 5, 1)), ("fp8_row", (2, 5)), ("fp8_tensor", (2, 1, 1)), ("fp8_tensor", (2,))],
)
def test_row_and_tensor_scales_may_drop_unit_axes_and_be_16_bit(format, scale_shape):
    scale = (torch.rand(scale_shape) + 1).to(BF16)
    operand = ng.ScaledTensor(ones(torch.float8_e4m3fn, 2, 5, 32), scale, format)
    assert_same(operand.dequantize(), scale.reshape(2, -1, 1).expand(2, 5, 32))


@pytest.mark.parametrize("shape", [(), (3,), (3, 3)], ids=["scalar", "matrix", "row"])
def test_global_scales_follow_the_leading_axes(shape):
    scale = torch.rand(shape) + 1
    operand = replaced(ones("nvfp4", 3, 3, 16), global_scale=scale)
    assert_same(
        operand.dequantize(), scale.reshape(*shape, *[1] * (3 - len(shape))).expand(3, 3, 16)
    )


def test_swizzled_scales_lie_where_the_formula_says():
    linear = replaced(
        ones("mxfp4", 2, 200, 224), scale=torch.randint(1, 255, (2, 200, 7), dtype=torch.uint8)
    )
    swizzled = linear.with_scale_layout("swizzled")
    expected = torch.zeros(2, 2 * 2 * 512, dtype=torch.uint8)
    r, c = torch.arange(200)[:, None], torch.arange(7)
    expected[:, (r // 128 * 2 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = (
        linear.scale
    )
    assert torch.equal(swizzled.scale, expected.flatten())
    assert_same_bytes(swizzled.with_scale_layout("linear"), linear)


INDICES = [
    1,
    -1,
    slice(1, 3),
    (2, 7),
    (slice(None), slice(3, 9, 2)),
    (..., 4, slice(None)),
    [2, 0],
    (0, torch.tensor([3, 3, 1])),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
@pytest.mark.parametrize("kind", ["nvfp4", "swizzled", "mxfp6_e2m3", "fp8_row", "row globals"])
def test_indexing_matches_indexing_the_values(kind, index):
    operand = gaussian("nvfp4" if kind in ("swizzled", "row globals") else kind, 3, 10, 37)
    if kind == "swizzled":
        operand = operand.with_scale_layout("swizzled")
    if kind == "row globals":
        operand = replaced(operand, global_scale=torch.rand(3, 10))
    part = operand[index]
    assert_same(replaced(part).dequantize(), operand.dequantize()[index])
    assert part.scale_layout == operand.scale_layout


@pytest.mark.parametrize(
    ("format", "dim", "start", "length"),
    [
        ("nvfp4", -1, 32, 48),
        ("mxfp6_e3m2", 2, 256, 45),
        ("fp8_128x128", 1, 128, 2),
        ("fp8_tensor", 1, 3, 9),
        ("fp8_row", 2, 5, 7),
        ("mxfp4", 0, 1, 1),
        ("mxfp4", 2, 301, 0),
    ],
)
def test_narrow_is_a_view_of_the_same_values(format, dim, start, length):
    operand = gaussian(format, 2, 130, 301)
    part = operand.narrow(dim, start, length)
    assert_same(replaced(part).dequantize(), operand.dequantize().narrow(dim, start, length))
    assert part.data.untyped_storage().data_ptr() == operand.data.untyped_storage().data_ptr()


def test_a_cut_inside_a_block_names_the_nearest_valid_ones():
    with pytest.raises(ValueError, match=r"block of 16.*224 and 240"):
        ones("nvfp4", 4, 1856).narrow(1, 0, 232)
    with pytest.raises(ValueError, match=r"block of 128.*0 and 128"):
        ones("fp8_128x128", 256, 128)[64:]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e2m3", "fp8_tensor", "fp8_row", "fp8_128x128"])
def test_cat_and_stack_keep_each_part(format, dim):
    parts = [gaussian(format, 2, 128, 45) for _ in range(3)]
    values = [part.dequantize() for part in parts]
    assert_same(replaced(ng.cat(parts, dim)).dequantize(), torch.cat(values, dim))
    assert_same(replaced(ng.stack(parts, dim)).dequantize(), torch.stack(values, dim))
    assert_same(ng.stack([part[0] for part in parts]).dequantize(), torch.stack(values)[:, 0])


@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_cat_along_k_undoes_narrow(layout):
    whole = gaussian("nvfp4", 5, 75, scale_layout=layout)
    assert_same_bytes(ng.cat([whole.narrow(1, 0, 48), whole.narrow(1, 48, 27)], -1), whole)


def test_it_is_a_pytree_and_pickles():
    operand = gaussian("nvfp4", 3, 33)
    leaves, spec = pytree.tree_flatten(operand)
    assert len(leaves) == 3 and len(pytree.tree_leaves(gaussian("mxfp4", 3, 33))) == 2
    assert_same_bytes(pytree.tree_unflatten(leaves, spec), operand)
    assert_same_bytes(pickle.loads(pickle.dumps(operand)), operand)
    assert operand.to("meta").shape == (3, 33)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (
            lambda: ng.ScaledTensor(bytes_of(4, 16), bytes_of(2, 4), "nvfp4"),
            ValueError,
            r"scale has shape \(2, 4\); expected \(4, 2\)",
        ),
        (
            lambda: ng.ScaledTensor(bytes_of(4, 16), torch.ones(4, 2), "nvfp4"),
            TypeError,
            "scale.*float32",
        ),
        (
            lambda: ng.ScaledTensor(
                bytes_of(4, 32).view(torch.float8_e5m2), bytes_of(4, 1), "mxfp8"
            ),
            TypeError,
            "data.*e5m2",
        ),
        (
            lambda: ng.ScaledTensor(bytes_of(4, 16), bytes_of(4, 2), "fp4"),
            ValueError,
            "format is 'fp4'.*nvfp4",
        ),
        (
            lambda: ng.ScaledTensor(bytes_of(4, 16), bytes_of(4, 2), "nvfp4", shape=(4, 30)),
            ValueError,
            "shape is",
        ),
        (
            lambda: ng.ScaledTensor(bytes_of(4, 16), bytes_of(8), "nvfp4", scale_layout="swizzled"),
            ValueError,
            r"expected \(512,\)",
        ),
        (
            lambda: ng.ScaledTensor(bytes_of(4, 16), bytes_of(4, 2).to("meta"), "nvfp4"),
            ValueError,
            "scale is on meta",
        ),
        (
            lambda: replaced(ones("nvfp4", 4, 16), global_scale=torch.ones(3)),
            ValueError,
            "global_scale has shape",
        ),
        (
            lambda: ones("fp8_row", 4, 16).with_scale_layout("swizzled"),
            ValueError,
            "needs 'linear'",
        ),
        (lambda: ones("nvfp4", 4, 16).to(BF16), TypeError, "dequantize"),
        (lambda: ones("nvfp4", 4, 32)[:, :16], IndexError, "use narrow"),
        (lambda: ones("nvfp4", 4, 32).narrow(0, 2, 3), ValueError, "size 4"),
        (lambda: ones("fp8_tensor", 2, 4, 32)[:, 0], ValueError, "its own scale"),
        (
            lambda: ng.cat([ones("nvfp4", 4, 32), ones("mxfp4", 4, 32)]),
            ValueError,
            r"operands\[1\] is mxfp4",
        ),
        (lambda: ng.cat([ones("nvfp4", 4, 24)] * 2, 1), ValueError, "inside a block"),
        (
            lambda: ng.cat([gaussian("nvfp4", 4, 32), gaussian("nvfp4", 4, 32)], 1),
            ValueError,
            "global_scale",
        ),
        (lambda: ng.stack([ones("nvfp4", 4, 32), ones("nvfp4", 5, 32)]), ValueError, "has shape"),
        (lambda: ng.stack([ones("nvfp4", 4, 32)], 1), ValueError, "leading axis"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        bad()


def test_a_list_index_ignores_the_default_device():
    operand = gaussian("nvfp4", 3, 32)
    with torch.device("meta"):
        part = operand[[0, 1]]
    assert_same_bytes(part, operand[:2])
