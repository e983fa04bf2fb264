"""`Problem`: all that the choice of a kernel may depend on, as one hashable value."""

import math
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from narrowgemm.enums import (
    Activation,
    GroupKind,
    Layout,
    Precision,
    ScaleLayout,
    ScaleType,
    Scaling,
    Specials,
    unhandled,
)
from narrowgemm.formats import layouts, lifting
from narrowgemm.formats.elements import FLOAT8_ELEMENTS, Element, ceil_div
from narrowgemm.formats.format import Format, block_sides, element_of
from narrowgemm.operands.call import Call, c_of, layout_of
from narrowgemm.operands.epilogue import Gated
from narrowgemm.operands.scaled_tensor import (
    Operand,
    ScaledTensor,
    broadcastable,
    linear_scale,
    linear_scale_shape,
)

ALIGNMENT = 16  # the most that any kernel asks for, in bytes


class View(NamedTuple):
    """A tensor as a stack of matrices. Strides are in elements, and 0 along an axis it lacks."""

    dtype: torch.dtype
    matrix_stride: int
    row_stride: int
    column_stride: int
    alignment: int  # that the start of every row has, in bytes

    def has_aligned_rows(self, rows: int, length: int) -> bool:
        """Whether rows are contiguous, aligned for any kernel, and do not overlap."""
        apart = rows <= 1 or self.row_stride >= length
        return self.column_stride == 1 and self.alignment == ALIGNMENT and apart


class OperandSpec(NamedTuple):
    """An operand, or a result, without its memory."""

    data: View
    format: Format | None = None  # None for a plain tensor
    scale: View | None = None  # if swizzled, a row of this view is the scales of 128 rows
    swizzled: bool = False
    global_scale: View | None = None
    global_per_row: bool = False
    least_lift: int = 0  # see formats/lifting.py

    @property
    def element(self) -> Element | None:
        """None for bf16, fp16 and fp32."""
        return element_of(self.format) if self.format else FLOAT8_ELEMENTS.get(self.data.dtype)

    @property
    def scaling(self) -> Scaling:
        """Where kernels apply its block scales.

        fp32 scales are folded, in fp32, only for blocks of 16, which are shorter than any BLOCK_K.
        """
        if self.format is None:
            return Scaling.none
        if self.format.scale != ScaleType.fp32 or block_sides(self.format)[1] == 16:
            return Scaling.folded
        return Scaling.epilogue if isinstance(self.format.block, str) else Scaling.per_k_block

    @property
    def scales_accumulator(self) -> bool:
        """Whether any scale multiplies the accumulator, and not the elements."""
        return (
            self.scaling in (Scaling.epilogue, Scaling.per_k_block) or self.global_scale is not None
        )

    @property
    def is_plain_fp8(self) -> bool:
        """Whether FP8 tensor cores can take its codes as they are."""
        return (
            self.element is not None and self.element.bits == 8 and self.scaling != Scaling.folded
        )

    @property
    def mma_scale_type(self) -> str | None:
        """Its `ScaleType`, if block-scaled MMA instructions can take it as it is stored."""
        if self.format is None or element_of(self.format).specials == Specials.fnuz:
            return None
        element, scale, length = self.format.element, self.format.scale, block_sides(self.format)[1]
        # These instructions allow no lifting, so under E8M0 and a global scale, the accumulator
        # could leave fp32's range where the result does not.
        is_mx = (scale, length) == ("e8m0", 32) and self.global_scale is None
        return scale if is_mx or (element, scale, length) == ("e2m1", "e4m3", 16) else None

    @property
    def exact_dtypes(self) -> tuple[torch.dtype, ...]:
        """The 16-bit types that hold its elements exactly, times any folded scales."""
        element = self.element
        if self.format and self.format.scale == ScaleType.fp32 and self.scaling == Scaling.folded:
            return ()
        if element is None:
            return () if self.data.dtype == torch.float32 else (self.data.dtype,)
        if (
            self.format
            and self.scaling == Scaling.folded
            and (self.format.scale == ScaleType.e8m0 or element.bits == 8)
        ):
            return (torch.bfloat16,)
        return (torch.bfloat16, torch.float16)

    @property
    def least_exact_scale(self) -> int:
        """The least E8M0 code under which bf16 holds every element exactly.

        Under a smaller one, FP8 has bits below 2^-133, which is bf16's least value.
        """
        element = self.element
        if element is None or self.format is None or self.format.scale != ScaleType.e8m0:
            return 0
        return max(0, element.bias + element.mantissa_bits - 7)

    @property
    def name(self) -> str:
        return str(self.format or self.data.dtype).removeprefix("torch.")


class GroupSpec(NamedTuple):
    kind: GroupKind
    values: View
    total: View | None


