"""`convert_for_training`."""

import math
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Module

from narrowgemm.nn.fused import FusedExperts, Matrix, activate
from narrowgemm.nn.inputs import check_routed, shaped_like
from narrowgemm.nn.linear import Linear
from narrowgemm.nn.offloading import offloads
from narrowgemm.nn.recipes import Recipe, RecipeProduct, as_recipe
from narrowgemm.nn.walking import Layer, Report, find_layers, replace, require_layers
from narrowgemm.operands.groups import Groups
from narrowgemm.ops.routing import combine, route


def convert_for_training(
    model: Module, recipe: Recipe | str, *, skip: str | Iterable[str] = ()
) -> Report:
    """Makes a model's Linear layers and fused experts train under a recipe, in place.

    Every Parameter stays the same object under the same name, so optimisers and checkpoints that
    exist go on working. An error leaves the model unchanged.

    Args:
        recipe: a `Recipe`, or fp8_tensor, fp8_delayed, fp8_row, fp8_block, mxfp8 or nvfp4.
        skip: modules to leave, besides `lm_head` and routers: "layers.0", "layers.*.mlp".

    Returns:
        What was converted, and why each other module that holds a matrix was left.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        >>> ng.convert_for_training(model, "mxfp8", skip="1").converted
        {'0': 'Linear under mxfp8'}
        >>> model(torch.randn(32, 64)).sum().backward()
    """
    recipe = as_recipe(recipe)
    layers, left = find_layers(model, skip)
    for layer in layers:
        if layer.experts and not layer.experts.is_moe:
            left |= dict.fromkeys(layer.names, "a recipe trains only experts that moe computes")
    layers = [layer for layer in layers if layer.names[0] not in left]
    require_layers(layers, left, "convert")
    offloaded = offloads(model)
    for layer in layers:
        if layer.module in offloaded:
            raise ValueError(
                f"{layer.names[0] or 'the model'} is offloaded by accelerate, so its weights "
                "cannot train; convert the model before offloading it, or name that layer in skip"
            )
    converted = {
        name: f"{type(layer.module).__name__} under {recipe}"
        for layer in layers
        for name in layer.names
    }
    replace(model, [(layer.module, _trainable(layer, recipe)) for layer in layers])
    return Report(converted, left)


def _trainable(layer: Layer, recipe: Recipe) -> Module:
    if layer.experts is not None:
        return TrainingExperts(layer.experts, recipe)
    (matrix,) = layer.matrices
    if matrix.transposed:
        return TrainingConv1D(matrix, recipe)
    return Linear.from_weight(matrix.weight, matrix.bias, recipe=recipe)


class TrainingConv1D(Module):
    """GPT-2's Linear, whose weight is [K, N]."""

    def __init__(self, matrix: Matrix, recipe: Recipe) -> None:
        super().__init__()
        self.weight, self.bias = matrix.weight, matrix.bias
        self.product = RecipeProduct(recipe, matrix.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.product(x, self.weight.T, self.bias)
        return y


class TrainingExperts(Module):
    """Fused experts, with their weights under the names and in the layout that they came in."""

    def __init__(self, experts: FusedExperts, recipe: Recipe) -> None:
        super().__init__()
        self.activation, self.num_experts = experts.activation, len(experts.down.weight)
        self._first_name, self._transposed = experts.gate_up.name, experts.down.transposed
        for matrix in (experts.gate_up, experts.down):
            setattr(self, matrix.name, matrix.weight)
            setattr(self, f"{matrix.name}_bias", matrix.bias)
        self.gate_up_product, self.down_product = [
            RecipeProduct(recipe, matrix.weight.device, self.num_experts)
            for matrix in (experts.gate_up, experts.down)
        ]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[..., H], and the routing as [..., k]. Ids of no expert are dropped."""
        check_routed(hidden_states, top_k_index, top_k_weights)
        choices = (math.prod(hidden_states.shape[:-1]), top_k_index.shape[-1])
        tokens = hidden_states.reshape(choices[0], hidden_states.shape[-1])
        routing = route(top_k_index.reshape(choices), self.num_experts)
        groups = Groups.from_sizes(routing.sizes)
        inner = self.gate_up_product(
            tokens, *self._matrix(self._first_name), groups, routing.tokens
        )
        rows = self.down_product(
            activate(inner, self.activation), *self._matrix("down_proj"), groups
        )
        y = combine(rows, routing.places, top_k_weights.reshape(choices))
        return shaped_like(hidden_states, y).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, activation={self.activation!r}"

    def _matrix(self, name: str) -> tuple[Tensor, Tensor | None]:
        weight: Tensor = getattr(self, name)
        return weight.mT if self._transposed else weight, getattr(self, f"{name}_bias")
