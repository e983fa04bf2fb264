"""Which of a model's layers are packed. `quantize_model` and the command both ask here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.nn import Module

from narrowgemm import conventions
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.nn.fused import FusedExperts, Matrix
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.training import TrainingConv1D, TrainingExperts
from narrowgemm.nn.walking import Layer, find_layers

_PRETRAINED = ("transformers.modeling_utils", "PreTrainedModel")


class Selection(NamedTuple):
    layers: list[Layer]
    left: dict[str, str]  # why each other module that holds a matrix is not packed
    optional: list[Layer]  # those of `left` that would run packed, such as heads and routers


def select_layers(
    model: Module, skip: str | Iterable[str] = (), format: Format | None = None
) -> Selection:
    """Divides a model's layers into those to pack and those to leave.

    Given `format`, it also leaves a transformers model's layers that could not be saved in it.
    """
    found, left = find_layers(model, skip, _trained_layer)
    kept_wide = dict(_heads_and_routers(model))
    layers, optional = [], []
    for layer in found:
        if is_rewritten(model, layer.names[0]):
            left |= dict.fromkeys(layer.names, "the model rewrites its weight in place")
        elif reason := _reason_for(layer, kept_wide):
            left |= dict.fromkeys(layer.names, reason)
            optional.append(layer)
        else:
            layers.append(layer)
    partial = {each: why for each in layers if format and (why := _partial_block(each, format))}
    # A model of which nothing could be saved can still run packed.
    if len(partial) < len(layers) and any(map(is_pretrained, model.modules())):
        layers = [layer for layer in layers if layer not in partial]
        optional += partial
        left |= {name: reason for layer, reason in partial.items() for name in layer.names}
    return Selection(_without_tied(model, layers, left), left, optional)


def is_pretrained(module: object) -> bool:
    """Whether it is a model of transformers, which need not be installed."""
    return any((base.__module__, base.__name__) == _PRETRAINED for base in type(module).__mro__)


def is_rewritten(model: Module, name: str) -> bool:
    parent, _, leaf = name.rpartition(".")
    return conventions.REWRITTEN_CHILDREN.get(type(model.get_submodule(parent)).__name__) == leaf


def partial_block_refusal(format: Format, in_features: int) -> str | None:
    block = block_sides(format)[1]
    if format.scale == "fp32" or not block or in_features % block == 0:
        return None
    return f"K is {in_features}, and compressed-tensors needs a multiple of {block} for {format}"


def _partial_block(layer: Layer, format: Format) -> str | None:
    refusals = (
        partial_block_refusal(format, each.k_last()[0].shape[-1]) for each in layer.matrices
    )
    return next(filter(None, refusals), None)


def _reason_for(layer: Layer, reasons: dict[str, str]) -> str | None:
    """The reason that is given for the layer, or for a module around it."""
    for name in layer.names:
        while name and name not in reasons:
            name = name.rpartition(".")[0]
        if name:
            return reasons[name]
    return None


def _children(model: Module) -> Iterator[tuple[str, Module, str, Module]]:
    """Each module's full name, its parent, its name in that parent, and the module."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if name:
            parent, _, leaf = name.rpartition(".")
            yield name, modules[parent], leaf, module


def _heads_and_routers(model: Module) -> Iterator[tuple[str, str]]:
    for name, parent, leaf, module in _children(model):
        if leaf in conventions.ROUTERS and hasattr(parent, conventions.EXPERTS):
            yield name, "it is a router"
        elif leaf in conventions.OUTPUT_HEADS:
            yield name, "it is the output head"
        elif is_pretrained(parent) and _is_head(parent, leaf, module):
            yield name, "it is a head of the model"


def _is_head(model: Any, name: str, child: Module) -> bool:
    """transformers builds a model for a task from a base model and, beside it, the heads."""
    has_base = model.base_model is not model and is_pretrained(model.base_model)
    is_beside_base = has_base and not any(map(is_pretrained, child.modules()))
    return is_beside_base or name in conventions.TASK_HEADS


def _trained_layer(names: tuple[str, ...], module: Any) -> Layer | str:
    """The master weights of a module that trains under a recipe."""
    kind = type(module)
    if kind is TrainingExperts:
        gate_up, down = [
            Matrix(name, getattr(module, name), getattr(module, f"{name}_bias"), module._transposed)
            for name in (module._first_name, conventions.DOWN)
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
