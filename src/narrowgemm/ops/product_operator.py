"""The operator narrowgemm::gemm, which serves every layout, and its eager equivalent."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.format import element_of
from narrowgemm.formats.readable import checked_view
from narrowgemm.operands.call import Call, Result, c_of, check, check_list
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.invariance import with_origin_of_scale
from narrowgemm.operands.scaled_tensor import Operand, from_tensors
from narrowgemm.ops import autograd, execution, gradients, planning
from narrowgemm.ops.flattening import flatten
from narrowgemm.ops.operator import Operator, wants_gradient
from narrowgemm.passes import quantize
from narrowgemm.torch_internals import is_exporting

_meta_calls: ContextVar[list[Call] | None] = ContextVar("meta_calls", default=None)


def through_operator(
    calls: list[Call], is_list: bool = False, source: Tensor | None = None
) -> list[Operand]:
    """Runs the calls through torch's dispatcher.

    The operator returns new tensors, which are then copied into `out`. So the result is right even
    if `out` overlaps an input.
    """
    results = check_list(calls) if is_list else [check(calls[0])]
    for call in calls:
        _refuse_lost_gradient(call, source)
    functional = [
        call if call.out is None else _without_out(call, result.dtype)
        for call, result in zip(calls, results, strict=True)
    ]
    arguments = _arguments(functional, is_list, source)
    outs = [call.out.detach() for call in calls if isinstance(call.out, Tensor)]
    if outs and torch.compiler.is_compiling() and not is_exporting():
        # The compiled copy would not notice freed storage, so the operator is shown `out` too.
        arguments = (functional, "list" if is_list else "one", source, *outs)
    tensors = list(_GEMM(*arguments))
    delivered: list[Operand] = []
    for call, result in zip(calls, results, strict=True):
        format = planning.out_format_of(call)
        if format is None:
            written = tensors.pop(0)
            if isinstance(call.out, Tensor):
                (checked_view(call.out) if is_exporting() else call.out).copy_(written)
                written = call.out
            delivered.append(written)
            continue
        count = len(tensors) // (len(calls) - len(delivered))
        padding = -result.shape[-1] % element_of(format).pack_codes
        scaled = from_tensors(tensors[:count], (format, call.epilogue.out_scale_layout, padding))
        delivered.append(with_origin_of_scale(scaled, call.epilogue.out_global_scale is not None))
        tensors = tensors[count:]
    return delivered


def recorder(
    call: Call, tensors: Sequence[Tensor], source: Tensor | None, run: execution.Runner
) -> execution.Runner | None:
    """An `execution.Recorder`. It works out once what the operator works out at every call."""
    spec, flat, floats, ints = flatten(*_arguments([call], False, source))
    if call.epilogue.out_format is not None or len(flat) != len(tensors):
        return None
    shared = autograd.backward_state(gradients.DERIVATIVE, spec, flat, floats, ints)
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    in_flat_order = operator.itemgetter(*[positions[id(tensor)] for tensor in flat])
    numbers = _numbers_of(call)

    def run_and_record(call: Call, tensors: Sequence[Tensor]) -> Operand:
        state = shared
        if numbers and _numbers_of(call) != numbers:
            *_, floats, ints = flatten(call)
            state = shared._replace(floats=floats, ints=ints)
        return autograd.record(state, in_flat_order(tensors), lambda: [run(call, tensors)])[0]

    return run_and_record


@contextlib.contextmanager
def meta_calls() -> Iterator[list[Call]]:
    """Collects the products that this thread asks for on meta tensors."""
    calls: list[Call] = []
    token = _meta_calls.set(calls)
    try:
        yield calls
    finally:
        _meta_calls.reset(token)


def _numbers_of(call: Call) -> list[object]:
    """The numbers in which calls with one cache key may differ."""
    epilogue = call.epilogue
    values = [] if epilogue is NO_EPILOGUE else [epilogue.alpha, epilogue.beta]
    total = None if call.groups is None else call.groups.total
    # 0.0 equals -0.0, which gives gradients of the other sign.
    return [value or repr(value) for value in (*values, total) if isinstance(value, (int, float))]


def _arguments(calls: list[Call], is_list: bool, source: Tensor | None) -> tuple[Any, ...]:
    """The operator's arguments, as exported programs store them."""
    form = "list" if is_list else "one"
    return (calls, form) if source is None else (calls, form, source)


def _without_out(call: Call, dtype: torch.dtype) -> Call:
    # Not by `_replace`, which torch.compile cannot trace in every version.
    fields = {name: getattr(call, name) for name in Call._fields}
    fields["out"], fields["out_dtype"] = None, dtype
    return Call(**fields)


def _refuse_lost_gradient(call: Call, source: Tensor | None) -> None:
    """Autograd would stop silently at a quantised result, because its codes are integers."""
    epilogue = call.epilogue
    if epilogue.out_format is not None and wants_gradient(
        (source, call.a, call.b, call.bias, epilogue.alpha, epilogue.beta, c_of(call))
    ):
        raise UnsupportedError(
            "a result with an out_format has no gradient, and an input requires one; "
            "detach it, use torch.no_grad(), or leave out_format out"
        )


def _run(
    calls: Sequence[Call], form: str, source: Tensor | None = None, *out: Tensor
) -> list[Operand]:
    return execution.run_list(calls) if form == "list" else [execution.run(calls[0])]


def _run_as_eager(calls: Sequence[Call], form: str, *others: Tensor | None) -> list[Operand] | None:
    """Lets a compiled graph use the guarded plans. Its gradients are the dispatcher's to record."""
    if form == "list" or others:
        return None
    result = execution.run_directly(calls[0], None, recorder=lambda *_: None)
    return None if result is None else [result]


def _allocate(
    calls: Sequence[Call], form: str, source: Tensor | None = None, *out: Tensor
) -> list[Operand]:
    if (collected := _meta_calls.get()) is not None:
        collected.extend(calls)
    return [_unfilled(call, check(call)) for call in calls]


def _unfilled(call: Call, result: Result) -> Operand:
    plain = torch.empty(result.shape, dtype=result.dtype, device=call.a.device)
    format = planning.out_format_of(call)
    if format is None:
        return plain
    global_scale = planning.out_global_scale_of(call, result)
    layout = call.epilogue.out_scale_layout
    return quantize.allocate(plain, format, global_scale, layout, planning.row_groups_of(call))


_GEMM = Operator("gemm", _run, _allocate, gradients.DERIVATIVE, shortcut=_run_as_eager)
