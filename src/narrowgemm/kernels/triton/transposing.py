"""The quantiser of a transpose. It reads along the rows in memory, and turns each tile itself."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats import hadamard
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import block_sides
from narrowgemm.formats.rules import Rule
from narrowgemm.kernels.triton.arguments import (
    Encoding,
    Parts,
    ScaleRule,
    Strided,
    launching_on,
    parts,
    strided,
)
from narrowgemm.kernels.triton.codec import float_of, magnitude_bits, unzip
from narrowgemm.kernels.triton.quantize import encode_tile
from narrowgemm.kernels.triton.tiles import address, store_codes
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import operand_spec

RUN, NEGATIVE_SIGNS = tl.constexpr(hadamard.SIZE), tl.constexpr(hadamard.NEGATIVE_SIGNS)
_TILE_VALUES, _TILE_COLUMNS, _THREAD_VALUES = 8192, 128, 32


@triton.jit
def _rotate(values: tl.tensor) -> tl.tensor:
    """formats/hadamard.py, along the rows of a tile."""
    height: tl.constexpr = values.shape[0]
    width: tl.constexpr = values.shape[1]
    negative = NEGATIVE_SIGNS >> (tl.arange(0, width)[None, :] % RUN) & 1
    values *= tl.where(negative == 1, -0.25, 0.25)
    # Each stage combines neighbours, and moves that bit of the index to the top of the run.
    for _ in tl.static_range(4):
        even, odd = unzip(values)
        both = tl.reshape(tl.join(even + odd, even - odd), (height, width // RUN, RUN // 2, 2))
        values = tl.reshape(tl.permute(both, (0, 1, 3, 2)), (height, width))
    return values


@triton.jit
def _load_tile(
    x: Strided,
    sources: tl.tensor,
    x_height: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTATES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, rows, first column and values, all of the transpose.

    Programs that run together lie side by side in `x`.
    """
    tile, down, across = tl.program_id(0), tl.cdiv(height, ROWS), tl.cdiv(length, COLUMNS)
    matrix, first = tile // down // across, tile // down % across * COLUMNS
    rows, columns = tile % down * ROWS + tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    if sources is not None:
        at = sources + matrix.to(tl.int64) * length + columns
        columns = tl.load(at, columns < length, other=-1)
    inside = ((columns >= 0) & (columns < x_height))[:, None] & (rows < height)[None, :]
    pointers = address(x, matrix, columns.to(tl.int64)[:, None], rows[None, :])
    values = tl.trans(tl.load(pointers, inside, other=0.0)).to(tl.float32)
    if ROTATES:
        values = _rotate(values)
    return matrix, rows.to(tl.int64)[:, None], first, values


@triton.jit(do_not_specialize=["x_height"])
def transposed_amax_kernel(
    x: Strided,
    sources: tl.tensor,
    out: tl.tensor,
    x_height: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:
    """`out` is [matrices, tiles along the length, height]."""
    _, rows, _first, values = _load_tile(
        x, sources, x_height, height, length, ROWS, COLUMNS, ROTATES
    )
    band = (tl.program_id(0) // tl.cdiv(height, ROWS)).to(tl.int64)
    amax = float_of(tl.max(magnitude_bits(values), 1, keep_dims=True))
    tl.store(out + band * height + rows, amax, rows < height)


@triton.jit(do_not_specialize=["x_height"])
def transposed_quantize_kernel(
    x: Strided,
    sources: tl.tensor,
    out: Parts,
    amax: Strided,
    global_amax: Strided,
    seed: tl.tensor,
    x_height: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:
    matrix, wanted_rows, first, values = _load_tile(
        x, sources, x_height, height, length, ROWS, COLUMNS, ROTATES
    )
    stored_rows, rows = wanted_rows < height, tl.minimum(wanted_rows, height - 1)
    # No native cast: these codes are shuffled on their way out, which `cast_to_fp8` forbids.
    codes = encode_tile(
        out,
        amax,
        global_amax,
        seed,
        matrix,
        rows,
        stored_rows,
        first,
        height,
        length,
        values,
        ENCODING,
        RULE,
        False,
    )
    store_codes(out.data, matrix, rows, stored_rows, first, length, codes, ENCODING.element)


class Source(NamedTuple):
    """Matrices [x's columns, length], whose columns are rows of the stack `x`, and then zeros.

    With `rows` [matrices, length], `x` is one matrix, from which those are picked.
    """

    x: Tensor
    rows: Tensor | None
    length: int
    rotates: bool

    def amax(self) -> Tensor:
        """Of each row: [matrices, rows, 1]."""
        rows, columns = self._tile(1, 0)
        count, height = self._count(), self.x.shape[2]
        shape = (count, ceil_div(self.length, columns), height)
        partial = self.x.new_empty(shape, dtype=torch.float32)
        with launching_on(self.x.device):
            transposed_amax_kernel[self._grid(rows, columns)](
                strided(self.x),
                self.rows,
                partial,
                *self.x.shape[1:],
                self.length,
                rows,
                columns,
                self.rotates,
                **_options(rows * columns),
            )
        return (partial[:, 0] if shape[1] == 1 else partial.amax(1))[..., None]

    def quantize(
        self,
        out: ScaledTensor,
        rule: Rule,
        amax: Tensor | None,
        global_amax: Tensor | None,
        seed: Tensor | None,
    ) -> None:
        """See `passes.quantize.Job` for the arguments. `out` may have any strides."""
        rows, columns = self._tile(*block_sides(out.format))
        spec = operand_spec(out)
        with launching_on(self.x.device):
            transposed_quantize_kernel[self._grid(rows, columns)](
                strided(self.x),
                self.rows,
                parts(out, spec),
                strided(amax),
                strided(global_amax),
                seed,
                *self.x.shape[1:],
                self.length,
                Encoding.of(spec),
                ScaleRule.of(rule, out.format, torch.float32 if self.rotates else self.x.dtype),
                rows,
                columns,
                self.rotates,
                **_options(rows * columns),
            )

    def _count(self) -> int:
        return len(self.x if self.rows is None else self.rows)

    def _tile(self, block_rows: int, block_columns: int) -> tuple[int, int]:
        columns = _TILE_COLUMNS if self.rows is None else min(_TILE_COLUMNS, self.length)
        columns = max(block_columns, min(columns, _TILE_VALUES // max(block_rows, 1)))
        return max(block_rows, _TILE_VALUES // columns), columns

    def _grid(self, rows: int, columns: int) -> tuple[int]:
        return (self._count() * ceil_div(self.x.shape[2], rows) * ceil_div(self.length, columns),)


def _options(tile_values: int) -> dict[str, int | bool]:
    return {"num_warps": tile_values // (32 * _THREAD_VALUES), "enable_fp_fusion": False}
