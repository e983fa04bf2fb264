"""Experts as checkpoints hold them, a matrix for each projection, and as `moe` does, in stacks.

Going either way moves codes and scales, and rounds nothing.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.conventions import DOWN, EXPERT_PROJECTIONS, GATE, UP
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.nn.own_steps import ExpertActivation, is_gated
from narrowgemm.operands.joining import cat
from narrowgemm.operands.scaled_tensor import ScaledTensor, linear_scale

_NAME = re.compile(rf"(.+)\.(\d{{1,9}})\.({'|'.join(EXPERT_PROJECTIONS)})\.(?:weight|bias)")


class Member(NamedTuple):
    """One projection of one expert."""

    module: str
    expert: int
    projection: str

    @property
    def name(self) -> str:
        return f"{self.module}.{self.expert}.{self.projection}.weight"


class Stack(NamedTuple):
    """The projections whose rows make up each matrix of a stack."""

    projections: tuple[str, ...]
    interleaved: bool = False

    def rows(self, projection: str, count: int) -> slice:
        index, parts = self.projections.index(projection), len(self.projections)
        if self.interleaved:
            return slice(index, None, parts)
        return slice(index * count // parts, (index + 1) * count // parts)


# A dense layer that holds gate and up as one matrix.
GATE_AND_UP = Stack((GATE, UP))


def as_member(name: str) -> Member | None:
    """Reads a name as that of an expert's projection.

    A dense layer's name may match too, so trust this only for a module known to hold experts.
    """
    parts = _NAME.fullmatch(name)
    return Member(parts[1], int(parts[2]), EXPERT_PROJECTIONS[parts[3]]) if parts else None


def stacks_for(activation: ExpertActivation | None) -> tuple[Stack, Stack]:
    if is_gated(activation):
        return Stack((GATE, UP), activation.layout == "interleaved"), Stack((DOWN,))
    return Stack((UP,)), Stack((DOWN,))


def split(matrix: ScaledTensor, stack: Stack) -> dict[str, ScaledTensor]:
    """One expert's projections."""
    height, spread = block_sides(matrix.format)[0], _by_rows(matrix)
    return {
        projection: _in_tiles(spread[stack.rows(projection, len(matrix))], height)
        for projection in stack.projections
    }


def join(parts: Sequence[ScaledTensor], stack: Stack, by_rows: bool) -> ScaledTensor:
    """One expert's matrix, in which each projection keeps its global scale."""
    joined = cat([_by_rows(part) if by_rows else part for part in parts])
    if not stack.interleaved:
        return joined
    rows = torch.arange(len(joined), device=joined.device)
    return joined[rows.view(len(parts), -1).T.flatten()]


def picked(parts: Sequence[ScaledTensor], rows: Tensor, by_rows: bool) -> ScaledTensor:
    """A matrix of these rows of the parts, which are counted on from one part to the next.

    Unless `by_rows`, the rows must come in whole tiles.
    """
    format = parts[0].format
    if format.block == "tensor" and len(parts) > 1:
        scales = [linear_scale(part).expand(len(part), 1) for part in parts]
        format = Format(format.element, "row", format.scale)
        parts = [_rescaled(*pair, format) for pair in zip(parts, scales, strict=True)]
    matrix = cat([_by_rows(part) for part in parts])
    if not torch.equal(rows, torch.arange(len(matrix), device=rows.device)):  # a table may be huge
        matrix = matrix[rows]
    scale, whole = linear_scale(matrix), matrix.global_scale
    if whole is not None and (whole == whole.flatten()[0]).all():
        whole = whole.flatten()[0].clone()
    if by_rows or (height := block_sides(format)[0]) <= 1:
        return ScaledTensor(matrix.data, scale, matrix.format, global_scale=whole)
    return ScaledTensor(matrix.data, scale[::height].contiguous(), format, global_scale=whole)


def cuts_tiles(stack: Stack, formats: set[Format], rows: int) -> bool:
    """Whether projections of `rows` rows can be joined only once each row has its own scales."""
    height = max(block_sides(format)[0] for format in formats)
    is_cut = stack.interleaved or (len(stack.projections) > 1 and rows % max(height, 1) != 0)
    return height > 1 and (is_cut or len(formats) > 1)


def row_format(format: Format) -> Format:
    rows, columns = block_sides(format)
    return Format(format.element, columns, format.scale) if rows > 1 else format


def stacked(count: int, read: Callable[[int], ScaledTensor], device: torch.device) -> ScaledTensor:
    """Fills a stack expert by expert, so that it is never in memory twice."""
    parts: list[Tensor] = []
    for expert in range(count):
        matrix = read(expert)
        scale = linear_scale(matrix)
        own = [
            matrix.data.view(torch.uint8),
            scale.float() if matrix.format.scale == "fp32" else scale.view(torch.uint8),
            *([] if matrix.global_scale is None else [matrix.global_scale.expand(len(matrix))]),
        ]
        parts = parts or [each.new_empty(count, *each.shape, device=device) for each in own]
        for whole, part in zip(parts, own, strict=True):
            whole[expert] = part
    global_scale = parts[2] if parts[2:] else None
    if global_scale is not None and (global_scale == global_scale[:, :1]).all():
        global_scale = global_scale[:, 0].contiguous()
    return ScaledTensor(parts[0], parts[1], matrix.format, global_scale=global_scale)


def _by_rows(matrix: ScaledTensor) -> ScaledTensor:
    """A tile's scale, repeated on each of its rows."""
    height = block_sides(matrix.format)[0]
    if height <= 1:
        return matrix
    scale = linear_scale(matrix).repeat_interleave(height, 0)[: len(matrix)]
    return _rescaled(matrix, scale, row_format(matrix.format))


def _in_tiles(matrix: ScaledTensor, height: int) -> ScaledTensor:
    """Undoes `_by_rows`, where the rows of each tile still agree."""
    if height <= 1:
        return matrix
    format, scale = matrix.format, linear_scale(matrix)
    tiles = Format(format.element, (height, block_sides(format)[1]), format.scale)
    tiled = _rescaled(matrix, scale[::height], tiles)
    return tiled if torch.equal(_by_rows(tiled).scale, scale) else matrix


def _rescaled(matrix: ScaledTensor, scale: Tensor, format: Format) -> ScaledTensor:
    return ScaledTensor(
        matrix.data, scale, format, global_scale=matrix.global_scale, shape=matrix.shape
    )
