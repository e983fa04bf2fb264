"""How the C kernel finds torch's thread pool."""

import ctypes
import sys

import pytest
import torch

from narrowgemm.kernels.cpu import product


@pytest.mark.skipif(sys.platform != "linux", reason="stands libtorch_cpu.so in for the DLL")
def test_on_windows_the_symbol_comes_from_the_library_that_defines_it(monkeypatch):
    """There a library gives only its own symbols, and none of those that it is linked to."""
    expected = product._parallel_for()
    libraries = {"torch_cpu.dll": ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")}
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(ctypes, "CDLL", libraries.__getitem__)
    assert product._parallel_for.__wrapped__() == expected
