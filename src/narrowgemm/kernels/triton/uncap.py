"""`uncap` of passes/rebase.py as one kernel. Under ordinary scales it never touches the result."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.kernels.triton.arguments import launching_on

_SIDE = 512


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
    SIDE: tl.constexpr,
) -> None:
    first, columns = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    a_excess = _excess(a_scale, first + tl.arange(0, SIDE), m, CAP)
    b_excess = _excess(b_scale, columns, n, CAP)
    if tl.max(tl.maximum(a_excess, b_excess)) > 1:
        for row in range(first, tl.minimum(first + SIDE, m)):
            places = out + row * tl.cast(row_stride, tl.int64) + columns
            values = tl.load(places, columns < n).to(tl.float32)
            tl.store(places, values * b_excess * _excess(a_scale, row, m, CAP), columns < n)


def uncap(out: Tensor, a_scale: Tensor, b_scale: Tensor, cap: float) -> None:
    m, n = out.shape
    with launching_on(out.device):
        uncap_kernel[triton.cdiv(m, _SIDE), triton.cdiv(n, _SIDE)](
            out, a_scale, b_scale, m, n, out.stride(0), cap, _SIDE
        )
