"""Our functions as torch.library operators, for torch.compile, export and autograd.

A schema cannot hold our containers, so arguments travel as their tensors and numbers, beside a
recipe: the text of a nested tuple that says how to put them back together.
"""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack

from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.format import Format, from_spelling
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, assemble, tensors_of

_LIBRARY = torch.library.Library("narrowgemm", "DEF")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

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
    "tuple": lambda *items: items,
    "dtype": lambda name: getattr(torch, name),
}


def is_traced() -> bool:
    """Whether something is recording or transforming operators, and must see ours."""
    return (
        torch.compiler.is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def needs_operator(values: Iterable[object]) -> bool:
    """Whether any tensor among these is more than its memory, or wants a gradient."""
    for value in values:
        if isinstance(value, ScaledTensor):
            if needs_operator((value.data, value.scale, value.global_scale)):
                return True
        elif isinstance(value, Tensor) and (
            type(value) not in PLAIN_TYPES
            or value.is_meta
            or value.is_neg()
            or (value.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return False


def product_needs_operator(call: Call) -> bool:
    epilogue = call.epilogue
    return needs_operator((call.a, call.b, call.bias, call.out)) or (
        epilogue is not NO_EPILOGUE and needs_operator((epilogue.alpha, epilogue.beta, epilogue.c))
    )


def define(
    name: str, run: Callable[..., Sequence[Operand]], allocate: Callable[..., Sequence[Operand]]
) -> None:
    """Registers narrowgemm::<name>. `allocate` returns what `run` would, unfilled."""

    def flat(function: Callable[..., Sequence[Operand]]) -> Callable[..., list[Tensor]]:
        def call(
            recipe: str, tensors: list[Tensor], floats: list[float], ints: list[int]
        ) -> list[Tensor]:
            sources = {"tensor": iter(tensors), "float": iter(floats), "int": iter(ints)}
            results = function(*_rebuild(_parse(recipe), sources))
            return [part for result in results for part in _own_tensors(result)]

        return call

    _LIBRARY.define(
        f"{name}(str recipe, Tensor[] tensors, float[] floats, SymInt[] ints) -> Tensor[]"
    )
    _LIBRARY.impl(name, flat(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"narrowgemm::{name}", flat(allocate), lib=_LIBRARY)
    torch.library.register_autograd(
        f"narrowgemm::{name}", _backward, setup_context=_remember, lib=_LIBRARY
    )


def flatten(*arguments: object) -> tuple[str, list[Tensor], list[float], list[int]]:
    """An operator's arguments."""
    tensors: list[Tensor] = []
    floats: list[float] = []
    ints: list[int] = []
    return _recipe(arguments, tensors, floats, ints), tensors, floats, ints


def _recipe(value: Any, tensors: list[Tensor], floats: list[float], ints: list[int]) -> str:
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
    for kind, fields in _FIELDS.items():
        if isinstance(value, kind):
            parts = [_recipe(getattr(value, field), tensors, floats, ints) for field in fields]
            return f"({kind.__name__!r}, {', '.join(parts)})"
    if not isinstance(value, list | tuple):
        raise TypeError(f"an argument is a {type(value).__name__}, which no product takes")
    return f"('tuple', {', '.join([_recipe(item, tensors, floats, ints) for item in value])})"


@functools.lru_cache(maxsize=1024)
def _parse(recipe: str) -> Any:
    return ast.literal_eval(recipe)


def _rebuild(node: Any, sources: dict[str, Iterator[Any]]) -> Any:
    if not isinstance(node, tuple):
        return node
    kind, *parts = node
    if kind in sources:
        return next(sources[kind])
    return _BUILDERS[kind](*[_rebuild(part, sources) for part in parts])


def _own_tensors(result: Operand) -> list[Tensor]:
    """An operator's results may not alias its arguments, as a given global scale would."""
    if isinstance(result, Tensor):
        return [result]
    data, scale, *rest = tensors_of(result)
    return [data, scale, *(part.clone(memory_format=torch.contiguous_format) for part in rest)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.inputs = [
        (tensor.shape, tensor.dtype) if tensor.requires_grad else None for tensor in inputs[1]
    ]
    ctx.number_counts = len(inputs[2]), len(inputs[3])


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    """Raises when it runs, but not when it is traced, which torch.compile does unasked."""
    incoming = next(gradient for gradient in gradients if gradient is not None)
    refuse = torch.ops.narrowgemm.no_gradient
    return (
        None,
        [like and refuse(incoming, *like) for like in ctx.inputs],
        *[None if count else [] for count in ctx.number_counts],
    )


def _no_gradient(incoming: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise UnsupportedError(
        "narrowgemm's products have no gradient; detach their inputs, or use torch.no_grad()"
    )


_LIBRARY.define("no_gradient(Tensor incoming, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "narrowgemm::no_gradient",
    lambda incoming, shape, dtype: incoming.new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)
