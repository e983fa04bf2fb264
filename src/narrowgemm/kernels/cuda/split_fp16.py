"""The host's side of split_fp16.cu."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Geometry, Launcher

_THREADS = 256
_CHUNK = 8  # values in 16 bytes


def variant(arch: str) -> Variant:
    return Variant("split_fp16", arch)


def prepare(rows: int, k: int, arch: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function from contiguous, aligned fp16 [rows, k] to bf16 [2 * rows, k]."""
    chunks, row_chunks = rows * k // _CHUNK, k // _CHUNK
    geometry = Geometry(grid=(max(1, ceil_div(chunks, _THREADS)), 1), threads=_THREADS)
    launch = Launcher(variant(arch), geometry, device.index)

    def split(tokens: Tensor) -> Tensor:
        result = torch.empty((2 * rows, k), dtype=torch.bfloat16, device=device)
        launch(struct.pack("<QQqq", tokens.data_ptr(), result.data_ptr(), chunks, row_chunks))
        return result

    return split
