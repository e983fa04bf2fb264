"""Brings a checked call to the few forms that backends know.

In normal form, operands and the result are matrices or stacks of them; the result, `c`, `bias`,
indices and swizzled scales have stride 1 on their last axis; and an `alpha` or `beta` that is a
tensor is fp32. Normalising makes views, and copies only small tensors that have unusual strides.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from narrowgemm.enums import ScaleLayout
from narrowgemm.formats import layouts
from narrowgemm.formats.format import SCALE_DTYPES, Format, block_sides, element_of
from narrowgemm.operands.call import Call, c_of
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import (
    Operand,
    ScaledTensor,
    assemble,
    broadcastable,
    linear_scale,
    linear_scale_shape,
)


def normalize(call: Call) -> Call:
    """`call.out` must be set, and pass `is_writable`."""
    a, out, epilogue, c = call.a, call.out, call.epilogue, c_of(call)
    assert out is not None
    if call.groups is None and call.b.ndim == 2 and a.ndim != 2:
        merge = _as_rows if a.ndim == 1 or (_rows_merge(a) and _rows_merge(out)) else _as_stack
        a, out = merge(a), merge(out)
        c = None if c is None else c.reshape(*out.shape[:-1], c.shape[-1])
    changes = {
        "alpha": _as_float32(epilogue.alpha),
        "beta": _as_float32(epilogue.beta),
        "c": epilogue.c if c is None else _adjacent(c),
    }
    if any(value is not getattr(epilogue, name) for name, value in changes.items()):
        epilogue = replace(epilogue, **changes)  # type: ignore[arg-type]
    return call._replace(
        a=_flat_scales(a),
        b=_flat_scales(call.b),
        groups=None if call.groups is None else _adjacent_groups(call.groups),
        gather=None if call.gather is None else _adjacent(call.gather),
        bias=None if call.bias is None else _adjacent(call.bias),
        epilogue=epilogue,
        out=out,
    )


def is_writable(call: Call) -> bool:
    """Whether kernels can write `call.out` in place."""
    out = call.out
    assert isinstance(out, Tensor)
    merged = call.groups is None and call.b.ndim == 2 and out.ndim > 2
    return out.is_contiguous() if merged else out.stride(-1) == 1


def empty_scaled(
    format: Format,
    shape: Sequence[int],
    device: torch.device,
    global_scale: Tensor | None,
    scale_layout: str,
) -> ScaledTensor:
    """A result for a kernel to fill. Only the padding of swizzled scales is written, as zeros."""
    element = element_of(format)
    data = torch.empty(
        (*shape[:-1], element.row_bytes(shape[-1])), dtype=torch.uint8, device=device
    )
    *leading, rows, columns = linear_scale_shape(format, shape)
    dtype = SCALE_DTYPES[format.scale][0]
    if scale_layout == ScaleLayout.swizzled:
        tall, wide = layouts.padded_grid(rows, columns)
        make = torch.empty if (tall, wide) == (rows, columns) else torch.zeros
        scale = make(math.prod(leading) * tall * wide, dtype=dtype, device=device)
    else:
        grid = (*leading, rows, columns) if len(shape) > 1 else (columns,)
        scale = torch.empty(grid, dtype=dtype, device=device)
    return assemble(
        data, scale, format, global_scale, scale_layout, -shape[-1] % element.pack_codes
    )


def _rows_merge(operand: Operand) -> bool:
    """Whether the rows of all its matrices can be taken as the rows of one."""
    if isinstance(operand, Tensor):
        return True
    return block_sides(operand.format)[0] == 1 and operand.scale_layout == ScaleLayout.linear


def _as_rows(operand: Operand) -> Operand:
    return _merge_leading(operand, kept=1)


def _as_stack(operand: Operand) -> Operand:
    return _merge_leading(operand, kept=2)


def _merge_leading(operand: Operand, kept: int) -> Operand:
    """Makes one axis of all but the last `kept`."""

    def merged(tensor: Tensor, kept: int) -> Tensor:
        split = tensor.ndim - kept
        return tensor.reshape(math.prod(tensor.shape[:split]), *tensor.shape[split:])

    if isinstance(operand, Tensor):
        return merged(operand, kept)
    scale, global_scale = operand.scale, operand.global_scale
    if operand.scale_layout == ScaleLayout.linear:
        scale = merged(linear_scale(operand), kept)
    if global_scale is not None and global_scale.ndim:
        axes = max(global_scale.ndim, operand.ndim - kept)
        expanded = broadcastable(global_scale, axes).expand(operand.shape[:axes])
        global_scale = merged(expanded, axes - (operand.ndim - kept))
    data = merged(operand.data.view(torch.uint8), kept)
    return assemble(
        data, scale, operand.format, global_scale, operand.scale_layout, operand._padding
    )


def _flat_scales(operand: Operand) -> Operand:
    if (
        isinstance(operand, Tensor)
        or operand.scale_layout == ScaleLayout.linear
        or operand.scale.is_contiguous()
    ):
        return operand
    scale = operand.scale.contiguous()
    return assemble(
        operand.data,
        scale,
        operand.format,
        operand.global_scale,
        operand.scale_layout,
        operand._padding,
    )


def _adjacent(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _adjacent_groups(groups: Groups) -> Groups:
    values = _adjacent(groups.values)
    return groups if values is groups.values else replace(groups, values=values)


def _as_float32(value: Tensor | float) -> Tensor | float:
    return value.float() if isinstance(value, Tensor) else value
