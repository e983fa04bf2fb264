"""The folder in which calibration keeps its results, and what it needs to resume."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import ScaledTensor, linear_scale


class Store:
    """Each entry appears whole or not at all, wherever the process is killed."""

    def __init__(self, folder: Path, is_resumable: bool) -> None:
        self.folder, self.is_resumable = folder, is_resumable

    def write(self, key: str, value: Any) -> None:
        partial = self.folder / f"{key}.{os.getpid()}.partial"
        with partial.open("wb") as stream:
            torch.save(value, stream)
            if self.is_resumable:
                stream.flush()
                os.fsync(stream.fileno())
        partial.replace(self.folder / key)

    def read(self, key: str) -> Any:
        return torch.load(self.folder / key, map_location="cpu", weights_only=True)

    def has(self, key: str) -> bool:
        return (self.folder / key).exists()

    def write_matrices(self, key: str, matrices: Sequence[ScaledTensor]) -> None:
        parts = [(each.data, linear_scale(each), each.global_scale) for each in matrices]
        self.write(key, [[_own_copy(part) for part in each] for each in parts])

    def read_matrices(self, key: str, format: Format, shape: Sequence[int]) -> list[ScaledTensor]:
        return [
            ScaledTensor(data, scale, format, global_scale=global_scale, shape=shape)
            for data, scale, global_scale in self.read(key)
        ]


def _own_copy(tensor: Tensor | None) -> Tensor | None:
    """`torch.save` would write all the storage of a view."""
    if tensor is None:
        return None
    tensor = tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
