"""The tensors of safetensors files, found without reading them, and read one at a time.

Each is read into memory of its own. A mapped file would stay resident beside every copy made from
it, give kernels unaligned addresses, and bring the process down if it were replaced.
"""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from narrowgemm.checkpoint.documents import Section, check_size, parse_json
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.folders import INDEX, SINGLE, shard_names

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
LENGTH_BYTES = 8  # a file starts with the length of its header


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. As text, it is the names of both."""

    name: str
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    def __str__(self) -> str:
        return f"{brief(self.name)} in {self.file}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def member(self, index: int) -> "Stored":
        """One matrix of a stack."""
        start = self.start + index * (self.nbytes // self.shape[0])
        return replace(self, shape=self.shape[1:], start=start)

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            if stream.readinto(bytes_of(tensor)) != self.nbytes:
                raise CheckpointError(f"{self} is cut short: the file is truncated")
        return tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Shares the memory of a contiguous tensor on the CPU."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def find_tensors(folder: Path) -> dict[str, Stored]:
    if (folder / SINGLE).is_file():
        return _read_header(folder / SINGLE)
    if not (folder / INDEX).exists():
        pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pt*"))
        remark = ". Pickled weights can run code, and are never read" * pickled
        raise CheckpointError(f"{folder} has neither {SINGLE} nor {INDEX}{remark}")
    listed = shard_names(folder)
    shards = {shard: name for name, shard in reversed(listed.items())}
    raise_any(
        [
            f"{folder / shard} is missing; {INDEX} puts {brief(name)} in it"
            for shard, name in sorted(shards.items())
            if not (folder / shard).is_file()
        ]
    )
    found = [each for shard in sorted(shards) for each in _read_header(folder / shard).values()]
    tensors = {each.name: each for each in found if folder / listed.get(each.name, "") == each.file}
    raise_any(
        [
            f"{folder / shard} lacks {brief(name)}, which {INDEX} puts in it"
            for name, shard in listed.items()
            if name not in tensors
        ]
        + [
            f"{each} is not where {INDEX} lists it"
            for each in found
            if tensors.get(each.name) != each
        ]
    )
    for shard in shards:
        if (count := re.search(r"\d-of-(\d+)\.", shard)) and len(shards) < int(count[1]):
            raise CheckpointError(
                f"{folder / INDEX} lists {len(shards)} shards; {shard!r} says there are more"
            )
    return tensors


def _read_header(file: Path) -> dict[str, Stored]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        opening = stream.read(LENGTH_BYTES)
        length = int.from_bytes(opening, "little")
        if opening == b"version ":
            raise CheckpointError(f"{file} is a Git LFS pointer; `git lfs pull` fetches its data")
        if LENGTH_BYTES + length > size:
            raise CheckpointError(f"{file} is truncated within its header, or is not safetensors")
        check_size(length, file)
        header = parse_json(stream.read(length), file)
    end = LENGTH_BYTES + length
    tensors = [_stored(header, name, end) for name in header.entries if name != "__metadata__"]
    for tensor in sorted(tensors, key=lambda each: (each.start, each.nbytes)):
        if tensor.start != end:
            raise CheckpointError(f"{tensor} starts at byte {tensor.start}; expected {end}")
        end += tensor.nbytes
        if end > size:
            raise CheckpointError(
                f"{tensor} ends at byte {end:,} of {size:,}: the file is truncated"
            )
    if end != size:
        raise CheckpointError(f"{file} has {size - end:,} bytes that belong to no tensor")
    return {tensor.name: tensor for tensor in tensors}


def _stored(header: Section, name: str, first_byte: int) -> Stored:
    entry = header.section(name)
    shape, offsets = entry.list_of("shape", int), entry.list_of("data_offsets", int)
    if len(shape) > 16 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**60:
        raise entry.fault("shape", "a tensor's sizes")
    dtype = DTYPES[entry.choice("dtype", DTYPES)]
    nbytes = math.prod(shape) * dtype.itemsize
    if len(offsets) != 2 or offsets[1] - offsets[0] != nbytes:
        raise entry.fault("data_offsets", f"the two ends of {nbytes} bytes")
    return Stored(name, header.file, dtype, tuple(shape), first_byte + offsets[0])
