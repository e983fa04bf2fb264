import math

import pytest
import torch
from support import (
    BF16,
    NAMES,
    UNNAMED,
    assert_same,
    assert_same_bytes,
    awkward,
    on_each_device,
)

import narrowgemm as ng
from narrowgemm.formats.elements import ELEMENTS
from narrowgemm.formats.format import as_format

each_format = pytest.mark.parametrize("format", NAMES + UNNAMED, ids=str)


def squared_error(x, operand):
    return (operand.dequantize().double() - x.double()).square().sum()


def expected_exponent(amax, element, rule):
    significand, above = math.frexp(amax)
    floor = above - 1 - element.max_exponent
    if rule == "rceil":
        return next(e for e in range(floor - 1, floor + 2) if element.max * 2.0**e >= amax)
    rounds_up = {
        "floor": False,
        "ceil": significand > 0.5,
        "even": 2 * significand >= 2 - 2.0 ** -(element.mantissa_bits + 1),
    }
    return floor + rounds_up[rule]


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2"])
def test_mx_rules(name, rule):
    amax = torch.arange(256, 513) / 256 * 2.0 ** torch.randint(-90, 90, (257,))
    x = (torch.rand(257, 32) * 2 - 1) * amax[:, None]
    x[:, 7] = -amax
    element = ELEMENTS[as_format(name).element]
    operand = ng.quantize(x, name, scale_rule=rule)
    exponents = torch.tensor([expected_exponent(each, element, rule) for each in amax.tolist()])
    assert operand.scale[:, 0].tolist() == (exponents + 127).tolist()
    assert torch.equal(operand.data, ng.encode(x * 2.0 ** -exponents[:, None], element.name))


@pytest.mark.parametrize(
    "name", ["mxfp4_e2m1", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2"]
)
def test_the_floor_rule_is_gfloats(name):
    gfloat = pytest.importorskip("gfloat")
    from gfloat import formats

    x = torch.randn(6, 32) * 2.0 ** torch.randint(-20, 20, (6, 1))
    info = getattr(formats, f"format_info_{name}")
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax).tolist()
        for row in x.double().numpy()
    ]
    assert (
        ng.quantize(x, ng.Format(name[-4:], 32, "e8m0"), scale_rule="floor").dequantize().tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("name", "rule"), [("mxfp4", "even"), ("mxfp6_e3m2", "even"), ("mxfp8", "rceil")]
)
def test_default_rules(name, rule):
    x = awkward()
    assert_same_bytes(ng.quantize(x, name), ng.quantize(x, name, scale_rule=rule))


def test_floor_keeps_a_maximum_just_under_eight_at_scale_one():
    assert ng.quantize(torch.full((1, 32), 7.999), "mxfp4", scale_rule="floor").scale.item() == 127


def test_nvfp4_maps_the_amax_to_the_largest_element_and_scale():
    x = torch.zeros(2, 32)
    x[0, :3], x[1, 16] = torch.tensor([21.0, -10.5, 1.75]), 21 / 64
    operand = ng.quantize(x, "nvfp4")
    assert operand.global_scale.item() == 2.0**-7
    assert ng.decode(operand.scale, "e4m3").tolist() == [[448, 0], [0, 7]]
    assert_same(operand.dequantize(), x)


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("fp8_tensor", (1, 1)),
        ("fp8_row", (130, 1)),
        ("fp8_1x128", (130, 2)),
        ("fp8_128x128", (2, 2)),
    ],
)
def test_fp32_scales_map_each_amax_to_448(name, grid):
    x = torch.randn(130, 200)
    operand = ng.quantize(x, name)
    assert operand.scale.shape == grid
    corner = x[: {1: 130, 2: 128, 130: 1}[grid[0]], : 128 if grid[1] == 2 else 200].abs().max()
    assert operand.scale[0, 0] == 1 / (torch.tensor(448.0) / corner)


