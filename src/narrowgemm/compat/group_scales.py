"""Block scales that were padded and swizzled one group at a time, and then laid end to end.

The host never reads group sizes, so each scale's index in the buffer is worked out on the device.
Indices are clamped to two values just outside the buffer. -1 is for a row in no group, and reads as
zero. The buffer's size is for a scale that the buffer is too short to hold, and reads as NaN.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.layouts import padded_grid
from narrowgemm.operands.groups import groups_ended_by

_NAN_BYTE = 0xFF  # in E8M0 and E4M3 alike
_FAR = 1 << 60


class RowSpans(NamedTuple):
    """For each group, its rows of data, and the row of the buffer at which its scales begin."""

    starts: Tensor
    ends: Tensor
    origins: Tensor


def padded_rows(starts: Tensor, ends: Tensor) -> Tensor:
    return (ends - starts + 127) // 128 * 128


def end_to_end(starts: Tensor, ends: Tensor) -> RowSpans:
    heights = padded_rows(starts, ends)
    return RowSpans(starts, ends, heights.cumsum(0) - heights)


def read_row_groups(buffer: Tensor, spans: RowSpans, rows: int, columns: int) -> Tensor:
    """Linear scales [rows, columns], where the groups divide the rows."""
    return _read(buffer, _row_indices(spans, rows, columns))


def write_row_groups(scale: Tensor, spans: RowSpans, height: int) -> Tensor:
    """The inverse of `read_row_groups`: `height` rows of bytes, with zeros for padding."""
    rows, columns = scale.shape
    wide = padded_grid(rows, columns)[1]
    size = height * wide
    buffer = scale.new_zeros(size + 2)
    buffer[_row_indices(spans, rows, columns).clamp(-1, size)] = scale
    return buffer[:size].view(height, wide)


def read_k_groups(
    buffer: Tensor, starts: Tensor, ends: Tensor, rows: int, columns: int, block: int
) -> Tensor:
    """Linear scales [rows, columns], where the groups divide K between blocks."""
    widths = (ends - starts + 4 * block - 1) // (4 * block) * 4
    origins = (widths.cumsum(0) - widths) * ceil_div(rows, 128) * 128
    first = torch.arange(columns, device=buffer.device) * block
    start, end, origin, wide = _of_own_group(first, starts, ends, origins, widths)
    across = torch.where(first < end, origin + _column_offset((first - start) // block), -_FAR)
    row = torch.arange(rows, device=buffer.device)[:, None]
    return _read(buffer, _row_offset(row, wide) + across)


def _row_indices(spans: RowSpans, rows: int, columns: int) -> Tensor:
    row, wide = torch.arange(rows, device=spans.ends.device), padded_grid(rows, columns)[1]
    start, end, origin = _of_own_group(row, *spans)
    down = torch.where(origin < 0, _FAR, origin * wide + _row_offset(row - start, wide))
    down = torch.where((row >= start) & (row < end), down, -_FAR)
    return down[:, None] + _column_offset(torch.arange(columns, device=row.device))


def _of_own_group(position: Tensor, starts: Tensor, ends: Tensor, *facts: Tensor) -> list[Tensor]:
    """Each position's start, end and other facts. Past the last group they are all zero."""
    group = groups_ended_by(position, ends)
    return list(F.pad(torch.stack([starts, ends, *facts]), (0, 1))[:, group].unbind())


def _row_offset(row: Tensor, wide: Tensor | int) -> Tensor:
    """A swizzled scale's index is this plus `_column_offset`. `wide` is the padded columns."""
    return row // 128 * 128 * wide + (row % 32 * 16 + row % 128 // 32 * 4)


def _column_offset(column: Tensor) -> Tensor:
    return column // 4 * 512 + column % 4


def _read(buffer: Tensor, indices: Tensor) -> Tensor:
    """A buffer that is too short for its offsets gives NaN, and never another group's scales."""
    held = buffer.view(torch.uint8).flatten()
    beyond = [held.new_full((1,), _NAN_BYTE), held.new_zeros(1)]
    return torch.cat([held, *beyond])[indices.clamp(-1, held.shape[0])]
