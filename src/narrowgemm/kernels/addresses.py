"""The tensors of a product in one fixed order, for kernels that take them by address."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowgemm.enums import Layout
from narrowgemm.errors import UnsupportedError
from narrowgemm.operands.call import Call, c_of
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.problem import Problem, View


@dataclass(frozen=True, slots=True)
class LinearLaunch:
    """A launch that needs only addresses, at any alignment, and so can do without a `Call`."""

    # Takes those of a, b's parts, the bias and the result, leaving out what is not there.
    at: Callable[..., None]

    def __call__(self, call: Any) -> None:
        tensors = call.a, *parts_of(call.b), call.bias, call.out
        self.at(*[tensor.data_ptr() for tensor in tensors if tensor is not None])


def views_of(problem: Problem) -> list[View | None]:
    views: list[View | None] = []
    for operand in (problem.a, problem.b, problem.out):
        views += [operand.data, operand.scale, operand.global_scale]
    views += [problem.bias, problem.c, problem.alpha, problem.beta]
    groups = problem.groups
    return [
        *views,
        groups.values if groups else None,
        groups.total if groups else None,
        problem.gather,
    ]


def tensors_in_order(call: Call) -> list[Tensor | None]:
    """In the order of `views_of`."""
    alpha, beta, groups = call.epilogue.alpha, call.epilogue.beta, call.groups
    return [
        *parts_of(call.a),
        *parts_of(call.b),
        *parts_of(call.out),
        call.bias,
        c_of(call),
        alpha if isinstance(alpha, Tensor) else None,
        beta if isinstance(beta, Tensor) else None,
        None if groups is None else groups.values,
        groups.total if groups is not None and isinstance(groups.total, Tensor) else None,
        call.gather,
    ]


def tensor_getter(problem: Problem) -> Callable[[Call], tuple[Tensor, ...]]:
    """Likewise, but only those that the problem has, and quickly."""
    paths = []
    for name, spec in (("a", problem.a), ("b", problem.b), ("out", problem.out)):
        paths += [f"{name}.data" if spec.format else name, f"{name}.scale", f"{name}.global_scale"]
    paths += ["bias", "epilogue.c", "epilogue.alpha", "epilogue.beta"]
    paths += ["groups.values", "groups.total", "gather"]
    views = views_of(problem)
    return operator.attrgetter(*[path for path, view in zip(paths, views, strict=True) if view])


def addresses_of(call: Call) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors_in_order(call)]


def addresses_of_parts(operand: Operand) -> list[int]:
    return [0 if part is None else part.data_ptr() for part in parts_of(operand)]


def parts_of(operand: Operand | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if isinstance(operand, ScaledTensor):
        return operand.data, operand.scale, operand.global_scale
    return operand, None, None


def number_of(value: Tensor | float) -> float:
    """What to pass by value, where a tensor is passed by address instead."""
    return 0.0 if isinstance(value, Tensor) else float(value)


def total_of(call: Call, problem: Problem) -> int:
    """Likewise for the end of the last group, clamped so that it fits 32 bits."""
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
                "travel through host memory; ragged and masked Groups can"
            )
    return table.pin_memory().to(device, non_blocking=True)
