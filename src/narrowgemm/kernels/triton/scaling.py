"""Chooses a tile's scales and stores it quantised: formats/rules.py, step for step.

Kernels that call this must be built without fused multiply-adds, or their bytes could differ from
the CPU's.
"""

import triton
import triton.language as tl

from narrowgemm.formats import rules
from narrowgemm.kernels.triton.arguments import Parts
from narrowgemm.kernels.triton.codec import (
    INFINITY_BITS,
    INTERPRETED,
    NAN_BITS,
    bits_of,
    decode,
    decode_scale,
    encode,
    encode_numbers,
    float_of,
    magnitude_bits,
)
from narrowgemm.kernels.triton.tiles import over_blocks, scale_address, store_codes, times_blocks

FLOAT_MAX = tl.constexpr(rules.FLOAT_MAX)
LARGEST_AMAX = tl.constexpr(rules.LARGEST_AMAX)
ERROR_UNITS = tl.constexpr(rules.ERROR_UNITS)
FP32_STEP = tl.constexpr(rules.FP32_STEP)
SEARCH_STEPS = tl.constexpr(rules.SEARCH_STEPS)


@triton.jit
def at_most_finite(values: tl.tensor) -> tl.tensor:
    return tl.where(values > FLOAT_MAX, FLOAT_MAX, values)


@triton.jit
def divide(numerator: tl.constexpr, denominator: tl.tensor) -> tl.tensor:
    return at_most_finite(tl.div_rn(tl.full(denominator.shape, numerator, tl.float32), denominator))


