"""The swizzled scale layout of Blackwell's block-scaled instructions, and its inverse.

A matrix of scales is cut into tiles of 128 rows by 4 columns, stored one after another. Within a
tile, scale (r, c) is at (r % 32) * 16 + (r // 32) * 4 + c.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from narrowgemm.enums import SCALE_LAYOUTS, ScaleLayout, ScaleType
from narrowgemm.errors import require_one_of
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import Format


def check_layout(argument: str, layout: str, format: Format) -> None:
    require_one_of(argument, layout, SCALE_LAYOUTS)
    if layout == ScaleLayout.swizzled and (
        format.scale == ScaleType.fp32 or isinstance(format.block, str)
    ):
        raise ValueError(
            f"{argument} is 'swizzled', which holds one-byte block scales; {format} needs 'linear'"
        )


def padded_grid(rows: int, columns: int) -> tuple[int, int]:
    """A matrix of scales, rounded up to whole tiles."""
    return ceil_div(rows, 128) * 128, ceil_div(columns, 4) * 4


def swizzle(scale: Tensor) -> Tensor:
    """Linear `uint8` scales [..., rows, columns] as flat bytes, each matrix padded with zeros."""
    *leading, rows, columns = scale.shape
    tall, wide = padded_grid(rows, columns)
    padded = F.pad(scale, (0, wide - columns, 0, tall - rows))
    tiles = padded.reshape(math.prod(leading), tall // 128, 4, 32, wide // 4, 4)
    return tiles.transpose(2, 4).flatten()


def unswizzle(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Swizzled bytes as linear scales of `shape`."""
    *leading, rows, columns = shape
    tall, wide = padded_grid(rows, columns)
    tiles = scale.reshape(math.prod(leading), tall // 128, wide // 4, 32, 4, 4)
    return tiles.transpose(2, 4).reshape(*leading, tall, wide)[..., :rows, :columns]
