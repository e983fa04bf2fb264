"""Quantising: first any amax that spans more than a tile, and then one pass over the values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.enums import GroupAxis, GroupKind, ScaleLayout, ScaleType, unhandled
from narrowgemm.formats import layouts
from narrowgemm.formats.blocks import quantize_matrices
from narrowgemm.formats.codec import scale_values, unit_scale
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.formats.readable import check_if_exporting
from narrowgemm.formats.rules import GlobalScale, Rule, divide, global_range, stretch_to
from narrowgemm.hardware.target import runs_triton
from narrowgemm.operands.groups import Groups, group_of_rows
from narrowgemm.operands.normal_form import empty_scaled
from narrowgemm.operands.scaled_tensor import (
    ScaledTensor,
    as_global_scale,
    assemble,
    broadcastable,
    linear_scale,
)
from narrowgemm.passes import quantize_rows
from narrowgemm.passes.amax import amax_by_owner, amax_of_rows

LARGEST_FUSED_BLOCK = 128 * 128


class QuantizeTask(NamedTuple):
    """A stack of matrices to quantise. The amaxes and `live` broadcast against [L, R, 1]."""

    x: Tensor  # [L, R, K]
    out: ScaledTensor
    rule: Rule
    amax: Tensor | None  # of each row or matrix, for a row or tensor scale
    global_amax: Tensor | None  # if given, the global scale of `out` is written from it, not read
    live: Tensor | None  # rows where this is False count as zeros
    seed: Tensor | None  # for stochastic rounding


def quantize(
    x: Tensor,
    format: Format,
    rule: Rule,
    global_scale: Tensor | None = None,
    scale_layout: str = "linear",
    seed: Tensor | None = None,
    groups: Groups | None = None,
    fused: bool | None = None,
    amax: Tensor | None = None,
) -> ScaledTensor:
    """`global_scale` is as `global_scale_for` returns it. `fused` forces or forbids the kernel.

    Under a tensor scale, `amax` stands for that of each matrix or group. Larger values saturate.
    """
    # A matrix has room for one tensor scale, and each group needs its own. So each row gets its
    # group's as a row scale, and those then become the global scale.
    spans_groups = format.block == "tensor" and _is_m_grouped(groups)
    stored_as = Format(format.element, "row", format.scale) if spans_groups else format
    result = allocate(x, stored_as, global_scale, scale_layout, groups)
    dynamic = global_scale is None and result.global_scale is not None
    has_options = rule.searches or any(o is not None for o in (global_scale, seed, groups, fused))
    if x.numel() == 0:
        _fill_with_ones(result, dynamic)
    elif not has_options and (launch := quantize_rows.launch_for(x, format)):
        launch(x.data_ptr(), result.data.data_ptr(), result.scale.data_ptr())
    else:
        task = _task(
            x, result, format, rule, dynamic=dynamic, seed=seed, groups=groups, known_amax=amax
        )
        _run(task, fused)
    return _scales_made_global(result, format) if spans_groups else result


def allocate(
    x: Tensor, format: Format, global_scale: Tensor | None, scale_layout: str, groups: Groups | None
) -> ScaledTensor:
    """What `quantize` returns, unfilled."""
    spans_groups = format.block == "tensor" and _is_m_grouped(groups)
    if spans_groups or (global_scale is None and format.scale == ScaleType.e4m3):
        shape = x.shape[:-1] if _is_m_grouped(groups) else x.shape[:-2]
        global_scale = torch.empty(shape, dtype=torch.float32, device=x.device)
    return empty_scaled(format, x.shape, x.device, global_scale, scale_layout)


def global_scale_for(
    argument: str,
    given: Tensor | float | None,
    shape: tuple[int, ...],
    device: torch.device,
    groups: Groups | None,
) -> Tensor | None:
    """A user's global scale as a `ScaledTensor` holds it. One per group becomes one per row."""
    if isinstance(given, Tensor):
        check_if_exporting(given)
    if groups is not None and _is_m_grouped(groups) and isinstance(given, Tensor):
        check_if_exporting(groups.values)
        count = groups.values.shape[0]
        if tuple(given.shape) == (count,) and given.is_floating_point() and given.device == device:
            given = torch.cat([given, given.new_ones(1)])[group_of_rows(groups, shape[0])]
    scale = as_global_scale(argument, given, shape, device)
    # The caller may go on to update its own in place.
    return scale.clone() if scale is not None and isinstance(given, Tensor) else scale


def needs_amax(format: Format) -> bool:
    """Whether a scale depends on a whole row or matrix, so that a reduction must come first."""
    return format.scale == ScaleType.e4m3 or isinstance(format.block, str)


def _is_m_grouped(groups: Groups | None) -> bool:
    return groups is not None and groups.kind != GroupKind.counts and groups.axis == GroupAxis.m


