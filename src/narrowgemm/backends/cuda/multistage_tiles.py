"""Chooses multistage.cu's tile: of a fixed menu, the one with the least estimated time."""

import functools
from dataclasses import replace
from typing import NamedTuple

from narrowgemm.backends.cuda.mma_cost import MmaWorkload, multistage_nanoseconds
from narrowgemm.hardware.cards import B200
from narrowgemm.hardware.target import Target, architecture_of
from narrowgemm.kernels.cuda.main_loops import MainLoop, fp8_main_loop, rounding_main_loop
from narrowgemm.kernels.cuda.multistage import MultistageTile
from narrowgemm.problem import Problem


class _Shape(NamedTuple):
    block_m: int
    block_n: int
    warps_n: int
    warps_k: int
    # Of each warp in a K block, if they fit. Two halve the barriers, but take more registers.
    most_steps: int = 1
    most_blocks_per_sm: int = 1


_MENU = (
    *(_Shape(m, 16, warps_n=1, warps_k=8, most_steps=2) for m in (16, 32)),
    _Shape(16, 32, warps_n=1, warps_k=8, most_steps=2),
    _Shape(32, 32, warps_n=2, warps_k=4, most_steps=2),
    _Shape(16, 48, warps_n=1, warps_k=4, most_steps=2),
    *(_Shape(m, 48, warps_n=1, warps_k=4) for m in (24, 32, 48)),
    *(_Shape(m, 48, warps_n=3, warps_k=4) for m in (32, 48)),
    *(_Shape(m, 64, warps_n=2, warps_k=4, most_steps=2) for m in (16, 24, 32, 48)),
    _Shape(64, 64, warps_n=2, warps_k=4),
    *(_Shape(m, 96, warps_n=2, warps_k=4, most_steps=2) for m in (16, 24, 32, 40)),
    *(_Shape(m, 96, warps_n=2, warps_k=4) for m in (48, 56)),
    *(_Shape(m, 64, warps_n=4, warps_k=2, most_steps=2) for m in (16, 32, 64)),
    *(_Shape(m, 128, warps_n=4, warps_k=2, most_steps=2) for m in (16, 32, 48, 64)),
    *(_Shape(m, 192, warps_n=4, warps_k=2, most_steps=2) for m in (32, 48, 56)),
    _Shape(64, 192, warps_n=4, warps_k=2),
    *(_Shape(m, 128, warps_n=4, warps_k=1, most_blocks_per_sm=3) for m in (16, 32)),
    *(_Shape(m, 128, warps_n=4, warps_k=1, most_blocks_per_sm=2) for m in (48, 64, 104)),
    *(_Shape(m, 256, warps_n=8, warps_k=1) for m in (16, 40, 48, 64, 80, 96, 104, 112)),
)
_MOST_STAGES, _MOST_WIDTHS = 4, 5
_MOST_PARTS = 8  # of a tile, where stream-K cuts all of them alike
_REGISTERS_PER_SM, _MOST_REGISTERS = 65536, 255
_REGISTERS_PER_WEIGHT_ROW = {4: 12, 6: 20, 8: 16}  # by its bits
# Tiles of the dequantized loop that `_registers` admits, but that spill on some card, as
# tools/find_spills.py shows. The keys are the weights' bits, and whether products are partial.
_SPILLING = {
    (8, False): {(48, 96, 256), (48, 128, 256), (64, 128, 256)},
    (8, True): {(48, 128, 128)},
}
_SPILLING_WITH_EPILOGUE_OR_GROUPS = {
    (4, True): {(48, 128, 128)},
    (8, False): {(48, 64, 512)},
    (8, True): {(48, 256, 128)},
}
_SPILLING_WITH_GROUPS = {
    (4, False): {(40, 96, 512), (48, 48, 256), (48, 192, 256), (56, 96, 256), (56, 192, 256)},
    (6, False): {(48, 64, 512), (48, 128, 256), (64, 128, 128)},
}


def usual_loop(problem: Problem, target: Target) -> MainLoop:
    """The main loop, unless precision="fp8" rounds the tokens."""
    on_fp8_cores = fp8_main_loop(problem) if architecture_of(target).has_fp8_mma_sync else None
    return on_fp8_cores or MainLoop.dequantized


def choose(problem: Problem, target: Target) -> MultistageTile:
    usual = _fastest(MmaWorkload.of(problem, target, usual_loop(problem, target)))
    main_loop = rounding_main_loop(problem) if architecture_of(target).has_fp8_mma_sync else None
    if main_loop is None or not menu(work := MmaWorkload.of(problem, target, main_loop)):
        return usual
    rounding = _fastest(work)
    return rounding if rounding_pays(problem, target, rounding, usual) else usual


def rounding_pays(
    problem: Problem, target: Target, rounding: MultistageTile, usual: MultistageTile
) -> bool:
    return nanoseconds(problem, target, rounding) < nanoseconds(problem, target, usual)


def nanoseconds(problem: Problem, target: Target, tile: MultistageTile) -> float:
    return multistage_nanoseconds(MmaWorkload.of(problem, target, tile.loop), tile)


