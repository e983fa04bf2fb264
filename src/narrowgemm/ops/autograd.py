"""Joins an operator to autograd. What has no gradient raises, and is never a silent zero."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.errors import UnsupportedError
from narrowgemm.ops.flattening import places_in, unflatten

LIBRARY = torch.library.Library("narrowgemm", "DEF")


class Request(NamedTuple):
    """`places` is the operator's arguments, with each tensor replaced by its number."""

    places: Any
    wanted: Collection[int]  # the tensors that want a gradient


class Derivative(NamedTuple):
    """How an operator's backward pass is made. torch.compile traces it.

    `gradients` takes the request, the operator's arguments, the gradients of its results, and the
    results that `kept` picks. It answers by place, with None for a tensor that played no part.
    """

    gradients: Callable[
        [Request, Any, Sequence[Tensor], Sequence[Tensor]], Mapping[int, Tensor | None]
    ]
    # The tensors of which it needs only the shape and dtype, and which are therefore not kept.
    unread: Callable[[Request], Collection[int]] = lambda request: ()
    # The tensors that it updates in place, and reads as they are by then.
    updated: Callable[[Request], Collection[int]] = lambda request: ()
    kept: slice = slice(0)


def register(name: str, derivative: Derivative | None) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.skeleton, tensors, ctx.floats, ctx.ints = inputs
        ctx.likes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        wanted = {place for place, tensor in enumerate(tensors) if tensor.requires_grad}
        ctx.request = Request(places_in(ctx.skeleton), wanted)
        if derivative is not None:
            ctx.updated = {place: tensors[place] for place in derivative.updated(ctx.request)}
            left = {*derivative.unread(ctx.request), *ctx.updated}
            read = [None if place in left else tensor for place, tensor in enumerate(tensors)]
            ctx.save_for_backward(*read, *output[derivative.kept])

    def backward(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
        some = next(gradient for gradient in incoming if gradient is not None)
        found: Mapping[int, Tensor | None] = {}
        if derivative is not None:
            saved, count = ctx.saved_tensors, len(ctx.likes)
            tensors = [ctx.updated.get(place, saved[place]) for place in range(count)]
            tensors = [
                some.new_empty((), dtype=dtype).expand(shape) if tensor is None else tensor
                for tensor, (shape, dtype) in zip(tensors, ctx.likes, strict=True)
            ]
            arguments = unflatten(ctx.skeleton, tensors, ctx.floats, ctx.ints)
            found = derivative.gradients(ctx.request, arguments, incoming, saved[count:])
        gradients: list[Tensor | None] = [None] * len(ctx.likes)
        for place in ctx.request.wanted:
            refuse = torch.ops.narrowgemm.no_gradient
            gradients[place] = found[place] if place in found else refuse(some, *ctx.likes[place])
        return None, gradients, *[None if numbers else [] for numbers in (ctx.floats, ctx.ints)]

    torch.library.register_autograd(
        f"narrowgemm::{name}", backward, setup_context=remember, lib=LIBRARY
    )


def _no_gradient(incoming: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Raises when it runs, but not when it is traced, which torch.compile does unasked."""
    raise UnsupportedError(
        f"there is no gradient for an input of shape {tuple(shape)} and dtype {dtype}: none "
        "reaches a ScaledTensor's parts or a float8 tensor, or passes through a float8 result or "
        "another gradient. Detach that input"
    )


LIBRARY.define("no_gradient(Tensor incoming, SymInt[] shape, ScalarType dtype) -> Tensor")
LIBRARY.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "narrowgemm::no_gradient",
    lambda incoming, shape, dtype: incoming.new_empty(shape, dtype=dtype),
    lib=LIBRARY,
)
