"""Runs products, and caches their plans: a call like one seen before skips to its launch.

A plan is found by its call's *signature*: the cache key and each tensor's shape, strides, dtype,
device and alignment. Building a signature takes longer than a small product does, so eager calls
first try the *guarded* plans under their cache key, which compare the tensors in C++.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from narrowgemm.backends.base import Kernel, Launch, ListLaunch
from narrowgemm.dispatch import Forms, choose
from narrowgemm.errors import bytes_spanned, has_memory
from narrowgemm.formats.format import Format
from narrowgemm.formats.rules import as_rule, output_rule
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.addresses import LinearLaunch, addresses_of
from narrowgemm.operands.aliasing import apartness_test, check_aliasing
from narrowgemm.operands.cache_key import key_and_tensors
from narrowgemm.operands.call import Call, Result, check, check_list, with_out
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.invariance import with_origin_of_scale
from narrowgemm.operands.normal_form import normalize
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, check_parts_fit
from narrowgemm.ops import planning
from narrowgemm.ops.operator import are_plain, wants_gradient
from narrowgemm.passes.quantize import quantize
from narrowgemm.problem import ALIGNMENT, OperandSpec, Problem, View
from narrowgemm.torch_internals import allocator, tensor_guard

MOST_PLANS = 4096  # entries in the cache, where a key's list of guarded plans counts as one
_MOST_GUARDED = 8  # under one cache key

Cached = TypeVar("Cached")
_plans: dict[Hashable, Any] = {}
_plans_lock = threading.Lock()
_keeps_plans = ContextVar("keeps_plans", default=True)
# Unbound, since looking up a method is slow where the tensors are of several types.
_address, _offset, _storage = Tensor.data_ptr, Tensor.storage_offset, Tensor.untyped_storage


@dataclass(frozen=True, slots=True)
class Output:
    """Where a call's kernel writes, and how that becomes the result."""

    result: Result
    device: torch.device
    in_place: bool  # the kernel writes the caller's `out`
    fused: bool  # the kernel's epilogue quantises the result
    is_empty: bool  # there is nothing to launch
    fresh: Callable[[], Tensor]  # allocates a plain result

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
        format = planning.out_format_of(call)
        if format is None:
            return written
        if isinstance(written, Tensor):
            written = self._quantized(call, written, format)
        return with_origin_of_scale(written, call.epilogue.out_global_scale is not None)

    def _quantized(self, call: Call, written: Tensor, format: Format) -> ScaledTensor:
        global_scale = planning.out_global_scale_of(call, self.result)
        rule, layout = as_rule(output_rule(format), format), call.epilogue.out_scale_layout
        return quantize(
            written, format, rule, global_scale, layout, groups=planning.row_groups_of(call)
        )


@dataclass(frozen=True, slots=True)
class Prepared:
    """A cached plan, ready to launch. It serves every call that has one signature."""

    output: Output
    launch: Launch
    out_is_apart: Callable[[Sequence[Tensor]], bool] | None  # see `apartness_test`

    def run(self, call: Call, tensors: Sequence[Tensor]) -> Operand:
        output, out = self.output, call.out
        if out is None and call.epilogue.out_format is None:
            fresh = output.fresh()
            self.launch(with_out(call, fresh))
            return fresh
        if self.out_is_apart is not None and not self.out_is_apart(tensors):
            check_aliasing([call])
        written = output.allocate(call)
        self.launch(call if written is out else with_out(call, written))
        return output.deliver(call, written)


# Runs a call, given its tensors as `key_and_tensors` lists them.
Runner = Callable[[Call, Sequence[Tensor]], Operand]
# Wraps a runner in one that also records the backward pass, for every call with this signature. It
# takes a checked call, its tensors, its source and the runner. It returns None if only the
# torch.library operator can record such a call.
Recorder = Callable[[Call, Sequence[Tensor], Tensor | None, Runner], Runner | None]


class GuardedPlan(NamedTuple):
    """Serves plain tensors that pass `fits`, which knows nothing of their memory."""

    fits: Callable[..., bool]
    # For each tensor: its index, element size, `bytes_spanned`, and address modulo ALIGNMENT.
    memory: list[tuple[int, int, int, int]]
    run: Runner


