"""Which indices and cuts a `ScaledTensor` takes: those that leave every block whole."""

import operator
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from narrowgemm.errors import require_memory
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import Format, block_sides

Index = int | slice | Tensor | list[int] | EllipsisType


def check_cut(format: Format, size: int, start: int, stop: int, block: int) -> None:
    for cut in (start, stop):
        if cut % block and cut != size:
            below = cut // block * block
            raise ValueError(
                f"a cut at {cut} falls inside a block of {block} of {format}; "
                f"the nearest valid cuts are {below} and {min(below + block, size)}"
            )


def one_index_per_axis(index: Index | tuple[Index, ...], ndim: int) -> tuple[Any, ...]:
    """Indices for every axis but the last."""
    given = list(index) if isinstance(index, tuple) else [index]
    if not any(part is ... for part in given):
        given.append(...)
    at = [part is ... for part in given].index(True)
    given[at : at + 1] = [slice(None)] * (ndim - len(given) + 1)
    if len(given) != ndim or not is_everything(given[-1]):
        raise IndexError("a ScaledTensor is indexed on its leading axes and rows; use narrow for K")
    indices = tuple(_plain_index(part) for part in given[:-1])
    if sum(isinstance(part, Tensor) for part in indices) > 1:
        raise IndexError("a ScaledTensor takes a tensor or list index on one axis at a time")
    return indices


def _plain_index(part: Any) -> int | slice | Tensor:
    if isinstance(part, slice):
        return part
    if isinstance(part, list):
        return torch.tensor(part, dtype=None if part else torch.int64, device="cpu")
    if isinstance(part, Tensor):
        require_memory("an index", part)
    if isinstance(part, Tensor) and part.ndim:
        if part.ndim > 1:
            raise IndexError(f"an index has shape {tuple(part.shape)}; expected one axis")
        return part
    if isinstance(part, bool):
        raise IndexError(f"an index is {part}; expected a number, a slice, a list or a tensor")
    return operator.index(part)


def is_everything(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)


def scale_rows(format: Format, rows: int, index: int | slice | Tensor) -> int | slice | Tensor:
    """The index into rows of scales that matches an index into rows of data."""
    block = block_sides(format)[0]
    if block == 1 or is_everything(index):
        return index
    if block == 0:
        return slice(None)
    if not isinstance(index, slice) or index.step not in (None, 1):
        raise ValueError(f"rows of {format} share scales; index them with a plain slice")
    start, stop, _ = index.indices(rows)
    stop = max(start, stop)
    check_cut(format, rows, start, stop, block)
    return slice(ceil_div(start, block), ceil_div(stop, block))


def check_rows_keep_their_scales(format: Format, indices: tuple[Any, ...]) -> None:
    """Refuses an index like `w[:, 0]`, which would join rows with different tensor scales."""
    are_numbers = [isinstance(part, int) for part in indices]
    if format.block == "tensor" and are_numbers[-1] and not all(are_numbers):
        raise ValueError(
            f"each matrix of {format} has its own scale, so their rows cannot form one matrix; "
            "index the rows with a slice"
        )
