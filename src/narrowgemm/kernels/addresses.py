"""A product's tensors, by name and in one fixed order, for kernels that take them by address."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from narrowgemm.enums import Layout
from narrowgemm.errors import UnsupportedError
from narrowgemm.operands.call import Call, c_of
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.problem import Problem, View

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class AddressLaunch:
    """A launch that needs only addresses, so a caller need not make a `Call`."""

    at: Callable[[Sequence[int]], None]  # takes the addresses that `launch_order` names
    takes_any_alignment: bool = True  # otherwise, only the problem's own

    def __call__(self, call: Any) -> None:
        values = None if call.groups is None else call.groups.values
        tensors = *parts_of(call.a), *parts_of(call.b), values, call.gather, call.bias, call.out
        self.at([tensor.data_ptr() for tensor in tensors if tensor is not None])


class Slots(NamedTuple, Generic[T]):
    """One entry for each tensor that a product can have, or None where it lacks that one.

    Kernels that take a table of addresses read it in this order.
    """

    a_data: T | None = None
    a_scale: T | None = None
    a_global_scale: T | None = None
    b_data: T | None = None
    b_scale: T | None = None
    b_global_scale: T | None = None
    out_data: T | None = None
    out_scale: T | None = None
    out_global_scale: T | None = None
    bias: T | None = None
    c: T | None = None
    alpha: T | None = None  # only where it is a tensor, like beta and group_total
    beta: T | None = None
    group_values: T | None = None
    group_total: T | None = None
    gather: T | None = None


def views_of(problem: Problem) -> Slots[View]:
    a, b, out, groups = problem.a, problem.b, problem.out, problem.groups
    return Slots(
        a_data=a.data,
        a_scale=a.scale,
        a_global_scale=a.global_scale,
        b_data=b.data,
        b_scale=b.scale,
        b_global_scale=b.global_scale,
        out_data=out.data,
        out_scale=out.scale,
        out_global_scale=out.global_scale,
        bias=problem.bias,
        c=problem.c,
        alpha=problem.alpha,
        beta=problem.beta,
        group_values=groups.values if groups else None,
        group_total=groups.total if groups else None,
        gather=problem.gather,
    )


def launch_order(problem: Problem) -> list[str]:
    """The slots whose addresses an `AddressLaunch` takes, in the order of `key_and_tensors`."""
    operands = "a_data", "a_scale", "a_global_scale", "b_data", "b_scale", "b_global_scale"
    slots, views = (*operands, "group_values", "gather", "bias", "out_data"), views_of(problem)
    return [slot for slot in slots if getattr(views, slot) is not None]


def attribute_paths(problem: Problem) -> Slots[str]:
    """Where in a `Call` each of the problem's tensors is, for `operator.attrgetter`."""
    paths = Slots(
        a_data="a.data" if problem.a.format else "a",
        a_scale="a.scale",
        a_global_scale="a.global_scale",
        b_data="b.data" if problem.b.format else "b",
        b_scale="b.scale",
        b_global_scale="b.global_scale",
        out_data="out.data" if problem.out.format else "out",
        out_scale="out.scale",
        out_global_scale="out.global_scale",
        bias="bias",
        c="epilogue.c",
        alpha="epilogue.alpha",
        beta="epilogue.beta",
        group_values="groups.values",
        group_total="groups.total",
        gather="gather",
    )
    return Slots(*[view and path for path, view in zip(paths, views_of(problem), strict=True)])


def tensor_getter(problem: Problem) -> Callable[[Call], tuple[Tensor, ...]]:
    """Fetches a call's tensors in the order of `Slots`, leaving out those that it lacks."""
    return operator.attrgetter(*filter(None, attribute_paths(problem)))


def addresses_of(call: Call) -> list[int]:
    """In the order of `Slots`, with 0 for each tensor that the call lacks."""
    groups = call.groups
    values = (
        *parts_of(call.a),
        *parts_of(call.b),
        *parts_of(call.out),
        call.bias,
        c_of(call),
        call.epilogue.alpha,
        call.epilogue.beta,
        None if groups is None else groups.values,
        None if groups is None else groups.total,
        call.gather,
    )
    return [
        0 if each is None or not isinstance(each, Tensor) else each.data_ptr() for each in values
    ]


def addresses_of_parts(operand: Operand) -> list[int]:
    return [0 if part is None else part.data_ptr() for part in parts_of(operand)]


def parts_of(operand: Operand | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if isinstance(operand, ScaledTensor):
        return operand.data, operand.scale, operand.global_scale
    return operand, None, None


def number_of(value: Tensor | float) -> float:
    """alpha or beta as a kernel's scalar argument. A tensor goes by address, so this is unread."""
    return 0.0 if isinstance(value, Tensor) else float(value)


def total_of(call: Call, problem: Problem) -> int:
    """`Groups.total` as a kernel's scalar argument, clamped so that it fits 32 bits."""
    if call.groups is None or not isinstance(call.groups.total, int):
        return 0
    return min(
        max(call.groups.total, 0), problem.k if problem.layout == Layout.k_grouped else problem.m
    )


def upload_table(entries: Sequence[bytes], device: torch.device) -> Tensor:
    """A list's arguments, one entry for each group, copied to the device without waiting."""
    table = torch.frombuffer(bytearray(b"".join(entries)), dtype=torch.uint8)
    if device.type == "cpu":
        return table.clone()  # aligned, as a GPU's would be
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "lists of operands cannot be captured in a CUDA graph, since their addresses "
                "travel through host memory; products with Groups can"
            )
    return table.pin_memory().to(device, non_blocking=True)
