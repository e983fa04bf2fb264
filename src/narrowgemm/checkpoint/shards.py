"""The tensors of safetensors files, found without reading them, and read one at a time.

The safetensors library parses and checks each header. Only the copying of bytes is ours, since
neither of its two backends can do that job:

- "mmap" keeps every page that was read resident beside the copies made from it, returns
  addresses that are aligned only to the element, and kills the process with SIGBUS if the file is
  cut short.
- "pread" reads a whole stack of experts to return one of them. Its tensors are aligned to 16 bytes
  rather than a cache line, in storage that cannot be resized, as FSDP and offloading need.
"""

import ctypes
import math
import os
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.faults import UNKNOWN_LAYOUT, CheckpointError, brief, raise_any
from narrowgemm.checkpoint.folders import is_index, shard_names, usual_names, weights_name
from narrowgemm.checkpoint.versions import Version

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. `str` gives the names of both, for messages."""

    name: str
    version: Version
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    def __str__(self) -> str:
        return f"{brief(self.name)} in {self.file}"

    @property
    def file(self) -> Path:
        return self.version.file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def member(self, index: int) -> "Stored":
        """One matrix of a stack."""
        start = self.start + index * (self.nbytes // self.shape[0])
        return replace(self, shape=self.shape[1:], start=start)

    def rows(self, first: int, count: int) -> "Stored":
        return replace(self, shape=(count, *self.shape[1:]), start=self.member(first).start)

    def read(self) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def read_into(self, tensor: Tensor) -> Tensor:
        """Raises unless the file is still the one whose header was read."""
        assert tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes == self.nbytes
        # Not by `tensor.numpy()`, after which torch never lets the storage be resized.
        memory = (ctypes.c_char * self.nbytes).from_address(tensor.data_ptr())
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.start)
                is_whole = stream.readinto(memory) == self.nbytes
                if is_whole and self.version.matches(os.fstat(stream.fileno())):
                    return tensor
        except FileNotFoundError:
            pass
        raise CheckpointError(
            f"{self} cannot be read: the file was replaced, changed or truncated after the "
            "checkpoint was opened"
        )


def find_tensors(config: Section, variant: str | None = None) -> dict[str, Stored]:
    """The tensors of the checkpoint that has this config."""
    folder, name = config.file.parent, weights_name(config, variant)
    if is_index(name):
        return _sharded_tensors(folder, name)
    if (folder / name).is_file():
        return tensors_in(folder / name)
    single, index = usual_names(variant)
    if name != single:
        raise CheckpointError(f"{folder / name} is missing; {config.file} names it as the weights")
    pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pt*"))
    remark = ". Pickled weights can run code, and are never read" * pickled
    raise CheckpointError(f"{folder} has neither {single} nor {index}{remark}")


def tensors_in(file: Path) -> dict[str, Stored]:
    version = Version.of(file)
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{file} is a Git LFS pointer; `git lfs pull` fetches its data")
    try:
        with safe_open(file, "pt", backend="pread") as opened:
            headers = {name: opened.get_slice(name) for name in opened.offset_keys()}
            described = {name: (h.get_dtype(), tuple(h.get_shape())) for name, h in headers.items()}
    except SafetensorError as error:
        if unknown := re.search(r"unknown variant `([^`]*)`", str(error)):
            raise CheckpointError(
                f"{file} holds the dtype {brief(unknown[1])}. {UNKNOWN_LAYOUT}"
            ) from None
        raise CheckpointError(
            f"{file} is truncated, damaged or not safetensors: {brief(str(error))}"
        ) from None
    except MemoryError:  # the library maps the whole file, although it touches only the header
        raise CheckpointError(f"{file} is larger than this process's free address space") from None
    version.check()
    # The library has checked that the tensors follow each other, and that the last ends the file.
    tensors, end = [], version.size
    for name, (dtype, shape) in reversed(described.items()):
        if dtype == "F4" and shape and shape[-1] % 2 == 0:  # its shape counts codes, two to a byte
            dtype, shape = "U8", (*shape[:-1], shape[-1] // 2)
        if dtype not in DTYPES or max(shape, default=0) >= 2**60:
            raise CheckpointError(
                f"{brief(name)} in {file} is {dtype} of shape {brief(shape)}. {UNKNOWN_LAYOUT}"
            )
        end -= math.prod(shape) * DTYPES[dtype].itemsize
        tensors.append(Stored(name, version, DTYPES[dtype], shape, end))
    return {tensor.name: tensor for tensor in reversed(tensors)}


def _sharded_tensors(folder: Path, index: str) -> dict[str, Stored]:
    """Where several shards hold one name, the index decides."""
    version, listed = Version.of(folder / index), shard_names(folder, index)
    shards = {shard: name for name, shard in reversed(listed.items())}
    raise_any(
        [
            f"{folder / shard} is missing; {index} puts {brief(name)} in it"
            for shard, name in sorted(shards.items())
            if not (folder / shard).is_file()
        ]
    )
    found = {shard: tensors_in(folder / shard) for shard in sorted(shards)}
    version.check()
    raise_any(
        [
            f"{folder / shard} lacks {brief(name)}, which {index} puts in it"
            for name, shard in listed.items()
            if name not in found[shard]
        ]
        + [
            f"{tensor} is not listed in {index}"
            for shard, held in found.items()
            for name, tensor in held.items()
            if name not in listed and not _is_superseded(name, shard, held, listed)
        ]
    )
    for shard in shards:
        if (count := re.search(r"\d-of-(\d+)\.", shard)) and len(shards) < int(count[1]):
            raise CheckpointError(
                f"{folder / index} lists {len(shards)} shards; {shard!r} says there are more"
            )
    return {name: found[shard][name] for name, shard in listed.items()}


def _is_superseded(name: str, shard: str, held: Container[str], listed: dict[str, str]) -> bool:
    """Whether it is part of a weight that the index takes from a newer shard, in another format."""
    layer, _, part = name.rpartition(".")
    weights = (f"{layer}.weight", f"{layer}.weight_packed")
    return (
        part.startswith(("weight", "input_"))
        and any(weight in held for weight in weights)
        and any(listed.get(weight, shard) != shard for weight in weights)
    )
