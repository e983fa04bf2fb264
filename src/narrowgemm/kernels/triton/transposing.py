"""The quantiser of a transpose. It loads along the rows in memory, and transposes each tile."""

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
    OperandViews,
    RuleConfig,
    Strided,
    launching_on,
    operand_views,
    strided,
)
from narrowgemm.kernels.triton.codec import float_of, magnitude_bits, unzip
from narrowgemm.kernels.triton.quantize import encode_tile
from narrowgemm.kernels.triton.tiles import TileCoords, address, store_codes
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import operand_spec

HADAMARD_SIZE, NEGATIVE_SIGNS = tl.constexpr(hadamard.SIZE), tl.constexpr(hadamard.NEGATIVE_SIGNS)
_TILE_VALUES, _TILE_COLUMNS, _THREAD_VALUES = 8192, 128, 32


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
def _load_tile(
    x: Strided,
    sources: tl.tensor,
    x_height: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ROTATES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, rows, first column and values, all in the transpose [height, length].

    Consecutive programs go down the transpose, so that together they read along the rows of `x`.
    """
    program = tl.program_id(0)
    down, across = tl.cdiv(height, TILE_ROWS), tl.cdiv(length, TILE_COLUMNS)
    matrix, first = program // down // across, program // down % across * TILE_COLUMNS
    rows = program % down * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = first + tl.arange(0, TILE_COLUMNS)
    if sources is not None:
        at = sources + matrix.to(tl.int64) * length + columns
        columns = tl.load(at, columns < length, other=-1)
    mask = ((columns >= 0) & (columns < x_height))[:, None] & (rows < height)[None, :]
    pointers = address(x, matrix, columns.to(tl.int64)[:, None], rows[None, :])
    values = tl.trans(tl.load(pointers, mask, other=0.0)).to(tl.float32)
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
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:
    """Writes the amax of each row of each tile: [matrices, tiles along the length, height]."""
    _, rows, _first, values = _load_tile(
        x, sources, x_height, height, length, TILE_ROWS, TILE_COLUMNS, ROTATES
    )
    out_row = (tl.program_id(0) // tl.cdiv(height, TILE_ROWS)).to(tl.int64)
    amax = float_of(tl.max(magnitude_bits(values), 1, keep_dims=True))
    tl.store(out + out_row * height + rows, amax, rows < height)


@triton.jit(do_not_specialize=["x_height"])
def transposed_quantize_kernel(
    x: Strided,
    sources: tl.tensor,
    out: OperandViews,
    amax: Strided,
    global_amax: Strided,
    seed: tl.tensor,
    x_height: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:
    matrix, rows, first, values = _load_tile(
        x, sources, x_height, height, length, TILE_ROWS, TILE_COLUMNS, ROTATES
    )
    row_mask = rows < height
    tile = TileCoords(matrix, tl.minimum(rows, height - 1), first, length)
    codes = encode_tile(
        out,
        tile,
        row_mask,
        values,
        amax=amax,
        global_amax=global_amax,
        seed=seed,
        height=height,
        ENCODING=ENCODING,
        RULE=RULE,
        NATIVE_CAST=False,  # the codes are shuffled on their way out, which `cast_to_fp8` forbids
    )
    store_codes(out.data, tile, row_mask, codes, ENCODING.element)


class TransposedInput(NamedTuple):
    """The transposes of the stack `x`, each padded with zeros to `length` columns.

    With `rows` [matrices, length], `x` is one matrix instead, and column j of transpose i is its
    row `rows[i, j]`, or zeros for -1. `rotates` applies the Hadamard transform along `length`.
    """

    x: Tensor
    rows: Tensor | None
    length: int
    rotates: bool

    def amax(self) -> Tensor:
        """The amax of each row: [matrices, rows, 1]."""
        rows, columns = self._tile(1, 0)
        count, height = self._count(), self.x.shape[2]
        shape = (count, ceil_div(self.length, columns), height)
        partial = self.x.new_empty(shape, dtype=torch.float32)
        with launching_on(self.x.device):
            transposed_amax_kernel[self._grid(rows, columns)](
                out=partial, **self._shared_arguments(rows, columns)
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
        """See `passes.quantize.QuantizeTask` for the arguments. `out` may have any strides."""
        rows, columns = self._tile(*block_sides(out.format))
        spec = operand_spec(out)
        # The transform is in fp32, and may leave the range of x's own dtype.
        dtype = torch.float32 if self.rotates else self.x.dtype
        with launching_on(self.x.device):
            transposed_quantize_kernel[self._grid(rows, columns)](
                out=operand_views(out, spec),
                amax=strided(amax),
                global_amax=strided(global_amax),
                seed=seed,
                ENCODING=Encoding.of(spec),
                RULE=RuleConfig.of(rule, out.format, dtype),
                **self._shared_arguments(rows, columns),
            )

    def _shared_arguments(self, rows: int, columns: int) -> dict[str, object]:
        _, x_height, height = self.x.shape
        return {
            "x": strided(self.x),
            "sources": self.rows,
            "x_height": x_height,
            "height": height,
            "length": self.length,
            "TILE_ROWS": rows,
            "TILE_COLUMNS": columns,
            "ROTATES": self.rotates,
            "num_warps": rows * columns // (32 * _THREAD_VALUES),
            "enable_fp_fusion": False,
        }

    def _count(self) -> int:
        return len(self.x if self.rows is None else self.rows)

    def _tile(self, block_rows: int, block_columns: int) -> tuple[int, int]:
        columns = _TILE_COLUMNS if self.rows is None else min(_TILE_COLUMNS, self.length)
        columns = max(block_columns, min(columns, _TILE_VALUES // max(block_rows, 1)))
        return max(block_rows, _TILE_VALUES // columns), columns

    def _grid(self, rows: int, columns: int) -> tuple[int]:
        return (self._count() * ceil_div(self.x.shape[2], rows) * ceil_div(self.length, columns),)
