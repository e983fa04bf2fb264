"""The backward passes of routing. Each program owns what it writes, so nothing is atomic."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.triton.arguments import launching_on
from narrowgemm.kernels.triton.codec import round_to

_COLUMNS = 1024


@triton.jit
def uncombine_kernel(
    incoming: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    of_rows: tl.tensor,
    of_weights: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    place, weight = tl.load(places + slot).to(tl.int64), tl.load(weights + slot).to(tl.float32)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        inside = (place >= 0) & (columns < width)
        gradient = tl.load(incoming + slot // TOP_K * width + columns, inside, other=0.0)
        row = tl.load(rows + place * width + columns, inside, other=0.0)
        total += gradient.to(tl.float32) * row.to(tl.float32)
        weighted = round_to(weight * gradient.to(tl.float32), of_rows.dtype.element_ty)
        tl.store(of_rows + place * width + columns, weighted, inside)
    tl.store(of_weights + slot, round_to(tl.sum(total, 0), of_weights.dtype.element_ty))


@triton.jit
def sum_runs_kernel(
    rows: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    owner = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for at in range(tl.load(edges + owner), tl.load(edges + owner + 1)):
        row = tl.load(rows + tl.load(order + at) * width + columns, columns < width, other=0.0)
        total += row.to(tl.float32)
    tl.store(out + owner * width + columns, round_to(total, out.dtype.element_ty), columns < width)


def uncombine(
    incoming: Tensor,
    rows: Tensor,
    places: Tensor,
    weights: Tensor,
    of_rows: Tensor,
    of_weights: Tensor,
) -> None:
    """All are contiguous. Rows in no place are not written."""
    with launching_on(rows.device):
        uncombine_kernel[(places.numel(),)](
            incoming,
            rows,
            places,
            weights,
            of_rows,
            of_weights,
            rows.shape[1],
            places.shape[1],
            _COLUMNS,
        )


def sum_runs(rows: Tensor, order: Tensor, edges: Tensor, out: Tensor) -> None:
    """Row i of `out` is the sum of the rows that `order` lists from edges[i] to edges[i + 1]."""
    count, width = out.shape
    with launching_on(out.device):
        sum_runs_kernel[(count, ceil_div(width, _COLUMNS))](
            rows, order, edges, out, width, _COLUMNS
        )
