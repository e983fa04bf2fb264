"""The backward passes of routing. Each program owns what it writes, so nothing is atomic."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.triton.arguments import launching_on
from narrowgemm.kernels.triton.codec import round_to

_TILE_COLUMNS = 1024


@triton.jit
def combine_gradients_kernel(
    incoming: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    rows_gradient: tl.tensor,
    weights_gradient: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    place, weight = tl.load(places + slot).to(tl.int64), tl.load(weights + slot).to(tl.float32)
    total = tl.zeros((TILE_COLUMNS,), tl.float32)
    for first in range(0, width, TILE_COLUMNS):
        columns = first + tl.arange(0, TILE_COLUMNS)
        mask = (place >= 0) & (columns < width)
        gradient = tl.load(incoming + slot // TOP_K * width + columns, mask, other=0.0)
        row = tl.load(rows + place * width + columns, mask, other=0.0)
        total += gradient.to(tl.float32) * row.to(tl.float32)
        weighted = round_to(weight * gradient.to(tl.float32), rows_gradient.dtype.element_ty)
        tl.store(rows_gradient + place * width + columns, weighted, mask)
    tl.store(weights_gradient + slot, round_to(tl.sum(total, 0), weights_gradient.dtype.element_ty))


@triton.jit
def segment_sum_kernel(
    rows: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    owner = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    total = tl.zeros((TILE_COLUMNS,), tl.float32)
    for at in range(tl.load(offsets + owner), tl.load(offsets + owner + 1)):
        row = tl.load(rows + tl.load(order + at) * width + columns, columns < width, other=0.0)
        total += row.to(tl.float32)
    tl.store(out + owner * width + columns, round_to(total, out.dtype.element_ty), columns < width)


def combine_gradients(
    incoming: Tensor,
    rows: Tensor,
    places: Tensor,
    weights: Tensor,
    rows_gradient: Tensor,
    weights_gradient: Tensor,
) -> None:
    """The backward pass of `combine`. All are contiguous. Dropped slots' rows are not written."""
    with launching_on(rows.device):
        combine_gradients_kernel[(places.numel(),)](
            incoming=incoming,
            rows=rows,
            places=places,
            weights=weights,
            rows_gradient=rows_gradient,
            weights_gradient=weights_gradient,
            width=rows.shape[1],
            TOP_K=places.shape[1],
            TILE_COLUMNS=_TILE_COLUMNS,
        )


def segment_sum(rows: Tensor, order: Tensor, offsets: Tensor, out: Tensor) -> None:
    """out[i] = rows[order[offsets[i] : offsets[i + 1]]].sum(0), in that order."""
    count, width = out.shape
    with launching_on(out.device):
        segment_sum_kernel[(count, ceil_div(width, _TILE_COLUMNS))](
            rows, order, offsets, out, width, _TILE_COLUMNS
        )