@triton.jit
def stretch_to(limit: tl.constexpr, amax: tl.tensor) -> tl.tensor:
    stretch = bits_of(tl.where(amax == 0, 1.0, divide(limit, tl.minimum(amax, LARGEST_AMAX))))
    return float_of(tl.where(magnitude_bits(amax) >= INFINITY_BITS, NAN_BITS, stretch))


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _amax_of_runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """NaN for a run that holds one. The interpreter would call `_larger` once for each value."""
    runs = tl.reshape(tl.abs(values), (values.shape[0], values.shape[1] // RUN, RUN))
    return float_of(tl.max(bits_of(runs), 2)) if INTERPRETED else tl.reduce(runs, 2, _larger)


@triton.jit
def _over_block_rows(values: tl.tensor, BLOCK_ROWS: tl.constexpr, SUM: tl.constexpr) -> tl.tensor:
    """Gives each row the sum, or the maximum, over the rows that share its scales."""
    if BLOCK_ROWS > 1:
        tiles = tl.reshape(values, (values.shape[0] // BLOCK_ROWS, BLOCK_ROWS, values.shape[1]))
        reduced = tl.sum(tiles, 1, keep_dims=True) if SUM else tl.max(tiles, 1, keep_dims=True)
        values = tl.reshape(tl.broadcast_to(reduced, tiles.shape), values.shape)
    return values


@triton.jit
def _rounded_down(magnitudes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    normal = float_of(bits_of(magnitudes) & -(1 << (23 - BITS.mantissa)))
    return tl.minimum(normal, tl.floor(magnitudes * (1 / BITS.smallest)) * BITS.smallest)


@triton.jit
def _scale_demand(
    amax: tl.tensor,
    global_encode: tl.tensor,
    HAS_GLOBAL_SCALE: tl.constexpr,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    if ENCODING.scale == "e4m3" or RULE.base == "rceil":
        global_encode *= 1 / ENCODING.element.max
    demand = tl.abs(amax * global_encode)
    if not RULE.caps_elements:
        most = at_most_finite(tl.abs(global_encode) * RULE.limit)
        if ENCODING.scale == "e4m3":
            most = _rounded_down(most, ENCODING.scale_element)
        demand = tl.where((demand > most) & (amax <= FLOAT_MAX), most, demand)
    elif HAS_GLOBAL_SCALE:
        demand = tl.where(amax <= FLOAT_MAX, at_most_finite(demand), demand)
    return demand


@triton.jit
def _in_element_units(
    values: tl.tensor, towards: tl.tensor, ENCODING: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    """The values over their scales, within `element_ceiling` if the rule has one."""
    scaled = times_blocks(values, towards)
    if RULE.caps_elements:
        # Never zero, since a clamp to zero would lose the sign.
        ceiling = tl.maximum(
            _rounded_down(tl.abs(towards) * RULE.limit, ENCODING.element), 2.0**-126
        )
        ceiling = over_blocks(ceiling, values.shape[1])
        scaled = tl.clamp(scaled, -ceiling, ceiling, propagate_nan=tl.PropagateNan.ALL)
    return scaled


@triton.jit
def _scales_for(
    demand: tl.tensor,
    global_encode: tl.tensor,
    global_decode: tl.tensor,
    step: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The stored scale's bits, and the multipliers towards codes and back."""
    bits = bits_of(demand)
    if ENCODING.scale == "fp32":
        stretch = stretch_to(ENCODING.element.max, demand)
        if step is not None:
            moved = tl.maximum(bits_of(stretch) - step * FP32_STEP, 0x00800000)
            stretch = float_of(tl.minimum(moved, 0x7F7FFFFF))
        stored = tl.where(bits >= INFINITY_BITS, NAN_BITS, bits_of(divide(1.0, stretch)))
        towards, back = at_most_finite(stretch * global_encode), float_of(stored) * global_decode
    else:
        nan_code: tl.constexpr = 0x7F if ENCODING.scale == "e4m3" else 255
        if ENCODING.scale == "e4m3":
            codes = encode(demand, None, ENCODING.scale_element)
        elif RULE.base == "rceil":
            codes = tl.where(bits <= 1 << 22, 0, (bits + RULE.carry) >> 23)
        else:
            codes = tl.maximum(((bits + RULE.carry) >> 23) - ENCODING.element.max_exponent, 0)
        if step is not None:
            codes = tl.maximum(codes + step, 0)
        codes = tl.minimum(codes, nan_code - 1)
        stored = tl.where(bits >= INFINITY_BITS, nan_code, codes)
        back = decode_scale(stored, ENCODING) * global_decode
        towards = divide(1.0, back)
    return stored, towards, back


@triton.jit
def _error(
    values: tl.tensor,
    amax: tl.tensor,
    towards: tl.tensor,
    back: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    codes = encode(_in_element_units(values, towards, ENCODING, RULE), None, ENCODING.element)
    miss = times_blocks(
        times_blocks(decode(codes, ENCODING.element), back) - values, divide(1.0, amax)
    )
    squared = miss * miss
    units = (tl.where(squared < 1.0, squared, 1.0) * ERROR_UNITS).to(tl.int64)
    blocks = tl.reshape(units, (amax.shape[0], amax.shape[1], values.shape[1] // amax.shape[1]))
    return _over_block_rows(tl.sum(blocks, 2), ENCODING.block_rows, True)


@triton.jit
def _search(
    values: tl.tensor,
    amax: tl.tensor,
    demand: tl.tensor,
    global_encode: tl.tensor,
    global_decode: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale with the least squared error. Ties go to the earliest."""
    stored, towards, back = _scales_for(demand, global_encode, global_decode, None, ENCODING, RULE)
    if RULE.trials > 0:
        amax = float_of(_over_block_rows(bits_of(amax), ENCODING.block_rows, False))
        least = _error(values, amax, towards, back, ENCODING, RULE)
        for trial in range(RULE.trials):
            other_stored, other_towards, back = _scales_for(
                demand * 1.5 if RULE.four_over_six else demand,
                global_encode,
                global_decode,
                None if RULE.four_over_six else _search_step(trial, RULE),
                ENCODING,
                RULE,
            )
            error = _error(values, amax, other_towards, back, ENCODING, RULE)
            better = (error < least) & (bits_of(demand) < INFINITY_BITS)
            stored = tl.where(better, other_stored, stored)
            towards = tl.where(better, other_towards, towards)
            least = tl.minimum(error, least)
    return stored, towards


@triton.jit
def _search_step(trial: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    step = 0
    for i in tl.static_range(RULE.trials):
        step = tl.where(trial == i, SEARCH_STEPS[i], step)
    return step


@triton.jit
def store_scales(
    out: Parts,
    matrix: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    amax: tl.tensor,
    global_encode: tl.tensor,
    global_decode: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Stores a tile's scales, and returns its values under them, ready to encode and free of NaN.

    The tile is whole blocks, whose values are zero outside the matrix. `amax` is None, but for
    blocks that span an axis. The global multipliers have one a row.
    """
    block: tl.constexpr = ENCODING.block_columns
    if block > 0:
        block_amax = _amax_of_runs(values, block)
        columns = first // block + tl.arange(0, values.shape[1] // block)[None, :]
        owns_scale = stored_rows & (columns * block < length)
    else:
        block_amax, columns = amax, 0
        owns_scale = stored_rows & (first == 0)
    if ENCODING.block_rows == 0:
        owns_scale &= rows == 0
    elif ENCODING.block_rows > 1:
        owns_scale &= rows % ENCODING.block_rows == 0

    has_global_scale: tl.constexpr = out.global_scale is not None
    demand = _scale_demand(block_amax, global_encode, has_global_scale, ENCODING, RULE)
    demand_bits = _over_block_rows(magnitude_bits(demand), ENCODING.block_rows, False)
    stored, towards = _search(
        values, block_amax, float_of(demand_bits), global_encode, global_decode, ENCODING, RULE
    )

    pointers = scale_address(out.scale, matrix, rows, columns, ENCODING)
    tl.store(
        pointers, float_of(stored) if ENCODING.scale == "fp32" else stored.to(tl.uint8), owns_scale
    )
    # A block that is not finite keeps its NaN in the scale, and gets zeros for codes.
    not_finite = demand_bits >= INFINITY_BITS
    if block > 0 and not has_global_scale:
        # Only such blocks can hold NaN here, which saves a comparison for each value.
        scaled = _in_element_units(values, towards, ENCODING, RULE)
        scaled = tl.where(over_blocks(not_finite, values.shape[1]), 0.0, scaled)
    else:
        towards = float_of(tl.where(not_finite, NAN_BITS, bits_of(towards)))
        scaled = _in_element_units(values, towards, ENCODING, RULE)
        scaled = tl.where(scaled != scaled, 0.0, scaled)
    return scaled


@triton.jit
def store_quantized(
    out: Parts,
    matrix: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    amax: tl.tensor,
    global_encode: tl.tensor,
    global_decode: tl.tensor,
    uniform: tl.tensor,
    ENCODING: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """Stores the scales and the codes. See `store_scales` for the arguments."""
    scaled = store_scales(
        out,
        matrix,
        rows,
        stored_rows,
        first,
        length,
        values,
        amax,
        global_encode,
        global_decode,
        ENCODING,
        RULE,
    )
    codes = encode_numbers(scaled, uniform, ENCODING.element)
    store_codes(out.data, matrix, rows, stored_rows, first, length, codes, ENCODING.element)
