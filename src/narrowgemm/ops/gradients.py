"""The gradients of a product. Each sum over rows or columns is a product too, so none is atomic."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from narrowgemm.enums import Layout
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.operands.call import Call, c_of, layout_of
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.groups import along, group_of_rows
from narrowgemm.ops.autograd import Derivative, GradientRequest
from narrowgemm.ops.execution import run_plain
from narrowgemm.ops.operand_gradients import gradient_of_a, gradient_of_b, multiply
from narrowgemm.ops.operator import Operator
from narrowgemm.passes.activations import activation_gradient

_INPUTS = ("a", "b", "bias", "c", "alpha", "beta")


def sum_by_matrix(values: Tensor, call: Call) -> Tensor:
    """[matrices or groups, columns] in fp32: the sum over the live rows of a result's like."""
    groups, layout = call.groups, layout_of(call)
    if groups is not None and layout == Layout.m_grouped:
        ones = values.new_ones((1, len(values)))
        return multiply(call, ones, values.T, torch.float32, along(groups, "k"))[:, 0]
    if layout == Layout.dense and call.b.ndim == 2:
        values = values.reshape(1, math.prod(values.shape[:-1]), values.shape[-1])
    return _in_live_rows(values, call).sum(1, dtype=torch.float32)


def _calls_and_source(arguments: Any) -> tuple[Any, Any]:
    return arguments[0], arguments[2] if len(arguments) > 2 else None


def _inputs(call: Any, source: Any) -> dict[str, Any]:
    """Of a call, or of its indices. `source` stands for an `a` that was quantised from it."""
    epilogue, a = call.epilogue, call.a if source is None else source
    values = a, call.b, call.bias, epilogue.c, epilogue.alpha, epilogue.beta
    return dict(zip(_INPUTS, values, strict=True))


def _wanted(indices: dict[str, Any], request: GradientRequest) -> list[str]:
    return [name for name, at in indices.items() if isinstance(at, int) and at in request.wanted]


def _unread(request: GradientRequest) -> Collection[int]:
    """A frozen layer, for one, does not keep its input."""
    calls, source = _calls_and_source(request.indices)
    unread = [source]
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
    calls, source = _calls_and_source(arguments)
    calls_indices, source_index = _calls_and_source(request.indices)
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
    inputs, epilogue = _inputs(call, source), call.epilogue
    # A quantised `a` leaves the result in fp32, where the layer itself works in 16 bits.
    is_16_bit = source is not None and source.element_size() < incoming.element_size()
    working, of_sums = inputs["a"].dtype if is_16_bit else incoming.dtype, incoming.contiguous()
    if epilogue.activation is not None:
        # The activation's input was never stored, so it takes one more product.
        bare = call._replace(epilogue=replace(epilogue, activation=None), out_dtype=torch.float32)
        dtype = working if {*names} <= {"a", "b"} else torch.float32
        of_sums = activation_gradient(run_plain(bare), of_sums, epilogue.activation, dtype)
    rounded = of_sums.to(working)
    if layout_of(call) == Layout.masked:
        rounded = _in_live_rows(rounded, call)

    def gradient(name: str) -> Tensor:
        like = inputs[name]
        if name in ("a", "b"):
            return (gradient_of_a if name == "a" else gradient_of_b)(call, rounded, like.dtype)
        if name == "c":
            return _in_live_rows(of_sums.float() * _by_row(epilogue.beta, call, of_sums), call)
        if name == "bias":
            sums = sum_by_matrix(of_sums, call)
            return sums if like.ndim == 2 else sums.sum(0)
        product = call._replace(bias=None, epilogue=NO_EPILOGUE, out_dtype=torch.float32)
        factor = run_plain(product) if name == "alpha" else inputs["c"].float()
        sums = sum_by_matrix((factor * of_sums).sum(-1, keepdim=True), call)
        return sums.sum() if like.numel() == 1 else sums

    return [
        gradient(name).to(inputs[name].dtype).reshape(inputs[name].shape).contiguous()
        for name in names
    ]


def _allocate(
    call: Call, source: Tensor | None, incoming: Tensor, names: Sequence[str]
) -> list[Tensor]:
    inputs = _inputs(call, source)
    return [inputs[name].new_empty(inputs[name].shape) for name in names]


def _in_live_rows(values: Tensor, call: Call) -> Tensor:
    if call.groups is None or layout_of(call) == Layout.k_grouped:
        return values
    spare = group_of_rows(call.groups, values.shape[-2]) == len(call.groups)
    return values.masked_fill(spare[..., None], 0)


def _by_row(number: Tensor | float, call: Call, like: Tensor) -> Tensor | float:
    """An alpha or a beta, so that it broadcasts against the result."""
    if not isinstance(number, Tensor):
        return number
    if number.numel() == 1:
        return number.reshape(())
    if call.groups is None or layout_of(call) != Layout.m_grouped:
        return number[:, None, None]
    return torch.cat([number, number.new_zeros(1)])[group_of_rows(call.groups, len(like)), None]


DERIVATIVE = Derivative(_gradients, _unread)
_GRADIENTS = Operator("gemm_gradients", _run, _allocate)
