"""Runs products. A call like one seen before skips straight to its launch."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from narrowgemm.backends.base import Kernel, Launch, ListLaunch
from narrowgemm.dispatch import Forms, choose
from narrowgemm.formats.rules import as_rule, output_rule
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.addresses import addresses_of
from narrowgemm.operands.aliasing import check_aliasing
from narrowgemm.operands.call import Call, Result, check, check_list
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.normal_form import normalize
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.ops import planning
from narrowgemm.passes.quantize import quantize
from narrowgemm.problem import ALIGNMENT, OperandSpec, Problem, View

MOST_PLANS = 2048

Cached = TypeVar("Cached")
_plans: dict[Hashable, Any] = {}
_plans_lock = threading.Lock()


class Output(NamedTuple):
    """Where a call's kernel writes, and how that becomes the result."""

    result: Result
    device: torch.device
    in_place: bool
    fused: bool
    is_empty: bool

    def allocate(self, call: Call) -> Operand:
        if self.in_place and call.out is not None:
            return call.out
        if self.fused:
            return planning.scaled_result(call, self.result, self.device)
        make = torch.zeros if self.is_empty else torch.empty
        return make(self.result.shape, dtype=self.result.dtype, device=self.device)

    def deliver(self, call: Call, written: Operand) -> Operand:
        if isinstance(call.out, Tensor) and isinstance(written, Tensor):
            torch.autograd.graph.increment_version(call.out)
            return call.out if self.in_place else call.out.copy_(written)
        if call.epilogue.out_format is None or self.fused:
            return written
        format = planning.out_format_of(call)
        assert format is not None and isinstance(written, Tensor)
        global_scale = planning.out_global_scale_of(call, self.result)
        rule, layout = as_rule(output_rule(format), format), call.epilogue.out_scale_layout
        return quantize(
            written, format, rule, global_scale, layout, groups=planning.row_groups_of(call)
        )


def run(call: Call) -> Operand:
    output, launch = _cached(_signature(call), _prepare, call)
    if call.out is not None:
        check_aliasing([call])
    written = output.allocate(call)
    launch(Call(*call[:7], written, *call[8:]))
    return output.deliver(call, written)


def run_list(calls: Sequence[Call]) -> list[Operand]:
    outputs, launch = _cached(tuple(map(_signature, calls)), _prepare_list, calls)
    if any(call.out is not None for call in calls):
        check_aliasing(calls)
    written = [output.allocate(call) for output, call in zip(outputs, calls, strict=True)]
    launch([normalize(call._replace(out=out)) for call, out in zip(calls, written, strict=True)])
    return [
        output.deliver(call, out) for output, call, out in zip(outputs, calls, written, strict=True)
    ]


def _cached(key: Hashable, prepare: Callable[[Any], Cached], calls: Any) -> Cached:
    try:
        plan = _plans.get(key)
    except TypeError:  # an unhashable argument, which the checks will name
        plan = None
    if plan is None:
        plan = prepare(calls)
        with _plans_lock:
            if len(_plans) >= MOST_PLANS:
                del _plans[next(iter(_plans))]
            _plans[key] = plan
    return plan


def _signature(call: Call) -> Hashable:
    """All that the checks and the `Problem` depend on, gathered as cheaply as may be."""
    key = (_facts(call.a), _facts(call.b), _facts(call.bias), _facts(call.out))
    options = (call.out_dtype, call.precision, call.backend)
    epilogue = call.epilogue
    if epilogue is NO_EPILOGUE and call.groups is None and call.gather is None:
        return key, options
    numbers = (epilogue.alpha, epilogue.beta, epilogue.out_global_scale)
    tensors = tuple(map(_facts, (*numbers, epilogue.c, call.groups, call.gather)))
    trivial = [
        isinstance(x, int | float) and x == unit
        for x, unit in ((epilogue.alpha, 1), (epilogue.beta, 0))
    ]
    return (
        key,
        options,
        tensors,
        *trivial,
        epilogue.activation,
        epilogue.out_format,
        epilogue.out_scale_layout,
    )


def _facts(value: object) -> Hashable:
    if value is None:
        return None
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT
    if isinstance(value, ScaledTensor):
        parts = _facts(value.data), _facts(value.scale), _facts(value.global_scale)
        return parts, value.format._spelling, value.scale_layout, value._padding
    if isinstance(value, Groups):
        return value.kind, value.axis, _facts(value.values), _facts(value.total)
    return type(value).__name__


def _prepare(call: Call) -> tuple[Output, Launch]:
    result, device = check(call), call.a.device
    forms, target = planning.forms_of(call, result), Target.of(device)
    kernel = choose([forms], target, call.backend).kernel
    output, problem = _output(call, result, forms, kernel), forms.for_kernel(kernel)
    if output.is_empty:
        return output, lambda call: None
    launch = kernel.prepare(problem, target, device)
    sample = call._replace(out=output.allocate(call))
    normal = normalize(sample)
    unchanged = all(after is before for after, before in zip(normal, sample, strict=True))
    if unchanged or (
        kernel.takes_addresses(problem) and addresses_of(normal) == addresses_of(sample)
    ):
        return output, launch
    return output, lambda call: launch(normalize(call))


def _prepare_list(calls: Sequence[Call]) -> tuple[list[Output], ListLaunch]:
    results, device = check_list(calls), calls[0].a.device
    forms = [planning.forms_of(call, result) for call, result in zip(calls, results, strict=True)]
    target = Target.of(device)
    kernel = choose(forms, target, calls[0].backend).kernel
    outputs = [_output(*each, kernel) for each in zip(calls, results, forms, strict=True)]
    problems = [each.for_kernel(kernel) for each in forms]
    # Groups of one kind, which is the usual case, share one launch.
    kinds: dict[Hashable, list[int]] = {}
    for i, problem in enumerate(problems):
        if not outputs[i].is_empty:
            kinds.setdefault(_kind(problem), []).append(i)
    launches = [
        (members, kernel.prepare_list([problems[i] for i in members], target, device))
        for members in kinds.values()
    ]

    def launch(calls: Sequence[Call]) -> None:
        for members, launch_kind in launches:
            launch_kind([calls[i] for i in members])

    return outputs, launch


def _output(call: Call, result: Result, forms: Forms, kernel: Kernel) -> Output:
    problem = forms.for_kernel(kernel)
    is_empty = 0 in (problem.matrices, *result.shape)
    in_place = planning.writes_in_place(call) and not is_empty
    return Output(result, call.a.device, in_place, problem.out.format is not None, is_empty)


def _kind(value: object) -> Hashable:
    """A problem's types and formats, without its sizes, strides and alignments."""
    if isinstance(value, View):
        return value.dtype
    if isinstance(value, Problem):
        value = value._replace(m=0, n=0, k=0, a_rows=0)
    return tuple(map(_kind, value)) if isinstance(value, Problem | OperandSpec) else value
