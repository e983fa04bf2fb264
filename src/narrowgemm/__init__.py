"""Scaled and grouped matrix multiplication in NVFP4, MXFP4, MXFP6, MXFP8 and FP8, for PyTorch.

The names here, and those in `reference`, `compat` and `testing`, are the public interface. Every
other module is internal.
"""

import importlib
from types import ModuleType

from narrowgemm import reference
from narrowgemm.dispatch import Plan
from narrowgemm.errors import CompileError, UnsupportedError
from narrowgemm.formats.codec import decode, encode
from narrowgemm.formats.format import Format
from narrowgemm.hardware.features import Support, supports
from narrowgemm.hardware.target import Target
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.joining import cat, stack
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.experts import moe
from narrowgemm.ops.products import explain, gemm, grouped_gemm
from narrowgemm.ops.quantization import quantize

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Epilogue",
    "Format",
    "Gated",
    "Groups",
    "Plan",
    "ScaledTensor",
    "Support",
    "Target",
    "UnsupportedError",
    "cat",
    "decode",
    "encode",
    "explain",
    "gemm",
    "grouped_gemm",
    "moe",
    "quantize",
    "reference",
    "stack",
    "supports",
]


def __getattr__(name: str) -> ModuleType:
    """Most programs need neither, so they load on first use."""
    if name in ("compat", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