def _fill_with_ones(empty: ScaledTensor, dynamic: bool) -> None:
    empty.scale.copy_(unit_scale(empty.format.scale, empty.scale))
    if dynamic and empty.global_scale is not None:
        empty.global_scale.fill_(1.0)


def _task(
    x: Tensor,
    result: ScaledTensor,
    format: Format,
    rule: Rule,
    *,
    dynamic: bool,
    seed: Tensor | None,
    groups: Groups | None,
    known_amax: Tensor | None,
) -> QuantizeTask:
    stack = x.reshape(math.prod(x.shape[:-2]), *(1, *x.shape)[-2:])
    group = live = row_amax = shared_amax = None
    if groups is not None:
        group = group_of_rows(groups, stack.shape[1]).view(*stack.shape[:2], 1)
        live = group < len(groups)
    if known_amax is not None and _is_m_grouped(groups):
        shared_amax = torch.cat([known_amax, known_amax.new_zeros(1)])[group]
    elif known_amax is not None:
        shared_amax = known_amax.view(-1, 1, 1)
    elif dynamic or isinstance(format.block, str):
        row_amax = amax_of_rows(stack)
        row_amax = row_amax if live is None else row_amax.masked_fill(~live, 0)
        if groups is not None and group is not None and _is_m_grouped(groups):
            shared_amax = amax_by_owner(row_amax[0], group, len(groups) + 1)[group, 0]
        elif dynamic or format.block == "tensor":
            shared_amax = row_amax.amax(1, keepdim=True)
    amax = shared_amax if format.block == "tensor" else row_amax if format.block == "row" else None
    global_amax = shared_amax if dynamic else None
    return QuantizeTask(
        x=stack,
        out=as_stack(result, stack.shape),
        rule=rule,
        amax=amax,
        global_amax=global_amax,
        live=live,
        seed=seed,
    )


def _run(task: QuantizeTask, fused: bool | None) -> None:
    if _fits_kernel(task) and (runs_triton(task.x.device) if fused is None else fused):
        from narrowgemm.kernels.triton.quantize import quantize as fused_quantize

        fused_quantize(**task._asdict())
    else:
        quantize_plainly(task)


def _fits_kernel(task: QuantizeTask) -> bool:
    """A block must fit in one tile; or, if it spans an axis, its amax must decide its scale."""
    rows, columns = block_sides(task.out.format)
    if columns:
        return rows * columns <= LARGEST_FUSED_BLOCK
    globals_differ = task.out.global_scale is not None and task.out.global_scale.ndim == 2
    return not task.rule.searches and not (rows == 0 and globals_differ)


def quantize_plainly(task: QuantizeTask) -> None:
    out = task.out
    if task.global_amax is not None and out.global_scale is not None:
        inverse = stretch_to(global_range(out.format, task.rule), task.global_amax)
        scale = divide(1.0, inverse)
        broadcastable(out.global_scale, 3).copy_(scale.masked_fill(scale.isnan(), torch.nan))
    else:
        scale = torch.ones((), dtype=torch.float32, device=out.device)
        scale = broadcastable(scale if out.global_scale is None else out.global_scale, 3)
        inverse = divide(1.0, scale)
    scales = quantize_matrices(
        task.x,
        out.data,
        out.format,
        task.rule,
        GlobalScale(scale, inverse),
        amax=task.amax,
        live=task.live,
        seed=task.seed,
    )
    match out.scale_layout:
        case ScaleLayout.linear:
            out.scale.copy_(scales)
        case ScaleLayout.swizzled:
            out.scale.copy_(layouts.swizzle(scales))
        case _:
            raise unhandled(out.scale_layout)


def as_stack(result: ScaledTensor, shape: Sequence[int]) -> ScaledTensor:
    """The same memory, with exactly one leading axis."""
    count, rows, _ = shape
    scale, global_scale = result.scale, result.global_scale
    if result.scale_layout == ScaleLayout.linear:
        scale = scale.view(count, *linear_scale(result).shape[-2:])
    if global_scale is not None and global_scale.ndim:
        by_row = global_scale.ndim == result.ndim - 1
        global_scale = global_scale.reshape((count, rows) if by_row else (count,))
    data = result.data.view(count, rows, -1)
    return assemble(data, scale, result.format, global_scale, result.scale_layout, result._padding)


def _scales_made_global(by_row: ScaledTensor, format: Format) -> ScaledTensor:
    """Row scales as a global scale for each row, under a tensor scale of 1."""
    scales = scale_values(by_row.scale, format.scale)[:, 0]
    if by_row.global_scale is not None:
        scales = scales * by_row.global_scale
    one = unit_scale(format.scale, scales.new_empty(1, 1))
    return assemble(by_row.data, one, format, scales, "linear", by_row._padding)
