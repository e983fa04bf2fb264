"""activation(alpha * sums + beta * c + bias), stored as the result's type or format."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from narrowgemm.kernels.triton.arguments import Parts
from narrowgemm.kernels.triton.codec import unzip
from narrowgemm.kernels.triton.scaling import divide, store_quantized
from narrowgemm.kernels.triton.scheduler import Work
from narrowgemm.kernels.triton.tiles import address, store_plain


class Addends(NamedTuple):
    """`alphas` and `betas` are views, and take the place of the numbers where they are given."""

    bias: Any
    c: Any
    alphas: Any
    betas: Any


class Numbers(NamedTuple):
    alpha: Any
    beta: Any
    gate_slope: Any
    gate_limit: Any
    up_offset: Any


@triton.jit
def weight_rows(work: Work, n: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The row of b behind each of a tile's columns. Gate and up are neighbours in either layout."""
    columns = work.column_tile * PLAN.block_n + tl.arange(0, PLAN.block_n)
    if PLAN.gating == "halves":
        columns = columns // 2 + columns % 2 * (n // 2)
    return tl.minimum(columns, n - 1).to(tl.int64)


@triton.jit
def _activate(x: tl.tensor, slope: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067812))
    elif NAME == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
    elif NAME == "silu":
        x = x * tl.sigmoid(slope * x)
    return x


@triton.jit
def finish(
    product: tl.tensor,
    out: Parts,
    addends: Addends,
    numbers: Numbers,
    work: Work,
    m: tl.tensor,
    n: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """`product` is the tile of a @ b.T, with every scale applied."""
    wanted_rows = (work.row + tl.arange(0, PLAN.block_m)[:, None]).to(tl.int64)
    rows, columns = tl.minimum(wanted_rows, m - 1), weight_rows(work, n, PLAN)[None, :]
    live = wanted_rows < work.live_end
    alpha, beta = numbers.alpha, numbers.beta
    if addends.alphas is not None:
        alpha = tl.load(address(addends.alphas, work.group, 0, 0))
    if addends.betas is not None:
        beta = tl.load(address(addends.betas, work.group, 0, 0))
    y = product * alpha
    if addends.c is not None:
        y += beta * tl.load(address(addends.c, work.group, rows, columns), live).to(tl.float32)
    if addends.bias is not None:
        y += tl.load(address(addends.bias, work.group, 0, columns)).to(tl.float32)

    width = n
    if PLAN.gating == "none":
        y = _activate(y, 1.0, PLAN.activation)
    else:
        # Comparisons, where minimum and maximum would drop a NaN.
        gate, up = unzip(tl.where(y > numbers.gate_limit, numbers.gate_limit, y))
        up = tl.where(up < -numbers.gate_limit, -numbers.gate_limit, up)
        y = _activate(gate, numbers.gate_slope, PLAN.activation) * (up + numbers.up_offset)
        width = n // 2

    first, stored_rows = work.column_tile * y.shape[1], wanted_rows < work.end
    y = tl.where(live & (first + tl.arange(0, y.shape[1])[None, :] < width), y, 0.0)
    if out.scale is None:
        store_plain(out.data, work.group, rows, stored_rows, first, width, y, PLAN.out)
    else:
        global_scale = tl.full((PLAN.block_m, 1), 1.0, tl.float32)
        if out.global_scale is not None:
            global_scale = tl.load(address(out.global_scale, work.group, rows, 0))
        store_quantized(
            out,
            work.group,
            rows,
            stored_rows,
            first,
            width,
            y,
            None,
            divide(1.0, global_scale),
            global_scale,
            None,
            PLAN.out,
            PLAN.out_rule,
        )