class Problem(NamedTuple):
    """A call in normal form, without its memory. `n` counts b's rows, before any gating."""

    layout: Layout
    matrices: int  # the size of the batch, or the number of groups
    m: int
    n: int
    k: int
    a_rows: int  # differs from m under a gather
    a: OperandSpec
    b: OperandSpec
    out: OperandSpec
    groups: GroupSpec | None
    gather: View | None
    bias: View | None
    c: View | None
    alpha: View | None  # None where it is a number, like beta
    beta: View | None
    unit_alpha: bool  # whether alpha is the number 1
    activation: Activation | None
    gate: Gated | None
    precision: Precision
    batch_invariant: bool

    @property
    def min_block_n(self) -> int:
        """The least BLOCK_N whose epilogue sees a whole scale block of the result."""
        block = block_sides(self.out.format)[1] if self.out.format else 8
        return max(16, block * (2 if self.gate else 1))

    @property
    def exact_dtype(self) -> torch.dtype | None:
        """A 16-bit type in which both operands are exact."""
        return next((dtype for dtype in self.a.exact_dtypes if dtype in self.b.exact_dtypes), None)

    @property
    def mma_scale_type(self) -> str | None:
        """The `ScaleType` with which one block-scaled MMA instruction takes both operands."""
        scale = self.a.mma_scale_type
        return scale if scale == self.b.mma_scale_type else None

    @property
    def has_plain_epilogue(self) -> bool:
        """Whether the epilogue does nothing but round to the result's dtype."""
        return self.unit_alpha and not (self.bias or self.c or self.activation or self.out.format)

    @property
    def expected_m(self) -> int:
        """How many rows of a each matrix of b multiplies on average, as a power of two.

        A choice that is made from this, and not from M, needs few kernels for all token counts.
        """
        rows = 1 << max(self.m - 1, 0).bit_length()
        if self.layout == Layout.m_grouped:
            return 1 << ((rows - 1) // max(self.matrices, 1)).bit_length()
        return rows

    def m_tiles(self, block_m: int) -> int:
        """The number of tiles along M, over all the matrices."""
        match self.layout:
            case Layout.m_grouped:
                # A bound, since the sizes stay on the device. Each group may end in a partial tile,
                # as may the rows before the first group and those after the last.
                return min(self.m, self.m // block_m + self.matrices + 2)
            case Layout.dense | Layout.k_grouped | Layout.masked:
                return self.matrices * ceil_div(self.m, block_m)
            case _:
                assert_never(self.layout)


def describe(call: Call) -> Problem:
    a, b, out, groups, epilogue = call.a, call.b, call.out, call.groups, call.epilogue
    assert out is not None
    gate = epilogue.activation if isinstance(epilogue.activation, Gated) else None
    given = epilogue.activation
    activation = given.activation if isinstance(given, Gated) else given
    return Problem(
        layout=layout_of(call),
        matrices=len(groups) if groups is not None else math.prod(out.shape[:-2]),
        m=out.shape[-2],
        n=b.shape[-2],
        k=b.shape[-1],
        a_rows=a.shape[-2],
        a=operand_spec(a),
        b=operand_spec(b),
        out=operand_spec(out),
        groups=None
        if groups is None
        else GroupSpec(GroupKind(groups.kind), view_of(groups.values), _per_matrix(groups.total)),
        gather=_optional(call.gather),
        bias=None if call.bias is None else view_of(call.bias.unsqueeze(-2)),
        c=_optional(c_of(call)),
        alpha=_per_matrix(epilogue.alpha),
        beta=_per_matrix(epilogue.beta),
        unit_alpha=not isinstance(epilogue.alpha, Tensor) and epilogue.alpha == 1,
        activation=None if activation is None else Activation(activation),
        gate=gate,
        precision=Precision(call.precision),
        batch_invariant=call.batch_invariant,
    )


def operand_spec(operand: Operand) -> OperandSpec:
    if isinstance(operand, Tensor):
        return OperandSpec(view_of(operand))
    data, global_scale = operand.data.view(torch.uint8), operand.global_scale
    return OperandSpec(
        view_of(data),
        operand.format,
        _scale_view(operand),
        operand.scale_layout == ScaleLayout.swizzled,
        None if global_scale is None else view_of(broadcastable(global_scale, operand.ndim)),
        global_scale is not None and global_scale.ndim == operand.ndim - 1,
        lifting.least_lift(operand.format),
    )


def view_of(tensor: Tensor) -> View:
    """An axis with one element may have any stride, so it gets a fixed one, for the cache."""
    strides = [
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    matrix, row, column = [0, 0, 0, *strides][-3:]
    if tensor.ndim == 0 or tensor.shape[-1] <= 1:
        column = 1
    size = tensor.element_size()
    alignment = math.gcd(ALIGNMENT, _address(tensor), matrix * size, row * size)
    return View(tensor.dtype, matrix, row, column, alignment)


def _address(tensor: Tensor) -> int:
    return (
        int(tensor.storage_offset()) * tensor.element_size()
        if tensor.is_meta
        else tensor.data_ptr()
    )


def _scale_view(operand: ScaledTensor) -> View:
    if operand.scale_layout == ScaleLayout.linear:
        scale = linear_scale(operand)
        return view_of(scale if operand.format.scale == ScaleType.fp32 else scale.view(torch.uint8))
    if operand.scale_layout != ScaleLayout.swizzled:
        raise unhandled(operand.scale_layout)
    *leading, rows, columns = linear_scale_shape(operand.format, operand.shape)
    tall, wide = layouts.padded_grid(rows, columns)
    return view_of(operand.scale.view(torch.uint8).view(*leading, tall // 128, 128 * wide))


def _optional(tensor: Tensor | None) -> View | None:
    return None if tensor is None else view_of(tensor)


def _per_matrix(value: object) -> View | None:
    return view_of(value.reshape(-1, 1, 1)) if isinstance(value, Tensor) else None
