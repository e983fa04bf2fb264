"""Spends a budget of bits for each weight on the layers whose errors cost most."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from narrowgemm.enums import ScaleType
from narrowgemm.formats.format import NAMED_FORMATS, Format, element_of, scale_grid
from narrowgemm.nn.options import Packing
from narrowgemm.nn.walking import Layer

Packings = Mapping[Layer, tuple[Packing, ...]]

# Servers run it beside any 4-bit format, and it fits a matrix of any shape.
WIDER_FORMAT = NAMED_FORMATS["fp8_row"]


def mean_bits(packings: Packings) -> float:
    """For each packed weight, with its share of the block scales."""
    return _bits(packings, packings) / _count(packings)


class Budget:
    """It raises at once if `bits` cannot be met. `name` is what messages call that argument.

    Args:
        groups: layers that must keep one format. A group keeps its own if the mix names any of it.
    """

    def __init__(
        self, bits: float, name: str, format: Format, packings: Packings, groups: list[list[Layer]]
    ) -> None:
        if element_of(format).bits == 8:
            raise ValueError(f"{name} moves layers to FP8, and {format} has 8 bits already")
        if bits < (least := mean_bits(packings)):
            shown = math.ceil(least * 100) / 100
            raise ValueError(f"{name} is {bits}; expected at least the {shown} that {format} takes")
        self._spare = bits * _count(packings) - _bits(packings, packings)
        self._offers = [
            (group, _bits(group, packings, WIDER_FORMAT) - _bits(group, packings))
            for group in groups
            if not any(each.is_named for layer in group for each in packings[layer])
        ]
        self._offers = [(group, cost) for group, cost in self._offers if cost <= self._spare]
        self.candidates = {layer for group, _ in self._offers for layer in group}

    def spend(self, gain_of: Callable[[Layer], float]) -> list[Layer]:
        """The layers to widen. Groups that gain most for each bit go first."""
        offers = [(sum(map(gain_of, group)), cost, group) for group, cost in self._offers]
        chosen, spare = [], self._spare
        for gain, cost, group in sorted(offers, key=lambda offer: -offer[0] / max(offer[1], 1)):
            if gain > 0 and cost <= spare:
                chosen += group
                spare -= cost
        return chosen


def _count(packings: Packings) -> int:
    return max(1, sum(matrix.weight.numel() for layer in packings for matrix in layer.matrices))


def _bits(layers: Iterable[Layer], packings: Packings, instead: Format | None = None) -> int:
    return sum(
        _bits_of(instead or packing.format, matrix.k_last()[0].shape)
        for layer in layers
        for matrix, packing in zip(layer.matrices, packings[layer], strict=True)
    )


def _bits_of(format: Format, shape: Sequence[int]) -> int:
    scales = math.prod((*shape[:-2], *scale_grid(format, *shape[-2:])))
    scale_bits = 32 if format.scale == ScaleType.fp32 else 8
    return math.prod(shape) * element_of(format).bits + scales * scale_bits
