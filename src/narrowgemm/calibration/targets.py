"""What calibration is asked to round, and what it finds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from narrowgemm.formats.format import Format

# A matrix that saw fewer tokens is rounded to nearest.
FEWEST_TOKENS = 32


class Weight(NamedTuple):
    """A parameter that holds a matrix, or a stack of experts' matrices.

    Attributes:
        formats: each that it is to be rounded to, with the scale rule for rounding to nearest.
        shared_amax: that of all the matrices that share its global scale, if any others do.
    """

    name: str
    transposed: bool
    formats: Mapping[Format, str | None]
    shared_amax: float | None = None

    def k_last(self, parameters: Mapping[str, Tensor]) -> Tensor:
        return parameters[self.name].mT if self.transposed else parameters[self.name]


@dataclass(frozen=True, eq=False)
class TargetLayer:
    """A dense layer, with any that are tied to it; or experts, which have an `activation`."""

    name: str
    modules: tuple[Module, ...]
    weights: tuple[Weight, ...]
    activation: Callable[[Tensor], Tensor] | None = None


class Finding(NamedTuple):
    """Of one weight.

    Attributes:
        tokens: how many each of its matrices saw.
        input_amax: None if it had no input.
        kl: by the name of a format, what rounding to it is estimated to add to the model's loss.
    """

    tokens: list[int]
    input_amax: float | None
    kl: dict[str, float]
