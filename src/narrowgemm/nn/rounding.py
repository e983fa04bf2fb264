"""How a float matrix becomes a packed one. `quantize_model` and the command take any `Rounding`."""

from typing import NamedTuple, Protocol

from torch import Tensor

from narrowgemm.nn.options import Packing
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.quantization import quantize


class Site(NamedTuple):
    """Which of a model's matrices is rounded.

    Attributes:
        module: the model's own name for the layer.
        matrix: 1 for experts' down projections, and otherwise 0.
        expert: None unless the values are one expert's, out of a stack.
    """

    module: str
    matrix: int = 0
    expert: int | None = None


class Rounded(NamedTuple):
    weight: ScaledTensor
    input_scale: Tensor | None = None


class Rounding(Protocol):
    def __call__(
        self, site: Site, values: Tensor, packing: Packing, global_scale: float | None
    ) -> Rounded:
        """`values` are finite, with K last. `global_scale` is one that siblings share."""


def to_nearest(site: Site, values: Tensor, packing: Packing, global_scale: float | None) -> Rounded:
    format, rule = packing.format, packing.scale_rule
    return Rounded(quantize(values, format, scale_rule=rule, global_scale=global_scale))
