"""The main loop: accumulates a tile along K, for any two operands, without rounding either.

The accumulator is transposed, [BLOCK_N, BLOCK_M]. Tensor cores can take only their first operand
from registers, which is where the weights, `b`, have just been dequantised.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from narrowgemm.kernels.triton.codec import as_fp8
from narrowgemm.kernels.triton.lifting import lift_of, scale_accumulator
from narrowgemm.kernels.triton.scheduler import WorkTile
from narrowgemm.kernels.triton.tiles import TileCoords, load_scales, load_values

# Brings what bf16 lost at the bottom of its range back into it. See `multiply`.
RESIDUE_FACTOR = tl.constexpr(2.0**16)
SCAN_BLOCKS = tl.constexpr(32)  # how many scales of a row `_has_tiny_scales` loads at once


class OperandRows(NamedTuple):
    """An operand, the rows of it that a tile multiplies, and their `epilogue_scale`."""

    views: Any
    rows: Any
    scale: Any


@triton.jit
def _dot_operand(
    operand: OperandRows,
    scale: tl.tensor,
    work: WorkTile,
    first: tl.tensor,
    k: tl.tensor,
    ENCODING: tl.constexpr,
    CONFIG: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """BLOCK_K columns from `first` on, in the type that `tl.dot` is to multiply."""
    values = load_values(
        operand.views,
        TileCoords(work.group, operand.rows, first, k),
        work.k_begin,
        work.k_end,
        ENCODING,
        WIDTH=CONFIG.block_k,
        EVEN=CONFIG.even_k,
        lift=lift_of(scale, ENCODING) if CONFIG.lifts and ENCODING.scales_accumulator else None,
        MASK_K=CONFIG.layout == "k_grouped",
        AS_CODES=CONFIG.dot == "fp8",
    )
    if PART == "residue":
        values = (values - values.to(tl.bfloat16).to(tl.float32)) * RESIDUE_FACTOR
    elif PART == "partner":
        values = values.to(tl.float32) * (1 / RESIDUE_FACTOR)
    else:
        tl.static_assert(PART == "whole")
    if CONFIG.dot == "fp8":
        values = as_fp8(values, ENCODING.element)
    elif CONFIG.dot == "bf16":
        values = values.to(tl.bfloat16)
    elif CONFIG.dot == "fp16":
        values = values.to(tl.float16)
    else:
        tl.static_assert(CONFIG.dot == "tf32" or CONFIG.dot == "fma", "the main loop lacks a Dot")
        values = values.to(tl.float32)
    return values


@triton.jit
def _accumulator_scale(
    operand: OperandRows, work: WorkTile, first: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """All of an operand's scales that are not folded into its elements, at column `first`."""
    scale = operand.scale
    if ENCODING.scaling == "per_k_block":
        tile = TileCoords(work.group, operand.rows, first, 0)
        own = load_scales(operand.views.scale, tile, 0, 0, ENCODING, WIDTH=1, EVEN=True)
        scale *= own.to(tl.float32)
    return scale


@triton.jit
def _accumulate(
    accumulator: tl.tensor,
    a: OperandRows,
    b: OperandRows,
    work: WorkTile,
    k: tl.tensor,
    CONFIG: tl.constexpr,
    A_PART: tl.constexpr,
    B_PART: tl.constexpr,
) -> tl.tensor:
    precision: tl.constexpr = "tf32" if CONFIG.dot == "tf32" else "ieee"
    k_blocks = tl.where(work.k_begin < work.k_end, tl.cdiv(work.k_end, CONFIG.block_k), 0)
    stages: tl.constexpr = CONFIG.stages if A_PART == "whole" else 1
    for k_block in tl.range(work.k_begin // CONFIG.block_k, k_blocks, num_stages=stages):
        first = k_block * CONFIG.block_k
        a_scale = _accumulator_scale(a, work, first, CONFIG.a)
        b_scale = _accumulator_scale(b, work, first, CONFIG.b)
        a_tile = tl.trans(_dot_operand(a, a_scale, work, first, k, CONFIG.a, CONFIG, A_PART))
        b_tile = _dot_operand(b, b_scale, work, first, k, CONFIG.b, CONFIG, B_PART)
        if CONFIG.promotes:
            # These tensor cores accumulate in less than fp32, or each K block has its own scales.
            # So each starts from zero, and is then added in fp32. That has to be an FMA: Triton
            # would fold a plain addition back into the `tl.dot`.
            partial, factor = tl.dot(b_tile, a_tile, input_precision=precision), 1.0
            if CONFIG.scales_each_k_block:
                partial, factor = scale_accumulator(partial, tl.trans(a_scale), b_scale, CONFIG)
            accumulator = tl.fma(partial, factor, accumulator)
        else:
            accumulator = tl.dot(b_tile, a_tile, accumulator, input_precision=precision)
    return accumulator


@triton.jit
def _has_tiny_scales(
    operand: OperandRows, work: WorkTile, ENCODING: tl.constexpr, BY_ROW: tl.constexpr = False
) -> tl.tensor:
    """Whether the tile, or each row, has an E8M0 scale under which bf16 could lose bits."""
    width: tl.constexpr = (
        SCAN_BLOCKS * ENCODING.block_columns if ENCODING.block_columns else 1 << 30
    )
    least = tl.full((operand.rows.shape[0],), 255, tl.int32) if BY_ROW else 255
    for scan in range(work.k_begin // width, tl.cdiv(work.k_end, width)):
        tile = TileCoords(work.group, operand.rows, scan * width, 0)
        stored = load_scales(
            operand.views.scale, tile, work.k_begin, work.k_end, ENCODING, width, EVEN=False
        )
        least = tl.minimum(least, tl.min(stored.to(tl.int32), 1 if BY_ROW else None))
    return least < ENCODING.least_exact_scale


@triton.jit
def multiply(
    a: OperandRows, b: OperandRows, work: WorkTile, k: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """The [BLOCK_M, BLOCK_N] tile of a @ b.T.

    The caller must still apply `scale_accumulator`, unless each K block has had its scales.
    """
    accumulator = tl.zeros((CONFIG.block_n, CONFIG.block_m), tl.float32)
    accumulator = _accumulate(accumulator, a, b, work, k, CONFIG, "whole", "whole")
    # Under the very smallest E8M0 scales, FP8 has bits below bf16's range, which the loop above has
    # lost. A tile with such a scale runs it again on what was lost, the residue, times
    # RESIDUE_FACTOR. The other operand, its partner, is divided by as much.
    if CONFIG.dot == "bf16" and CONFIG.a.least_exact_scale > 0:  # noqa: SIM102, known at compile time
        if _has_tiny_scales(a, work, CONFIG.a):
            with_residue = _accumulate(accumulator, a, b, work, k, CONFIG, "residue", "partner")
            if CONFIG.batch_invariant:  # a neighbour's scales must not change a token's result
                is_tiny = _has_tiny_scales(a, work, CONFIG.a, BY_ROW=True)
                with_residue = tl.where(is_tiny[None, :], with_residue, accumulator)
            accumulator = with_residue
    if CONFIG.dot == "bf16" and CONFIG.b.least_exact_scale > 0:  # noqa: SIM102
        if _has_tiny_scales(b, work, CONFIG.b):
            accumulator = _accumulate(accumulator, a, b, work, k, CONFIG, "partner", "residue")
    return tl.trans(accumulator)
