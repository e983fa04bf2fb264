"""The backward pass of narrowgemm::gemm.

Each sum over rows or columns is itself a product or a plain reduction. None uses atomics, so the
same call gives the same bits.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, assert_never

import torch
from torch import Tensor

from narrowgemm.enums import GroupAxis, Layout
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.operands.call import Call, c_of, layout_of
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.groups import along, group_of_rows
from narrowgemm.ops.autograd import Derivative, GradientRequest
from narrowgemm.ops.execution import run_plain
from narrowgemm.ops.operand_gradients import gradient_of_a, gradient_of_b, multiply
from narrowgemm.ops.operator import Operator
from narrowgemm.passes.activations import activation_gradient


def sum_by_matrix(values: Tensor, call: Call) -> Tensor:
    """Sums the live rows of a tensor shaped like the result: [matrices or groups, N] in fp32."""
    groups, layout = call.groups, layout_of(call)
    if groups is not None and layout == Layout.m_grouped:
        ones = values.new_ones((1, len(values)))
        return multiply(call, ones, values.T, torch.float32, along(groups, GroupAxis.k.value))[:, 0]
    if layout == Layout.dense and call.b.ndim == 2:
        values = values.reshape(1, math.prod(values.shape[:-1]), values.shape[-1])
    return _in_live_rows(values, call).sum(1, dtype=torch.float32)


def _parameters(calls: Any, form: Any, source: Any = None, *out: Any) -> tuple[Any, Any, Any]:
    """Names the operator's arguments, or their indices."""
    return calls, source, out


def _inputs(call: Any, source: Any) -> dict[str, Any]:
    """What can take a gradient, from a call or its indices. `source` takes that of `a`."""
    epilogue = call.epilogue
    return {
        "a": call.a if source is None else source,
        "b": call.b,
        "bias": call.bias,
        "c": epilogue.c,
        "alpha": epilogue.alpha,
        "beta": epilogue.beta,
    }


def _wanted(indices: dict[str, Any], request: GradientRequest) -> list[str]:
    return [name for name, at in indices.items() if isinstance(at, int) and at in request.wanted]


def _unread(request: GradientRequest) -> Collection[int]:
    """An input is saved only if a wanted gradient reads it, so a frozen layer drops its input.

    An activation's gradient recomputes the whole product, and so reads every input.
    """
    calls, source, outs = _parameters(*request.indices)
    unread = [source, *outs]
    for call in calls:
        if call.epilogue.activation is None:
            wanted = set(_wanted(_inputs(call, source), request))
            readers = (
                (call.a, {"b", "alpha"}),
                (call.b, {"a", "alpha"}),
                (call.epilogue.c, {"beta"}),
            )
            unread += [call.bias, *(at for at, names in readers if not names & wanted)]
    return [at for at in unread if isinstance(at, int)]


def _gradients(
    request: GradientRequest, arguments: Any, incoming: Sequence[Tensor], results: Sequence[Tensor]
) -> dict[int, Tensor | None]:
    calls, source, _ = _parameters(*arguments)
    calls_indices, source_index, _ = _parameters(*request.indices)
    found: dict[int, Tensor | None] = {}
    for call, call_indices, gradient in zip(calls, calls_indices, incoming, strict=False):
        indices, inputs = _inputs(call_indices, source_index), _inputs(call, source)
        names = [name for name in _wanted(indices, request) if inputs[name].dtype in WIDE_DTYPES]
        if "c" in names and c_of(call) is None:
            names.remove("c")
            found[indices["c"]] = None
        if names and gradient.dtype in WIDE_DTYPES and call.epilogue.out_format is None:
            answers = _GRADIENTS(call, source, gradient, names)
            found.update(zip([indices[name] for name in names], answers, strict=True))
    return found


