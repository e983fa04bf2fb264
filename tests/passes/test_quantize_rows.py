"""The CUDA kernel for fp8_row and fp8_1x128 writes the bytes that plain PyTorch does."""

import contextlib
from unittest import mock

import emulator
import pytest
import torch
from support import BF16, DEVICES, FP16, assert_same_bytes, awkward

import narrowgemm as ng
from narrowgemm.passes import quantize_rows


@contextlib.contextmanager
def running_on(device):
    if device == "cuda":
        yield
        return
    with (
        emulator.emulating(),
        mock.patch.object(quantize_rows.Target, "of", lambda device: emulator.TARGET),
        mock.patch.object(quantize_rows, "_prepared", quantize_rows._prepared.__wrapped__),
    ):
        yield


def samples(dtype):
    ordered = torch.arange(2**16).to(torch.int16).view(dtype)
    yield ordered.view(-1, 512)
    yield awkward(rows=8, columns=2 * 1160).to(dtype).view(2, 8, 1160)
    yield torch.randn(33288).to(dtype)  # longer than a block takes at once


@pytest.mark.sanitized
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("format", ["fp8_row", "fp8_1x128"])
def test_the_bytes_are_the_same(device, dtype, format):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 conversions")
    for x in samples(dtype):
        expected = ng.quantize(x, format)
        with running_on(device):
            assert quantize_rows.launch_for(x.to(device), expected.format)
            assert_same_bytes(ng.quantize(x.to(device), format), expected)
