import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, on_each_device

import narrowgemm as ng
from narrowgemm.formats.codec import pack, unpack
from narrowgemm.formats.elements import ELEMENTS

ORACLES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}
each_element = pytest.mark.parametrize("name", ELEMENTS)


def every_value(name):
    codes = np.arange(2 ** ELEMENTS[name].bits, dtype=np.uint8)
    return torch.from_numpy(codes), torch.from_numpy(codes.view(ORACLES[name]).astype(np.float32))


@on_each_device
@each_element
def test_every_code_decodes_as_ml_dtypes_does(name, device):
    codes, expected = every_value(name)
    data = pack(codes, ELEMENTS[name]).to(device)
    assert_same(ng.decode(data, name), expected)
    operand = ng.ScaledTensor(
        data, torch.ones((), device=device), ng.Format(name, "tensor", "fp32")
    )
    assert_same(ng.reference.dequantize(operand), expected)


@on_each_device
@each_element
def test_ties_and_their_neighbours_round_as_ml_dtypes_does(name, device):
    values = every_value(name)[1]
    grid = values[values.isfinite()].unique()
    ties = (grid[1:] + grid[:-1]) / 2
    x = torch.cat(
        [
            grid,
            ties,
            ties.nextafter(grid[1:]),
            ties.nextafter(grid[:-1]),
            torch.tensor([-0.0, 1e-40]),
        ]
    )
    expected = x.numpy().astype(ORACLES[name]).view(np.uint8)
    codes = unpack(ng.encode(x.to(device), name), ELEMENTS[name])[: len(x)]
    assert codes.tolist() == expected.tolist()


@each_element
def test_overflow_saturates_and_nan_survives_where_it_can(name):
    largest = float(ml_dtypes.finfo(ORACLES[name]).max)
    x = torch.tensor([torch.inf, -torch.inf, largest * 1.3, torch.nan])
    nan = torch.nan if ELEMENTS[name].bits == 8 else 0.0
    assert_same(
        ng.decode(ng.encode(x, name), name), torch.tensor([largest, -largest, largest, nan])
    )


def test_fp4_ties_go_to_even():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert ng.decode(ng.encode(x, "E2M1"), "e2m1").tolist() == [0, 1, 1, 2, 2, 4, 4, 0]


def test_the_low_bits_come_first():
    assert ng.decode(torch.tensor([0x21], dtype=torch.uint8), "e2m1").tolist() == [0.5, 1.0]
    word = 1 + 2 * 2**6 + 63 * 2**12 + 40 * 2**18
    packed = ng.encode(torch.tensor([0.125, 0.25, -7.5, -1.0]), "e2m3")
    assert bytes(packed.tolist()) == word.to_bytes(3, "little")


def test_formats_are_values():
    assert ng.Format("E4M3", (1, 128), "FP32") == ng.Format("e4m3", 128, "fp32")
    assert str(ng.Format("e2m1", 16, "e4m3")) == "nvfp4"
    assert len({ng.Format("e2m1", [16, 16], "e4m3"), ng.Format("e2m1", (16, 16), "e4m3")}) == 1
    with pytest.raises(AttributeError):
        ng.Format("e2m1", 16, "e4m3").block = 32


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: ng.Format("e1m2", 32, "e8m0"), ValueError, "element is 'e1m2'.*'e2m1'"),
        (lambda: ng.Format("e2m1", 24, "e8m0"), ValueError, "block.* is 24.*16, 32"),
        (lambda: ng.Format("e2m1", (3, 32), "e8m0"), ValueError, "block.* is 3"),
        (lambda: ng.Format("e2m1", "column", "e8m0"), ValueError, "block is 'column'"),
        (lambda: ng.Format("e2m1", 32.0, "e8m0"), TypeError, "block is 32.0"),
        (lambda: ng.Format("e2m1", 32, "bf16"), ValueError, "scale is 'bf16'"),
        (lambda: ng.encode(torch.ones(2, dtype=torch.int32), "e2m1"), TypeError, "x has dtype"),
        (lambda: ng.decode(torch.ones(2), "e2m1"), TypeError, "codes.*uint8"),
        (lambda: ng.decode(torch.ones(4, dtype=torch.uint8), "e2m3"), ValueError, "multiple of 3"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        bad()
