"""Runs products. A call like one seen before skips straight to its launch."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from narrowgemm.backends.base import Kernel, Launch, ListLaunch
from narrowgemm.dispatch import Forms, choose
from narrowgemm.formats.rules import as_rule, output_rule
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.addresses import LinearLaunch, addresses_of
from narrowgemm.operands.aliasing import apartness_test, check_aliasing
from narrowgemm.operands.call import Call, Result, check, check_list
from narrowgemm.operands.normal_form import normalize
from narrowgemm.operands.outline import Fields, take_apart
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.ops import planning, tracing
from narrowgemm.passes.quantize import quantize
from narrowgemm.problem import ALIGNMENT, OperandSpec, Problem, View
from narrowgemm.torch_internals import allocator, tensor_guard

MOST_PLANS = 4096  # shortcuts included
_MOST_SHORTCUTS = 8  # for one outline

Cached = TypeVar("Cached")
_plans: dict[Hashable, Any] = {}
_plans_lock = threading.Lock()
_new_tuple = tuple.__new__  # a third of the cost of a NamedTuple's own constructor


@dataclass(frozen=True, slots=True)
class Output:
    """Where a call's kernel writes, and how that becomes the result."""

    result: Result
    device: torch.device
    in_place: bool
    fused: bool
    is_empty: bool
    fresh: Callable[[], Tensor]

    def allocate(self, call: Call) -> Operand:
        if self.in_place and call.out is not None:
            return call.out
        return (
            planning.scaled_result(call, self.result, self.device) if self.fused else self.fresh()
        )

    def deliver(self, call: Call, written: Operand) -> Operand:
        if call.out is not None:
            assert isinstance(call.out, Tensor) and isinstance(written, Tensor)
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


@dataclass(frozen=True, slots=True)
class Prepared:
    """Runs any call with one signature."""

    output: Output
    launch: Launch
    out_is_apart: Callable[[Sequence[Tensor]], bool] | None  # None without `out`

    def run(self, fields: Fields, tensors: Sequence[Tensor]) -> Operand:
        a, b, groups, gather, bias, epilogue, out_dtype, out, precision, backend = fields
        output = self.output
        if out is None and epilogue.out_format is None:
            written: Operand = output.fresh()
            fields = (a, b, groups, gather, bias, epilogue, out_dtype, written, precision, backend)
            self.launch(_new_tuple(Call, fields))
            return written
        call = _new_tuple(Call, fields)
        if self.out_is_apart is not None and not self.out_is_apart(tensors):
            check_aliasing([call])
        written = output.allocate(call)
        self.launch(call if written is out else call._replace(out=written))
        return output.deliver(call, written)


class Shortcut(NamedTuple):
    """Recognises the tensors of a call that needed no operator, faster than a signature can."""

    # Compares types, devices, dtypes, shapes, strides, requires_grad and dispatch keys.
    fits: Callable[..., bool]
    misalignments: list[int]
    prepared: Prepared


def run_directly(fields: Fields) -> Operand | None:
    """Runs a product, unless its tensors need the operator."""
    try:
        outline, tensors = take_apart(fields)
    except RuntimeError:  # a nested tensor has no shape, and the operator's checks will name it
        return None
    key = outline, torch.is_grad_enabled()
    try:
        shortcuts = _plans.get(key, ())
    except TypeError:  # a symbolic size, or an unhashable argument that the checks will name
        shortcuts = ()
    prepared: Prepared
    for fits, misalignments, prepared in shortcuts:
        if fits(*tensors) and misalignments == [x.data_ptr() % ALIGNMENT for x in tensors]:
            return prepared.run(fields, tensors)
    call = Call(*fields)
    if tracing.product_needs_operator(call):
        return None
    prepared = _cached(_signature(outline, tensors), _prepare, call)
    if _can_guard(tensors) and (guard := tensor_guard(tensors)):
        shortcut = Shortcut(guard, [x.data_ptr() % ALIGNMENT for x in tensors], prepared)
        _remember(key, (shortcut, *shortcuts)[:_MOST_SHORTCUTS])
    return prepared.run(fields, tensors)


def repeat_layer(
    layer: Hashable, tensors: list[Tensor], call_of: Callable[[Tensor], Call]
) -> Tensor | None:
    """Runs a layer, unless it needs the operator; if it can, without putting its weight together.

    Between the products of a small model on a CPU the caches go cold, and Python's part of
    `run_directly` takes as long as the kernel.

    Args:
        layer: with the tensors' own properties, all that `call_of(input)` depends on.
        tensors: the input, then the memory of the weight's parts and the bias, under any dtype.
    """
    key = layer, torch.is_grad_enabled()
    repeats = _plans.get(key, ())
    for fits, fresh, launch_at in repeats:
        if fits(*tensors):
            out: Tensor = fresh()
            launch_at(*map(Tensor.data_ptr, tensors), out.data_ptr())
            return out
    if not _can_guard(tensors) or tracing.needs_operator(tensors):
        return None
    call = call_of(tensors[0])
    outline, parts = take_apart(call)
    prepared = _cached(_signature(outline, parts), _prepare, call)
    if isinstance(prepared.launch, LinearLaunch) and (guard := tensor_guard(tensors)):
        repeat = guard, prepared.output.fresh, prepared.launch.at
        _remember(key, (repeat, *repeats)[:_MOST_SHORTCUTS])
    result = prepared.run(call, parts)
    assert isinstance(result, Tensor)
    return result


def run(call: Call) -> Operand:
    outline, tensors = take_apart(call)
    return _cached(_signature(outline, tensors), _prepare, call).run(call, tensors)


def run_plain(call: Call) -> Tensor:
    """For a call without an `out_format`."""
    result = run(call)
    assert isinstance(result, Tensor)
    return result


def run_list(calls: Sequence[Call]) -> list[Operand]:
    key = tuple(_signature(*take_apart(call)) for call in calls)
    outputs, launch = _cached(key, _prepare_list, calls)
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
        _remember(key, plan)
    return plan


def _remember(key: Hashable, value: object) -> None:
    with _plans_lock:
        if key not in _plans and len(_plans) >= MOST_PLANS:
            del _plans[next(iter(_plans))]
        _plans[key] = value


def _signature(outline: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """All that the checks and the `Problem` depend on."""
    facts = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT) for x in tensors]
    return outline, *facts


def _can_guard(tensors: Sequence[Tensor]) -> bool:
    """Guards refuse a tensor that comes twice, and know a type only by its address."""
    return len({id(x) for x in tensors if type(x) in tracing.PLAIN_TYPES}) == len(tensors)


def _prepare(call: Call) -> Prepared:
    output, launch = _prepare_launch(call)
    return Prepared(
        output, launch, None if call.out is None else apartness_test(take_apart(call)[1])
    )


def _prepare_launch(call: Call) -> tuple[Output, Launch]:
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
    device = call.a.device
    zeros = functools.partial(torch.zeros, result.shape, dtype=result.dtype, device=device)
    fresh = zeros if is_empty else allocator(result.shape, result.dtype, device)
    return Output(result, device, in_place, problem.out.format is not None, is_empty, fresh)


def _kind(value: object) -> Hashable:
    """A problem's types and formats, without its sizes, strides and alignments."""
    if isinstance(value, View):
        return value.dtype
    if isinstance(value, Problem):
        value = value._replace(m=0, n=0, k=0, a_rows=0)
    return tuple(map(_kind, value)) if isinstance(value, Problem | OperandSpec) else value
