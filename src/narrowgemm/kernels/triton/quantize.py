"""The fused quantiser: one read of the values, one write of codes and scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.formats import noise
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import Format, block_sides, element_of
from narrowgemm.formats.rules import Rule
from narrowgemm.hardware.target import Target, architecture_of
from narrowgemm.kernels.triton.arguments import (
    Encoding,
    Parts,
    ScaleRule,
    Strided,
    launching_on,
    parts,
    strided,
)
from narrowgemm.kernels.triton.codec import cast_to_fp8, encode_numbers
from narrowgemm.kernels.triton.runs import RUN, load_runs, store_runs
from narrowgemm.kernels.triton.scaling import divide, store_scales, stretch_to
from narrowgemm.kernels.triton.tiles import address, own_tile, store_codes
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import operand_spec, view_of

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


@triton.jit
def encode_tile(
    out: Parts,
    amax: Strided,
    global_amax: Strided,
    seed: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
    CASTS: tl.constexpr,
) -> tl.tensor:
    """Stores a tile's scales and any dynamic global scale, and returns its codes."""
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
        global_encode = tl.full(rows.shape, 1.0, tl.float32)
        global_decode = global_encode

    scaled = store_scales(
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
        ENCODING,
        RULE,
    )
    if CASTS:
        codes = cast_to_fp8(scaled, ENCODING.element)
    else:
        stack_rows = matrix.to(tl.int64) * height + rows
        columns = first + tl.arange(0, values.shape[1])[None, :]
        uniform = None if seed is None else _uniform_noise(seed, stack_rows, columns)
        codes = encode_numbers(scaled, uniform, ENCODING.element)
    return codes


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
    IN_RUNS: tl.constexpr,
    CASTS: tl.constexpr,
) -> None:
    matrix, wanted_rows, first = own_tile(height, length, ROWS, COLUMNS)
    stored_rows, rows = wanted_rows < height, tl.minimum(wanted_rows, height - 1)
    read_rows = stored_rows
    if live is not None:
        read_rows &= tl.load(address(live, matrix, rows, 0)) != 0
    if IN_RUNS:
        values = load_runs(x, matrix, rows, read_rows, first, length, COLUMNS // RUN, RUN)
    else:
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = read_rows & (columns < length)
        values = tl.load(address(x, matrix, rows, columns), inside, other=0.0)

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
        CASTS,
    )
    if IN_RUNS:
        width: tl.constexpr = ENCODING.element.width
        stack_rows = matrix.to(tl.int64) * height + rows
        store_runs(out.data.base, stack_rows, stored_rows, first, length, codes, width)
    else:
        store_codes(out.data, matrix, rows, stored_rows, first, length, codes, ENCODING.element)


def _casts_natively(x: Tensor, format: Format) -> bool:
    """Only for aligned rows, whose codes go from the cast to whole words. See `cast_to_fp8`."""
    _, height, length = x.shape
    aligned = length % 16 == 0 and view_of(x).has_aligned_rows(height, length)
    is_fp8 = format.element in ("e4m3", "e5m2")
    return aligned and is_fp8 and architecture_of(Target.of(x.device)).rounds_to_fp8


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
    """See `passes.quantize.Job` for the arguments. The data of `out` is contiguous."""
    count, height, length = x.shape
    block_rows, block_columns = block_sides(out.format)
    columns = max(block_columns, min(_TILE_COLUMNS, _TILE_VALUES // max(block_rows, 1)))
    rows = max(block_rows, _TILE_VALUES // columns)
    in_runs = element_of(out.format).bits < 8 and length % RUN.value == columns % RUN.value == 0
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
            ScaleRule.of(rule, out.format, x.dtype),
            rows,
            columns,
            in_runs,
            seed is None and _casts_natively(x, out.format),
            num_warps=4 if rows * columns <= _TILE_VALUES else 16,
            enable_fp_fusion=False,
        )