@each_format
def test_the_error_is_what_the_mantissa_allows(format):
    x = torch.randn(64, 300)
    bits = ELEMENTS[as_format(format).element].mantissa_bits
    assert squared_error(x, ng.quantize(x, format)).sqrt() < 0.3 * 2.0**-bits * x.norm()


@each_format
def test_mse_is_never_worse(format):
    x = torch.randn(64, 300)
    default, searched = [
        squared_error(x, ng.quantize(x, format, scale_rule=rule)) for rule in (None, "mse")
    ]
    assert searched <= default * (0.95 if format == "nvfp4" else 1)


def test_four_over_six_finds_the_grid_that_fits():
    x = torch.zeros(2, 16)
    x[0, :2], x[1, :2] = torch.tensor([6.0, 4.0]), torch.tensor([6.0, 4.5])
    operand = ng.quantize(x, "nvfp4", scale_rule="four_over_six")
    assert ng.decode(operand.scale, "e4m3").flatten().tolist() == [256, 384]
    assert_same(operand.dequantize(), x)


@on_each_device
@pytest.mark.parametrize("format", NAMES)
def test_zeros_come_back_under_finite_scales(format, device):
    x = torch.full((4, 128), 0.001, device=device)
    x[2] = 0
    for values in (x, torch.zeros_like(x)):
        back = ng.quantize(values, format).dequantize()
        assert back.isfinite().all() and torch.equal(back == 0, values == 0)


@on_each_device
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    ("format", "options", "spoilt"),
    [
        ("mxfp4", {}, (1, slice(32, 64))),
        ("mxfp8", {"scale_rule": "mse"}, (1, slice(32, 64))),
        ("nvfp4", {"global_scale": 0.01}, (1, slice(32, 48))),
        ("nvfp4", {}, ...),
        ("fp8_row", {}, 1),
        ("fp8_tensor", {}, ...),
        ("fp8_128x128", {}, (slice(None), slice(0, 128))),
    ],
)
def test_a_value_that_is_not_finite_spoils_all_that_shares_its_scale(
    format, options, spoilt, poison, device
):
    x = torch.randn(4, 160, device=device)
    x[1, 40] = poison
    expected = torch.zeros(4, 160, dtype=torch.bool)
    expected[spoilt] = True
    assert torch.equal(ng.quantize(x, format, **options).dequantize().isnan().cpu(), expected)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_128x128"])
def test_each_matrix_of_a_stack_stands_alone(format):
    x = torch.randn(2, 3, 20, 40) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    assert_same_bytes(ng.quantize(x, format)[1, 2], ng.quantize(x[1, 2], format))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_row", "fp8_tensor"])
def test_a_given_global_scale_multiplies(format):
    x = torch.randn(8, 64)
    plain = ng.quantize(x, format, global_scale=1.0)
    scaled = ng.quantize(x * 2.0**-20, format, global_scale=torch.full((8,), 2.0**-20))
    assert_same(scaled.dequantize() * 2.0**20, plain.dequantize())


@on_each_device
@pytest.mark.parametrize("m", [1, 31, 33, 129])
def test_scale_padding_is_zeroed(m, device):
    x = torch.randn(m, 96, device=device)
    dirt = [
        torch.full((size,), 0x7F, dtype=torch.uint8, device=device) for size in (1024, 2048) * 8
    ]
    del dirt
    swizzled = ng.quantize(x, "nvfp4", scale_layout="swizzled")
    assert_same_bytes(swizzled, ng.quantize(x, "nvfp4").with_scale_layout("swizzled"))


@on_each_device
@pytest.mark.parametrize("shape", [(65537, 128), (1048577, 32)], ids=str)
def test_many_rows_match_their_chunks(shape, device):
    x = torch.randn(shape, device=device, dtype=BF16)
    assert_same_bytes(
        ng.quantize(x, "mxfp4"), ng.cat([ng.quantize(part, "mxfp4") for part in x.split(60001)])
    )


