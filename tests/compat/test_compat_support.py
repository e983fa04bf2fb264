"""Operands in other libraries' layouts, made without our codecs or layouts, and their own tests."""

import itertools
from typing import NamedTuple

import torch
from support import E4M3
from torch.nn.functional import ScalingType, SwizzleType

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
SWIZZLED, UNSWIZZLED = SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE
POISON = 0xFF
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


class Kind(NamedTuple):
    recipe: ScalingType
    rows: int | None  # that share a scale, where None is all of them
    columns: int | None
    dtype: torch.dtype = E4M3
    scale_dtype: torch.dtype = torch.float32


KINDS = {
    "tensor": Kind(ScalingType.TensorWise, None, None),
    "row": Kind(ScalingType.RowWise, 1, None),
    "1x128": Kind(ScalingType.BlockWise1x128, 1, 128),
    "128x128": Kind(ScalingType.BlockWise128x128, 128, 128),
    "mxfp8": Kind(ScalingType.BlockWise1x32, 1, 32, E4M3, E8M0),
    "mxfp4": Kind(ScalingType.BlockWise1x32, 1, 32, FP4, E8M0),
    "nvfp4": Kind(ScalingType.BlockWise1x16, 1, 16, FP4, E4M3),
}


class Matrix(NamedTuple):
    """K is last, and the scales are linear."""

    kind: Kind
    data: torch.Tensor
    scale: torch.Tensor
    values: torch.Tensor


def up(size, multiple):
    return -(-size // multiple) * multiple


def matrix(name, rows, length, dtype=None):
    """Small numbers under power-of-two scales, whose products are exact in any order."""
    kind = KINDS[name]
    if kind.dtype == FP4:
        codes = torch.randint(16, (rows, length), dtype=torch.uint8)
        data, elements = (codes[:, ::2] + 16 * codes[:, 1::2]).view(FP4), E2M1_VALUES[codes.long()]
    else:
        elements = torch.randint(-3, 4, (rows, length)).double()
        data = elements.to(dtype or kind.dtype)
    tall, wide = kind.rows or max(rows, 1), kind.columns or max(length, 1)
    grid = (up(rows, tall) // tall if kind.rows else 1, up(length, wide) // wide or 1)
    scale = 2.0 ** torch.randint(-1, 3, grid)
    spread = scale[torch.arange(rows) // tall][:, torch.arange(length) // wide]
    if kind.columns and not length:
        scale = scale[:, :0]
    return Matrix(kind, data, scale.to(kind.scale_dtype), elements * spread)


def swizzled(scale, padding=POISON):
    """Tile by tile: each is 32 lines, and line i holds rows i, i + 32, i + 64 and i + 96."""
    rows, columns = scale.shape
    padded = torch.full((up(rows, 128), up(columns, 4)), padding, dtype=torch.uint8)
    padded[:rows, :columns] = scale.view(torch.uint8)
    corners = itertools.product(range(0, rows, 128), range(0, columns, 4))
    tiles = [torch.cat(padded[r : r + 128, c : c + 4].split(32), 1).flatten() for r, c in corners]
    return torch.cat([torch.empty(0, dtype=torch.uint8), *tiles]).view(scale.dtype)


def joined(join, tensors, dim=0):
    """`torch.cat` or `torch.stack`, for dtypes that they may not take."""
    if tensors[0].element_size() > 1:
        return join(tensors, dim)
    return join([each.view(torch.uint8) for each in tensors], dim).view(tensors[0].dtype)


def poison(like, *shape):
    return torch.full(shape, POISON, dtype=torch.uint8).view(like.dtype)


def ends_of(sizes):
    return torch.tensor(sizes, dtype=torch.int32).cumsum(0, dtype=torch.int32)


def to(device, value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), value)


def test_the_swizzle_of_these_tests_follows_the_published_offsets():
    scale = torch.randint(255, (130, 6), dtype=torch.uint8)
    flat = swizzled(scale)
    for r, c in itertools.product(range(130), range(6)):
        tile = r // 128 * 2 + c // 4
        assert flat[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] == scale[r, c]
    assert (flat == POISON).sum() == 256 * 8 - 130 * 6
