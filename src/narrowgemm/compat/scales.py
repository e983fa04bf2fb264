"""Turns an operand in torch's layouts into one of ours, whole or divided into groups."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.compat import group_scales
from narrowgemm.compat.scaling_types import TorchOperand, has_shape, shape_of
from narrowgemm.enums import ScaleLayout
from narrowgemm.formats.format import block_sides
from narrowgemm.formats.layouts import padded_grid
from narrowgemm.operands.groups import Groups, spans
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, assemble, linear_scale_shape


class Divided(NamedTuple):
    """A matrix that groups divide, and its scales by group, which a ScaledTensor cannot hold."""

    operand: Operand
    by_group: list[Tensor]  # each [E] or a scalar
    by_group_and_row: Tensor | None = None  # [E, rows]


def whole(operand: TorchOperand) -> ScaledTensor:
    """A matrix, or a stack of them. Nothing is copied."""
    leading, global_scale = tuple(operand.data.shape[:-2]), operand.global_scale
    if global_scale is not None:
        global_scale = one_or_each(f"{operand.scale_name}[1]", global_scale, leading)
    if operand.swizzled:
        return assemble(
            operand.data,
            _swizzled(operand),
            operand.format,
            global_scale,
            ScaleLayout.swizzled.value,
            0,
        )
    return assemble(
        operand.data, _linear(operand), operand.format, global_scale, ScaleLayout.linear.value, 0
    )


def along_m(operand: TorchOperand, groups: Groups) -> Divided:
    by_group = _tensor_scales(operand, groups)
    if operand.format.block == "tensor":
        return Divided(operand.data, by_group)
    if operand.format.block == (128, 128):
        raise _undividable(operand)
    if not operand.swizzled:
        return Divided(whole(operand._replace(global_scale=None)), by_group)
    rows = group_scales.end_to_end(*spans(groups, operand.data.shape[0]))
    return Divided(with_row_groups(operand, rows), by_group)


def with_row_groups(operand: TorchOperand, rows: group_scales.RowSpans) -> ScaledTensor:
    height, columns = _grid(operand)
    wide, scale = padded_grid(height, columns)[1], _contiguous(operand)
    if scale.ndim != 1 and not (scale.ndim == 2 and scale.shape[1] in (columns, wide)):
        raise _wrong_shape(operand, f"(each group's rows padded to 128, {wide})")
    linear = group_scales.read_row_groups(scale, rows, height, columns)
    return assemble(operand.data, linear, operand.format, None, ScaleLayout.linear.value, 0)


def along_k(operand: TorchOperand, starts: Tensor, ends: Tensor, groups: Groups) -> Divided:
    count, rows = groups.values.shape[0], operand.data.shape[0]
    by_group = _tensor_scales(operand, groups)
    if operand.format.block == "tensor":
        return Divided(operand.data, by_group)
    if operand.format.block == "row":
        if not has_shape(operand.scale, (count * rows,), (count, rows)):
            raise _wrong_shape(operand, f"({count * rows},), a scale for each row in each group")
        return Divided(operand.data, by_group, operand.scale.reshape(count, rows))
    if operand.format.scale == "fp32":
        raise _undividable(operand)
    if not operand.swizzled:
        return Divided(whole(operand._replace(global_scale=None)), by_group)
    block, columns = block_sides(operand.format)[1], _grid(operand)[1]
    tall, scale = padded_grid(rows, columns)[0], _contiguous(operand)
    if scale.ndim != 1 and not (scale.ndim == 2 and scale.shape[0] == tall):
        raise _wrong_shape(operand, f"({tall}, each group's blocks padded to 4)")
    linear = group_scales.read_k_groups(scale, starts, ends, rows, columns, block)
    # A group that starts inside a block has no scales of its own, and nothing here can raise.
    by_group.append(torch.where(starts % block == 0, 1.0, torch.nan).float())
    return Divided(
        assemble(operand.data, linear, operand.format, None, ScaleLayout.linear.value, 0), by_group
    )


def one_or_each(argument: str, scale: Tensor, leading: tuple[int, ...]) -> Tensor:
    """A scalar, or one for each matrix or group."""
    if scale.numel() == 1:
        return scale.reshape(())
    if leading and has_shape(scale, leading, (*leading, 1), (*leading, 1, 1)):
        return scale.reshape(leading)
    each = f", or {leading} for one per group" if leading else ""
    raise ValueError(f"{argument} has shape {tuple(scale.shape)}; expected one element{each}")


def _tensor_scales(operand: TorchOperand, groups: Groups) -> list[Tensor]:
    each = (groups.values.shape[0],)
    scales = (
        [one_or_each(operand.scale_name, operand.scale, each)]
        if operand.format.block == "tensor"
        else []
    )
    if operand.global_scale is not None:
        scales.append(one_or_each(f"{operand.scale_name}[1]", operand.global_scale, each))
    return scales


def _grid(operand: TorchOperand) -> tuple[int, ...]:
    return linear_scale_shape(operand.format, shape_of(operand))


def _linear(operand: TorchOperand) -> Tensor:
    grid, scale = _grid(operand), operand.scale
    leading, rows, columns = grid[:-2], grid[-2], grid[-1]
    if operand.format.block == "tensor":
        if not leading and scale.numel() == 1:
            return scale.reshape(grid)
        return one_or_each(operand.scale_name, scale, leading)[..., None, None].expand(grid)
    shapes = [grid]
    if operand.format.block == "row":
        shapes = [(*leading, rows), grid, (*leading, 1, rows)]
    elif operand.format.scale != "fp32":
        scale, shapes = _contiguous(operand), [grid, (*leading, rows * columns)]
    if not has_shape(scale, *shapes):
        raise _wrong_shape(operand, " or ".join(str(shape) for shape in shapes))
    return scale if has_shape(scale, grid) else scale.reshape(grid)


def _swizzled(operand: TorchOperand) -> Tensor:
    *leading, rows, columns = _grid(operand)
    padded = (*leading, *padded_grid(rows, columns))
    if operand.scale.numel() != math.prod(padded):
        raise _wrong_shape(operand, f"{math.prod(padded)} swizzled scales, padded to {padded}")
    return _contiguous(operand).flatten()


def _contiguous(operand: TorchOperand) -> Tensor:
    """These scales are defined by their order in memory, which a transposed view would hide."""
    if not operand.scale.is_contiguous():
        raise ValueError(
            f"{operand.scale_name} has strides {operand.scale.stride()}; expected it contiguous, "
            "and never transposed"
        )
    return operand.scale


def _wrong_shape(operand: TorchOperand, expected: str) -> ValueError:
    return ValueError(
        f"{operand.scale_name} has shape {tuple(operand.scale.shape)}; expected {expected}, "
        f"since {operand.name} is {operand.format} with {operand.data.shape[-2]} "
        f"vectors of K = {shape_of(operand)[-1]}"
    )


def _undividable(operand: TorchOperand) -> ValueError:
    return ValueError(
        f"{operand.scale_name} is {operand.format}, whose blocks offs could cut; "
        "expected tensor, row, 1x16 or 1x32 scales"
    )
