"""Tiles that are quantised along both axes: their shapes, and how they are loaded and transposed.

Each thread holds a patch of consecutive rows by consecutive columns. So it has neighbours along
both axes, and finds block maxima, rotates and packs codes mostly in its own registers.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from narrowgemm.formats import hadamard
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.kernels.triton.arguments import Constants, Strided
from narrowgemm.kernels.triton.codec import unzip
from narrowgemm.kernels.triton.tiles import TileCoords, address

HADAMARD_SIZE, NEGATIVE_SIGNS = tl.constexpr(hadamard.SIZE), tl.constexpr(hadamard.NEGATIVE_SIGNS)
_MOST_VALUES = 128 * 128


class TileShape(NamedTuple):
    rows: int
    columns: int
    thread_rows: int  # of each thread's patch
    thread_columns: int
    # Every thread that holds a part of a block works out the block's scale, so no one patch suits
    # blocks along both axes. With this, the straight form is loaded in runs of its own, and the
    # patches then come from the cache.
    reloads: bool = False


class TileConfig(Constants):
    """A `TileShape`, and what else a kernel knows of its tiles."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    reloads: bool
    rotates: bool
    even: bool  # whether every tile lies wholly inside the matrix

    @staticmethod
    @functools.cache
    def of(shape: TileShape, rotates: bool, even: bool) -> "TileConfig":
        return TileConfig(**shape._asdict(), rotates=rotates, even=even)


def amax_tile(rotates: bool) -> TileShape:
    """A rotation stays in a thread's registers if its patch has all 16 rows."""
    return TileShape(128, 64, hadamard.SIZE, 4) if rotates else TileShape(128, 64, 8, 8)


@functools.cache
def quantizing_tile(format: Format, rotates: bool, straight: bool, transposed: bool) -> TileShape:
    """The fastest on an H100 for these forms, enlarged to hold whole blocks of each."""
    block_rows, block_columns = block_sides(format)
    if straight and transposed and block_rows == 1 and block_columns:
        is_long = block_columns > 64
        shape = TileShape(128, 128, 32, 2, True) if is_long else TileShape(64, 64, 16, 2, True)
    elif block_rows == block_columns == 128:
        shape = TileShape(128, 128, 16, 8)
    elif format.block == "row" and not rotates:
        shape = TileShape(64, 64, 8, 8)
    else:
        shape = amax_tile(rotates)
    columns = max(shape.columns, block_rows, block_columns * straight)
    rows = max(min(shape.rows, _MOST_VALUES // columns), block_columns, block_rows * straight)
    return shape._replace(rows=rows, columns=min(columns, _MOST_VALUES // rows))


@triton.jit
def tile_corner(
    index: tl.tensor, width: tl.tensor, length: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The matrix, first row and first column of the tile with this row-major index."""
    across, down = tl.cdiv(width, TILE.columns), tl.cdiv(length, TILE.rows)
    top, left = index // across % down * TILE.rows, index % across * TILE.columns
    return index // across // down, top, left


@triton.jit
def load_patches(
    x: Strided,
    sources: tl.tensor,
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A tile, with zeros outside the matrix, and a patch of it in each thread."""
    # Triton deals a load's rows to its threads in turn. In this order, each gets consecutive ones.
    turn: tl.constexpr = TILE.rows // TILE.thread_rows
    dealt = tl.arange(0, TILE.rows)
    rows = top.to(tl.int64) + (dealt % turn * TILE.thread_rows + dealt // turn)
    if sources is not None:
        rows = tl.load(sources + matrix.to(tl.int64) * length + rows, rows < length, other=-1)
    columns = tl.max_contiguous(left + tl.arange(0, TILE.columns), TILE.thread_columns)[None, :]
    pointers = address(x, matrix, rows[:, None], columns)
    if TILE.even:
        values = tl.load(pointers)
    else:
        mask = ((rows >= 0) & (rows < height))[:, None] & (columns < width)
        values = tl.load(pointers, mask, other=0.0)
    values = tl.permute(tl.reshape(values, (TILE.thread_rows, turn, TILE.columns)), (1, 0, 2))
    return tl.reshape(values, (TILE.rows, TILE.columns)).to(tl.float32)


@triton.jit
def place_tile(
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[TileCoords, tl.tensor]:
    """A tile of a form whose matrices are [height, length], and the mask of its real rows."""
    rows = top.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    if EVEN:
        row_mask = tl.full(rows.shape, True, tl.int1)
    else:
        row_mask, rows = rows < height, tl.minimum(rows, height - 1)
    return TileCoords(matrix, rows, left, length), row_mask


@triton.jit
def _rotate(values: tl.tensor) -> tl.tensor:
    """formats/hadamard.py, along the rows of a tile."""
    height: tl.constexpr = values.shape[0]
    width: tl.constexpr = values.shape[1]
    negative = NEGATIVE_SIGNS >> (tl.arange(0, width)[None, :] % HADAMARD_SIZE) & 1
    values *= tl.where(negative == 1, -0.25, 0.25)
    # Each butterfly stage combines neighbours, then rotates the index within the 16 by one bit, so
    # that the next stage's pairs are neighbours. Four rotations restore the order.
    for _ in tl.static_range(4):
        even, odd = unzip(values)
        both = tl.reshape(
            tl.join(even + odd, even - odd), (height, width // HADAMARD_SIZE, HADAMARD_SIZE // 2, 2)
        )
        values = tl.reshape(tl.permute(both, (0, 1, 3, 2)), (height, width))
    return values


@triton.jit
def transpose(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """And rotates, if the tile asks for that."""
    values = tl.trans(values)
    if TILE.rotates:
        values = _rotate(values)
    return values
