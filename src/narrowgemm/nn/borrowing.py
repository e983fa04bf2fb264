"""Copy-on-write, for memory that a packed layer shares with its caller or with other layers.

`from_weight` copies no codes, so a layer may hold the memory of a `ScaledTensor` that lives on, or
that other layers were cut from. Before a layer overwrites such memory, it moves to a copy. Memory
that is the layer's alone is overwritten in place, so a captured CUDA graph sees the new values.

A storage counts as shared if it was marked here and another tensor still refers to it. The
reference count alone would not do: the tensors of a `state_dict` refer to the storage too, and are
meant to follow the layer.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from narrowgemm.operands.stored_bits import PLAIN_TYPES, StoredBits
from narrowgemm.torch_internals import has_storage, tensors_on_storage

_borrowed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def mark_borrowed(tensors: Iterable[Tensor | None]) -> None:
    _borrowed.update(_storages(tensors))


def unmark_unshared(tensors: Iterable[Tensor | None]) -> None:
    """Memory that the lender has let go of becomes the layer's own for good."""
    for tensor in _with_memory(tensors):
        storage = tensor.untyped_storage()
        own = 2 if type(tensor) is StoredBits else 1  # with its alias
        if storage in _borrowed and tensors_on_storage(storage) == own:
            _borrowed.discard(storage)


def any_shared(tensors: list[Tensor | None]) -> bool:
    unmark_unshared(tensors)
    return any(storage in _borrowed for storage in _storages(tensors))


def move_to_copies(tensors: Iterable[Tensor | None]) -> None:
    """Each stays the same object, so optimisers and tied layers follow it."""
    for tensor in tensors:
        if tensor is not None:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()


def is_part_of_more(tensor: Tensor) -> bool:
    """Whether its storage holds other values too, as that of `weight[:32]` does."""
    return any(storage.nbytes() > tensor.nbytes for storage in _storages([tensor]))


def _storages(tensors: Iterable[Tensor | None]) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _with_memory(tensors)]


def _with_memory(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [
        tensor
        for tensor in tensors
        if tensor is not None and type(tensor) in PLAIN_TYPES and has_storage(tensor)
    ]
