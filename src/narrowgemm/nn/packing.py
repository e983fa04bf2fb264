"""`quantize_model`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from narrowgemm.formats.format import Format, as_format
from narrowgemm.formats.rules import as_rule
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.fused import FusedExperts, Matrix
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.save_guard import guard_saving
from narrowgemm.nn.training import TrainingConv1D, TrainingExperts
from narrowgemm.nn.walking import Layer, Report, find_layers, replace
from narrowgemm.nn.weighted import Weighted


def quantize_model(
    model: Module,
    weights: Format | str = "nvfp4",
    activations: Format | str | None = None,
    *,
    skip: str | Iterable[str] = (),
    scale_rule: str | None = None,
) -> Report:
    """Packs a model's Linear layers and fused experts, in place. An error leaves it unchanged.

    Layers that train under a recipe are packed from their master weights.

    Args:
        weights: their format.
        activations: a format that each layer quantises its input to.
        skip: modules to leave, besides `lm_head`: "down_proj", "layers.0", "layers.*.mlp".
        scale_rule: as in `quantize`, for the weights.

    Returns:
        What was converted, and why each other module that holds a matrix was left.
    """
    format = as_format(weights, "weights")
    input_format = None if activations is None else as_format(activations, "activations")
    as_rule(scale_rule, format)
    layers, left = find_layers(model, skip, _trained_layer)
    layers = _without_tied(model, layers, left)
    first_users: dict[tuple[int, bool], Weighted] = {}

    def pack(name: str, matrix: Matrix) -> Weighted:
        weight, bias = matrix.k_last()
        kind = Linear if weight.ndim == 2 else GroupedLinear
        key = id(matrix.weight), matrix.transposed
        if key in first_users:
            return _sharing(first_users[key], bias)
        if not (weight.is_meta or weight.numel() == 0 or _is_finite(weight)):
            where = f"{name}.{matrix.name}".lstrip(".")
            raise ValueError(f"{where} holds NaN or Inf; expected finite values, or it in skip")
        first_users[key] = kind.from_weight(
            weight, bias, weights=format, scale_rule=scale_rule, activations=input_format
        )
        return first_users[key]

    def packed(layer: Layer) -> Module:
        if layer.experts is None:
            return pack(layer.names[0], layer.matrices[0])
        gate_up, down = [pack(layer.names[0], each) for each in layer.matrices]
        return Experts(gate_up, down, layer.experts.activation)  # type: ignore[arg-type]

    replace(model, [(layer.module, packed(layer)) for layer in layers])
    guard_saving(model)
    formats = f"{format} weights" + ("" if input_format is None else f", {input_format} inputs")
    converted = {
        name: f"{type(layer.module).__name__} with {formats}"
        for layer in layers
        for name in layer.names
    }
    return Report(converted, left)


def _trained_layer(names: tuple[str, ...], module: Any) -> Layer | str:
    """The master weights of a module that trains under a recipe."""
    kind = type(module)
    if kind is TrainingExperts:
        gate_up, down = [
            Matrix(name, getattr(module, name), getattr(module, f"{name}_bias"), module._transposed)
            for name in (module._first_name, "down_proj")
        ]
        return Layer(names, module, (gate_up, down), FusedExperts(gate_up, down, module.activation))
    if kind not in (Linear, GroupedLinear, TrainingConv1D):
        return f"{kind.__name__} may compute more than its recipe's product"
    matrix = Matrix("weight", module.weight, module.bias, kind is TrainingConv1D)
    return Layer(names, module, (matrix,), None)


def _without_tied(model: Module, layers: list[Layer], left: dict[str, str]) -> list[Layer]:
    """Packing one side of a tie would untie it, and take more memory. Adds those to `left`."""
    holders = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders[id(parameter)].append(name)
    packed = {name for layer in layers for name in layer.names}
    kept = []
    for layer in layers:
        names = [name for matrix in layer.matrices for name in holders[id(matrix.weight)]]
        outside = [name for name in names if name.rpartition(".")[0] not in packed]
        if outside:
            left |= dict.fromkeys(layer.names, f"its weight is tied to {outside[0]}")
        else:
            kept.append(layer)
    return kept


def _sharing(first: Weighted, bias: torch.Tensor | None) -> Weighted:
    """Another module on the same Parameters, which stay tied when the model moves."""
    module = first.from_weight(
        first.packed, bias, activations=first.activations, dtype=first._dtype
    )
    for key in (first._keys.data, first._keys.scale):
        module._parameters[key] = first._parameters[key]
    return module


def _is_finite(weight: torch.Tensor) -> bool:
    return bool(torch.linalg.vector_norm(weight.detach(), torch.inf).isfinite())
