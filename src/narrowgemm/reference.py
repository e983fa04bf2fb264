"""The float64 truth that every kernel is tested against.

It shares the checks of arguments with the products, and no arithmetic: it reads bits, scales and
groups in its own slow and literal way.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, assert_never

import torch
from torch import Tensor

from narrowgemm.enums import (
    Activation,
    GateLayout,
    GroupKind,
    Layout,
    ScaleLayout,
    ScaleType,
    Specials,
)
from narrowgemm.errors import wrong_dtype
from narrowgemm.formats.elements import E4M3, FLOAT8_ELEMENTS, PLAIN_DTYPES, Element, ceil_div
from narrowgemm.formats.format import block_sides, element_of
from narrowgemm.operands.call import (
    Call,
    as_epilogue,
    c_of,
    calls_of_lists,
    check,
    check_list,
    check_operand,
    layout_of,
)
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor

__all__ = ["dequantize", "gemm", "grouped_gemm"]


def gemm(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`narrowgemm.gemm` in float64, on the operands' device.

    Plain operands may be float64 too. With `out_dtype` the result is rounded, and FP8 saturates.
    An `out_format` is not applied: the result is what it would quantise.

    Example:
        >>> a, b = torch.randn(4, 64), ng.quantize(torch.randn(8, 64), "nvfp4")
        >>> torch.allclose(ng.gemm(a, b).double(), ng.reference.gemm(a, b), atol=1e-4)
        True
    """
    call = Call(a, b, bias=bias, epilogue=as_epilogue(epilogue))
    check(_checkable(call))
    return _rounded(_dense(call), out_dtype)


