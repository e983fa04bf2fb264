"""Scaled and grouped matrix multiplication in NVFP4, MXFP4, MXFP6, MXFP8 and FP8, for PyTorch.

The names here, and those that `checkpoint`, `compat`, `nn`, `parallel`, `reference` and `testing`
export, are the public interface. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from narrowgemm import checkpoint, compat, nn, parallel, testing
    from narrowgemm.integrations.dequantizing import dequantize_model
    from narrowgemm.integrations.transformers import NarrowConfig, from_pretrained, save_pretrained
    from narrowgemm.nn.packing import quantize_model
    from narrowgemm.nn.training import convert_for_training
    from narrowgemm.nn.warming import warm_up

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Epilogue",
    "Format",
    "Gated",
    "Groups",
    "NarrowConfig",
    "Plan",
    "ScaledTensor",
    "Support",
    "Target",
    "UnsupportedError",
    "cat",
    "checkpoint",
    "compat",
    "convert_for_training",
    "decode",
    "dequantize_model",
    "encode",
    "explain",
    "from_pretrained",
    "gemm",
    "grouped_gemm",
    "moe",
    "nn",
    "parallel",
    "quantize",
    "quantize_model",
    "reference",
    "save_pretrained",
    "stack",
    "supports",
    "testing",
    "warm_up",
]

# Most programs need few of these, so they load on first use.
_PACKAGES = ("checkpoint", "compat", "nn", "parallel", "testing")
_FUNCTIONS = {
    "NarrowConfig": "integrations.transformers",
    "convert_for_training": "nn.training",
    "dequantize_model": "integrations.dequantizing",
    "from_pretrained": "integrations.transformers",
    "quantize_model": "nn.packing",
    "save_pretrained": "integrations.transformers",
    "warm_up": "nn.warming",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