@on_each_device
def test_stochastic_rounding_is_unbiased_fresh_and_repeatable(device):
    x = torch.full((512, 256), 4.5, device=device)

    def draw(generator=None):
        return ng.quantize(x, "mxfp4", rounding="stochastic", generator=generator).dequantize()

    torch.manual_seed(1)
    first, second = draw(), draw()
    assert first.unique().tolist() == [4, 6]
    assert abs(first.mean() - 4.5) < 0.01
    # Neighbours, and successive draws, agree as often as independent ones would.
    for one, other in ((first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (first, second)):
        assert abs((one == other).float().mean() - 0.625) < 0.01
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    assert torch.equal(
        draw(torch.Generator().manual_seed(3)), draw(torch.Generator().manual_seed(3))
    )


@on_each_device
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "mxfp8"])
def test_each_ragged_group_is_quantised_alone(format, device):
    x = torch.randn(40, 48, device=device) * torch.logspace(-3, 3, 40, device=device)[:, None]
    x[:2], x[30:] = torch.nan, torch.inf
    groups = ng.Groups.from_starts(torch.tensor([2, 9, 9], device=device), 30)
    values = ng.quantize(x, format, groups=groups).dequantize()
    for span in (slice(2, 9), slice(9, 30)):
        assert_same(values[span], ng.quantize(x[span], format).dequantize())
    assert not values[:2].any() and not values[30:].any()


def test_a_global_scale_for_each_group():
    groups = ng.Groups.from_sizes(torch.tensor([2, 1]))
    operand = ng.quantize(
        torch.ones(4, 16), "nvfp4", groups=groups, global_scale=torch.tensor([0.5, 0.25])
    )
    assert operand.global_scale.tolist() == [0.5, 0.5, 0.25, 1]


@on_each_device
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_128x128"])
def test_masked_rows_stay_out_of_every_amax(format, device):
    clean = torch.zeros(8, 64, 48, device=device)
    clean[:, 0] = torch.randn(8, 48)
    groups = ng.Groups.masked(torch.ones(8, dtype=torch.int32, device=device))
    dirty = clean.masked_fill(clean == 0, torch.nan)
    assert_same_bytes(ng.quantize(dirty, format, groups=groups), ng.quantize(clean, format))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": torch.ones(4, 32, dtype=torch.int8)}, TypeError, "x has dtype torch.int8"),
        ({"x": torch.tensor(1.0)}, ValueError, "x has shape"),
        ({"format": "int4"}, ValueError, "format is 'int4'.*mxfp4"),
        ({"scale_rule": "floor"}, ValueError, "scale_rule, for nvfp4, is 'floor'.*four_over_six"),
        ({"rounding": "up"}, ValueError, "rounding is 'up'"),
        ({"global_scale": 0.0}, ValueError, "global_scale is 0.0"),
        ({"global_scale": torch.ones(3)}, ValueError, "global_scale has shape"),
        ({"scale_layout": "tiled"}, ValueError, "scale_layout is 'tiled'"),
        ({"generator": 3}, TypeError, "generator is a"),
        (
            {"groups": ng.Groups.from_sizes(torch.tensor([32]), axis="k")},
            ValueError,
            "groups divide K",
        ),
        ({"groups": ng.Groups.masked(torch.tensor([1]))}, ValueError, r"expected \[1, M, K\]"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        ng.quantize(**({"x": torch.ones(4, 32), "format": "nvfp4"} | options))


def test_a_given_global_scale_is_copied():
    scale, x = torch.tensor(0.25), torch.full((1, 32), 1.5)
    epilogue = ng.Epilogue(out_format="nvfp4", out_global_scale=scale)
    results = (
        ng.quantize(x, "nvfp4", global_scale=scale),
        ng.gemm(x, torch.eye(32), epilogue=epilogue),
    )
    scale *= 2
    assert all(torch.equal(result.dequantize(), x) for result in results)
