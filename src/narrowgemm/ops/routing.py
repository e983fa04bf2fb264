"""The first and last steps of `moe`, as operators: routing tokens, and summing their results."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from narrowgemm.hardware.target import runs_triton
from narrowgemm.ops.autograd import Derivative, GradientRequest
from narrowgemm.ops.operator import Operator
from narrowgemm.passes import route as passes


def route(
    ids: Tensor, experts: int, expert_map: Tensor | None = None, backend: str | None = None
) -> passes.Routing:
    """Sorts the [T, k] choices of tokens by expert."""
    sizes, tokens, places = _ROUTE(ids, experts, expert_map, backend)
    return passes.Routing(sizes, tokens, places)


def combine(rows: Tensor, places: Tensor, weights: Tensor, backend: str | None = None) -> Tensor:
    """Each token's weighted sum of its rows."""
    return _COMBINE(rows, places, weights, backend)[0]


def _uses_triton(choices: Tensor, backend: str | None) -> bool:
    return backend != "eager" and choices.numel() > 0 and runs_triton(choices.device)


def _route(
    ids: Tensor, experts: int, expert_map: Tensor | None, backend: str | None
) -> passes.Routing:
    return passes.route(ids, experts, expert_map, _uses_triton(ids, backend))


def _combine(rows: Tensor, places: Tensor, weights: Tensor, backend: str | None) -> list[Tensor]:
    return [passes.combine(rows.contiguous(), places, weights, _uses_triton(places, backend))]


def _gradients_of_combine(
    incoming: Tensor, rows: Tensor, places: Tensor, weights: Tensor, backend: str | None
) -> Sequence[Tensor]:
    return passes.combine_gradients(incoming, rows, places, weights, _uses_triton(places, backend))


def _combine_gradients(
    request: GradientRequest, arguments: Any, incoming: Sequence[Tensor], results: Sequence[Tensor]
) -> dict[int, Tensor]:
    rows, _, weights, _ = request.indices
    found = _COMBINE_GRADIENTS(incoming[0], *arguments)
    return {rows: found[0], weights: found[1]}


_ROUTE = Operator("route", _route, lambda ids, experts, *_: passes.empty_routing(ids, experts))
_COMBINE = Operator(
    "combine",
    _combine,
    lambda rows, places, *_: [rows.new_empty((places.shape[0], rows.shape[1]))],
    Derivative(_combine_gradients),
)
_COMBINE_GRADIENTS = Operator(
    "combine_gradients",
    _gradients_of_combine,
    lambda _, rows, places, weights, backend: [x.new_empty(x.shape) for x in (rows, weights)],
)
