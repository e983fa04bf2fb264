"""Runs any call as a series of dense matrix products, for backends that have only those.

On a CPU, group sizes are read, and an empty group costs nothing. On any other device reading them
would stall the host, so each group is multiplied in full and masked.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, assert_never

import torch
from torch import Tensor

from narrowgemm.enums import Layout, ScaleLayout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.operands.call import Call, c_of, layout_of
from narrowgemm.operands.groups import group_of_rows, spans
from narrowgemm.operands.scaled_tensor import Operand, assemble, linear_scale

# The part of K to sum over, [begin, end): numbers, or scalars on the device. None is all of it.
KSpan = tuple[int, int] | tuple[Tensor, Tensor] | None
# Takes a dense call of two matrices, and writes its `out`.
Dense = Callable[[Call, KSpan], None]

# Rows are taken in chunks, so that their fp32 accumulator, or fp32 copy, stays within this.
_SCRATCH_BYTES = {"cpu": 1 << 26, "other": 1 << 28}
_LEAST_CHUNK, _LEAST_K = 256, 32
_SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def run_in_parts(call: Call, dense: Dense) -> None:
    out, layout = _out(call), layout_of(call)
    if layout == Layout.dense and out.ndim == 2:
        _in_chunks(call, dense)
        return
    call, on_host = call._replace(a=with_row_scales(call.a)), out.device.type == "cpu"
    match layout:
        case Layout.dense:
            for index in range(len(out)):
                _in_chunks(_part(call, index), dense)
        case Layout.k_grouped:
            for group, k_span in enumerate(_bounds(call, call.b.shape[-1], on_host)):
                part = _part(call, group)
                if on_host:
                    part, k_span = _narrowed_to(part, *k_span)
                _in_chunks(part, dense, k_span)
        case Layout.m_grouped | Layout.masked:
            if on_host:
                _run_live_rows(call, dense, _bounds(call, out.shape[-2], on_host))
            else:
                _run_all_rows(call, dense)
        case _:
            assert_never(layout)


def with_row_scales(operand: Operand) -> Operand:
    """The same values with linear scales for each row, so that they can be cut at any row."""
    if isinstance(operand, Tensor):
        return operand
    rows, columns = block_sides(operand.format)
    if rows <= 1:
        return operand.with_scale_layout("linear")
    scale = linear_scale(operand)
    scale = scale if operand.format.scale == "fp32" else scale.view(torch.uint8)
    scale = scale.repeat_interleave(rows, -2)[..., : operand.shape[-2], :]
    format = Format(operand.format.element, columns, operand.format.scale)
    return assemble(operand.data, scale, format, operand.global_scale, "linear", operand._padding)


def gathered_rows(call: Call) -> Operand:
    """The rows of `a` that a call multiplies. The epilogue zeroes those that were out of range."""
    if call.gather is None:
        return call.a
    rows = call.gather.clamp(0, call.a.shape[0] - 1)
    if isinstance(call.a, Tensor):
        return _as_integers(call.a)[rows].view(call.a.dtype)
    return call.a[rows]


def zero_outside(values: Tensor, k_span: KSpan) -> Tensor:
    """Zeroes columns outside the span. Both operands need it, since either may have NaN there."""
    if k_span is None:
        return values
    column = torch.arange(values.shape[-1], device=values.device)
    return values.masked_fill((column < k_span[0]) | (column >= k_span[1]), 0)


def zero_rows_outside(out: Tensor, start: int, end: int) -> None:
    if start or end < out.shape[0]:
        _as_integers(out)[:start] = 0
        _as_integers(out)[end:] = 0


def with_addends_by_row(call: Call) -> Call:
    """Gives each row of an M-grouped call its alpha, beta and bias, for one epilogue over all."""
    assert call.groups is not None
    groups, alpha, beta = call.groups, call.epilogue.alpha, call.epilogue.beta

    def by_row(value: Tensor) -> Tensor:
        return value[group_of_rows(groups, _out(call).shape[0]).clamp(max=len(groups) - 1)]

    def numbers(value: Tensor | float) -> Tensor | float:
        return by_row(value[:, None]) if isinstance(value, Tensor) and value.numel() > 1 else value

    bias = by_row(call.bias) if call.bias is not None and call.bias.ndim == 2 else call.bias
    return call._replace(
        bias=bias, epilogue=replace(call.epilogue, alpha=numbers(alpha), beta=numbers(beta))
    )


def _out(call: Call) -> Tensor:
    assert isinstance(call.out, Tensor)
    return call.out


def _bounds(call: Call, extent: int, on_host: bool) -> list[Any]:
    """Each group's start and end: numbers on the host, or else scalars on the device."""
    assert call.groups is not None
    starts, ends = spans(call.groups, extent)
    return list(
        zip(*((starts.tolist(), ends.tolist()) if on_host else (starts, ends)), strict=True)
    )


