"""An operand in torch's layouts as one of ours, whole or divided into groups."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.compat import group_scales
from narrowgemm.compat.recipes import Side, has_shape, shape_of
from narrowgemm.formats.format import block_sides
from narrowgemm.formats.layouts import padded_grid
from narrowgemm.operands.groups import Groups, spans
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, assemble, linear_scale_shape


class Divided(NamedTuple):
    """A matrix that groups divide, and the scales that only the product can apply."""

    operand: Operand
    by_group: list[Tensor]  # each [E] or a scalar
    by_group_and_row: Tensor | None = None  # [E, rows]


def whole(side: Side) -> ScaledTensor:
    """A matrix, or a stack of them. Nothing is copied."""
    leading, global_scale = tuple(side.data.shape[:-2]), side.global_scale
    if global_scale is not None:
        global_scale = one_or_each(f"{side.scale_name}[1]", global_scale, leading)
    if side.swizzled:
        return assemble(side.data, _swizzled(side), side.format, global_scale, "swizzled", 0)
    return assemble(side.data, _linear(side), side.format, global_scale, "linear", 0)


def along_rows(side: Side, groups: Groups) -> Divided:
    by_group = _tensor_scales(side, groups)
    if side.format.block == "tensor":
        return Divided(side.data, by_group)
    if side.format.block == (128, 128):
        raise _undividable(side)
    if not side.swizzled:
        return Divided(whole(side._replace(global_scale=None)), by_group)
    rows = group_scales.end_to_end(*spans(groups, side.data.shape[0]))
    return Divided(with_row_groups(side, rows), by_group)


def with_row_groups(side: Side, rows: group_scales.RowSpans) -> ScaledTensor:
    height, columns = _grid(side)
    wide, scale = padded_grid(height, columns)[1], _contiguous(side)
    if scale.ndim != 1 and not (scale.ndim == 2 and scale.shape[1] in (columns, wide)):
        raise _wrong_shape(side, f"(each group's rows padded to 128, {wide})")
    linear = group_scales.read_row_groups(scale, rows, height, columns)
    return assemble(side.data, linear, side.format, None, "linear", 0)


def along_depth(side: Side, starts: Tensor, ends: Tensor, groups: Groups) -> Divided:
    count, rows = groups.values.shape[0], side.data.shape[0]
    by_group = _tensor_scales(side, groups)
    if side.format.block == "tensor":
        return Divided(side.data, by_group)
    if side.format.block == "row":
        if not has_shape(side.scale, (count * rows,), (count, rows)):
            raise _wrong_shape(side, f"({count * rows},), a scale for each row in each group")
        return Divided(side.data, by_group, side.scale.reshape(count, rows))
    if side.format.scale == "fp32":
        raise _undividable(side)
    if not side.swizzled:
        return Divided(whole(side._replace(global_scale=None)), by_group)
    block, columns = block_sides(side.format)[1], _grid(side)[1]
    tall, scale = padded_grid(rows, columns)[0], _contiguous(side)
    if scale.ndim != 1 and not (scale.ndim == 2 and scale.shape[0] == tall):
        raise _wrong_shape(side, f"({tall}, each group's blocks padded to 4)")
    linear = group_scales.read_depth_groups(scale, starts, ends, rows, columns, block)
    # A group that starts inside a block has no scales of its own, and nothing here can raise.
    by_group.append(torch.where(starts % block == 0, 1.0, torch.nan).float())
    return Divided(assemble(side.data, linear, side.format, None, "linear", 0), by_group)


def one_or_each(argument: str, scale: Tensor, leading: tuple[int, ...]) -> Tensor:
    """A scalar, or one for each matrix or group."""
    if scale.numel() == 1:
        return scale.reshape(())
    if leading and has_shape(scale, leading, (*leading, 1), (*leading, 1, 1)):
        return scale.reshape(leading)
    each = f", or {leading} for one per group" if leading else ""
    raise ValueError(f"{argument} has shape {tuple(scale.shape)}; expected one element{each}")


def _tensor_scales(side: Side, groups: Groups) -> list[Tensor]:
    each = (groups.values.shape[0],)
    scales = (
        [one_or_each(side.scale_name, side.scale, each)] if side.format.block == "tensor" else []
    )
    if side.global_scale is not None:
        scales.append(one_or_each(f"{side.scale_name}[1]", side.global_scale, each))
    return scales


def _grid(side: Side) -> tuple[int, ...]:
    return linear_scale_shape(side.format, shape_of(side))


def _linear(side: Side) -> Tensor:
    grid, scale = _grid(side), side.scale
    leading, rows, columns = grid[:-2], grid[-2], grid[-1]
    if side.format.block == "tensor":
        return one_or_each(side.scale_name, scale, leading)[..., None, None].expand(grid)
    shapes = [grid]
    if side.format.block == "row":
        shapes = [(*leading, rows), grid, (*leading, 1, rows)]
    elif side.format.scale != "fp32":
        scale, shapes = _contiguous(side), [grid, (*leading, rows * columns)]
    if not has_shape(scale, *shapes):
        raise _wrong_shape(side, " or ".join(str(shape) for shape in shapes))
    return scale.reshape(grid)


def _swizzled(side: Side) -> Tensor:
    *leading, rows, columns = _grid(side)
    padded = (*leading, *padded_grid(rows, columns))
    if side.scale.numel() != math.prod(padded):
        raise _wrong_shape(side, f"{math.prod(padded)} swizzled scales, padded to {padded}")
    return _contiguous(side).flatten()


def _contiguous(side: Side) -> Tensor:
    """These scales are defined by their order in memory, which a transposed view would hide."""
    if not side.scale.is_contiguous():
        raise ValueError(
            f"{side.scale_name} has strides {side.scale.stride()}; expected it contiguous, "
            "and never transposed"
        )
    return side.scale


def _wrong_shape(side: Side, expected: str) -> ValueError:
    return ValueError(
        f"{side.scale_name} has shape {tuple(side.scale.shape)}; expected {expected}, "
        f"since {side.name} is {side.format} with {side.data.shape[-2]} vectors of K = "
        f"{shape_of(side)[-1]}"
    )


def _undividable(side: Side) -> ValueError:
    return ValueError(
        f"{side.scale_name} is {side.format}, whose blocks offs could cut; expected tensor, row, "
        "1x16 or 1x32 scales"
    )
