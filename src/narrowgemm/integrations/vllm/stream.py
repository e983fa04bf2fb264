"""The tensors on their way into a model's `load_weights`, at start-up and at each reload.

vLLM's models differ in what they do with a tensor that they have no place for. Some raise, some
skip it, and all would cast FP8 codes to a float weight. So the parts of a packed weight go on only
to a layer that holds it packed.
"""

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from narrowgemm.checkpoint.faults import CheckpointError, raise_any
from narrowgemm.checkpoint.packed import PackedWeight, Prescaled
from narrowgemm.checkpoint.reader import Entry
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.errors import UnsupportedError
from narrowgemm.torch_internals import pytree

# Quark keeps a KV cache's scales as those of the projections' outputs.
_QUARK_CACHE = re.compile(r"(\.[qkv]|\.prob)(?:_proj\.|_)output_scale$")

Named = tuple[str, Tensor]

# Takes an entry's name and its weight or tensor, once all its parts have come. It returns whatever
# is to go on to vLLM in their place.
Receiver = Callable[[str, Any], Iterable[Named]]


class Stream:
    """One model's.

    Attributes:
        as_stored: the packed weights whose parts go on unchanged.
        receivers: for each entry that goes another way, what takes it. A packed weight that is in
            neither belongs to another process, and is dropped.
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._owners: dict[str, str] = {}
        for name, entry in entries.items():
            for part in _stored_parts(entry) if isinstance(entry, PackedWeight | Prescaled) else ():
                if (other := self._owners.setdefault(part, name)) != name:
                    raise UnsupportedError(
                        f"{name} and {other} share the scale {part}, as the shards of one table "
                        "do. narrowgemm.from_pretrained reads that, and its vLLM plugin does not"
                    )
        self._unused = {
            entry.data.name.removesuffix(entry.scheme.data) + entry.scheme.unused
            for entry in entries.values()
            if isinstance(entry, PackedWeight) and entry.scheme.unused
        }
        self._held: dict[str, Tensor] = {}
        self._storages: weakref.WeakSet[Any] | None = None
        self._doubted: Collection[str] = ()
        self._unread: set[str] = set()
        self.as_stored: set[str] = set()
        self.receivers: dict[str, Receiver] = {}

    @contextlib.contextmanager
    def watching(self, doubted: Collection[str]) -> Iterator[None]:
        """Raises unless vLLM reads each of the `doubted` tensors that it is given.

        Only for the first load: a reload may pass stand-ins for tensors, which have no storage.
        """
        self._storages, self._doubted = weakref.WeakSet(), doubted
        yield
        self._storages, self._doubted = None, ()
        raise_any([f"vLLM's model has no place for {name}" for name in sorted(self._unread)])

    def is_as_stored(self, tensor: Tensor) -> bool:
        return self._storages is None or tensor.untyped_storage() in self._storages

    def passing(self, tensors: Iterable[Named]) -> Iterator[Named]:
        for name, tensor in tensors:
            owner = self._owners.get(name)
            if owner in self.as_stored:
                yield name, self._noted(tensor)
            elif owner in self.receivers:
                if weight := self._gathered(owner, name, tensor):
                    for new_name, part in self.receivers[owner](owner, weight):
                        yield new_name, self._noted(part)
            elif name in self.receivers:
                yield from self.receivers[name](name, tensor)
            elif owner is None and name not in self._unused:
                yield _QUARK_CACHE.sub(r"\1_scale", name), self._float(name, tensor)

    def _noted(self, tensor: Tensor) -> Tensor:
        if self._storages is not None:
            self._storages.add(tensor.untyped_storage())
        return tensor

    def _float(self, name: str, tensor: Tensor) -> Tensor:
        stored = self._entries.get(name)
        if isinstance(stored, Stored) and tensor.dtype.itemsize == 1 < stored.dtype.itemsize:
            raise CheckpointError(
                f"{name} is given as {tensor.dtype}; expected floats, as the model was started with"
            )
        if name not in self._doubted:
            return tensor
        self._unread.add(name)
        return _watched(tensor, lambda: self._unread.discard(name))

    def _gathered(self, owner: str, name: str, tensor: Tensor) -> Any:
        """The entry, reading from the tensors that came, once this is the last of them."""
        wanted = _stored_parts(self._entries[owner])
        stored = wanted[name]
        if (tensor.dtype, tensor.shape) != (stored.dtype, stored.shape):
            raise CheckpointError(
                f"{name} is given as {tensor.dtype} {tuple(tensor.shape)}; expected "
                f"{stored.dtype} {stored.shape}, as the model was started with"
            )
        if any(each not in self._held for each in wanted.keys() - {name}):
            self._held[name] = tensor.clone()  # some of vLLM's readers reuse their buffers
            return None
        self._held[name] = tensor
        return _reading_from(self._entries[owner], {each: self._held.pop(each) for each in wanted})


@dataclass(frozen=True)
class _Received(Stored):
    """Stands for a stored tensor, but has the values that vLLM read, perhaps for a reload."""

    tensor: Tensor

    def member(self, index: int) -> Stored:
        return dataclasses.replace(self, shape=self.shape[1:], tensor=self.tensor[index])

    def read(self) -> Tensor:
        return self.tensor.cpu()


def _stored_parts(entry: Entry) -> dict[str, Stored]:
    if type(entry) is Stored:
        return {entry.name: entry}
    inner = (each for each in vars(entry).values() if isinstance(each, Entry))
    return {name: part for each in inner for name, part in _stored_parts(each).items()}


def _reading_from(entry: Any, tensors: Mapping[str, Tensor]) -> Any:
    if type(entry) is Stored:
        return _Received(**vars(entry), tensor=tensors[entry.name])
    inner = {field: each for field, each in vars(entry).items() if isinstance(each, Entry)}
    return dataclasses.replace(entry, **{k: _reading_from(v, tensors) for k, v in inner.items()})


class _Watched(Tensor):
    """Stands for `plain`, and calls `on_use` when it is used for more than its shape or dtype."""

    plain: Tensor
    on_use: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.plain, given)
        result = func(*args, **kwargs)
        if func.__name__ != "__get__" or isinstance(result, Tensor):
            pytree.tree_map_only(cls, lambda each: each.on_use(), given)
        return result


def _watched(tensor: Tensor, on_use: Callable[[], None]) -> Tensor:
    watched = tensor.as_subclass(_Watched)
    watched.plain, watched.on_use = tensor, on_use
    return watched
