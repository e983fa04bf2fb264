"""The host's side of split_fp16.cu."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.cuda.compiler import Variant, config_header
from narrowgemm.kernels.cuda.driver import Geometry, Launcher

_THREADS, _CHUNK = 256, 8


def variant(arch: str) -> Variant:
    return Variant("split_fp16", arch, (config_header({}, {}),))


def prepare(rows: int, k: int, arch: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function from contiguous, aligned fp16 [rows, k] to bf16 [2 * rows, k]."""
    chunks = rows * k // _CHUNK
    geometry = Geometry((max(1, ceil_div(chunks, _THREADS)), 1), _THREADS)
    launch = Launcher(variant(arch), geometry, device.index)

    def split(tokens: Tensor) -> Tensor:
        planes = torch.empty((2 * rows, k), dtype=torch.bfloat16, device=device)
        launch(struct.pack("<QQqq", tokens.data_ptr(), planes.data_ptr(), chunks, k // _CHUNK))
        return planes

    return split