def _run(call: Call, source: Tensor | None, incoming: Tensor, names: Sequence[str]) -> list[Tensor]:
    """The gradient of each input in `names`, from `incoming`, which is that of the result."""
    inputs, epilogue = _inputs(call, source), call.epilogue
    # `moe` keeps a result that it will quantise in fp32, though the layer works in 16 bits.
    is_16_bit = source is not None and source.element_size() < incoming.element_size()
    working = inputs["a"].dtype if is_16_bit else incoming.dtype
    # The gradient of alpha * (a @ b.T) + beta * c + bias.
    of_preactivation = incoming.contiguous()
    if epilogue.activation is not None:
        # The activation's input was never stored, so it takes one more product.
        linear = call._replace(epilogue=replace(epilogue, activation=None), out_dtype=torch.float32)
        dtype = working if {*names} <= {"a", "b"} else torch.float32
        of_preactivation = activation_gradient(
            run_plain(linear), of_preactivation, epilogue.activation, dtype
        )
    rounded = _cast(of_preactivation, working)
    if layout_of(call) == Layout.masked:
        rounded = _in_live_rows(rounded, call)

    def gradient(name: str, like: Tensor) -> Tensor:
        match name:
            case "a":
                return gradient_of_a(call, rounded, like.dtype)
            case "b":
                return gradient_of_b(call, rounded, like.dtype)
            case "c":
                beta = _by_row(epilogue.beta, call, of_preactivation)
                return _in_live_rows(of_preactivation.float() * beta, call)
            case "bias":
                by_matrix = sum_by_matrix(of_preactivation, call)
                return by_matrix if like.ndim == 2 else by_matrix.sum(0)
            case "alpha":
                bare = call._replace(bias=None, epilogue=NO_EPILOGUE, out_dtype=torch.float32)
                return of_coefficient(run_plain(bare), like)
            case "beta":
                return of_coefficient(inputs["c"].float(), like)
        raise ValueError(f"a product has no input named {name!r}")

    def of_coefficient(term: Tensor, like: Tensor) -> Tensor:
        by_matrix = sum_by_matrix((term * of_preactivation).sum(-1, keepdim=True), call)
        return by_matrix.sum() if like.numel() == 1 else by_matrix

    return [_shaped_as(gradient(name, inputs[name]), inputs[name]) for name in names]


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a `to` or a `reshape` that changes nothing takes a microsecond or two."""
    return values if values.dtype == dtype else values.to(dtype)


def _shaped_as(values: Tensor, like: Tensor) -> Tensor:
    values = _cast(values, like.dtype)
    return (values if values.shape == like.shape else values.reshape(like.shape)).contiguous()


def _allocate(
    call: Call, source: Tensor | None, incoming: Tensor, names: Sequence[str]
) -> list[Tensor]:
    inputs = _inputs(call, source)
    return [inputs[name].new_empty(inputs[name].shape) for name in names]


def _in_live_rows(values: Tensor, call: Call) -> Tensor:
    """Zeroes the rows that are in no group."""
    match layout := layout_of(call):
        case Layout.dense | Layout.k_grouped:
            return values
        case Layout.m_grouped | Layout.masked:
            assert call.groups is not None
            is_spare = group_of_rows(call.groups, values.shape[-2]) == len(call.groups)
            return values.masked_fill(is_spare[..., None], 0)
        case _:
            assert_never(layout)


def _by_row(number: Tensor | float, call: Call, like: Tensor) -> Tensor | float:
    """An alpha or a beta, so that it broadcasts against the result."""
    if not isinstance(number, Tensor):
        return number
    if number.numel() == 1:
        return number.reshape(())
    match layout := layout_of(call):
        case Layout.dense | Layout.k_grouped | Layout.masked:
            return number[:, None, None]
        case Layout.m_grouped:
            assert call.groups is not None
            group = group_of_rows(call.groups, len(like))
            return torch.cat([number, number.new_zeros(1)])[group, None]
        case _:
            assert_never(layout)


DERIVATIVE = Derivative(_gradients, _unread)
_GRADIENTS = Operator("gemm_gradients", _run, _allocate)
