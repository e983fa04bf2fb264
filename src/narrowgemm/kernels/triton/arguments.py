"""Operands as the Triton kernels take them: views at run time, and encodings at compile time.

A kernel cannot import an enum, so it compares a member with its string. Each such chain of
comparisons ends in a `tl.static_assert`, which stops the build on a member that it lacks.
"""

import contextlib
import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, dataclass_transform

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.enums import Scaling, Specials
from narrowgemm.formats.elements import E4M3, Element
from narrowgemm.formats.format import Format, block_sides, element_of
from narrowgemm.formats.rules import (
    Rule,
    caps_elements,
    exponent_carry,
    finite_limit,
    global_range,
)
from narrowgemm.kernels.addresses import parts_of
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.problem import OperandSpec, View, view_of


class Strided(NamedTuple):
    """A pointer to a stack of matrices, with strides in elements."""

    base: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any


class OperandViews(NamedTuple):
    """A `Strided` for each of an operand's tensors, or None where it lacks one."""

    data: Any
    scale: Any
    global_scale: Any


@dataclass_transform(kw_only_default=True)
class Constants(str):
    """A struct of compile-time values, with the fields that a subclass declares.

    It is a string of those values too, because Triton names and caches kernels by the text of each
    constexpr, and writes it as JSON for its hooks. The compiler needs each field wrapped in
    `tl.constexpr`, and the interpreter needs it bare.
    """

    def __init_subclass__(cls) -> None:
        dataclass(repr=False, eq=False, kw_only=True)(cls)

    def __new__(cls, **fields: object) -> Self:
        text = "_".join(str(fields[name]) for name in cls.__annotations__)
        return super().__new__(cls, re.sub(r"\W", "_", text))

    def __post_init__(self) -> None:
        if not triton.knobs.runtime.interpret:
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})

    def __repr__(self) -> str:
        return str(self)


class ElementConfig(Constants):
    """An `Element`, with its derived properties worked out."""

    bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    max: float
    max_exponent: int
    smallest: float
    nan_code: int
    native: bool  # whether the target has an instruction that converts it

    @staticmethod
    @functools.cache
    def of(element: Element, native_fp8: bool = False) -> "ElementConfig":
        return ElementConfig(
            bits=element.bits,
            mantissa_bits=element.mantissa_bits,
            bias=element.bias,
            specials=element.specials,
            max=element.max,
            max_exponent=element.max_exponent,
            smallest=element.smallest,
            nan_code=element.nan_code,
            native=native_fp8 and element.specials in (Specials.fn, Specials.ieee),
        )


class Encoding(Constants):
    """An `OperandSpec`, without its strides."""

    narrow: bool  # False for bf16, fp16 and fp32, whose `element` means nothing
    element: ElementConfig
    e4m3: ElementConfig  # for scales of that type, and for rebasing
    scale: str  # a `ScaleType`, or "none"
    scaling: Scaling
    block_rows: int  # of the block that shares a scale; 0 stands for the whole axis
    block_columns: int
    swizzled: bool
    least_exact_scale: int
    scales_accumulator: bool
    least_lift: int
    loads_words: bool  # whether FP6 is aligned well enough to load four bytes at a time

    @staticmethod
    def of(spec: OperandSpec, native_fp8: bool = False) -> "Encoding":
        is_fp6 = spec.element is not None and spec.element.bits == 6
        block_rows, block_columns = block_sides(spec.format) if spec.format else (0, 0)
        return Encoding(
            narrow=spec.element is not None,
            element=ElementConfig.of(spec.element or E4M3, native_fp8),
            e4m3=ElementConfig.of(E4M3, native_fp8),
            scale=spec.format.scale if spec.format else "none",
            scaling=spec.scaling,
            block_rows=block_rows,
            block_columns=block_columns,
            swizzled=spec.swizzled,
            least_exact_scale=spec.least_exact_scale,
            scales_accumulator=spec.scales_accumulator,
            least_lift=spec.least_lift,
            loads_words=is_fp6 and spec.data.column_stride == 1 and spec.data.alignment >= 4,
        )


class RuleConfig(Constants):
    """A `Rule`, with the functions of formats/rules.py of the same names worked out."""

    base: str
    exponent_carry: int
    global_range: float
    four_over_six: bool
    trials: int  # how many more scales a search tries, after the base rule's
    finite_limit: float
    largest_value: float  # that limit, rounded down to the element's mantissa
    caps_elements: bool

    @staticmethod
    @functools.cache
    def of(rule: Rule, format: Format, dtype: torch.dtype) -> "RuleConfig":
        """`dtype` is the one in which the values must stay finite."""
        limit = finite_limit(dtype)
        spacing = 2.0 ** (math.floor(math.log2(limit)) - element_of(format).mantissa_bits)
        return RuleConfig(
            base=rule.base,
            exponent_carry=exponent_carry(format, rule),
            global_range=global_range(format, rule),
            four_over_six=rule.four_over_six,
            trials=1 if rule.four_over_six else len(rule.steps),
            finite_limit=limit,
            largest_value=limit // spacing * spacing,
            caps_elements=caps_elements(format, rule),
        )


def strided(tensor: Tensor | None, view: View | None = None) -> Strided | None:
    """Narrow dtypes are passed as bytes, which every target and the interpreter can load."""
    if tensor is None:
        return None
    if tensor.element_size() == 1 and tensor.dtype != torch.uint8:
        tensor = tensor.view(torch.uint8)
    view = view or view_of(tensor)
    return Strided(tensor, view.matrix_stride, view.row_stride, view.column_stride)


def operand_views(operand: Operand | None, spec: OperandSpec) -> OperandViews:
    data, scale, global_scale = parts_of(operand)
    return OperandViews(
        strided(data, spec.data),
        strided(scale, spec.scale),
        strided(global_scale, spec.global_scale),
    )


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
