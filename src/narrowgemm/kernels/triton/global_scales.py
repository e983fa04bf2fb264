"""The two steps of passes/global_scales.py, as one kernel each."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.kernels.triton.arguments import launching_on

# Nearly always each program reads one number and ends, so there are few.
_PROGRAMS, _BLOCK = 128, 1024


@triton.jit
def join_kernel(
    a: tl.tensor,
    b: tl.tensor,
    factors: tl.tensor,
    excess: tl.tensor,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    product = tl.full((), 1.0, tl.float64)
    if a is not None:
        product *= tl.load(a).to(tl.float64)
    if b is not None:
        product *= tl.load(b).to(tl.float64)
    exponent = tl.where(product != 0, (product.to(tl.int64, bitcast=True) >> 52 & 2047) - 1023, 0)
    beyond = exponent - tl.minimum(tl.maximum(exponent, LEAST), MOST)
    tl.store(excess, (1023 + beyond << 52).to(tl.float64, bitcast=True))
    inverse = (1023 - beyond << 52).to(tl.float64, bitcast=True)
    tl.store(factors, (product * inverse).to(tl.float32))
    tl.store(factors + 1, 1.0)


@triton.jit(do_not_specialize=["count"])
def excess_kernel(out: tl.tensor, excess: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    factor = tl.load(excess)
    if factor != 1:
        for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(out + at, at < count).to(tl.float32).to(tl.float64)
            tl.store(out + at, (values * factor).to(tl.float32), at < count)


def join(
    a: Tensor | None, b: Tensor | None, factors: Tensor, excess: Tensor, least: int, most: int
) -> None:
    with launching_on(factors.device):
        join_kernel[(1,)](a, b, factors, excess, LEAST=least, MOST=most, num_warps=1)


def apply_excess(out: Tensor, excess: Tensor) -> None:
    with launching_on(out.device):
        excess_kernel[(_PROGRAMS,)](out, excess, count=out.numel(), BLOCK=_BLOCK)
