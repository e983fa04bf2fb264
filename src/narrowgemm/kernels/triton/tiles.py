"""Reads and writes tiles of an operand in any format, with any strides.

`rows` is a column [R, 1] of int64 indices, which the caller has brought into range.
"""

import triton
import triton.language as tl

from narrowgemm.kernels.triton.arguments import Parts, Strided
from narrowgemm.kernels.triton.codec import decode, decode_scale, encode, round_to, unzip


@triton.jit
def own_tile(
    height: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a pass over a stack: this program's matrix, rows and first column."""
    tile, across, down = tl.program_id(0), tl.cdiv(length, COLUMNS), tl.cdiv(height, ROWS)
    rows = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    return tile // across // down, rows.to(tl.int64), tile % across * COLUMNS


@triton.jit
def address(view: Strided, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    offset = tl.cast(matrix, tl.int64) * view.matrix_stride + rows * view.row_stride
    return view.base + offset + tl.cast(columns, tl.int64) * view.column_stride


@triton.jit
def scale_address(
    view: Strided, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """`rows` count rows of data, and `columns` count blocks."""
    if ENCODING.block_rows > 1:
        rows = rows // ENCODING.block_rows
    if ENCODING.swizzled:
        within = rows % 32 * 16 + rows % 128 // 32 * 4
        pointers = address(view, matrix, rows // 128, columns // 4 * 512 + columns % 4) + within
    else:
        pointers = address(view, matrix, rows, columns)
    return pointers


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if WHOLE else tl.load(pointers, inside, other=0)


@triton.jit
def load_packed(
    data: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """The bytes of WIDTH codes of FP4."""
    at = tl.multiple_of(first // 2, WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
    return _load(address(data, matrix, rows, at), 2 * at < length, WHOLE)


@triton.jit
def _load_triples(
    data: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    """Each three bytes of FP6, four codes, in the low bits of a word."""
    if WHOLE and IN_WORDS:
        at = first // 16 + tl.arange(0, WIDTH // 16)[None, :]
        words = address(data, matrix, rows, 12 * at).to(tl.pointer_type(tl.uint32))
        low, middle, high = tl.load(words), tl.load(words + 1), tl.load(words + 2)
        even = tl.interleave(low, middle >> 16 | high << 16)
        triples = tl.interleave(even, tl.interleave(low >> 24 | middle << 8, high >> 8))
    else:
        at = first // 4 + tl.arange(0, WIDTH // 4)[None, :]
        triples = tl.zeros((rows.shape[0], WIDTH // 4), tl.uint32)
        for byte in tl.static_range(3):
            loaded = _load(address(data, matrix, rows, 3 * at + byte), 4 * at < length, WHOLE)
            triples |= loaded.to(tl.uint32) << 8 * byte
    return triples


@triton.jit
def load_codes(
    data: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Columns [first, first + WIDTH) as unpacked codes, or as they are if not narrow.

    WHOLE promises that they lie within `length`. Past it are zeros, or a row's padding.
    """
    if ENCODING.narrow and ENCODING.element.width == 4:
        packed = load_packed(data, matrix, rows, first, length, WIDTH, WHOLE)
        codes = tl.interleave(packed & 15, packed >> 4)
    elif ENCODING.narrow and ENCODING.element.width == 6:
        word = _load_triples(data, matrix, rows, first, length, WIDTH, WHOLE, ENCODING.in_words)
        even, odd = tl.interleave(word, word >> 12), tl.interleave(word >> 6, word >> 18)
        codes = tl.interleave(even, odd) & 63
    else:
        at = first + tl.arange(0, WIDTH)[None, :]
        codes = _load(address(data, matrix, rows, at), at < length, WHOLE)
    return codes


@triton.jit
def load_scales(
    scale: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ENCODING: tl.constexpr,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """The stored scales of columns [first, first + WIDTH): one a row, if they lie in one block.

    A block outside [begin, end) is not read, since it may be NaN. It gets a harmless code.
    """
    block: tl.constexpr = ENCODING.block_columns
    if block == 0:
        stored = tl.load(scale_address(scale, matrix, rows, 0, ENCODING))
    elif block >= WIDTH:
        stored = tl.load(scale_address(scale, matrix, rows, first // block, ENCODING))
    else:
        at = tl.multiple_of(first // block, WIDTH // block) + tl.arange(0, WIDTH // block)[None, :]
        pointers = scale_address(scale, matrix, rows, at, ENCODING)
        inside = (at * block < end) & ((at + 1) * block > begin)
        stored = tl.load(pointers) if WHOLE else tl.load(pointers, inside, other=0x38)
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
    """Multiplies [R, C] values by [R, B] factors, one for each run of C / B columns."""
    blocks: tl.constexpr = factors.shape[1]
    if blocks == 1:
        product = values * factors
    else:
        runs = tl.reshape(values, (values.shape[0], blocks, values.shape[1] // blocks))
        product = tl.reshape(runs * factors[:, :, None], values.shape)
    return product


@triton.jit
def load_values(
    operand: Parts,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    lift: tl.tensor,
    ENCODING: tl.constexpr,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
    TRIM: tl.constexpr,
    RAW: tl.constexpr,
) -> tl.tensor:
    """Elements times any folded scales and `lift`, exactly; or with RAW, the codes.

    TRIM makes zeros of the columns outside [begin, end).
    """
    values = load_codes(operand.data, matrix, rows, first, length, ENCODING, WIDTH, WHOLE)
    if TRIM or (not WHOLE and ENCODING.narrow and ENCODING.element.width < 8):
        columns = first + tl.arange(0, WIDTH)[None, :]
        values = tl.where((columns >= begin) & (columns < end), values, tl.zeros_like(values))
    if ENCODING.narrow and not RAW:
        values = decode(values, ENCODING.element)
        if ENCODING.scaling == "folded":
            stored = load_scales(
                operand.scale, matrix, rows, first, begin, end, ENCODING, WIDTH, WHOLE and not TRIM
            )
            factors = decode_scale(stored, ENCODING)
            values = times_blocks(values, factors if lift is None else factors * lift)
        elif lift is not None:
            values *= lift
    return values


@triton.jit
def store_codes(
    data: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    codes: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Packs columns from `first` on. Codes past `length` must be zero: they pad the row."""
    width: tl.constexpr = codes.shape[1]
    if BITS.width == 8:
        at = first + tl.arange(0, width)[None, :]
        tl.store(address(data, matrix, rows, at), codes.to(tl.uint8), stored_rows & (at < length))
    else:
        even, odd = unzip(codes)
        pairs = even | odd << BITS.width
        if BITS.width == 4:
            at = tl.multiple_of(first // 2, width // 2) + tl.arange(0, width // 2)[None, :]
            inside = stored_rows & (at < tl.cdiv(length, 2))
            tl.store(address(data, matrix, rows, at), pairs.to(tl.uint8), inside)
        else:
            low, high = unzip(pairs)
            at = first // 4 + tl.arange(0, width // 4)[None, :]
            for byte in tl.static_range(3):
                packed = ((low | high << 12) >> 8 * byte).to(tl.uint8)
                tl.store(
                    address(data, matrix, rows, 3 * at + byte),
                    packed,
                    stored_rows & (4 * at < length),
                )


@triton.jit
def store_plain(
    data: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    ENCODING: tl.constexpr,
) -> None:
    if ENCODING.narrow:
        rounded = encode(values, None, ENCODING.element).to(tl.uint8)
    else:
        rounded = round_to(values, data.base.dtype.element_ty)
    at = first + tl.arange(0, values.shape[1])[None, :]
    tl.store(address(data, matrix, rows, at), rounded, stored_rows & (at < length))