def _as_integers(tensor: Tensor) -> Tensor:
    """Few of torch's operators take float8."""
    return tensor.view(_SAME_SIZE_INTEGERS[tensor.element_size()])


def _part(call: Call, index: int) -> Call:
    """The dense call of one matrix or group, over all the rows."""

    def own(value: Any, shared_ndim: int) -> Any:
        return value[index] if value is not None and value.ndim > shared_ndim else value

    def own_number(value: Tensor | float) -> Tensor | float:
        return value[index] if isinstance(value, Tensor) and value.numel() > 1 else value

    alpha, beta = own_number(call.epilogue.alpha), own_number(call.epilogue.beta)
    epilogue = replace(call.epilogue, alpha=alpha, beta=beta, c=own(c_of(call), 2))
    a, b, out = own(call.a, 2), own(call.b, 2), own(call.out, 2)
    return call._replace(a=a, b=b, groups=None, bias=own(call.bias, 1), epilogue=epilogue, out=out)


def _narrowed_to(call: Call, begin: int, end: int) -> tuple[Call, tuple[int, int]]:
    """Cuts both operands to the blocks that a span of K touches, to dequantise no others."""
    scaled = [x for x in (call.a, call.b) if not isinstance(x, Tensor)]
    if begin == end or any(x.scale_layout == ScaleLayout.swizzled for x in scaled):
        return call, (begin, end)
    unit = max([_LEAST_K, *(block_sides(x.format)[1] for x in scaled)])
    first, last = begin // unit * unit, min(ceil_div(end, unit) * unit, call.b.shape[-1])
    a, b = call.a.narrow(-1, first, last - first), call.b.narrow(-1, first, last - first)
    return call._replace(a=a, b=b), (begin - first, end - first)


def _rows(call: Call, start: int, end: int) -> Call:
    c, span = c_of(call), slice(start, end)
    return call._replace(
        a=call.a[span] if call.gather is None else call.a,
        gather=None if call.gather is None else call.gather[span],
        epilogue=call.epilogue if c is None else replace(call.epilogue, c=c[span]),
        out=_out(call)[span],
    )


def _in_chunks(call: Call, dense: Dense, k_span: KSpan = None) -> None:
    rows, step = _out(call).shape[0], _LEAST_CHUNK
    if rows > step:
        budget = _SCRATCH_BYTES.get(call.b.device.type, _SCRATCH_BYTES["other"])
        step *= max(1, budget // (4 * step * max(call.b.shape)))
    if rows <= step:
        dense(call, k_span)
        return
    call = call._replace(a=with_row_scales(call.a))
    for start in range(0, rows, step):
        dense(_rows(call, start, min(start + step, rows)), k_span)


def _run_live_rows(call: Call, dense: Dense, bounds: list[tuple[int, int]]) -> None:
    out = _as_integers(_out(call))
    for group, (start, end) in enumerate(bounds):
        if start < end:
            _in_chunks(_rows(_part(call, group), start, end), dense)
        if out.ndim == 3:
            out[group, end:] = 0
    if out.ndim == 2:
        zero_rows_outside(out, bounds[0][0], bounds[-1][1])


def _run_all_rows(call: Call, dense: Dense) -> None:
    """Multiplies every row by every group's matrix, and keeps the rows of that group."""
    assert call.groups is not None
    out = _as_integers(_out(call))
    starts, ends = spans(call.groups, out.shape[-2])
    row = torch.arange(out.shape[-2], device=out.device)[:, None]
    if out.ndim == 3:
        for group in range(len(ends)):
            _in_chunks(_part(call, group), dense)
        out.masked_fill_(row >= ends[:, None, None], 0)
        return
    every_row = torch.empty_like(_out(call))
    for group in range(len(ends)):
        _in_chunks(_part(call, group)._replace(out=every_row), dense)
        out.copy_(
            torch.where((row >= starts[group]) & (row < ends[group]), _as_integers(every_row), out)
        )
    out.masked_fill_((row < starts[0]) | (row >= ends[-1]), 0)
