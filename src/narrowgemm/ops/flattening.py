"""Turns an operator's arguments into what a torch.library schema can hold, and back.

A schema cannot hold a `Call` or a `ScaledTensor`. So arguments travel as a list of tensors, a list
of floats and a list of ints, beside a *spec* (as in pytree's `TreeSpec`): the text of a nested
tuple that says how to put them back together. `(x, Groups.from_sizes(sizes))` has the spec

    ('tuple', ('tensor',), ('Groups', 'sizes', ('tensor',), 'm', None))

Exported programs store specs, so every later release must read them.
"""

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.format import Format, from_spelling
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble


class Record(NamedTuple):
    """How a spec stores one class: as its tag, and then the attributes `slots`, in that order."""

    kind: type
    slots: tuple[str, ...]
    build: Callable[..., Any]  # takes the slots as keywords


def _scaled_tensor(*, _padding: int, **parts: Any) -> ScaledTensor:
    return assemble(padding=_padding, **parts)


def _call_2(*, batch_invariant: int, **slots: Any) -> Call:
    return Call(batch_invariant=bool(batch_invariant), **slots)  # a bool travels as an int


# Never edit a record, nor derive its slots from the class. To add or drop a slot, append a record
# with the next version in its tag, such as "Call/2"; a tag without a number is version 1. Every
# record is read, and the last one of each class is written. The exception is a call that is not
# batch-invariant, which is written as version 1 so that the first release can read it too.
RECORDS = {
    "Call": Record(
        Call,
        (
            *("a", "b", "groups", "gather", "bias"),
            *("epilogue", "out_dtype", "out", "precision", "backend"),
        ),
        Call,
    ),
    "Epilogue": Record(
        Epilogue,
        ("alpha", "beta", "c", "activation", "out_format", "out_global_scale", "out_scale_layout"),
        Epilogue,
    ),
    "Format": Record(Format, ("_spelling",), lambda _spelling: from_spelling(_spelling)),
    "Gated": Record(Gated, ("activation", "layout", "alpha", "limit", "up_offset"), Gated),
    "Groups": Record(Groups, ("kind", "values", "axis", "total"), Groups),
    "ScaledTensor": Record(
        ScaledTensor,
        ("data", "scale", "format", "global_scale", "scale_layout", "_padding"),
        _scaled_tensor,
    ),
    "Call/2": Record(
        Call,
        (
            *("a", "b", "groups", "gather", "bias"),
            *("epilogue", "out_dtype", "out", "precision", "backend", "batch_invariant"),
        ),
        _call_2,
    ),
}
_WRITTEN = {record.kind: (tag, record.slots) for tag, record in RECORDS.items()}

# Rebuilds one value, taking its tensors and numbers from the iterators "tensor", "float" and "int".
_Reader = Callable[[Mapping[str, Iterator[Any]]], Any]


def flatten(*arguments: object) -> tuple[str, list[Tensor], list[float], list[int]]:
    """The spec, the tensors, the floats and the ints. torch.compile traces this."""
    tensors: list[Tensor] = []
    floats: list[float] = []
    ints: list[int] = []
    return _write(arguments, tensors, floats, ints), tensors, floats, ints


def unflatten(
    spec: str, tensors: Iterable[Tensor], floats: Iterable[float], ints: Iterable[int]
) -> Any:
    return _reader_of(spec)({"tensor": iter(tensors), "float": iter(floats), "int": iter(ints)})


@functools.lru_cache(maxsize=1024)
def indices_in(spec: str) -> Any:
    """The arguments, with each tensor replaced by its index in the list, and each number by None.

    Records come back as plain namespaces, since their classes would refuse such values.
    """
    unknown = itertools.repeat(None)
    read = _reader(ast.literal_eval(spec), as_namespaces=True)
    return read({"tensor": itertools.count(), "float": unknown, "int": unknown})


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors that `flatten` would find, several times faster."""
    tensors: list[Tensor] = []
    for value in values:
        if value is None or type(value) in (str, Format) or value is NO_EPILOGUE:
            continue
        if type(value) is Call or isinstance(value, (list, tuple)):
            tensors += tensors_in(value)
        elif isinstance(value, (ScaledTensor, Groups, Epilogue)):
            tensors += tensors_in(vars(value).values())
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors


def tensors_by_name(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """For error messages. A call's arguments keep their own names, such as "b.scale"."""
    if isinstance(value, Tensor):
        yield name, value
    for kind, (_, slots) in _WRITTEN.items():
        if isinstance(value, kind):
            prefix = "" if kind in (Call, Epilogue) else f"{name}."
            for slot in slots:
                yield from tensors_by_name(prefix + slot, getattr(value, slot))
    if type(value) in (list, tuple):
        for item in value:
            yield from tensors_by_name(name, item)


def _write(value: Any, tensors: list[Tensor], floats: list[float], ints: list[int]) -> str:
    if value is None or isinstance(value, str):
        return repr(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return "('tensor',)"
    if isinstance(value, float):
        floats.append(value)
        return "('float',)"
    if isinstance(value, (int, torch.SymInt)):
        ints.append(int(value) if isinstance(value, bool) else value)  # type: ignore[arg-type]
        return "('int',)"
    if isinstance(value, torch.dtype):
        return f"('dtype', {str(value).removeprefix('torch.')!r})"
    if value is NO_EPILOGUE:
        return "('no epilogue',)"
    for kind, (tag, slots) in _WRITTEN.items():
        if isinstance(value, kind):
            if isinstance(value, Call) and not value.batch_invariant:
                tag, slots = "Call", RECORDS["Call"].slots
            parts = [_write(getattr(value, slot), tensors, floats, ints) for slot in slots]
            return f"({tag!r}, {', '.join(parts)})"
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"an argument is a {type(value).__name__}, which no product takes")
    return f"('tuple', {', '.join([_write(item, tensors, floats, ints) for item in value])})"


@functools.lru_cache(maxsize=1024)
def _reader_of(spec: str) -> _Reader:
    return _reader(ast.literal_eval(spec), as_namespaces=False)


def _reader(node: Any, as_namespaces: bool) -> _Reader:
    """Interprets a spec once, since compiled code and backward passes read it at every call."""
    match node:
        case None | str():
            return lambda sources: node
        case ("tensor" | "float" | "int" as source,):
            return lambda sources: next(sources[source])
        case ("dtype", name):
            dtype = getattr(torch, name)
            return lambda sources: dtype
        case ("no epilogue",):
            return lambda sources: NO_EPILOGUE
    tag, *children = node
    readers = [_reader(child, as_namespaces) for child in children]
    if tag == "tuple":
        return lambda sources: tuple([read(sources) for read in readers])
    if tag not in RECORDS:
        raise UnsupportedError(
            f"this program holds a {tag!r} record, so a later release of narrowgemm exported it; "
            "upgrade narrowgemm, or export it again"
        )
    build = SimpleNamespace if as_namespaces else RECORDS[tag].build
    slots = list(zip(RECORDS[tag].slots, readers, strict=True))
    return lambda sources: build(**{slot: read(sources) for slot, read in slots})
