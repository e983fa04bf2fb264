"""`MasterHolder`: an ordinary float Parameter, which trains under a recipe."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from narrowgemm.formats.format import Format
from narrowgemm.nn.holder import Conversion, Holder, Layer
from narrowgemm.nn.recipes.recipe import formats_of
from narrowgemm.nn.settings import Settings
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor

NOT_INVARIANT = (
    "a layer that trains under a recipe cannot be batch-invariant, since recipes take scales and "
    "sums over the whole batch; expected packed layers, as quantize_model makes of it"
)


class MasterHolder(Holder):
    """The layer's child `product` quantises the weight afresh for each product.

    `weight` behaves as any module's attribute does. Pruning and `weight_norm` rely on that: they
    take the Parameter away, and assign a computed tensor in its place before each call.
    """

    def operand(self, layer: Layer) -> Tensor:
        weight: Tensor = layer.weight  # a parametrisation overrides this property
        return weight

    def linear(self, layer: Layer, weight: Any, bias: Tensor | None, input: Tensor) -> Tensor:
        result: Tensor = layer.product(input, weight, bias)
        return result

    def grouped(
        self,
        layer: Layer,
        weight: Any,
        bias: Tensor | None,
        input: Tensor,
        groups: Groups,
        gather: Tensor | None = None,
    ) -> Tensor:
        result: Tensor = layer.product(input, weight, bias, groups, gather)
        return result

    def formats(self, layer: Layer) -> list[Format]:
        return list(formats_of(layer.recipe))

    def packed(self, layer: Layer) -> ScaledTensor:
        raise ValueError("this module trains under a recipe, so its weight is not packed")

    def weight(self, layer: Layer) -> Any:
        if "weight" in layer._parameters:
            return layer._parameters["weight"]
        if hasattr(layer, "_computed_weight"):
            return layer._computed_weight
        return Module.__getattr__(layer, "weight")

    def set_weight(self, layer: Layer, value: Tensor) -> None:
        # Not in `__dict__["weight"]`: torch 2.11 compiles a read of that as one of the property.
        layer._computed_weight = value

    def delete_weight(self, layer: Layer) -> None:
        del layer._computed_weight

    def settings_of(self, layer: Layer) -> Settings:
        return Settings(layer.recipe.precision)

    def set_settings(self, layer: Layer, settings: Settings) -> None:
        if settings.batch_invariant:
            raise ValueError(NOT_INVARIANT)
        if settings.precision != layer.recipe.precision:
            raise ValueError(
                f"precision is {settings.precision!r}, and the layer's recipe has "
                f"{layer.recipe.precision!r}; expected it as the Recipe's own precision"
            )

    def stack_shape(self, layer: Layer) -> tuple[int, ...]:
        return tuple(layer.weight.shape[:-2])

    def redraw(self, layer: Layer, draw: Conversion) -> None:
        draw(layer.weight)
        layer.product.reset_parameters()
