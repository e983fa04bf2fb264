"""A layer's forward and backward passes as one operator each, so compiled code has eager's bits."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.errors import require_memory
from narrowgemm.nn.recipes import calls, history
from narrowgemm.nn.recipes.calls import Amaxes
from narrowgemm.nn.recipes.recipe import has_tensor_scales, recipe_from_spelling
from narrowgemm.operands.call import Call, check
from narrowgemm.ops.autograd import Derivative, GradientRequest
from narrowgemm.ops.execution import run_plain
from narrowgemm.ops.gradients import sum_by_matrix
from narrowgemm.ops.operator import Operator
from narrowgemm.passes.amax import amax_of_matrices
from narrowgemm.passes.route import sum_into_rows, take_rows

_INPUTS = ("a", "b", "bias")


def multiply(spelling: str, layer: Call, delayed: Tensor | None, record: Tensor | None) -> Tensor:
    """x @ weight.T under a recipe.

    Args:
        spelling: the recipe as text, which torch.compile keeps constant.
        layer: has x as its `a`, and the master weight as its `b`.
        delayed: under delayed scaling, the maximum of the amax history over its steps.
        record: an amax history, to which the backward pass adds this step.
    """
    return _PRODUCT(spelling, layer, delayed, record)[0]


def _forward(
    spelling: str, layer: Call, delayed: Tensor | None, record: Tensor | None
) -> list[Tensor]:
    """The result, and under tensor scales the amaxes of the input and the weight."""
    recipe, (x, weight) = recipe_from_spelling(spelling), calls.tensors_of(layer)
    measured = []
    if has_tensor_scales(recipe):
        x = take_rows(x, layer.gather)
        layer = layer._replace(a=x, gather=None)
        measured = [amax_of_matrices(x, layer.groups), amax_of_matrices(weight)]
    amaxes = Amaxes(*history.in_force(measured, delayed))
    return [run_plain(calls.forward_call(recipe, layer, amaxes)), *measured]


def _backward(
    spelling: str,
    layer: Call,
    delayed: Tensor | None,
    measured: Sequence[Tensor],
    dy: Tensor,
    names: Sequence[str],
) -> list[Tensor]:
    """The gradients that are named, and under tensor scales the amax of `dy`."""
    recipe, dy = recipe_from_spelling(spelling), dy.contiguous()
    own = [amax_of_matrices(dy, layer.groups)] if measured else []
    amaxes = Amaxes(*history.in_force([*measured, *own], delayed))

    def gradient(name: str) -> Tensor:
        like: Tensor = getattr(layer, name)
        if name == "bias":
            return sum_by_matrix(dy, layer).sum_to_size(like.shape).to(like.dtype).contiguous()
        if dy.numel() == 0 or 0 in layer.b.shape:
            return like.new_zeros(like.shape)
        if name == "a":
            rows = run_plain(calls.input_gradient_call(recipe, layer, dy, amaxes))
            return rows if layer.gather is None else sum_into_rows(rows, layer.gather, len(like))
        return run_plain(calls.weight_gradient_call(recipe, layer, dy, amaxes))

    return [*map(gradient, names), *own]


def _allocate_forward(spelling: str, layer: Call, *histories: Tensor | None) -> list[Tensor]:
    x, result = calls.tensors_of(layer)[0], check(layer)
    count = 2 * has_tensor_scales(recipe_from_spelling(spelling))
    matrices = math.prod(layer.b.shape[:-2])
    amaxes = [x.new_empty(matrices, dtype=torch.float32) for _ in range(count)]
    return [x.new_empty(result.shape, dtype=result.dtype), *amaxes]


def _allocate_backward(
    spelling: str,
    layer: Call,
    delayed: Tensor | None,
    measured: Sequence[Tensor],
    dy: Tensor,
    names: Sequence[str],
) -> list[Tensor]:
    likes = [*(getattr(layer, name) for name in names), *measured[:1]]
    return [like.new_empty(like.shape) for like in likes]


def _gradients(
    request: GradientRequest, arguments: Any, incoming: Sequence[Tensor], measured: Sequence[Tensor]
) -> dict[int, Tensor]:
    spelling, layer, delayed, record = arguments
    if record is not None:
        require_memory("amax_history", record)
    _, layer_indices, *_ = request.indices
    indices = {name: getattr(layer_indices, name) for name in _INPUTS}
    names = [name for name, index in indices.items() if index in request.wanted]
    found = _GRADIENTS(spelling, layer, delayed, measured, incoming[0], names)
    if record is not None:
        history.add_step(record, [*measured, found[-1]])
    return {indices[name]: gradient for name, gradient in zip(names, found, strict=False)}


def _unread(request: GradientRequest) -> Collection[int]:
    """Each operand is read only by the other's gradient."""
    _, layer, *_ = request.indices
    pairs = (layer.a, layer.b), (layer.b, layer.a)
    return [layer.bias, *(index for index, reader in pairs if reader not in request.wanted)]


def _updated(request: GradientRequest) -> Collection[int]:
    *_, record = request.indices
    return [] if record is None else [record]


_PRODUCT = Operator(
    "recipe_product",
    _forward,
    _allocate_forward,
    Derivative(_gradients, _unread, _updated, saved_results=slice(1, None)),
)
_GRADIENTS = Operator("recipe_gradients", _backward, _allocate_backward)
