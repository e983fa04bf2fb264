"""The scales that calibration may give a block, and the static scale of a layer's input."""

import torch
from torch import Tensor

from narrowgemm.enums import ScaleType
from narrowgemm.formats.codec import scale_values
from narrowgemm.formats.elements import E4M3
from narrowgemm.formats.format import Format, block_sides, element_of
from narrowgemm.formats.rules import (
    BaseRule,
    GlobalScale,
    Rule,
    divide,
    scale_demand,
    scales_for,
    stretch_to,
)

# For each type of scale: the rule that gives a first one, the candidates' distances from that in
# codes, and the highest code.
_SEARCHES = {
    ScaleType.e4m3.value: (BaseRule.amax, (0, -1, 1, -2, 2, 3, 4, 5, 6, 7), E4M3.max_code),
    ScaleType.e8m0.value: (BaseRule.even, (0, -1, 1), 254),
}
# The E4M3 scale of a matrix's largest block, which leaves room for the larger candidates.
_LARGEST_BLOCK_SCALE = 256.0
# Columns that are rounded between two updates of the rest, where a scale covers whole rows.
_WIDTH = 32


def is_searched(format: Format) -> bool:
    """Whether each block's scale can be chosen as that block is rounded."""
    return isinstance(format.block, int) and format.scale in _SEARCHES


def global_scale_for(format: Format, amax: Tensor) -> Tensor | None:
    if format.scale != ScaleType.e4m3:
        return None
    return stretch_to(element_of(format).max * _LARGEST_BLOCK_SCALE, amax.float()).reciprocal()


def takes_input_scale(format: Format | None) -> bool:
    """Whether inputs in this format have a scale for the whole tensor, which can be static."""
    if format is None:
        return False
    is_fp8 = format.scale == ScaleType.fp32 and element_of(format).bits == 8
    return format.scale == ScaleType.e4m3 or (is_fp8 and format.block == "tensor")


def input_scale_for(format: Format, amax: Tensor) -> Tensor:
    largest = element_of(format).max * (E4M3.max if format.scale == ScaleType.e4m3 else 1.0)
    return stretch_to(largest, amax.float()).reciprocal()


class SearchedScales:
    """`global_scales` has one for each matrix, if the format has them."""

    dtype = torch.uint8

    def __init__(self, format: Format, global_scales: Tensor | None, device: torch.device) -> None:
        self.format, self.width = format, block_sides(format)[1]
        base, steps, self._highest = _SEARCHES[format.scale]
        self._rule, self._steps = Rule(base), torch.tensor(steps, device=device)[:, None]
        one = torch.ones(1, dtype=torch.float32, device=device)
        scale = (one if global_scales is None else global_scales)[:, None, None]
        self._global = GlobalScale(scale, divide(1.0, scale))

    def candidates(self, amax: Tensor) -> tuple[Tensor, Tensor]:
        """Stored scales and their values, [..., matrices, candidates, rows]."""
        demand = scale_demand(amax, self._global.inverse, self.format, self._rule, None)
        first = scales_for(demand, self._global, self.format, self._rule).stored
        stored = (first + self._steps).clamp_(1, self._highest).to(torch.uint8)
        return stored, scale_values(stored, self.format.scale) * self._global.scale


class FixedScales:
    """Scales that are chosen beforehand. `grids` are their values, [matrices, rows, columns]."""

    dtype = torch.float32

    def __init__(self, format: Format, grids: Tensor, rows: int, length: int) -> None:
        height, width = block_sides(format)
        self.format, self.width = format, width or _WIDTH
        by_row = grids.repeat_interleave(height or rows, 1)[:, :rows]
        self.values = by_row.expand(-1, -1, -(-length // self.width))
