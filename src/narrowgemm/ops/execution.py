"""Runs products, and caches their plans: a call like one seen before skips to its launch.

A plan is found by its call's *signature*: the cache key and each tensor's shape, strides, dtype,
device and alignment. Building a signature takes longer than a small product does, so eager calls
first try the *guarded* plans under their cache key, which compare the tensors in C++.
"""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from narrowgemm.backends.base import Launch
from narrowgemm.errors import bytes_spanned, has_memory
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.addresses import AddressLaunch
from narrowgemm.operands.aliasing import apartness_test, check_aliasing
from narrowgemm.operands.cache_key import key_and_tensors
from narrowgemm.operands.call import Call, check, check_list, with_out
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, check_parts_fit
from narrowgemm.ops.operator import are_plain, wants_gradient
from narrowgemm.ops.prepared import Prepared, PreparedList, prepare, prepare_list
from narrowgemm.problem import ALIGNMENT
from narrowgemm.torch_internals import tensor_guard

MOST_PLANS = 4096  # entries in the cache, where a key's list of guarded plans counts as one
_MOST_GUARDED = 8  # under one cache key

Cached = TypeVar("Cached")
_plans: dict[Hashable, Any] = {}
_plans_lock = threading.Lock()
_keeps_plans = ContextVar("keeps_plans", default=True)
# Unbound, since looking up a method is slow where the tensors are of several types.
_address, _offset, _storage = Tensor.data_ptr, Tensor.storage_offset, Tensor.untyped_storage


# Runs a call, given its tensors as `key_and_tensors` lists them.
Runner = Callable[[Call, Sequence[Tensor]], Operand]
# Wraps a runner in one that also records the backward pass, for every call with this signature. It
# takes a checked call, its tensors, its source and the runner. It returns None if only the
# torch.library operator can record such a call.
Recorder = Callable[[Call, Sequence[Tensor], Tensor | None, Runner], Runner | None]


class GuardedPlan(NamedTuple):
    """Serves plain tensors that pass `fits`, which knows nothing of their memory.

    The cache holds it as a plain tuple, which Python unpacks three times as fast.
    """

    fits: Callable[..., bool]
    # For each tensor: its index, element size, `bytes_spanned`, and address modulo ALIGNMENT.
    memory: list[tuple[int, int, int, int]]
    run: Runner
    # In place of a `run` that is only `_run_at_addresses`, since the check has read those already.
    launch_at: Callable[[Sequence[int]], None] | None
    fresh: Callable[[], Tensor]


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
    for fits, memory, run, launch_at, fresh in guarded:
        if fits(*tensors):
            addresses = []
            for index, element_size, span, misalignment in memory:
                x = tensors[index]
                offset = _offset(x)
                if (
                    len(_storage(x)) < (offset * element_size + span if offset else span)
                    or (address := _address(x)) % ALIGNMENT != misalignment
                ):
                    break
                addresses.append(address)
            else:
                if launch_at is None:
                    return run(call, tensors)
                out: Tensor = fresh()
                addresses.append(_address(out))
                launch_at(addresses)
                return out
    needs_gradient, can_guard = wants_gradient(tensors), _are_distinct(tensors)
    if not (are_plain(tensors) and all(map(has_memory, tensors))) or (
        needs_gradient and not (can_guard and call.out is None)
    ):
        return None
    prepared = _cached(_signature(key, tensors), _prepare, call)
    launch, fresh = prepared.launch, prepared.output.fresh
    run = prepared.run
    launch_at = None
    if call.epilogue is NO_EPILOGUE and source is None and isinstance(launch, AddressLaunch):
        if call.out is None:
            run, launch_at = functools.partial(_run_at_addresses, launch.at, fresh), launch.at
        elif prepared.output.in_place:
            run = functools.partial(_run_into_out, launch.at, apartness_test(tensors))
    if needs_gradient:
        recording = recorder(call, tensors, source, run)
        if recording is None:
            return None
        run, launch_at = recording, None
    if can_guard and (fits := tensor_guard(tensors)):
        memory = [
            (index, x.element_size(), bytes_spanned(x), x.data_ptr() % ALIGNMENT)
            for index, x in enumerate(tensors)
        ]
        plan = GuardedPlan(fits, memory, run, launch_at, fresh)
        _remember(guarded_key, (tuple(plan), *guarded)[:_MOST_GUARDED])
    return run(call, tensors)


def _run_at_addresses(
    launch_at: Callable[[Sequence[int]], None],
    fresh: Callable[[], Tensor],
    call: Call,
    tensors: Sequence[Tensor],
) -> Tensor:
    """Skips building a second `Call` to hold `out`."""
    out = fresh()
    launch_at([*map(_address, tensors), _address(out)])
    return out


