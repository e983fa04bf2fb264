"""Our functions as torch.library operators, for torch.compile, export and autograd."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, tensors_of
from narrowgemm.ops import autograd
from narrowgemm.ops.flattening import flatten as flatten
from narrowgemm.ops.flattening import unflatten
from narrowgemm.torch_internals import is_traced as is_traced

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def needs_operator(values: Iterable[object]) -> bool:
    """Whether any tensor among these is more than its memory, or wants a gradient."""
    for value in values:
        if isinstance(value, ScaledTensor):
            if needs_operator((value.data, value.scale, value.global_scale)):
                return True
        elif isinstance(value, Tensor) and (
            type(value) not in PLAIN_TYPES
            or value.is_meta
            or value.is_nested
            or value.layout != torch.strided
            or value.is_neg()
            or (value.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return False


def product_needs_operator(call: Call) -> bool:
    epilogue = call.epilogue
    return needs_operator((call.a, call.b, call.gather, call.bias, call.out)) or (
        epilogue is not NO_EPILOGUE and needs_operator((epilogue.alpha, epilogue.beta, epilogue.c))
    )


def wants_gradient(values: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )


def define(
    name: str,
    run: Callable[..., Sequence[Operand]],
    allocate: Callable[..., Sequence[Operand]],
    derivative: autograd.Derivative | None = None,
) -> None:
    """Registers narrowgemm::<name>. `allocate` returns what `run` would, unfilled."""

    def flat(function: Callable[..., Sequence[Operand]]) -> Callable[..., list[Tensor]]:
        def call(
            skeleton: str, tensors: list[Tensor], floats: list[float], ints: list[int]
        ) -> list[Tensor]:
            results = function(*unflatten(skeleton, tensors, floats, ints))
            return [part for result in results for part in _own_tensors(result)]

        return call

    # Exported programs store these names, and the skeleton.
    autograd.LIBRARY.define(
        f"{name}(str recipe, Tensor[] tensors, float[] floats, SymInt[] ints) -> Tensor[]"
    )
    autograd.LIBRARY.impl(name, flat(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"narrowgemm::{name}", flat(allocate), lib=autograd.LIBRARY)
    autograd.register(name, derivative)


def _own_tensors(result: Operand) -> list[Tensor]:
    """An operator's results may not alias its arguments, as a given global scale would."""
    if isinstance(result, Tensor):
        return [result]
    data, scale, *rest = tensors_of(result)
    return [data, scale, *(part.clone(memory_format=torch.contiguous_format) for part in rest)]
