"""A layer's forward and backward passes as one operator each, so compiled code has eager's bits."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.nn.recipes import calls, dense, history
from narrowgemm.nn.recipes.calls import Amaxes
from narrowgemm.nn.recipes.history import Record
from narrowgemm.nn.recipes.recipe import has_tensor_scales, recipe_from_spelling
from narrowgemm.operands.call import Call, check
from narrowgemm.operands.scaled_tensor import ScaledTensor, tensors_of
from narrowgemm.ops.autograd import Derivative, GradientRequest
from narrowgemm.ops.execution import run_plain
from narrowgemm.ops.gradients import sum_by_matrix
from narrowgemm.ops.operator import Operator, wants_gradient
from narrowgemm.passes.amax import amax_of_matrices
from narrowgemm.passes.route import sum_into_rows, take_rows
from narrowgemm.torch_internals import is_exporting, is_traced

_INPUTS = ("a", "b", "bias")


def multiply(spelling: str, layer: Call, delayed: Tensor | None, record: Record | None) -> Tensor:
    """x @ weight.T under a recipe.

    Args:
        spelling: the recipe as text, which torch.compile keeps constant.
        layer: has x as its `a`, and the master weight as its `b`.
        delayed: under delayed scaling, the maximum of the amax history over its steps.
        record: an amax history, to which the backward pass adds this step.
    """
    return _PRODUCT(spelling, layer, delayed, record, *_worth_keeping(layer))[0]


def _worth_keeping(layer: Call) -> tuple[str, ...]:
    """Which of x ("a") and the weight ("b") to quantise for the backward pass too.

    x's transpose takes the place of x, in half the memory or less. The weight's is kept only if it
    is no larger than x's, since the weight itself stays anyway, or FSDP means to free it.
    """
    x, weight = calls.tensors_of(layer)
    # An exported program may never take a gradient.
    if layer.groups is not None or not wants_gradient([weight]) or is_exporting():
        return ()
    is_small = weight.shape[0] <= x.shape[0]
    if is_traced():  # a guard on the number of tokens would compile the layer twice
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        is_small = statically_known_true(is_small)
    return ("a", "b") if x.requires_grad and is_small else ("a",)


def _forward(
    spelling: str, layer: Call, delayed: Tensor | None, record: Record | None, *keeps: str
) -> list[Tensor]:
    """The result; under tensor scales the amaxes of the input and the weight; and what is kept."""
    recipe, (x, weight) = recipe_from_spelling(spelling), calls.tensors_of(layer)
    if dense.is_dense(layer):
        call, measured, kept = dense.forward_call(recipe, layer, delayed, keeps)
        return [run_plain(call), *measured, *_parts(kept)]
    measured = []
    if has_tensor_scales(recipe):
        x = take_rows(x, layer.gather)
        layer = layer._replace(a=x, gather=None)
        measured = [amax_of_matrices(x, layer.groups), amax_of_matrices(weight)]
    amaxes = Amaxes(*history.in_force(measured, delayed))
    y = run_plain(calls.forward_call(recipe, layer, amaxes))
    # An empty dense layer returns what the tracer expects, although its gradients read none of it.
    unread = _parts(dense.allocate_kept(recipe, layer, keeps))
    return [y, *measured, *(part.zero_() for part in unread)]


def _backward(
    spelling: str,
    layer: Call,
    delayed: Tensor | None,
    saved: Sequence[Tensor],
    dy: Tensor,
    names: Sequence[str],
    *keeps: str,
) -> list[Tensor]:
    """The gradients that are named, and under tensor scales the amax of `dy`.

    `saved` is all that `_forward` returned after the result.
    """
    recipe, dy = recipe_from_spelling(spelling), dy.contiguous()
    measured = saved[: 2 * has_tensor_scales(recipe)]
    if dense.is_dense(layer):
        kept = dense.kept_from(recipe, layer, keeps, saved[len(measured) :])
        products, own = dense.gradient_calls(recipe, layer, delayed, measured, kept, dy, names)
    else:
        products, own = {}, [amax_of_matrices(dy, layer.groups)] if measured else []
        amaxes = Amaxes(*history.in_force([*measured, *own], delayed))

    def gradient(name: str) -> Tensor:
        like: Tensor = getattr(layer, name)
        if name == "bias":
            return sum_by_matrix(dy, layer).sum_to_size(like.shape).to(like.dtype).contiguous()
        if name in products:
            return run_plain(products.pop(name))
        if dy.numel() == 0 or 0 in layer.b.shape:
            return like.new_zeros(like.shape)
        if name == "a":
            rows = run_plain(calls.input_gradient_call(recipe, layer, dy, amaxes))
            return rows if layer.gather is None else sum_into_rows(rows, layer.gather, len(like))
        return run_plain(calls.weight_gradient_call(recipe, layer, dy, amaxes))

    return [*map(gradient, names), *own]


def _parts(kept: Sequence[ScaledTensor]) -> list[Tensor]:
    """Their tensors, and last an empty float one.

    Autograd does not follow bytes. Without that tensor the gradients could pass for constants, and
    a gradient of one would be a silent zero instead of an error.
    """
    parts = [part for each in kept for part in tensors_of(each)]
    return [*parts, parts[0].new_empty(0, dtype=torch.float32)] if parts else []


def _allocate_forward(
    spelling: str, layer: Call, delayed: Tensor | None, record: Record | None, *keeps: str
) -> list[Tensor]:
    recipe, x, result = recipe_from_spelling(spelling), calls.tensors_of(layer)[0], check(layer)
    count, matrices = 2 * has_tensor_scales(recipe), math.prod(layer.b.shape[:-2])
    amaxes = [x.new_empty(matrices, dtype=torch.float32) for _ in range(count)]
    kept = _parts(dense.allocate_kept(recipe, layer, keeps))
    return [x.new_empty(result.shape, dtype=result.dtype), *amaxes, *kept]


def _allocate_backward(
    spelling: str,
    layer: Call,
    delayed: Tensor | None,
    saved: Sequence[Tensor],
    dy: Tensor,
    names: Sequence[str],
    *keeps: str,
) -> list[Tensor]:
    amax = saved[: has_tensor_scales(recipe_from_spelling(spelling))]
    return [like.new_empty(like.shape) for like in (*(getattr(layer, n) for n in names), *amax)]


def _gradients(
    request: GradientRequest, arguments: Any, incoming: Sequence[Tensor], saved: Sequence[Tensor]
) -> dict[int, Tensor]:
    spelling, layer, delayed, record, *keeps = arguments
    _, layer_indices, *_ = request.indices
    indices = {name: getattr(layer_indices, name) for name in _INPUTS}
    names = [name for name, index in indices.items() if index in request.wanted]
    found = _GRADIENTS(spelling, layer, delayed, saved, incoming[0], names, *keeps)
    if record is not None:
        history.add_step(record, [*saved[:2], found[-1]])
    return {indices[name]: gradient for name, gradient in zip(names, found, strict=False)}


def _unread(request: GradientRequest) -> Collection[int]:
    """Each operand is read only by the other's gradient, and only if its transpose is not kept."""
    _, layer, _, _, *keeps = request.indices
    readers = {"a": layer.b, "b": layer.a}
    unread = [name for name, reader in readers.items() if reader not in request.wanted]
    return [layer.bias, *(getattr(layer, name) for name in (*unread, *keeps))]


def _updated(request: GradientRequest) -> Collection[int]:
    record = request.indices[3]
    if record is None:
        return []
    return [record[0] if isinstance(record, tuple) else record]


_PRODUCT = Operator(
    "recipe_product",
    _forward,
    _allocate_forward,
    Derivative(_gradients, _unread, _updated, saved_results=slice(1, None), fills_zeros=False),
)
_GRADIENTS = Operator("recipe_gradients", _backward, _allocate_backward)