def grouped_gemm(
    a: Operand | Sequence[Operand],
    b: Operand | Sequence[Operand],
    groups: Groups | None = None,
    *,
    gather: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`narrowgemm.grouped_gemm` in float64, as `gemm` here is.

    Example:
        >>> groups = ng.Groups.from_sizes(torch.tensor([1, 1]))
        >>> b = torch.tensor([[[1.0, 1.0]], [[10.0, 10.0]]])
        >>> ng.reference.grouped_gemm(torch.ones(3, 2), b, groups).tolist()  # row 2 is in no group
        [[2.0], [20.0], [0.0]]
    """
    call = Call(a, b, groups=groups, gather=gather, bias=bias, epilogue=as_epilogue(epilogue))  # type: ignore[arg-type]
    if groups is None:
        calls = calls_of_lists(call)
        check_list([_checkable(each) for each in calls])
        return [_rounded(_dense(each), out_dtype) for each in calls]
    shape = check(_checkable(call)).shape
    return _rounded(_grouped(call, groups, shape), out_dtype)


def dequantize(operand: Operand) -> Tensor:
    """The exact values of a plain or scaled operand, in float64.

    Example:
        >>> ng.reference.dequantize(ng.quantize(torch.tensor([6.0, 2.4, -0.3]), "mxfp4"))
        tensor([ 6.0000,  2.0000, -0.5000], dtype=torch.float64)
    """
    check_operand("operand", _stand_in(operand))
    if isinstance(operand, ScaledTensor):
        values = _elements(operand.data, element_of(operand.format), operand.shape[-1])
        return values * _scale_of_each(operand)
    if operand.dtype in FLOAT8_ELEMENTS:
        return _elements(operand, FLOAT8_ELEMENTS[operand.dtype], operand.shape[-1])
    return operand.double()


def _checkable(call: Call) -> Call:
    return call._replace(a=_stand_in(call.a), b=_stand_in(call.b))


def _stand_in(operand: Operand) -> Operand:
    """The products' checks refuse float64, so they see fp32 of the same shape."""
    if isinstance(operand, Tensor) and operand.dtype == torch.float64:
        return operand.new_empty((), dtype=torch.float32).expand(operand.shape)
    return operand


def _code_value(code: int, element: Element) -> float:
    sign, rest = divmod(code, element.sign_bit)
    exponent, mantissa = divmod(rest, 2**element.mantissa_bits)
    match element.specials:
        case Specials.none:
            pass
        case Specials.fn:
            if rest == element.sign_bit - 1:
                return math.nan
        case Specials.ieee:
            if exponent == 2**element.exponent_bits - 1:
                return math.nan if mantissa else (-1) ** sign * math.inf
        case Specials.fnuz:
            if code == element.sign_bit:
                return math.nan
        case _:
            assert_never(element.specials)
    fraction = mantissa / 2**element.mantissa_bits + (exponent > 0)
    return math.copysign(math.ldexp(fraction, max(exponent, 1) - element.bias), -sign)


def _look_up(values: list[float], codes: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=codes.device)[codes.int()]


def _elements(data: Tensor, element: Element, length: int) -> Tensor:
    """A row is one little-endian string of bits, so a code lies within two adjacent bytes."""
    data = data.view(torch.uint8)
    first_bit = torch.arange(length, device=data.device) * element.bits
    low = data[..., first_bit // 8].int()
    high = data[..., (first_bit + element.bits - 1) // 8].int()
    codes = ((low + 256 * high) >> (first_bit % 8).int()) % 2**element.bits
    return _look_up([_code_value(code, element) for code in range(2**element.bits)], codes)


def _scale_values(scale: Tensor, scale_type: ScaleType) -> Tensor:
    match scale_type:
        case ScaleType.fp32:
            return scale.double()
        case ScaleType.e4m3:
            values = [_code_value(code, E4M3) for code in range(256)]
        case ScaleType.e8m0:
            values = [*(math.ldexp(1, code - 127) for code in range(255)), math.nan]
        case _:
            assert_never(scale_type)
    return _look_up(values, scale.view(torch.uint8))


def _scale_of_each(operand: ScaledTensor) -> Tensor:
    *leading, rows, length = operand.shape if operand.ndim > 1 else (1, *operand.shape)
    block_rows, block_columns = block_sides(operand.format)
    down = ceil_div(rows, block_rows) if block_rows else 1
    across = ceil_div(length, block_columns) if block_columns else 1
    r = torch.arange(rows, device=operand.device)[:, None] // (block_rows or rows + 1)
    c = torch.arange(length, device=operand.device) // (block_columns or length + 1)
    match layout := ScaleLayout(operand.scale_layout):
        case ScaleLayout.linear:
            per_matrix, offset = down * across, r * across + c
        case ScaleLayout.swizzled:
            tiles = ceil_div(across, 4)
            per_matrix = ceil_div(down, 128) * tiles * 512
            offset = (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        case _:
            assert_never(layout)
    stored = _scale_values(operand.scale, ScaleType(operand.format.scale))
    scales = stored.reshape(*leading, per_matrix)[..., offset].reshape(operand.shape)
    if operand.global_scale is None:
        return scales
    unit_axes = (None,) * (operand.ndim - operand.global_scale.ndim)
    return scales * operand.global_scale.double()[(..., *unit_axes)]


def _dense(call: Call) -> Tensor:
    a, b, c = dequantize(call.a), dequantize(call.b), c_of(call)
    if b.ndim == 2:
        return _epilogue(a @ b.T, call, c, 0)
    each = [_epilogue(a[i] @ b[i].T, call, None if c is None else c[i], i) for i in range(len(b))]
    return torch.stack(each) if each else a.new_zeros(check(_checkable(call)).shape)


def _grouped(call: Call, groups: Groups, shape: tuple[int, ...]) -> Tensor:
    a, c, layout = dequantize(call.a), c_of(call), layout_of(call)
    result = a.new_zeros(shape)
    if call.gather is not None:
        outside = (call.gather < 0) | (call.gather >= len(a))
        a = torch.cat([a, a.new_zeros(1, a.shape[1])])[call.gather.masked_fill(outside, -1)]
    whole_b = dequantize(call.b) if layout == Layout.k_grouped else None
    for i, span in enumerate(_spans(groups, a.shape[-1 if layout == Layout.k_grouped else -2])):
        where: Any = {Layout.k_grouped: i, Layout.masked: (i, span), Layout.m_grouped: span}[layout]
        if whole_b is not None:
            product = a[:, span] @ whole_b[:, span].T
        elif span.start < span.stop:
            product = a[where] @ dequantize(call.b[i]).T
        else:
            continue
        result[where] = _epilogue(product, call, None if c is None else c[where], i)
    return result


def _spans(groups: Groups, extent: int) -> list[slice]:
    values = groups.values.tolist()
    match kind := GroupKind(groups.kind):
        case GroupKind.counts:
            return [slice(0, min(max(count, 0), extent)) for count in values]
        case GroupKind.sizes:
            edges = [0, *itertools.accumulate(max(size, 0) for size in values)]
        case GroupKind.ends:
            edges = [0, *values]
        case GroupKind.starts:
            assert groups.total is not None
            edges = [*values, int(groups.total)]
        case _:
            assert_never(kind)
    in_order = itertools.accumulate((min(max(edge, 0), extent) for edge in edges), max)
    return [slice(start, end) for start, end in itertools.pairwise(in_order)]


def _epilogue(product: Tensor, call: Call, c: Tensor | None, group: int) -> Tensor:
    def own(value: Tensor | float) -> Tensor | float:
        if not isinstance(value, Tensor):
            return value
        return value.double().flatten()[group if value.numel() > 1 else 0]

    y = own(call.epilogue.alpha) * product
    if c is not None:
        y = y + own(call.epilogue.beta) * c.double()
    if call.bias is not None:
        y = y + (call.bias[group] if call.bias.ndim == 2 else call.bias).double()
    activation = call.epilogue.activation
    if not isinstance(activation, Gated):
        return y if activation is None else _activate(y, activation, 1.0)
    match layout := GateLayout(activation.layout):
        case GateLayout.halves:
            gate, up = y[..., : y.shape[-1] // 2], y[..., y.shape[-1] // 2 :]
        case GateLayout.interleaved:
            gate, up = y[..., ::2], y[..., 1::2]
        case _:
            assert_never(layout)
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return _activate(gate, activation.activation, activation.alpha) * (up + activation.up_offset)


def _activate(x: Tensor, name: str, slope: float) -> Tensor:
    match activation := Activation(name):
        case Activation.relu:
            return torch.where(x < 0, 0.0, x)
        case Activation.relu2:
            return torch.where(x < 0, 0.0, x) ** 2
        case Activation.gelu:
            return x * torch.erfc(-x / math.sqrt(2)) / 2
        case Activation.gelu_tanh:
            return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        case Activation.silu:
            return x / (1 + torch.exp(-slope * x))
        case _:
            assert_never(activation)


def _rounded(y: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or dtype == torch.float64:
        return y
    if dtype not in PLAIN_DTYPES:
        raise wrong_dtype("out_dtype", dtype, (*PLAIN_DTYPES, torch.float64))
    if dtype == torch.float32:
        return y.float()
    if dtype in FLOAT8_ELEMENTS:
        y = y.clamp(-FLOAT8_ELEMENTS[dtype].max, FLOAT8_ELEMENTS[dtype].max)
    # torch's casts pass through fp32, and would round twice. So this rounds to odd first: an
    # inexact fp32 value gets its last bit set, which keeps it off the ties of every narrower type.
    single = y.float()
    inexact = single.isfinite() & (single.double() != y)
    toward_zero = single.view(torch.int32) - (single.double().abs() > y.abs()).int()
    return torch.where(inexact, (toward_zero | 1).view(torch.float32), single).to(dtype)
