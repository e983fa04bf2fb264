"""`uncap` of passes/rebase.py as one kernel. It reads only the scales, unless one is huge."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.kernels.triton.arguments import launching_on

_TILE_SIDE = 512


@triton.jit
def _excess(scales: tl.tensor, index: tl.tensor, count: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    scale = tl.load(scales + index, index < count, 0.0)
    return tl.where(scale > CAP, scale * (1 / CAP), 1.0)


@triton.jit(do_not_specialize=["m"])
def uncap_kernel(
    out: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    row_stride: tl.tensor,
    CAP: tl.constexpr,
    TILE_SIDE: tl.constexpr,
) -> None:
    first, columns = (
        tl.program_id(0) * TILE_SIDE,
        tl.program_id(1) * TILE_SIDE + tl.arange(0, TILE_SIDE),
    )
    a_excess = _excess(a_scale, first + tl.arange(0, TILE_SIDE), m, CAP)
    b_excess = _excess(b_scale, columns, n, CAP)
    if tl.max(tl.maximum(a_excess, b_excess)) > 1:
        for row in range(first, tl.minimum(first + TILE_SIDE, m)):
            pointers = out + row * tl.cast(row_stride, tl.int64) + columns
            values = tl.load(pointers, columns < n).to(tl.float32)
            tl.store(pointers, values * b_excess * _excess(a_scale, row, m, CAP), columns < n)


def uncap(out: Tensor, a_scale: Tensor, b_scale: Tensor, cap: float) -> None:
    m, n = out.shape
    with launching_on(out.device):
        uncap_kernel[triton.cdiv(m, _TILE_SIDE), triton.cdiv(n, _TILE_SIDE)](
            out, a_scale, b_scale, m=m, n=n, row_stride=out.stride(0), CAP=cap, TILE_SIDE=_TILE_SIDE
        )
