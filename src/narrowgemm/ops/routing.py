"""The two ends of `moe`, as operators where they must be traced or differentiated."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.hardware.target import runs_triton
from narrowgemm.ops import tracing
from narrowgemm.ops.autograd import Derivative, Request
from narrowgemm.passes import route as passes


def route(
    ids: Tensor, experts: int, expert_map: Tensor | None = None, backend: str | None = None
) -> passes.Routing:
    """Sorts the [T, k] choices of tokens by expert."""
    if tracing.is_traced() or tracing.needs_operator((ids, expert_map)):
        arguments = tracing.flatten(ids, experts, expert_map, backend)
        sizes, tokens, places = torch.ops.narrowgemm.route(*arguments)
        return passes.Routing(sizes, tokens, places)
    return _route(ids, experts, expert_map, backend)


def combine(rows: Tensor, places: Tensor, weights: Tensor, backend: str | None = None) -> Tensor:
    """Each token's weighted sum of its rows."""
    if tracing.is_traced() or tracing.needs_operator((rows, weights)):
        total: Tensor
        (total,) = torch.ops.narrowgemm.combine(*tracing.flatten(rows, places, weights, backend))
        return total
    return _combine(rows, places, weights, backend)[0]


def _is_fused(choices: Tensor, backend: str | None) -> bool:
    return backend != "eager" and choices.numel() > 0 and runs_triton(choices.device)


def _route(
    ids: Tensor, experts: int, expert_map: Tensor | None, backend: str | None
) -> passes.Routing:
    return passes.route(ids, experts, expert_map, _is_fused(ids, backend))


def _combine(rows: Tensor, places: Tensor, weights: Tensor, backend: str | None) -> list[Tensor]:
    return [passes.combine(rows.contiguous(), places, weights, _is_fused(places, backend))]


def _uncombine(
    incoming: Tensor, rows: Tensor, places: Tensor, weights: Tensor, backend: str | None
) -> Sequence[Tensor]:
    return passes.combine_gradients(incoming, rows, places, weights, _is_fused(places, backend))


def _combine_gradients(
    request: Request, arguments: Any, incoming: Sequence[Tensor], results: Sequence[Tensor]
) -> dict[int, Tensor]:
    rows, _, weights, _ = request.places
    found = torch.ops.narrowgemm.combine_gradients(*tracing.flatten(incoming[0], *arguments))
    return {rows: found[0], weights: found[1]}


tracing.define("route", _route, lambda ids, experts, *_: passes.empty_routing(ids, experts))
tracing.define(
    "combine",
    _combine,
    lambda rows, places, *_: [rows.new_empty((places.shape[0], rows.shape[1]))],
    Derivative(_combine_gradients),
)
tracing.define(
    "combine_gradients",
    _uncombine,
    lambda _, rows, places, weights, backend: [x.new_empty(x.shape) for x in (rows, weights)],
)
