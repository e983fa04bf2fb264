"""Loads and stores for the FP4 and FP6 quantiser that keep a run of 32 columns in one thread.

Triton lays a tile out so that each thread takes 16 consecutive bytes of a load. A block of 32 would
then be spread over four threads, which would each work out its scale, and its codes would pass
through shared memory to be packed. So the tile is loaded as several tiles, each with 16 bytes of
every run, which are joined in registers.
"""

import triton
import triton.language as tl

from narrowgemm.kernels.triton.arguments import Strided
from narrowgemm.kernels.triton.codec import unzip
from narrowgemm.kernels.triton.tiles import TileCoords, tile_address
from narrowgemm.kernels.triton.words import pack_pairs

RUN = tl.constexpr(32)


@triton.jit
def load_runs(
    x: Strided, tile: TileCoords, row_mask: tl.tensor, RUNS: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """The first PART columns of each run, side by side, with zeros outside the matrix."""
    if PART * x.base.dtype.element_ty.primitive_bitwidth <= 128:
        at = tl.arange(0, RUNS * PART)[None, :]
        columns = tile.first + at // PART * RUN + at % PART
        mask = row_mask & (columns < tile.length)
        values = tl.load(tile_address(x, tile, columns), mask, other=0.0)
    else:
        half: tl.constexpr = PART // 2
        left = load_runs(x, tile, row_mask, RUNS, half)
        shifted = TileCoords(tile.matrix, tile.rows, tile.first + half, tile.length)
        right = load_runs(x, shifted, row_mask, RUNS, half)
        halves = tl.reshape(tl.join(left, right), (tile.rows.shape[0], RUNS, half, 2))
        values = tl.reshape(tl.permute(halves, (0, 1, 3, 2)), (tile.rows.shape[0], RUNS * PART))
    return values


@triton.jit
def _fp6_words(triples: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Repacks each run's eight 24-bit fields as six words: (0, 1), (2, 3) and (4, 5)."""
    even, odd = unzip(triples)
    first, third = unzip(even)
    second, fourth = unzip(odd)
    word0, word3 = unzip(first | second << 24)
    word1, word4 = unzip(second >> 8 | third << 16)
    word2, word5 = unzip(third >> 16 | fourth << 8)
    return tl.interleave(word0, word1), tl.interleave(word2, word3), tl.interleave(word4, word5)


@triton.jit
def store_runs(
    data: tl.tensor,
    tile: TileCoords,
    height: tl.tensor,
    row_mask: tl.tensor,
    codes: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Packs codes into a contiguous stack whose rows are whole runs. A run fills BITS words."""
    stack_rows = tile.matrix.to(tl.int64) * height + tile.rows
    fours = pack_pairs(pack_pairs(codes, BITS), 2 * BITS)
    words_at_once: tl.constexpr = 4 if BITS == 4 else 2
    at = tl.arange(0, codes.shape[1] // RUN * words_at_once)[None, :]
    runs = tile.first // RUN + at // words_at_once
    offsets = (stack_rows * (tile.length // RUN) + runs) * BITS + at % words_at_once
    pointers = data.to(tl.pointer_type(tl.int32)) + offsets
    mask = row_mask & (runs < tile.length // RUN)
    if BITS == 4:
        tl.store(pointers, pack_pairs(fours, 16), mask)
    else:
        pairs = _fp6_words(fours)
        for pair in tl.static_range(3):
            tl.store(pointers + 2 * pair, pairs[pair], mask)
