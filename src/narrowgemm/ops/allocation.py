"""Allocates results of one shape, as the code that torch.compile writes does."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo import guards


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Like `torch.empty`, most of whose time goes on parsing and dispatching."""
    anywhere = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type not in ("cpu", "cuda"):
        return anywhere
    strides = torch.empty(shape, device="meta").stride()
    make = getattr(guards, f"_empty_strided_{device.type}")
    on_current_device = functools.partial(make, shape, strides, dtype)
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return on_current_device
    current_device, index = torch._C._cuda_getDevice, device.index
    return lambda: on_current_device() if current_device() == index else anywhere()
