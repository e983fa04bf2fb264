"""Joins an operator to autograd. What has no gradient raises, and is never a silent zero.

There are two ways in: torch.library's, for tracers and tensor subclasses, and a plain
`autograd.Function`, which costs eager calls far less. Both save the same tensors in `_save`, and
compute the same gradients in `_backward`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.errors import UnsupportedError
from narrowgemm.ops.flattening import indices_in, unflatten

LIBRARY = torch.library.Library("narrowgemm", "DEF")


class GradientRequest(NamedTuple):
    """Which of an operator's tensors need a gradient. Tensors are known by their flat index."""

    indices: Any  # the operator's arguments, with each tensor replaced by its index
    wanted: Sequence[int]


class Derivative(NamedTuple):
    """An operator's backward pass. torch.compile traces it."""

    # Takes the request, the operator's arguments, the gradients of its results, and the results
    # that `saved_results` picks. It returns gradients by index, with None for a tensor that played
    # no part. A wanted index that it leaves out has no gradient, and raises.
    gradients: Callable[
        [GradientRequest, Any, Sequence[Tensor], Sequence[Tensor]], Mapping[int, Tensor | None]
    ]
    # The tensors of which it needs only the shape and dtype, and which are therefore not saved.
    unread: Callable[[GradientRequest], Collection[int]] = lambda request: ()
    # The tensors that it updates in place. They are held without autograd's version check.
    updated: Callable[[GradientRequest], Collection[int]] = lambda request: ()
    saved_results: slice = slice(0)
    # Without this, a result that got no gradient has None for one. That spares filling zeros for
    # large results that exist only to be saved. Only the first result may then be differentiated.
    fills_zeros: bool = True


class BackwardState(NamedTuple):
    """What a backward pass needs apart from tensors. Calls with one signature share it."""

    derivative: Derivative
    request: GradientRequest
    spec: str
    floats: list[float]
    ints: list[int]
    shapes_and_dtypes: list[tuple[torch.Size, torch.dtype]]
    saved: list[int]
    updated: Collection[int]


def backward_state(
    derivative: Derivative | None,
    spec: str,
    tensors: Sequence[Tensor],
    floats: list[float],
    ints: list[int],
) -> BackwardState:
    """Takes what `flatten` returns. Without a derivative, the backward pass raises."""
    derivative = derivative or Derivative(lambda *_: {}, unread=lambda _: range(len(tensors)))
    wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    request = GradientRequest(indices_in(spec), wanted)
    updated = derivative.updated(request)
    unsaved = {*derivative.unread(request), *updated}
    return BackwardState(
        derivative=derivative,
        request=request,
        spec=spec,
        floats=floats,
        ints=ints,
        shapes_and_dtypes=[(tensor.shape, tensor.dtype) for tensor in tensors],
        saved=[index for index in range(len(tensors)) if index not in unsaved],
        updated=updated,
    )


def record(
    state: BackwardState, tensors: Sequence[Tensor], run: Callable[[], Sequence[Any]]
) -> Sequence[Tensor]:
    """The results of `run`, joined to autograd's graph without passing through the dispatcher."""
    wanted = [tensors[index] for index in state.request.wanted]
    return Narrowgemm.apply((state, tensors, run), *wanted)


def register(name: str, derivative: Derivative | None) -> None:
    """Gives the operator narrowgemm::<name> its autograd kernel."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        spec, tensors, floats, ints = inputs
        _save(ctx, backward_state(derivative, spec, tensors, floats, ints), tensors, output)

    def backward(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
        state: BackwardState = ctx.state
        found = dict(zip(state.request.wanted, _backward(ctx, incoming), strict=True))
        gradients = [found.get(index) for index in range(len(state.shapes_and_dtypes))]
        # torch takes an empty list of numbers for a list of tensors, which needs a list back.
        return None, gradients, None if state.floats else [], None if state.ints else []

    torch.library.register_autograd(
        f"narrowgemm::{name}", backward, setup_context=setup_context, lib=LIBRARY
    )


class Narrowgemm(torch.autograd.Function):
    """Users see its name in `grad_fn`. Its inputs are only the tensors that need a gradient."""

    @staticmethod
    def forward(ctx: Any, work: tuple[Any, ...], *wanted: Tensor) -> tuple[Tensor, ...]:
        state, tensors, run = work
        results = tuple(run())
        _save(ctx, state, tensors, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, incoming)


def _save(
    ctx: Any, state: BackwardState, tensors: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    ctx.state = state
    if not state.derivative.fills_zeros:
        ctx.set_materialize_grads(False)
    if state.updated:
        ctx.updated = {index: tensors[index] for index in state.updated}
    saved = [tensors[index] for index in state.saved]
    ctx.save_for_backward(*saved, *results[state.derivative.saved_results])


def _backward(ctx: Any, incoming: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of each wanted tensor."""
    state: BackwardState = ctx.state
    if not state.derivative.fills_zeros and incoming[0] is None:
        return [None] * len(state.request.wanted)
    saved = ctx.saved_tensors
    held = dict(zip(state.saved, saved, strict=False))
    if state.updated:
        held |= ctx.updated
    some = next(gradient for gradient in incoming if gradient is not None)
    # One element stands in for each tensor that was not saved.
    tensors = [
        held[index] if index in held else some.new_empty((), dtype=dtype).expand(shape)
        for index, (shape, dtype) in enumerate(state.shapes_and_dtypes)
    ]
    arguments = unflatten(state.spec, tensors, state.floats, state.ints)
    saved_results = saved[len(state.saved) :]
    found = state.derivative.gradients(state.request, arguments, incoming, saved_results)
    return [
        found[index]
        if index in found
        else torch.ops.narrowgemm.no_gradient(some, *state.shapes_and_dtypes[index])
        for index in state.request.wanted
    ]


def _no_gradient(incoming: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Raises when it runs, but not when it is traced: torch.compile traces every backward pass."""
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
