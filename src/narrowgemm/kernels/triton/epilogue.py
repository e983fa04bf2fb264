"""activation(alpha * accumulator + beta * c + bias), stored as the result's dtype or format."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from narrowgemm.kernels.triton.activations import activate
from narrowgemm.kernels.triton.arguments import OperandViews
from narrowgemm.kernels.triton.codec import encode_numbers, unzip
from narrowgemm.kernels.triton.scale_rules import GlobalScaleTile, divide, store_scales
from narrowgemm.kernels.triton.scheduler import WorkTile
from narrowgemm.kernels.triton.tiles import (
    TileCoords,
    address,
    store_codes,
    store_plain,
    tile_address,
)


class EpilogueViews(NamedTuple):
    """Each is a `Strided` or None. `alpha` and `beta` override those of `EpilogueScalars`."""

    bias: Any
    c: Any
    alpha: Any
    beta: Any


class EpilogueScalars(NamedTuple):
    alpha: Any
    beta: Any
    gate_slope: Any
    gate_limit: Any
    up_offset: Any


@triton.jit
def b_rows_of(work: WorkTile, n: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The row of `b` behind each of the tile's BLOCK_N columns.

    A gate and its up projection must meet in one tile, so a tile interleaves them in either layout.
    """
    columns = work.n_tile * CONFIG.block_n + tl.arange(0, CONFIG.block_n)
    if CONFIG.gate_layout == "halves":
        columns = columns // 2 + columns % 2 * (n // 2)
    else:
        in_order: tl.constexpr = CONFIG.gate_layout == "none" or CONFIG.gate_layout == "interleaved"
        tl.static_assert(in_order, "the epilogue lacks a gate layout")
    return tl.minimum(columns, n - 1).to(tl.int64)


@triton.jit
def run_epilogue(
    accumulator: tl.tensor,
    out: OperandViews,
    views: EpilogueViews,
    scalars: EpilogueScalars,
    work: WorkTile,
    m: tl.tensor,
    n: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`accumulator` is the tile of a @ b.T, with every scale applied."""
    tile_rows = (work.m_begin + tl.arange(0, CONFIG.block_m)[:, None]).to(tl.int64)
    rows, columns = tl.minimum(tile_rows, m - 1), b_rows_of(work, n, CONFIG)[None, :]
    live = tile_rows < work.live_end
    alpha, beta = scalars.alpha, scalars.beta
    if views.alpha is not None:
        alpha = tl.load(address(views.alpha, work.group, 0, 0))
    if views.beta is not None:
        beta = tl.load(address(views.beta, work.group, 0, 0))
    y = accumulator * alpha
    if views.c is not None:
        y += beta * tl.load(address(views.c, work.group, rows, columns), live).to(tl.float32)
    if views.bias is not None:
        y += tl.load(address(views.bias, work.group, 0, columns)).to(tl.float32)

    width = n
    if CONFIG.gate_layout != "none":
        # Comparisons, where minimum and maximum would drop a NaN.
        gate, up = unzip(tl.where(y > scalars.gate_limit, scalars.gate_limit, y))
        up = tl.where(up < -scalars.gate_limit, -scalars.gate_limit, up)
        y = activate(gate, scalars.gate_slope, CONFIG.activation)[0] * (up + scalars.up_offset)
        width = n // 2
    elif CONFIG.activation != "none":
        y = activate(y, 1.0, CONFIG.activation)[0]

    first, row_mask = work.n_tile * y.shape[1], tile_rows < work.m_end
    y = tl.where(live & (first + tl.arange(0, y.shape[1])[None, :] < width), y, 0.0)
    tile = TileCoords(work.group, rows, first, width)
    if out.scale is None:
        store_plain(out.data, tile, row_mask, y, CONFIG.out)
    else:
        scale = tl.full((CONFIG.block_m, 1), 1.0, tl.float32)
        if out.global_scale is not None:
            scale = tl.load(tile_address(out.global_scale, tile, 0))
        global_scale = GlobalScaleTile(scale, divide(1.0, scale))
        scaled = store_scales(out, tile, row_mask, y, global_scale, CONFIG.out, CONFIG.out_rule)
        codes = encode_numbers(scaled, None, CONFIG.out.element)
        store_codes(out.data, tile, row_mask, codes, CONFIG.out.element)
