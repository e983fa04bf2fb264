"""`Holder`: what a layer asks of its weight, which is either packed or a recipe's master weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from narrowgemm.formats.format import Format
from narrowgemm.nn.settings import Settings
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor

# A `Weighted`, which imports this module.
Layer = Any
Conversion = Callable[[Tensor], Tensor]


class Holder(ABC):
    """Knows how a layer's weight is kept, and multiplies by it.

    The tensors themselves are the layer's own Parameters and buffers, where torch, FSDP and
    accelerate find and replace them. So a holder keeps none, and each method takes the layer.
    Pickled layers name the subclasses, and store their attributes.
    """

    # The weight, and its products.

    @abstractmethod
    def operand(self, layer: Layer) -> Operand:
        """The weight as a product takes it, to be used at once."""

    @abstractmethod
    def linear(self, layer: Layer, weight: Any, bias: Tensor | None, input: Tensor) -> Tensor:
        """The dense product. `weight` is `operand`'s result, or one rank's shard of that."""

    @abstractmethod
    def grouped(
        self,
        layer: Layer,
        weight: Any,
        bias: Tensor | None,
        input: Tensor,
        groups: Groups,
        gather: Tensor | None = None,
    ) -> Tensor:
        """The grouped product."""

    def forward_linear(self, layer: Layer, input: Tensor) -> Tensor:
        return self.linear(layer, self.operand(layer), bias_of(layer), input)

    @abstractmethod
    def formats(self, layer: Layer) -> list[Format]:
        """Every format in which the products see an operand."""

    # The layer's attributes.

    @abstractmethod
    def packed(self, layer: Layer) -> ScaledTensor: ...

    @abstractmethod
    def weight(self, layer: Layer) -> Tensor: ...

    @abstractmethod
    def set_weight(self, layer: Layer, value: Tensor) -> None: ...

    @abstractmethod
    def delete_weight(self, layer: Layer) -> None: ...

    def input_scale(self, layer: Layer) -> Tensor | None:
        return None

    @abstractmethod
    def settings_of(self, layer: Layer) -> Settings: ...

    @abstractmethod
    def set_settings(self, layer: Layer, settings: Settings) -> None:
        """Raises `ValueError` if the layer cannot honour them."""

    @abstractmethod
    def stack_shape(self, layer: Layer) -> tuple[int, ...]:
        """The weight's axes before N and K."""

    @abstractmethod
    def redraw(self, layer: Layer, draw: Conversion) -> None:
        """Gives the weight new values, and readies the bias to be overwritten."""

    # Moving, saving and loading the layer. By default, torch's own handling is right.

    def convert(self, layer: Layer, fn: Conversion, apply: Callable[[Conversion], Any]) -> None:
        """Moves or casts the layer. `apply` is torch's `Module._apply`."""
        apply(fn)

    def check(self, layer: Layer) -> None:  # noqa: B027
        """Raises if the layer's tensors are not fit to be handed out."""

    def before_loading(
        self, layer: Layer, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        """The state for torch to load. It raises `ValueError` before it changes anything."""
        return state

    def after_loading(self, layer: Layer) -> None:  # noqa: B027
        """The layer's tensors may be new objects."""

    def after_unpickling(self, layer: Layer) -> None:  # noqa: B027
        """Also runs on a copy of a layer."""


def bias_of(layer: Layer) -> Tensor | None:
    """`layer.bias`, without the cost of `Module.__getattr__` unless it is a computed one."""
    parameters = layer._parameters
    return parameters["bias"] if "bias" in parameters else layer.bias  # noqa: SIM401
