"""An operator's arguments, which a schema cannot hold as they are.

They travel as their tensors and numbers, beside a skeleton: the text of a nested tuple that says
how to put them back together.
"""

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.format import Format, from_spelling
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble
from narrowgemm.torch_internals import in_forward_mode_ad

_EPILOGUE_FIELDS = (
    "alpha",
    "beta",
    "c",
    "activation",
    "out_format",
    "out_global_scale",
    "out_scale_layout",
)
_FIELDS: dict[type, tuple[str, ...]] = {
    ScaledTensor: ("data", "scale", "format", "global_scale", "scale_layout", "_padding"),
    Format: ("_spelling",),
    Groups: ("kind", "values", "axis", "total"),
    Gated: ("activation", "layout", "alpha", "limit", "up_offset"),
    Epilogue: _EPILOGUE_FIELDS,
    Call: Call._fields,
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in _FIELDS},
    "ScaledTensor": assemble,
    "Format": from_spelling,
    "Gated": lambda *values: Gated(**dict(zip(_FIELDS[Gated], values, strict=True))),
    "no epilogue": lambda: NO_EPILOGUE,
    "tuple": lambda *items: items,
    "dtype": lambda name: getattr(torch, name),
}


def _namespace_of(fields: tuple[str, ...]) -> Callable[..., SimpleNamespace]:
    return lambda *values: SimpleNamespace(**dict(zip(fields, values, strict=True)))


_UNCHECKED = _BUILDERS | {kind.__name__: _namespace_of(fields) for kind, fields in _FIELDS.items()}


def flatten(*arguments: object) -> tuple[str, list[Tensor], list[float], list[int]]:
    """An operator's arguments."""
    tensors: list[Tensor] = []
    floats: list[float] = []
    ints: list[int] = []
    skeleton = _skeleton(arguments, tensors, floats, ints)
    # torch would drop these tangents without a word.
    if in_forward_mode_ad() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise UnsupportedError("an input has a tangent, and there is no gradient in forward mode")
    return skeleton, tensors, floats, ints


def unflatten(
    skeleton: str, tensors: Iterable[Tensor], floats: Iterable[float], ints: Iterable[int]
) -> Any:
    sources = {"tensor": iter(tensors), "float": iter(floats), "int": iter(ints)}
    return _rebuild(_parse(skeleton), sources, _BUILDERS)


@functools.lru_cache(maxsize=1024)
def places_in(skeleton: str) -> Any:
    """The arguments, with its place among the tensors for each tensor, and None for a number."""
    unknown = itertools.repeat(None)
    sources = {"tensor": itertools.count(), "float": unknown, "int": unknown}
    return _rebuild(_parse(skeleton), sources, _UNCHECKED)


def _skeleton(value: Any, tensors: list[Tensor], floats: list[float], ints: list[int]) -> str:
    if isinstance(value, Tensor):
        tensors.append(value)
        return "('tensor',)"
    if isinstance(value, float):
        floats.append(value)
        return "('float',)"
    if isinstance(value, int | torch.SymInt):
        ints.append(value)  # type: ignore[arg-type]
        return "('int',)"
    if isinstance(value, torch.dtype):
        return f"('dtype', {str(value).removeprefix('torch.')!r})"
    if value is None or isinstance(value, str):
        return repr(value)
    if value is NO_EPILOGUE:
        return "('no epilogue',)"
    for kind, fields in _FIELDS.items():
        if isinstance(value, kind):
            parts = [_skeleton(getattr(value, field), tensors, floats, ints) for field in fields]
            return f"({kind.__name__!r}, {', '.join(parts)})"
    if not isinstance(value, list | tuple):
        raise TypeError(f"an argument is a {type(value).__name__}, which no product takes")
    return f"('tuple', {', '.join([_skeleton(item, tensors, floats, ints) for item in value])})"


@functools.lru_cache(maxsize=1024)
def _parse(skeleton: str) -> Any:
    return ast.literal_eval(skeleton)


def _rebuild(
    node: Any, sources: Mapping[str, Iterator[Any]], builders: Mapping[str, Callable[..., Any]]
) -> Any:
    if not isinstance(node, tuple):
        return node
    kind, *parts = node
    if kind in sources:
        return next(sources[kind])
    return builders[kind](*[_rebuild(part, sources, builders) for part in parts])