def menu(work: MmaWorkload) -> tuple[MultistageTile, ...]:
    """Every tile that can serve, whatever the sizes."""
    return _menu(work._replace(matrices=1, rows=0, n=0, k=0))


def candidates(work: MmaWorkload) -> list[MultistageTile]:
    return [way for tile in menu(work) for way in _ways_to_share(work, tile)]


def _ways_to_share(work: MmaWorkload, tile: MultistageTile) -> list[MultistageTile]:
    """The tile as it is, and under stream-K with each count of blocks that is worth a thought."""
    if not tile.stream_k:
        return [tile]
    tiles, resident = work.dense_tiles(tile), work.card.sms * tile.blocks_per_sm
    counts = {0, resident, min(resident // tiles, _MOST_PARTS) * tiles} - {tiles}
    return [replace(tile, sharing_blocks=count) for count in sorted(counts)]


@functools.lru_cache(maxsize=16384)
def _fastest(work: MmaWorkload) -> MultistageTile:
    return min(candidates(work), key=functools.partial(multistage_nanoseconds, work))


@functools.cache
def _menu(work: MmaWorkload) -> tuple[MultistageTile, ...]:
    tiles = [_fitted(shape, work) for shape in _MENU if _can_serve(shape, work)]
    return tuple(tile for tile in tiles if tile is not None)


def _can_serve(shape: _Shape, work: MmaWorkload) -> bool:
    if work.batch_invariant:
        # The number of warps along K orders a result's sum. Two suit both few tokens and many, but
        # the widest tiles have no room for their stages.
        if shape.warps_k != (2 if work.min_block_n <= 128 else 1):
            return False
        # So does PERMUTES_TOKENS, in chunks.cuh, which sets the shortest tiles of FP4 apart.
        dequantizes = work.operands.main_loop is MainLoop.dequantized
        if dequantizes and work.operands.weight_bits == 4 and shape.block_m <= 16:
            return False
    return shape.block_n % work.min_block_n == 0


def _fitted(shape: _Shape, work: MmaWorkload) -> MultistageTile | None:
    """With as many blocks on an SM as can have two stages each, and then as many stages as fit."""
    operands, units = work.operands, shape.block_m // 8
    widths = max(count for count in range(1, _MOST_WIDTHS + 1) if units % count == 0)
    tile = MultistageTile(
        shape.block_m,
        shape.block_n,
        max(128, operands.step_k * shape.warps_k * shape.most_steps),
        warps_n=shape.warps_n,
        warps_k=shape.warps_k,
        widths=widths if work.has_groups else 1,
        loop=operands.main_loop,
        dependent_launch=work.dependent_launch,
        stream_k=shape.warps_k == 1 and not work.has_groups and not work.batch_invariant,
    )
    per_sm, registers = work.shared_bytes + work.reserved_shared_bytes, _registers(shape, work)
    blocks = min(
        shape.most_blocks_per_sm,
        per_sm // (tile.shared_bytes(operands) + work.reserved_shared_bytes),
        _REGISTERS_PER_SM // (32 * tile.warps * registers),
    )
    if not blocks or registers > _MOST_REGISTERS or _spills(tile, work):
        return _fitted(shape._replace(most_steps=1), work) if shape.most_steps > 1 else None
    room = per_sm // blocks - work.reserved_shared_bytes - operands.table_bytes
    stages = min(_MOST_STAGES, room // tile.stage(operands).stage_bytes)
    return replace(tile, stages=stages, blocks_per_sm=blocks)


def _spills(tile: MultistageTile, work: MmaWorkload) -> bool:
    if tile.loop is not MainLoop.dequantized:
        return False
    kind = work.operands.weight_bits, work.has_partial_products
    sides = tile.block_m, tile.block_n, tile.block_k
    # This tile spills only on a B200, and other cards need it for about 100 tokens.
    if work.card.name == B200.name and work.has_e8m0_scales and sides == (56, 96, 256):
        return True
    tables = [_SPILLING]
    if work.has_groups or not work.has_plain_epilogue:
        tables.append(_SPILLING_WITH_EPILOGUE_OR_GROUPS)
    if work.has_groups:
        tables.append(_SPILLING_WITH_GROUPS)
    return any(sides in table.get(kind, ()) for table in tables)


def _registers(shape: _Shape, work: MmaWorkload) -> int:
    """What a thread needs, to within a few. The figures come from compiling the menu."""
    weight_rows, token_rows = shape.block_n // shape.warps_n // 8, shape.block_m // 8
    accumulators = 2 * weight_rows * token_rows * (2 if work.has_partial_products else 1)
    is_fp4 = work.operands.weight_bits == 4
    operands = weight_rows * _REGISTERS_PER_WEIGHT_ROW[work.operands.weight_bits] + 2 * token_rows
    second_step = 32 * (shape.most_steps > 1 and (work.has_partial_products or not is_fp4))
    addresses = 64 if work.has_plain_epilogue and not work.has_groups else 80
    return accumulators + operands + second_step + addresses
