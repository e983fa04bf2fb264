"""Bytes worked out from the formats' definitions, and not from any implementation.

Each comment shows the working. Codes are written sign, exponent, mantissa.
"""

import math

import pytest
import torch
from support import INTERPRETED, assert_same

import narrowgemm as ng
from narrowgemm.formats.elements import ELEMENTS
from narrowgemm.formats.format import as_format
from narrowgemm.formats.rules import as_rule
from narrowgemm.passes.quantize import quantize as quantize_pass

NAN, INF = math.nan, math.inf
# (code, value): the least and the largest subnormal, the least normal, 1, the largest, a negative.
CODES = {
    "e2m1": [
        *enumerate([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        (0b1_00_1, -0.5),
        (0b1_10_1, -3),
    ],
    "e2m3": [
        (0b0_00_001, 1 / 8),
        (0b0_00_111, 7 / 8),
        (0b0_01_000, 1),
        (0b0_11_111, 1.875 * 4),
        (0b1_10_011, -1.375 * 2),
    ],
    "e3m2": [
        (0b0_000_01, 0.25 / 4),
        (0b0_000_11, 0.75 / 4),
        (0b0_001_00, 1 / 4),
        (0b0_011_00, 1),
        (0b0_111_11, 1.75 * 16),
        (0b1_101_01, -1.25 * 4),
    ],
    "e4m3": [
        (0b0_0000_001, 2**-9),
        (0b0_0000_111, 7 * 2**-9),
        (0b0_0001_000, 2**-6),
        (0b0_0111_000, 1),
        (0b0_1111_110, 1.75 * 256),
        (0b1_1001_101, -1.625 * 4),
    ],
    "e5m2": [
        (0b0_00000_01, 2**-16),
        (0b0_00000_11, 3 * 2**-16),
        (0b0_00001_00, 2**-14),
        (0b0_01111_00, 1),
        (0b0_11110_11, 1.75 * 2**15),
        (0b1_10001_10, -1.5 * 4),
    ],
    # Their bias is one more, and their top exponent holds numbers.
    "e4m3fnuz": [
        (0b0_0000_001, 2**-10),
        (0b0_0000_111, 7 * 2**-10),
        (0b0_0001_000, 2**-7),
        (0b0_1000_000, 1),
        (0b0_1111_111, 1.875 * 128),
        (0b1_1001_101, -1.625 * 2),
    ],
    "e5m2fnuz": [
        (0b0_00000_01, 2**-17),
        (0b0_00000_11, 3 * 2**-17),
        (0b0_00001_00, 2**-15),
        (0b0_10000_00, 1),
        (0b0_11111_11, 1.75 * 2**15),
        (0b1_10001_10, -1.5 * 2),
    ],
}
# (value, code): two ties, which go to the even code; then what saturates; -0; and NaN.
ROUNDED = {
    "e2m1": [(2.5, 4), (3.5, 6), (0.25, 0), (5, 6), (100, 7), (-INF, 15), (-0.0, 8), (NAN, 0)],
    "e2m3": [(1.0625, 0x08), (1.1875, 0x0A), (8, 0x1F), (-0.0, 0x20), (NAN, 0)],
    "e3m2": [(1.125, 0x0C), (1.375, 0x0E), (32, 0x1F), (-0.0, 0x20), (NAN, 0)],
    "e4m3": [(1.0625, 0x38), (1.1875, 0x3A), (480, 0x7E), (-0.0, 0x80), (NAN, 0x7F)],
    "e5m2": [(1.125, 0x3C), (1.375, 0x3E), (INF, 0x7B), (-0.0, 0x80), (NAN, 0x7F)],
    "e4m3fnuz": [(1.0625, 0x40), (1.1875, 0x42), (256, 0x7F), (-0.0, 0), (NAN, 0x80)],
    "e5m2fnuz": [(1.125, 0x40), (1.375, 0x42), (INF, 0x7F), (-0.0, 0), (NAN, 0x80)],
}
NOT_NUMBERS = {
    "e4m3": {0x7F: NAN, 0xFF: NAN},
    "e5m2": {0x7C: INF, 0xFC: -INF, 0x7D: NAN, 0xFF: NAN},
    "e4m3fnuz": {0x80: NAN},
    "e5m2fnuz": {0x80: NAN},
}


def as_bytes(*values):
    return torch.tensor(values, dtype=torch.uint8)


@pytest.fixture(
    params=["plain", pytest.param("gpu", marks=pytest.mark.gpu), *["interpreter"] * INTERPRETED]
)
def quantize(request):
    """The plain quantiser, and the kernel."""
    device = "cuda" if request.param == "gpu" else "cpu"

    def run(rows, format, rule=None, **options):
        x, format = torch.as_tensor(rows, dtype=torch.float32, device=device), as_format(format)
        fused = request.param != "plain"
        return quantize_pass(x, format, as_rule(rule, format), fused=fused, **options).to("cpu")

    return run


@pytest.mark.parametrize("name", ELEMENTS)
def test_codes_and_their_values(name):
    """A row of one element has its code in the low bits of its first byte."""
    for code, value in [*CODES[name], *NOT_NUMBERS.get(name, {}).items()]:
        row = as_bytes(code, *[0] * (ELEMENTS[name].pack_bytes - 1))
        assert_same(ng.decode(row, name)[0], torch.tensor(value))
        unscaled = ng.ScaledTensor(row[None], torch.ones(1, 1), ng.Format(name, "tensor", "fp32"))
        assert_same(ng.reference.dequantize(unscaled)[0, 0], torch.tensor(value))
    for value, code in [*[pair[::-1] for pair in CODES[name]], *ROUNDED[name]]:
        assert ng.encode(torch.tensor([float(value)]), name)[0] == code, value


@pytest.mark.parametrize(
    ("format", "values", "packed"),
    [
        # Codes 1, F, 4, and a nibble of padding. The first of each pair is the low nibble.
        ("mxfp4", [0.5, -6, 2], [0xF1, 0x04]),
        # Codes 000001, 111111, 001000 and 010011 make the word 010011_001000_111111_000001, which
        # is 0x4C8FC1. Then code 101000, and three of padding.
        ("mxfp6_e2m3", [0.125, -7.5, 1, 2.75, -1], [0xC1, 0x8F, 0x4C, 0x28, 0, 0]),
    ],
)
def test_packing_order(quantize, format, values, packed):
    operand = quantize([values], format)
    assert (operand.scale.tolist(), operand.data.tolist()) == ([[127]], [packed])
    assert operand.dequantize().tolist() == [values]


def test_e8m0_scales():
    one = as_bytes(0x38).expand(5, 1)
    operand = ng.ScaledTensor(one, as_bytes(0, 126, 127, 254, 255)[:, None], "mxfp8")
    expected = torch.tensor([2.0**-127, 0.5, 1, 2.0**127, NAN])[:, None]
    assert_same(operand.dequantize(), expected)
    assert_same(ng.reference.dequantize(operand), expected)


@pytest.mark.parametrize(
    ("rule", "exponents", "codes"),
    [
        # E2M1's largest is 1.5 * 2^2, and the amaxes are 16 times 1, 1.25, 1.625 and 1.75.
        ("floor", [2, 2, 2, 2], [6, 6, 7, 7]),  # over 4 they are 4, 5 (a tie), 6.5 and 7
        ("ceil", [2, 3, 3, 3], [6, 4, 5, 6]),  # 4, 2.5 (a tie), 3.25 and 3.5 (a tie)
        ("even", [2, 2, 2, 3], [6, 6, 7, 6]),  # only 1.75 rounds to 2 in one bit of mantissa
        ("rceil", [2, 2, 3, 3], [6, 6, 5, 6]),  # 6 * 2^2 = 24 is too small for the last two
    ],
)
def test_e8m0_rules(quantize, rule, exponents, codes):
    operand = quantize([[16], [20], [26], [28]], "mxfp4", rule)
    assert operand.scale[:, 0].tolist() == [127 + each for each in exponents]
    assert operand.data[:, 0].tolist() == codes


def test_mxfp8_rounds_its_scale_up(quantize):
    # 448 fits under 2^0. 449 needs 2^1, and 224.5 rounds to 1.75 * 2^7, which is 0_1110_110.
    operand = quantize([[448, 1], [449, 1]], "mxfp8")
    assert operand.scale.tolist() == [[127], [128]]
    assert operand.data.tolist() == [[0x7E, 0x38], [0x76, 0x30]]


def test_nvfp4(quantize):
    # The global scale is 42 / (6 * 448) = 2^-6. Row 0 has the scale 448, so its unit is 7.
    # Row 1 asks for 1 / 6 * 64 = 10.67, which rounds to 11 = 0_1010_011. Its unit is 11 / 64, so
    # its values are 5.82 and -1.45 units, which round to 6 and -1.5.
    operand = quantize([[42, -10.5], [1, -0.25]], "nvfp4")
    assert operand.global_scale.item() == 2**-6
    assert operand.scale.tolist() == [[0x7E], [0x53]]
    assert operand.data.tolist() == [[0xB7], [0xB7]]


def test_four_over_six(quantize):
    # The global scale is 24 / (6 * 256) = 2^-6. The scale 256 = 0_1111_000 gives the unit 4, and
    # 384 = 0_1111_100 the unit 6. 16 is exact only in the first, and 18 only in the second.
    operand = quantize([[24, 16], [24, 18]], "nvfp4", "four_over_six")
    assert operand.global_scale.item() == 2**-6
    assert operand.scale.tolist() == [[0x78], [0x7C]]
    assert operand.data.tolist() == [[0x67], [0x56]]


def test_mse(quantize):
    # "even" gives 7 the scale 2, under which 7 becomes 8 and each 0.5 becomes 0: an error of 1.75.
    # Under the scale 1, only 7 is wrong, by 1.
    row = [7, 0.5, 0.5, 0.5]
    default, searched = quantize([row], "mxfp4"), quantize([row], "mxfp4", "mse")
    assert (default.scale.item(), default.data.tolist()) == (128, [[0x06, 0x00]])
    assert (searched.scale.item(), searched.data.tolist()) == (127, [[0x17, 0x11]])


@pytest.mark.parametrize(
    ("format", "scales", "codes"),
    [
        # 896 / 448 = 2, under which the values are 448, -1, 28 = 0_1011_110 and 1/2.
        ("fp8_tensor", [[2]], [[0x7E, 0xB8], [0x5E, 0x30]]),
        ("fp8_128x128", [[2]], [[0x7E, 0xB8], [0x5E, 0x30]]),
        # 56 / 448 = 1/8, under which the second row is 448 and 8.
        ("fp8_row", [[2], [0.125]], [[0x7E, 0xB8], [0x7E, 0x50]]),
        ("fp8_1x128", [[2], [0.125]], [[0x7E, 0xB8], [0x7E, 0x50]]),
    ],
)
def test_fp32_scales(quantize, format, scales, codes):
    operand = quantize([[896, -2], [56, 1]], format)
    assert (operand.scale.tolist(), operand.data.tolist()) == (scales, codes)


def test_swizzled_scales(quantize):
    """130 x 5 scales are padded to 256 x 8, which is 2 x 2 tiles of 512 bytes."""
    offsets = {
        (0, 1): 1,
        (32, 0): 4,  # rows that are 32 apart are neighbours
        (1, 0): 16,
        (127, 3): 511,  # 31 * 16 + 3 * 4 + 3
        (0, 4): 512,  # the next tile across
        (128, 0): 1024,  # the next tile down
        (129, 4): 1552,  # 3 * 512 + 16
    }
    x, expected = torch.zeros(130, 5 * 32), torch.zeros(2048, dtype=torch.uint8)
    for exponent, ((row, block), offset) in enumerate(offsets.items()):
        x[row, 32 * block], expected[offset] = 4 * 2**exponent, 127 + exponent
    operand = quantize(x, "mxfp4", scale_layout="swizzled")  # a block of zeros has the code 0
    assert torch.equal(operand.scale, expected)
    assert_same(operand.dequantize(), x)
    assert_same(ng.reference.dequantize(operand), x)
