"""Reads and writes tiles of an operand in any format, with any strides.

EVEN, wherever it appears, promises that the tile's columns all lie inside the matrix, so that loads
need no mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from narrowgemm.kernels.triton.arguments import OperandViews, Strided
from narrowgemm.kernels.triton.codec import decode, decode_scale, encode, round_to, unzip


class TileCoords(NamedTuple):
    """Where a tile lies in a stack of matrices."""

    matrix: Any
    rows: Any  # [R, 1] int64 indices, clamped into the matrix so that any may be loaded
    first: Any  # the first column
    length: Any  # the matrix's number of columns


@triton.jit
def program_tile(
    height: tl.tensor, length: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tuple[TileCoords, tl.tensor]:
    """This program's tile in a row-major pass over a stack, and the mask of its real rows."""
    program = tl.program_id(0)
    across, down = tl.cdiv(length, TILE_COLUMNS), tl.cdiv(height, TILE_ROWS)
    rows = program // across % down * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    matrix, rows = program // across // down, rows.to(tl.int64)
    first, row_mask = program % across * TILE_COLUMNS, rows < height
    return TileCoords(matrix, tl.minimum(rows, height - 1), first, length), row_mask


@triton.jit
def address(view: Strided, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    offset = tl.cast(matrix, tl.int64) * view.matrix_stride + rows * view.row_stride
    return view.base + offset + tl.cast(columns, tl.int64) * view.column_stride


@triton.jit
def tile_address(view: Strided, tile: TileCoords, columns: tl.tensor) -> tl.tensor:
    return address(view, tile.matrix, tile.rows, columns)


@triton.jit
def scale_address(
    view: Strided, tile: TileCoords, blocks: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """Of the scales of the tile's rows, for the blocks with these numbers along K."""
    rows = tile.rows
    if ENCODING.block_rows > 1:
        rows = rows // ENCODING.block_rows
    if ENCODING.swizzled:  # see formats/layouts.py
        within = rows % 32 * 16 + rows % 128 // 32 * 4
        pointers = address(view, tile.matrix, rows // 128, blocks // 4 * 512 + blocks % 4) + within
    else:
        pointers = address(view, tile.matrix, rows, blocks)
    return pointers


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if EVEN else tl.load(pointers, mask, other=0)


@triton.jit
def load_packed_fp4(
    data: Strided, tile: TileCoords, WIDTH: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """The WIDTH / 2 bytes that hold WIDTH codes."""
    at = tl.multiple_of(tile.first // 2, WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
    return _load(tile_address(data, tile, at), 2 * at < tile.length, EVEN)


@triton.jit
def _load_packed_fp6(
    data: Strided, tile: TileCoords, WIDTH: tl.constexpr, EVEN: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """WIDTH / 4 words, each with three bytes, which are four codes, in its low bits."""
    if EVEN and WORDS:
        at = tile.first // 16 + tl.arange(0, WIDTH // 16)[None, :]
        words = tile_address(data, tile, 12 * at).to(tl.pointer_type(tl.uint32))
        low, middle, high = tl.load(words), tl.load(words + 1), tl.load(words + 2)
        even = tl.interleave(low, middle >> 16 | high << 16)
        triples = tl.interleave(even, tl.interleave(low >> 24 | middle << 8, high >> 8))
    else:
        at = tile.first // 4 + tl.arange(0, WIDTH // 4)[None, :]
        triples = tl.zeros((tile.rows.shape[0], WIDTH // 4), tl.uint32)
        for byte in tl.static_range(3):
            loaded = _load(tile_address(data, tile, 3 * at + byte), 4 * at < tile.length, EVEN)
            triples |= loaded.to(tl.uint32) << 8 * byte
    return triples


@triton.jit
def _load_codes(
    data: Strided, tile: TileCoords, ENCODING: tl.constexpr, WIDTH: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """WIDTH columns as unpacked codes; or as they are stored, if they are not narrow.

    Past the row's end are zeros, or the codes that pad its last bytes.
    """
    if ENCODING.narrow and ENCODING.element.bits == 4:
        packed = load_packed_fp4(data, tile, WIDTH, EVEN)
        codes = tl.interleave(packed & 15, packed >> 4)
    elif ENCODING.narrow and ENCODING.element.bits == 6:
        word = _load_packed_fp6(data, tile, WIDTH, EVEN, ENCODING.loads_words)
        even, odd = tl.interleave(word, word >> 12), tl.interleave(word >> 6, word >> 18)
        codes = tl.interleave(even, odd) & 63
    else:
        tl.static_assert(ENCODING.element.bits == 8, "load_codes lacks a width of element")
        at = tile.first + tl.arange(0, WIDTH)[None, :]
        codes = _load(tile_address(data, tile, at), at < tile.length, EVEN)
    return codes


@triton.jit
def load_scales(
    scale: Strided,
    tile: TileCoords,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    ENCODING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """The stored scales of WIDTH columns: [R, blocks], or [R, 1] if one block holds them all.

    A block outside [k_begin, k_end) is not read, since it may be NaN. It gets a finite code.
    """
    block: tl.constexpr = ENCODING.block_columns
    if block == 0:
        stored = tl.load(scale_address(scale, tile, 0, ENCODING))
    elif block >= WIDTH:
        stored = tl.load(scale_address(scale, tile, tile.first // block, ENCODING))
    else:
        count: tl.constexpr = WIDTH // block
        at = tl.multiple_of(tile.first // block, count) + tl.arange(0, count)[None, :]
        pointers = scale_address(scale, tile, at, ENCODING)
        inside = (at * block < k_end) & ((at + 1) * block > k_begin)
        stored = tl.load(pointers) if EVEN else tl.load(pointers, inside, other=0x38)
    return stored


@triton.jit
def over_blocks(per_block: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[R, B] as [R, WIDTH]: each entry repeated over the columns of its block."""
    rows: tl.constexpr = per_block.shape[0]
    blocks: tl.constexpr = per_block.shape[1]
    repeated = tl.broadcast_to(per_block[:, :, None], (rows, blocks, WIDTH // blocks))
    return tl.reshape(repeated, (rows, WIDTH))


@triton.jit
def times_blocks(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Multiplies [R, C] values by [R, B] factors, one for each block of C / B columns."""
    blocks: tl.constexpr = factors.shape[1]
    if blocks == 1:
        product = values * factors
    else:
        by_block = tl.reshape(values, (values.shape[0], blocks, values.shape[1] // blocks))
        product = tl.reshape(by_block * factors[:, :, None], values.shape)
    return product


@triton.jit
def load_values(
    operand: OperandViews,
    tile: TileCoords,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    ENCODING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVEN: tl.constexpr,
    lift: tl.tensor = None,
    MASK_K: tl.constexpr = False,
    AS_CODES: tl.constexpr = False,
) -> tl.tensor:
    """WIDTH columns of elements, times any folded scales and `lift`, exactly.

    Columns outside [k_begin, k_end) are zeros. That span is the whole row, unless MASK_K is set.
    AS_CODES returns the codes instead, for tensor cores that take them as they are.
    """
    values = _load_codes(operand.data, tile, ENCODING, WIDTH, EVEN)
    # A row of FP4 or FP6 may end in padding, which need not be zero.
    if MASK_K or (not EVEN and ENCODING.narrow and ENCODING.element.bits < 8):
        columns = tile.first + tl.arange(0, WIDTH)[None, :]
        values = tl.where((columns >= k_begin) & (columns < k_end), values, tl.zeros_like(values))
    if ENCODING.narrow and not AS_CODES:
        values = decode(values, ENCODING.element)
        if ENCODING.scaling == "folded":
            stored = load_scales(
                operand.scale, tile, k_begin, k_end, ENCODING, WIDTH, EVEN=EVEN and not MASK_K
            )
            factors = decode_scale(stored, ENCODING)
            values = times_blocks(values, factors if lift is None else factors * lift)
        elif lift is not None:
            values *= lift
    return values


@triton.jit
def store_codes(
    data: Strided, tile: TileCoords, row_mask: tl.tensor, codes: tl.tensor, ELEMENT: tl.constexpr
) -> None:
    """Packs and stores a tile. Codes past the row's end must be zero, since they pad it."""
    width: tl.constexpr = codes.shape[1]
    if ELEMENT.bits == 8:
        at = tile.first + tl.arange(0, width)[None, :]
        tl.store(tile_address(data, tile, at), codes.to(tl.uint8), row_mask & (at < tile.length))
    else:
        even, odd = unzip(codes)
        pairs = even | odd << ELEMENT.bits
        if ELEMENT.bits == 4:
            at = tl.multiple_of(tile.first // 2, width // 2) + tl.arange(0, width // 2)[None, :]
            mask = row_mask & (at < tl.cdiv(tile.length, 2))
            tl.store(tile_address(data, tile, at), pairs.to(tl.uint8), mask)
        else:
            tl.static_assert(ELEMENT.bits == 6, "store_codes lacks a width of element")
            low, high = unzip(pairs)
            at = tile.first // 4 + tl.arange(0, width // 4)[None, :]
            for byte in tl.static_range(3):
                packed = ((low | high << 12) >> 8 * byte).to(tl.uint8)
                pointers = tile_address(data, tile, 3 * at + byte)
                tl.store(pointers, packed, row_mask & (4 * at < tile.length))


@triton.jit
def store_plain(
    data: Strided, tile: TileCoords, row_mask: tl.tensor, values: tl.tensor, ENCODING: tl.constexpr
) -> None:
    """Rounds a tile to a plain tensor's dtype, and stores it. FP8 saturates."""
    if ENCODING.narrow:
        rounded = encode(values, None, ENCODING.element).to(tl.uint8)
    else:
        rounded = round_to(values, data.base.dtype.element_ty)
    at = tile.first + tl.arange(0, values.shape[1])[None, :]
    tl.store(tile_address(data, tile, at), rounded, row_mask & (at < tile.length))