def _run_into_out(
    launch_at: Callable[[Sequence[int]], None],
    out_is_apart: Callable[[Sequence[Tensor]], bool],
    call: Call,
    tensors: Sequence[Tensor],
) -> Tensor:
    if not out_is_apart(tensors):
        check_aliasing([call])
    launch_at([*map(_address, tensors)])
    increment_version(out := tensors[-1])
    return out


class LayerPlan(NamedTuple):
    """As `GuardedPlan`, for `repeat_layer`."""

    fits: Callable[..., bool]
    requires_grad: bool
    memory: list[tuple[int, int, int]]  # each tensor's index, element size and `bytes_spanned`
    needs_alignment: bool  # of every address, to ALIGNMENT
    fresh: Callable[[], Tensor]
    launch_at: Callable[[Sequence[int]], None] | None  # None if the launch takes a `Call`
    launch: Launch


def repeat_layer(key: Hashable, tensors: list[Tensor], layer: Any) -> Tensor | None:
    """Runs a layer that needs no gradient, if it can without building its weight and its `Call`.

    Those take as long as a small product does. None means that the caller must call `gemm`.

    Args:
        key: with the tensors' own properties, all that the layer's `Call` depends on.
        tensors: the input, then the memory of the weight's parts and the bias, under any dtype.
        layer: has a method `_call_of(input)`.
    """
    guarded = _plans.get(key, ())
    for fits, requires_grad, memory, needs_alignment, fresh, launch_at, launch in guarded:
        if fits(*tensors):
            if requires_grad and torch.is_grad_enabled():
                return None
            addresses = []
            for index, element_size, span in memory:
                x = tensors[index]
                offset = _offset(x)
                if len(_storage(x)) < (offset * element_size + span if offset else span):
                    return None
                addresses.append(_address(x))
            out: Tensor = fresh()
            addresses.append(_address(out))
            if needs_alignment and math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
                return None
            if launch_at is None:
                launch(with_out(layer._call_of(tensors[0]), out))
            else:
                launch_at(addresses)
            return out
    if wants_gradient(tensors) or not (
        _are_distinct(tensors) and are_plain(tensors) and all(map(has_memory, tensors))
    ):
        return None
    call = layer._call_of(tensors[0])
    call_key, parts = key_and_tensors(call)
    prepared = _cached(_signature(call_key, parts), _prepare, call)
    if plan := _layer_plan(prepared, tensors):
        _remember(key, (tuple(plan), *guarded)[:_MOST_GUARDED])
    result = prepared.run(call, parts)
    assert isinstance(result, Tensor)
    return result


def _layer_plan(prepared: Prepared, tensors: Sequence[Tensor]) -> LayerPlan | None:
    launch, fits = prepared.launch, tensor_guard(tensors)
    by_address = launch if isinstance(launch, AddressLaunch) else None
    needs_alignment = by_address is None or not by_address.takes_any_alignment
    if fits is None or (needs_alignment and any(_address(x) % ALIGNMENT for x in tensors)):
        return None
    return LayerPlan(
        fits=fits,
        requires_grad=any(x.requires_grad for x in tensors),
        memory=[(index, x.element_size(), bytes_spanned(x)) for index, x in enumerate(tensors)],
        needs_alignment=needs_alignment,
        fresh=prepared.output.fresh,
        launch_at=None if by_address is None else by_address.at,
        launch=launch,
    )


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
    return _cached(signatures, _prepare_list, calls).run(calls)


def plan_for(key: Hashable, tensors: Sequence[Tensor], make: Callable[[], Cached]) -> Cached:
    """What `make` returned when it was first given this key and tensors like these."""
    return _cached(_signature(key, tensors), operator.call, make)


def _cached(key: Hashable, make: Callable[[Any], Cached], calls: Any) -> Cached:
    try:
        plan: Cached = _plans[key]
        return plan
    except (KeyError, TypeError):  # the checks will name an unhashable argument
        pass
    plan = make(calls)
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
    _check_parts(call)
    result = check(call)
    return prepare(call, result, Target.of(call.a.device))


def _prepare_list(calls: Sequence[Call]) -> PreparedList:
    for call in calls:
        _check_parts(call)
    results = check_list(calls)
    return prepare_list(calls, results, Target.of(calls[0].a.device))


def _check_parts(call: Call) -> None:
    """Only a new plan needs this: a part that was cast or resized changes the signature."""
    for name, operand in (("a", call.a), ("b", call.b)):
        if isinstance(operand, ScaledTensor):
            check_parts_fit(name, operand)
