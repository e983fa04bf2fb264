"""Moves a tile so that each thread keeps a run of 32 columns, from its loads to its packed words.

Left alone, Triton gives a thread 16 bytes of each access. Four threads would then work out the same
scale, and the codes would pass through shared memory on their way out.
"""

import triton
import triton.language as tl

from narrowgemm.kernels.triton.arguments import Strided
from narrowgemm.kernels.triton.codec import unzip
from narrowgemm.kernels.triton.tiles import address

RUN = tl.constexpr(32)


@triton.jit
def load_runs(
    x: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    read_rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    RUNS: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """The first PART columns of each run, side by side, with zeros outside the matrix."""
    if PART * x.base.dtype.element_ty.primitive_bitwidth <= 128:
        at = tl.arange(0, RUNS * PART)[None, :]
        columns = first + at // PART * RUN + at % PART
        inside = read_rows & (columns < length)
        values = tl.load(address(x, matrix, rows, columns), inside, other=0.0)
    else:
        half: tl.constexpr = PART // 2
        left = load_runs(x, matrix, rows, read_rows, first, length, RUNS, half)
        right = load_runs(x, matrix, rows, read_rows, first + half, length, RUNS, half)
        halves = tl.reshape(tl.join(left, right), (rows.shape[0], RUNS, half, 2))
        values = tl.reshape(tl.permute(halves, (0, 1, 3, 2)), (rows.shape[0], RUNS * PART))
    return values


@triton.jit
def _pack_pairs(fields: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    even, odd = unzip(fields)
    return even + (odd << WIDTH)


@triton.jit
def _fp6_words(triples: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the eight triples of bytes in each run, its words 0 and 1, 2 and 3, and 4 and 5."""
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
    stack_rows: tl.tensor,
    stored_rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    codes: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Packs FP4 or FP6 into a contiguous stack whose rows are whole runs, of WIDTH words each."""
    fours = _pack_pairs(_pack_pairs(codes, WIDTH), 2 * WIDTH)
    words_at_once: tl.constexpr = 4 if WIDTH == 4 else 2
    at = tl.arange(0, codes.shape[1] // RUN * words_at_once)[None, :]
    runs = first // RUN + at // words_at_once
    offsets = (stack_rows * (length // RUN) + runs) * WIDTH + at % words_at_once
    pointers = data.to(tl.pointer_type(tl.int32)) + offsets
    inside = stored_rows & (runs < length // RUN)
    if WIDTH == 4:
        tl.store(pointers, _pack_pairs(fours, 16), inside)
    else:
        pairs = _fp6_words(fours)
        for pair in tl.static_range(3):
            tl.store(pointers + 2 * pair, pairs[pair], inside)
