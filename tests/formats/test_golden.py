"""Bytes that independent implementations wrote. They are not in the repository."""

import json

import pytest
import torch
from safetensors import safe_open
from support import ROOT, assert_same, on_each_device

import narrowgemm as ng
from narrowgemm.formats.codec import pack
from narrowgemm.formats.elements import ELEMENTS
from narrowgemm.formats.layouts import swizzle, unswizzle

FOLDER = ROOT.parent / "shared" / "golden"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the golden files are not here")


def files(*patterns):
    names = sorted(
        {path.stem for pattern in patterns for path in FOLDER.glob(f"{pattern}.safetensors")}
    )
    return pytest.mark.parametrize("name", names or ["none"])


def read(name):
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118


def packed(tensors, facts):
    data = tensors["data"]
    return pack(data, ELEMENTS[facts["element"]]) if facts["packing"] == "byte" else data


def format_of(facts):
    whole_axis = {"fp8_tensor": "tensor", "fp8_row": "row"}.get(facts["recipe"])
    block = whole_axis or tuple(int(side) for side in facts["block"].split("x"))
    return ng.Format(facts["element"], block, facts["scale_type"])


@files("cast_*")
def test_casts(name):
    tensors, facts = read(name)
    assert torch.equal(ng.encode(tensors["x"], facts["element"]), packed(tensors, facts))
    decoded = ng.decode(packed(tensors, facts), facts["element"])
    assert_same(decoded[:, : tensors["x"].shape[1]], tensors["dequant"])


@files("fp8_*", "mxfp*", "nvfp4_*")
def test_decoding(name):
    tensors, facts = read(name)
    expected = tensors["dequant"]
    for layout, key in (("linear", "scale"), ("swizzled", "scale_swizzled")):
        if key not in tensors:
            continue
        operand = ng.ScaledTensor(
            packed(tensors, facts),
            tensors[key],
            format_of(facts),
            global_scale=tensors.get("global_scale"),
            scale_layout=layout,
            shape=expected.shape,
        )
        # Some producers divide by the reciprocal, and their files say so.
        rtol = 0 if facts["dequant_check"] == "exact" else 3e-7
        torch.testing.assert_close(operand.dequantize(), expected, rtol=rtol, atol=0)
        torch.testing.assert_close(
            ng.reference.dequantize(operand).float(), expected, rtol=3e-7, atol=2e-45
        )


@on_each_device
@files("*_torchaogit*", "*_gfloat", "fp8*_te", "nvfp4*_te*", "*_even_ct")
def test_encoding(name, device):
    tensors, facts = read(name)
    assert json.loads(facts["rows_off_rule"]) == []
    format = ng.Format("e2m1", (16, 16), "e4m3") if "_2d_" in name else format_of(facts)
    rule = {"te": None, "te46": "four_over_six"}.get(facts["scale_rule"], facts["scale_rule"])
    operand = ng.quantize(tensors["x"].to(device), format, scale_rule=rule)
    assert_same(operand.dequantize(), tensors["dequant"])
    assert_same(operand.scale, tensors["scale"][:: 16 if "_2d_" in name else 1])
    if "scale_swizzled" in tensors:
        assert_same(operand.with_scale_layout("swizzled").scale, tensors["scale_swizzled"])


def test_swizzle():
    tensors, _ = read("swizzle_torchao")
    assert torch.equal(swizzle(tensors["scale"]), tensors["scale_swizzled"])
    assert torch.equal(unswizzle(tensors["scale_swizzled"], (261, 7)), tensors["scale"])
