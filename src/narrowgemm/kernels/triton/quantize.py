"""The fused quantiser: one read of the values, one write of codes and scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats import noise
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
from narrowgemm.kernels.triton.scaling import divide, store_quantized, stretch_to
from narrowgemm.kernels.triton.tiles import address, own_tile
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import operand_spec

MIX_FIRST, MIX_SECOND = tl.constexpr(noise.MIX_FIRST), tl.constexpr(noise.MIX_SECOND)
_TILE_VALUES, _TILE_COLUMNS = 4096, 256


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * MIX_FIRST
    word = (word ^ word >> 15) * MIX_SECOND
    return word ^ word >> 15


@triton.jit
def _uniform_noise(seed: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    first, second = tl.load(seed).to(tl.uint32), tl.load(seed + 1).to(tl.uint32)
    by_row = _mix(_mix(rows.to(tl.uint32) ^ first) ^ second)
    by_column = _mix(columns.to(tl.uint32) + second)
    return (_mix(by_row ^ by_column) >> 8).to(tl.float32) * 2.0**-24


@triton.jit(do_not_specialize=["height"])
def quantize_kernel(
    x: Strided,
    out: Parts,
    amax: Strided,
    global_amax: Strided,
    live: Strided,
    seed: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    matrix, wanted_rows, first = own_tile(height, length, ROWS, COLUMNS)
    stored_rows, rows = wanted_rows < height, tl.minimum(wanted_rows, height - 1)
    read_rows = stored_rows
    if live is not None:
        read_rows &= tl.load(address(live, matrix, rows, 0)) != 0
    columns = first + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(address(x, matrix, rows, columns), read_rows & (columns < length), other=0.0)

    if global_amax is not None:
        global_encode = stretch_to(
            RULE.global_range, tl.load(address(global_amax, matrix, rows, 0))
        )
        global_decode = divide(1.0, global_encode)
        writes = stored_rows & (first == 0) & ((rows == 0) | (out.global_scale.row_stride != 0))
        tl.store(address(out.global_scale, matrix, rows, 0), global_decode, writes)
    elif out.global_scale is not None:
        global_decode = tl.load(address(out.global_scale, matrix, rows, 0))
        global_encode = divide(1.0, global_decode)
    else:
        global_encode = tl.full((ROWS, 1), 1.0, tl.float32)
        global_decode = global_encode

    store_quantized(
        out,
        matrix,
        rows,
        stored_rows,
        first,
        length,
        values.to(tl.float32),
        None if amax is None else tl.load(address(amax, matrix, rows, 0)),
        global_encode,
        global_decode,
        None
        if seed is None
        else _uniform_noise(seed, matrix.to(tl.int64) * height + rows, columns),
        ENCODING,
        RULE,
    )


def quantize(
    x: Tensor,
    out: ScaledTensor,
    rule: Rule,
    *,
    amax: Tensor | None,
    global_amax: Tensor | None,
    live: Tensor | None,
    seed: Tensor | None,
) -> None:
    """See `passes.quantize.Job` for the arguments."""
    count, height, length = x.shape
    block_rows, block_columns = block_sides(out.format)
    columns = max(block_columns, min(_TILE_COLUMNS, _TILE_VALUES // max(block_rows, 1)))
    rows = max(block_rows, _TILE_VALUES // columns)
    spec = operand_spec(out)
    with launching_on(x.device):
        quantize_kernel[(count * ceil_div(height, rows) * ceil_div(length, columns),)](
            strided(x),
            parts(out, spec),
            strided(amax),
            strided(global_amax),
            strided(None if live is None else live.view(torch.uint8)),
            seed,
            height,
            length,
            Encoding.of(spec),
            ScaleRule.of(rule, out.format),
            rows,
            columns,
            num_warps=4 if rows * columns <= _TILE_VALUES else 16,
            enable_fp_fusion=False,
        )
