"""Operands as the Triton kernels take them: views at run time, and encodings at compile time."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, dataclass_transform

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import E4M3, Element
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.formats.rules import Rule, caps_elements, exponent_carry, finite_limit, global_range
from narrowgemm.kernels.addresses import parts_of
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.problem import OperandSpec, View, view_of


class Strided(NamedTuple):
    base: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any


class Parts(NamedTuple):
    data: Any
    scale: Any
    global_scale: Any


@dataclass_transform()
class Constants(str):
    """A compile-time argument, with the fields that a subclass declares.

    It is also the text of those fields: Triton names and caches kernels by it, and writes it as
    JSON for its hooks. The compiler wants each field wrapped as a constexpr, and the interpreter
    wants it bare.
    """

    def __init_subclass__(cls) -> None:
        dataclass(repr=False, eq=False)(cls)

    def __new__(cls, *fields: object, **named: object) -> Self:
        given = dict(zip(cls.__annotations__, fields, strict=False)) | named
        text = "_".join(str(given[name]) for name in cls.__annotations__)
        return super().__new__(cls, re.sub(r"\W", "_", text))

    def __post_init__(self) -> None:
        if not triton.knobs.runtime.interpret:
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})

    def __repr__(self) -> str:
        return str(self)


class Bits(Constants):
    """An `Element`, with what derives from it spelled out."""

    width: int
    mantissa: int
    bias: int
    specials: str
    max: float
    max_exponent: int
    smallest: float
    nan_code: int
    # Whether the target converts this type by itself.
    native: bool

    @staticmethod
    def of(element: Element, native_fp8: bool = False) -> "Bits":
        return Bits(
            element.bits,
            element.mantissa_bits,
            element.bias,
            element.specials,
            element.max,
            element.max_exponent,
            element.smallest,
            element.nan_code,
            native_fp8 and element.specials in ("fn", "ieee"),
        )


class Encoding(Constants):
    """An `OperandSpec`. A plain 16- or 32-bit tensor is not narrow."""

    narrow: bool
    element: Bits
    scale_element: Bits
    scale: str
    scaling: str
    block_rows: int
    block_columns: int
    swizzled: bool
    least_exact_scale: int
    scales_accumulator: bool
    least_lift: int
    in_words: bool  # whether FP6 can be loaded four bytes at a time

    @staticmethod
    def of(spec: OperandSpec, native_fp8: bool = False) -> "Encoding":
        is_fp6 = spec.element is not None and spec.element.bits == 6
        return Encoding(
            spec.element is not None,
            Bits.of(spec.element or E4M3, native_fp8),
            Bits.of(E4M3, native_fp8),
            spec.format.scale if spec.format else "none",
            spec.scaling,
            *(block_sides(spec.format) if spec.format else (0, 0)),
            spec.swizzled,
            spec.least_exact_scale,
            spec.scales_accumulator,
            spec.least_lift,
            is_fp6 and spec.data.column_stride == 1 and spec.data.alignment >= 4,
        )


class ScaleRule(Constants):
    """A `Rule`. A search tries `trials` scales after the first."""

    base: str
    carry: int
    global_range: float
    four_over_six: bool
    trials: int
    limit: float
    caps_elements: bool

    @staticmethod
    def of(rule: Rule, format: Format, dtype: torch.dtype) -> "ScaleRule":
        """`dtype` is the one in which the values must stay finite."""
        trials = 1 if rule.four_over_six else len(rule.steps)
        return ScaleRule(
            base=rule.base,
            carry=exponent_carry(format, rule),
            global_range=global_range(format, rule),
            four_over_six=rule.four_over_six,
            trials=trials,
            limit=finite_limit(dtype),
            caps_elements=caps_elements(format, rule),
        )


def strided(tensor: Tensor | None, view: View | None = None) -> Strided | None:
    """Narrow dtypes travel as bytes, which every target and the interpreter can load."""
    if tensor is None:
        return None
    if tensor.element_size() == 1 and tensor.dtype != torch.uint8:
        tensor = tensor.view(torch.uint8)
    view = view or view_of(tensor)
    return Strided(tensor, view.matrix_stride, view.row_stride, view.column_stride)


def parts(operand: Operand | None, spec: OperandSpec) -> Parts:
    data, scale, global_scale = parts_of(operand)
    return Parts(
        strided(data, spec.data),
        strided(scale, spec.scale),
        strided(global_scale, spec.global_scale),
    )


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whatever its arguments' is."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
