"""Writes safetensors shards and their index, with one tensor in memory at a time.

The safetensors library cannot do this: `save_file` takes all of a file's tensors at once, so a
4 GB shard would need 4 GB of memory.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.checkpoint.faults import CheckpointError, brief
from narrowgemm.checkpoint.folders import INDEX, SINGLE
from narrowgemm.checkpoint.shards import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH_BYTES = 8  # a file starts with the length of its header


class _Pending(NamedTuple):
    width: int
    dtype: str
    shape: list[int]
    nbytes: int


class ShardWriter:
    """A shard's header precedes its data, so data goes to temporary files until the shard is full.

    There is one such file for each element size. They are joined largest size first, which aligns
    every tensor without the padding that safetensors forbids.
    """

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self.nbytes = 0
        self._folder, self._shard_bytes = folder, shard_bytes
        self._shards: list[Path] = []
        self._shard_of: dict[str, int] = {}
        self._pending: dict[str, _Pending] = {}
        self._pending_bytes = 0
        self._spools: dict[int, IO[bytes]] = {}

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Writes tensors that must share a shard, such as the codes and scales of one weight."""
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + nbytes > self._shard_bytes:
            self._write_shard()
        for name, tensor in tensors.items():
            if name in self._shard_of:
                raise CheckpointError(f"{brief(name)} would be written twice")
            if tensor.dtype not in _DTYPE_NAMES:
                raise CheckpointError(f"{brief(name)} is {tensor.dtype}, which cannot be stored")
            width = tensor.element_size()
            if width not in self._spools:
                self._spools[width] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._spools[width].write(_bytes_of(tensor))
            dtype = _DTYPE_NAMES[tensor.dtype]
            self._pending[name] = _Pending(width, dtype, list(tensor.shape), tensor.nbytes)
            self._shard_of[name] = len(self._shards)
        self._pending_bytes += nbytes
        self.nbytes += nbytes

    def finish(self) -> None:
        self._write_shard()
        count = len(self._shards)
        names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        for shard, name in zip(self._shards, names if count > 1 else [SINGLE], strict=True):
            shard.rename(self._folder / name)
        if count > 1:
            weight_map = {name: names[index] for name, index in self._shard_of.items()}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX, index)

    def close(self) -> None:
        while self._spools:
            self._spools.popitem()[1].close()

    def _write_shard(self) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, tensor in sorted(self._pending.items(), key=lambda item: -item[1].width):
            offsets = [end, end := end + tensor.nbytes]
            header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        self._shards.append(self._folder / f"shard-{len(self._shards)}")
        with self._shards[-1].open("wb") as shard:
            shard.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            for width in sorted(self._spools, reverse=True):
                self._spools[width].seek(0)
                shutil.copyfileobj(self._spools[width], shard)
            shard.flush()
            os.fsync(shard.fileno())
        self.close()
        self._pending, self._pending_bytes = {}, 0


def _bytes_of(tensor: Tensor) -> memoryview:
    tensor = tensor.detach().cpu().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def write_json(file: Path, document: Mapping[str, Any]) -> None:
    """Keys keep their order, which matters in `id2label` and `config_groups`."""
    file.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
