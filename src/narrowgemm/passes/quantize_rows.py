"""The short way to fp8_row and fp8_1x128, which FP8 layers take with every input.

It is one CUDA kernel, which overlaps the launches before and after it. With few tokens, that saves
a large share of a layer's time.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from narrowgemm.formats.format import NAMED_FORMATS, Format
from narrowgemm.hardware.target import Target, architecture_of, nvrtc_refusal
from narrowgemm.kernels.cuda import quantize_rows as kernel
from narrowgemm.problem import ALIGNMENT, View

_SCALINGS = {
    NAMED_FORMATS["fp8_row"]: kernel.RowScaling.by_row,
    NAMED_FORMATS["fp8_1x128"]: kernel.RowScaling.by_128,
}


def launch_for(x: Tensor, format: Format) -> Callable[[int, int, int], None] | None:
    """For the amax rule and nothing else, if the kernel takes `x`. See `kernel.prepare`."""
    scaling = _SCALINGS.get(format)
    if scaling is None or x.dtype not in (torch.bfloat16, torch.float16):
        return None
    if not (x.numel() and x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0):
        return None
    k = x.shape[-1]
    return _prepared(x.dtype, x.numel() // k, k, scaling, x.device)


@functools.lru_cache(maxsize=4096)
def _prepared(
    dtype: torch.dtype, rows: int, k: int, scaling: kernel.RowScaling, device: torch.device
) -> Callable[[int, int, int], None] | None:
    target = Target.of(device)
    # A block takes a row, so shorter ones would leave most of its threads idle.
    fits = k % kernel.CHUNK == 0 and k >= 256 and rows < 2**31
    if not (fits and architecture_of(target).converts_fp8) or nvrtc_refusal(target):
        return None
    source = View(dtype, 0, k, 1, ALIGNMENT)
    return kernel.prepare(source, (1, rows, k), scaling, False, target.arch, device)
