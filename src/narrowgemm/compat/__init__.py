"""Other libraries' scaled products, with their arguments and their scale layouts, on any device."""

from narrowgemm.compat import functional
from narrowgemm.compat.nvfp4 import nvfp4_grouped_mm, nvfp4_quantize
from narrowgemm.compat.patching import patch_torch
from narrowgemm.compat.v1 import scaled_grouped_mm, scaled_mm

__all__ = [
    "functional",
    "nvfp4_grouped_mm",
    "nvfp4_quantize",
    "patch_torch",
    "scaled_grouped_mm",
    "scaled_mm",
]