def run_directly(call: Call, source: Tensor | None, recorder: Recorder) -> Operand | None:
    """Runs an eager product, or returns None if it needs the operator.

    Args:
        source: a tensor that takes the gradient of `a`, and is not read.
        recorder: is asked once for each new kind of call that needs a gradient.
    """
    try:
        key, tensors = key_and_tensors(call)
    except RuntimeError:  # a nested tensor has no shape, and the operator's checks will name it
        return None
    if source is not None:
        tensors.append(source)
    guarded_key = key, torch.is_grad_enabled(), source is None
    try:
        guarded = _plans.get(guarded_key, ())
    except TypeError:  # a symbolic size, or an unhashable argument that the checks will name
        guarded = ()
    for fits, memory, run in guarded:
        if fits(*tensors):
            for index, element_size, span, misalignment in memory:
                x = tensors[index]
                if (
                    len(_storage(x)) < _offset(x) * element_size + span
                    or _address(x) % ALIGNMENT != misalignment
                ):
                    break
            else:
                return run(call, tensors)
    needs_gradient, can_guard = wants_gradient(tensors), _are_distinct(tensors)
    if not (are_plain(tensors) and all(map(has_memory, tensors))) or (
        needs_gradient and not (can_guard and call.out is None)
    ):
        return None
    run = _runner(_cached(_signature(key, tensors), _prepare, call), call, source)
    if needs_gradient:
        recording = recorder(call, tensors, source, run)
        if recording is None:
            return None
        run = recording
    if can_guard and (fits := tensor_guard(tensors)):
        memory = [
            (index, x.element_size(), bytes_spanned(x), x.data_ptr() % ALIGNMENT)
            for index, x in enumerate(tensors)
        ]
        _remember(guarded_key, (GuardedPlan(fits, memory, run), *guarded)[:_MOST_GUARDED])
    return run(call, tensors)


def _runner(prepared: Prepared, call: Call, source: Tensor | None) -> Runner:
    """How to run calls like this one.

    If the launch takes bare addresses, the runner skips building a second `Call` to hold `out`.
    """
    launch, fresh = prepared.launch, prepared.output.fresh
    is_bare = call.epilogue is NO_EPILOGUE and call.out is None and source is None
    if not (is_bare and isinstance(launch, LinearLaunch)):
        return prepared.run
    launch_at = launch.at

    def run_at_addresses(call: Call, tensors: Sequence[Tensor]) -> Tensor:
        out = fresh()
        launch_at(*map(_address, tensors), _address(out))
        return out

    return run_at_addresses


def repeat_layer(
    layer: Hashable, tensors: list[Tensor], call_of: Callable[[Tensor], Call]
) -> Tensor | None:
    """Runs a layer that needs no gradient, if it can without building its weight and its `Call`.

    Between the products of a small model on a CPU the caches go cold, and Python's part of
    `run_directly` takes as long as the kernel. None means that the caller must call `gemm`.

    Args:
        layer: with the tensors' own properties, all that `call_of(input)` depends on.
        tensors: the input, then the memory of the weight's parts and the bias, under any dtype.
    """
    guarded = _plans.get(layer, ())
    for fits, requires_grad, memory, fresh, launch_at in guarded:
        if fits(*tensors):
            if requires_grad and torch.is_grad_enabled():
                return None
            for index, element_size, span in memory:
                x = tensors[index]
                offset = _offset(x)
                if len(_storage(x)) < (offset * element_size + span if offset else span):
                    return None
            out: Tensor = fresh()
            launch_at(*map(_address, tensors), _address(out))
            return out
    if wants_gradient(tensors) or not (
        _are_distinct(tensors) and are_plain(tensors) and all(map(has_memory, tensors))
    ):
        return None
    call = call_of(tensors[0])
    call_key, parts = key_and_tensors(call)
    prepared = _cached(_signature(call_key, parts), _prepare, call)
    launch = prepared.launch
    fits = tensor_guard(tensors)
    if fits and isinstance(launch, LinearLaunch) and launch.takes_any_alignment:
        memory = [(index, x.element_size(), bytes_spanned(x)) for index, x in enumerate(tensors)]
        requires_grad = any(x.requires_grad for x in tensors)
        entry = fits, requires_grad, memory, prepared.output.fresh, launch.at
        _remember(layer, (entry, *guarded)[:_MOST_GUARDED])
    result = prepared.run(call, parts)
    assert isinstance(result, Tensor)
    return result


def run(call: Call) -> Operand:
    """Runs a product without autograd. The caller has seen that its tensors' memory is there."""
    key, tensors = key_and_tensors(call)
    return _cached(_signature(key, tensors), _prepare, call).run(call, tensors)


def run_plain(call: Call) -> Tensor:
    """For a call without an `out_format`."""
    result = run(call)
    assert isinstance(result, Tensor)
    return result


