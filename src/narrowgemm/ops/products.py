"""`gemm`, `grouped_gemm` and `explain`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.dispatch import Plan
from narrowgemm.errors import UnsupportedError, wrong_type
from narrowgemm.formats.format import element_of
from narrowgemm.hardware.target import Target
from narrowgemm.operands.call import (
    Call,
    Result,
    as_epilogue,
    c_of,
    calls_of_lists,
    check,
    check_list,
    new_call,
)
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import Operand, from_tensors
from narrowgemm.ops import autograd, execution, gradients, planning
from narrowgemm.ops.flattening import flatten
from narrowgemm.ops.operator import Operator, has_tangent, wants_gradient
from narrowgemm.passes import quantize
from narrowgemm.torch_internals import is_traced


def gemm(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    precision: str = "high",
    backend: str | None = None,
) -> Any:
    """a @ b.T, with K last in both, as in `F.linear`. Any two formats may meet.

    Args:
        a: [..., K], or [L, M, K] for a batch. A `ScaledTensor`, or a plain bf16, fp16, fp32 or
            float8 tensor.
        b: [N, K], or [L, N, K] for a batch. Likewise.
        bias: [N], or [L, N] for a batch.
        epilogue: alpha, beta, c, an activation, or a format for the result.
        out_dtype: by default a plain operand's 16- or 32-bit dtype, else bf16. FP8 saturates.
        out: is overwritten and returned. It may share memory only with `c`.
        precision: "exact", "high" or "fast".
        backend: forces a backend, or one kernel by the name that `explain` gives it.

    Returns:
        A tensor, or a `ScaledTensor` if the epilogue has an `out_format`.

    Raises:
        UnsupportedError: `backend` cannot serve this call.
    """
    traced = is_traced()
    call = (Call if traced else new_call)(
        a=a,
        b=b,
        bias=bias,
        epilogue=NO_EPILOGUE if epilogue is None else as_epilogue(epilogue),
        out_dtype=out_dtype,
        out=out,
        precision=precision,
        backend=backend,
    )
    result = None if traced else execution.run_directly(call, None, _recorder)
    return _through_operator([call], is_list=False)[0] if result is None else result


def grouped_gemm(
    a: Operand | Sequence[Operand],
    b: Operand | Sequence[Operand],
    groups: Groups | None = None,
    *,
    gather: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    precision: str = "high",
    backend: str | None = None,
) -> Any:
    """A product for each group, as in `gemm`. Rows in no group are zero.

    ======================  ==============  ==============  ================
    groups                  a               b               result
    ======================  ==============  ==============  ================
    sizes, ends or starts   [M, K]          [E, N, K]       [M, N]
    masked                  [E, M, K]       [E, N, K]       [E, M, N]
    along axis "k"          [M, K]          [N, K]          [E, M, N]
    None                    list of [M, K]  list of [N, K]  list of [M, N]
    ======================  ==============  ==============  ================

    Args:
        gather: for each row of the result, its row of `a`. An index outside `a` picks zeros.
        bias: [N] or [E, N]. With lists, `bias`, `out` and the epilogue's `c` are lists too.
    """
    traced = is_traced()
    call = (Call if traced else new_call)(
        a=a,
        b=b,
        groups=groups,
        gather=gather,
        bias=bias,
        epilogue=NO_EPILOGUE if epilogue is None else as_epilogue(epilogue),
        out_dtype=out_dtype,
        out=out,
        precision=precision,
        backend=backend,
    )
    if isinstance(a, (list, tuple)):
        return _list_of_products(calls_of_lists(call))
    if groups is None:
        raise ValueError("groups is None; expected Groups, or lists of operands for a and b")
    result = None if traced else execution.run_directly(call, None, _recorder)
    return _through_operator([call], is_list=False)[0] if result is None else result


def explain(
    a: Operand | Sequence[Operand],
    b: Operand | Sequence[Operand],
    groups: Groups | None = None,
    *,
    target: Target | None = None,
    gather: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    precision: str = "high",
    backend: str | None = None,
) -> Plan:
    """Which kernel `gemm` or `grouped_gemm` would run, and why each of the others would not.

    It takes meta tensors, and needs no GPU.

    Args:
        target: by default the operands' device; for meta tensors, this machine's GPU, or its CPU.
    """
    call = Call(
        a=a,
        b=b,
        groups=groups,
        gather=gather,
        bias=bias,
        epilogue=as_epilogue(epilogue),
        out_dtype=out_dtype,
        out=out,
        precision=precision,
        backend=backend,
    )
    calls = calls_of_lists(call) if isinstance(a, list | tuple) else [call]
    if not calls:
        raise ValueError("a is an empty list; expected at least one operand to plan for")
    results = check_list(calls) if isinstance(a, list | tuple) else [check(call)]
    if target is None:
        here = "cuda" if calls[0].a.device.type == "meta" and torch.cuda.is_available() else "cpu"
        target = Target.of(here if calls[0].a.device.type == "meta" else calls[0].a.device)
    elif not isinstance(target, Target):
        raise wrong_type("target", target, "a Target, such as Target('sm_90')")
    return planning.explain_calls(calls, results, target)


def straight_through(source: Tensor | None, call: Call) -> Any:
    """A product whose `a` is `source` quantised. The gradient of `a` goes to `source`."""
    if source is not None and not (wants_gradient([source]) or has_tangent(source)):
        source = None
    result = None if is_traced() else execution.run_directly(call, source, _recorder)
    return _through_operator([call], is_list=False, source=source)[0] if result is None else result


def _list_of_products(calls: list[Call]) -> list[Operand]:
    if not calls:
        return []
    results = None if is_traced() else execution.run_list_directly(calls)
    return _through_operator(calls, is_list=True) if results is None else results


def _recorder(
    call: Call, tensors: Sequence[Tensor], source: Tensor | None, run: execution.Runner
) -> execution.Runner | None:
    """Does once what the operator does at each call that needs a gradient: see `Recorder`."""
    spec, flat, floats, ints = flatten(*_arguments([call], False, source))
    if call.epilogue.out_format is not None or len(flat) != len(tensors):
        return None
    shared = autograd.backward_state(gradients.DERIVATIVE, spec, flat, floats, ints)
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    in_flat_order = operator.itemgetter(*[positions[id(tensor)] for tensor in flat])
    numbers = _numbers_of(call)

    def run_and_record(call: Call, tensors: Sequence[Tensor]) -> Operand:
        state = shared
        if _numbers_of(call) != numbers:
            *_, floats, ints = flatten(call)
            state = shared._replace(floats=floats, ints=ints)
        return autograd.record(state, in_flat_order(tensors), lambda: [run(call, tensors)])[0]

    return run_and_record


def _numbers_of(call: Call) -> list[object]:
    """The numbers in which calls with one cache key may differ."""
    epilogue, groups = call.epilogue, call.groups
    values = (epilogue.alpha, epilogue.beta, None if groups is None else groups.total)
    # 0.0 equals -0.0, but gives gradients of another sign.
    return [value or repr(value) for value in values if isinstance(value, (int, float))]


def _arguments(calls: list[Call], is_list: bool, source: Tensor | None) -> tuple[Any, ...]:
    """Those of the operator narrowgemm::gemm."""
    form = "list" if is_list else "one"
    return (calls, form) if source is None else (calls, form, source)


def _without_out(call: Call, dtype: torch.dtype) -> Call:
    # torch 2.11 cannot compile `_replace`.
    fields = {name: getattr(call, name) for name in Call._fields}
    return Call(**{**fields, "out": None, "out_dtype": dtype})


def _through_operator(
    calls: list[Call], is_list: bool, source: Tensor | None = None
) -> list[Operand]:
    """The operator is functional, so `out` is filled by a copy, which no aliasing can spoil."""
    results = check_list(calls) if is_list else [check(calls[0])]
    for call in calls:
        _refuse_lost_gradient(call, source)
    functional = [
        call if call.out is None else _without_out(call, result.dtype)
        for call, result in zip(calls, results, strict=True)
    ]
    tensors = list(_GEMM(*_arguments(functional, is_list, source)))
    delivered: list[Operand] = []
    for call, result in zip(calls, results, strict=True):
        format = planning.out_format_of(call)
        if format is None:
            written = tensors.pop(0)
            delivered.append(call.out.copy_(written) if isinstance(call.out, Tensor) else written)
            continue
        count = len(tensors) // (len(calls) - len(delivered))
        padding = -result.shape[-1] % element_of(format).pack_codes
        delivered.append(
            from_tensors(tensors[:count], (format, call.epilogue.out_scale_layout, padding))
        )
        tensors = tensors[count:]
    return delivered


def _refuse_lost_gradient(call: Call, source: Tensor | None) -> None:
    """Codes are integers, at which a backward pass would end without a word."""
    epilogue = call.epilogue
    if epilogue.out_format is not None and wants_gradient(
        (source, call.a, call.b, call.bias, epilogue.alpha, epilogue.beta, c_of(call))
    ):
        raise UnsupportedError(
            "a result with an out_format has no gradient, and an input requires one; "
            "detach it, use torch.no_grad(), or leave out_format out"
        )


def _run(calls: Sequence[Call], form: str, source: Tensor | None = None) -> list[Operand]:
    return execution.run_list(calls) if form == "list" else [execution.run(calls[0])]


def _allocate(calls: Sequence[Call], form: str, source: Tensor | None = None) -> list[Operand]:
    return [_unfilled(call, check(call)) for call in calls]


def _unfilled(call: Call, result: Result) -> Operand:
    plain = torch.empty(result.shape, dtype=result.dtype, device=call.a.device)
    format = planning.out_format_of(call)
    if format is None:
        return plain
    global_scale, layout = (
        planning.out_global_scale_of(call, result),
        call.epilogue.out_scale_layout,
    )
    return quantize.allocate(plain, format, global_scale, layout, planning.row_groups_of(call))


_GEMM = Operator("gemm", _run, _allocate, gradients.DERIVATIVE)