def run_list_directly(calls: Sequence[Call]) -> list[Operand] | None:
    """Runs an eager list of products, or returns None if it needs the operator."""
    try:
        split = [key_and_tensors(call) for call in calls]
    except RuntimeError:  # a nested tensor, as above
        return None
    tensors = [tensor for _, own in split for tensor in own]
    if wants_gradient(tensors) or not (are_plain(tensors) and all(map(has_memory, tensors))):
        return None
    return _run_list(calls, split)


def run_list(calls: Sequence[Call]) -> list[Operand]:
    """As `run`, for a list of products."""
    return _run_list(calls, [key_and_tensors(call) for call in calls])


def _run_list(calls: Sequence[Call], split: list[tuple[Hashable, list[Tensor]]]) -> list[Operand]:
    signatures = tuple([_signature(key, tensors) for key, tensors in split])
    outputs, launch = _cached(signatures, _prepare_list, calls)
    if any(call.out is not None for call in calls):
        check_aliasing(calls)
    written = [output.allocate(call) for output, call in zip(outputs, calls, strict=True)]
    launch([normalize(with_out(call, out)) for call, out in zip(calls, written, strict=True)])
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


@contextlib.contextmanager
def without_new_plans() -> Iterator[None]:
    """For calls that will not come again, whose plans would only push others out of the cache."""
    token = _keeps_plans.set(False)
    try:
        yield
    finally:
        _keeps_plans.reset(token)


def _remember(key: Hashable, value: object) -> None:
    if not _keeps_plans.get():
        return
    with _plans_lock:
        if key not in _plans and len(_plans) >= MOST_PLANS:
            del _plans[next(iter(_plans))]
        _plans[key] = value


def _signature(key: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """All that the checks and the `Problem` depend on."""
    facts = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT) for x in tensors]
    return key, *facts


def _are_distinct(tensors: Sequence[Tensor]) -> bool:
    """torch's guards refuse a tensor that comes twice."""
    return len(set(map(id, tensors))) == len(tensors)


def _prepare(call: Call) -> Prepared:
    output, launch = _prepare_launch(call)
    return Prepared(
        output, launch, None if call.out is None else apartness_test(key_and_tensors(call)[1])
    )


def _prepare_launch(call: Call) -> tuple[Output, Launch]:
    _check_parts(call)
    result, device = check(call), call.a.device
    forms, target = planning.forms_of(call, result), Target.of(device)
    kernel = choose([forms], target, call.backend).kernel
    output, problem = _output(call, result, forms, kernel), forms.for_kernel(kernel)
    if output.is_empty:
        return output, lambda call: None
    launch = kernel.prepare(problem, target, device)
    # Normalising takes longer than a small launch, so skip it if the kernel would not notice.
    sample = with_out(call, output.allocate(call))
    normal = normalize(sample)
    unchanged = all(after is before for after, before in zip(normal, sample, strict=True))
    if unchanged or (
        kernel.takes_addresses(problem) and addresses_of(normal) == addresses_of(sample)
    ):
        return output, launch
    return output, lambda call: launch(normalize(call))


def _prepare_list(calls: Sequence[Call]) -> tuple[list[Output], ListLaunch]:
    for call in calls:
        _check_parts(call)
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


def _check_parts(call: Call) -> None:
    """Only a new plan needs this: a part that was cast or resized changes the signature."""
    for name, operand in (("a", call.a), ("b", call.b)):
        if isinstance(operand, ScaledTensor):
            check_parts_fit(name, operand)


def _output(call: Call, result: Result, forms: Forms, kernel: Kernel) -> Output:
    problem = forms.for_kernel(kernel)
    is_empty = 0 in (problem.matrices, *result.shape)
    in_place = planning.writes_in_place(call) and not is_empty
    device = call.a.device
    zeros = functools.partial(torch.zeros, result.shape, dtype=result.dtype, device=device)
    fresh = zeros if is_empty else allocator(result.shape, result.dtype, device)
    fused = problem.out.format is not None
    return Output(result, device, in_place=in_place, fused=fused, is_empty=is_empty, fresh=fresh)


def _kind(value: object) -> Hashable:
    """A problem's types and formats, without its sizes, strides and alignments.

    A launch has one tile, so batch-invariant products share one only if their N and K agree too.
    """
    if isinstance(value, View):
        return value.dtype
    if isinstance(value, Problem):
        value = value._replace(m=0, a_rows=0)
        if not value.batch_invariant:
            value = value._replace(n=0, k=0)
    return tuple(map(_kind, value)) if isinstance(value, Problem | OperandSpec) else value
