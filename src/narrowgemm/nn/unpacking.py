"""Turns packed modules back into the float ones that they stand for."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from narrowgemm.nn.embedding import Embedding
from narrowgemm.nn.linear import Linear
from narrowgemm.nn.marks import OWN_INPUTS, OWN_SCALE
from narrowgemm.nn.offloading import follow_class, offloads
from narrowgemm.nn.originals import (
    ORIGINAL,
    Original,
    biases_of,
    original_of,
    packed_matrices,
    packed_modules,
)
from narrowgemm.nn.peft_support import follow_conversions
from narrowgemm.nn.weighted import Weighted, packed_holder
from narrowgemm.operands.stored_bits import PLAIN_TYPES

# What a packed module has beyond a plain Module. The float module's own then come back.
_PACKED_ATTRIBUTES = (
    *("_holder", "format", "activations", "recipe", "in_features", "out_features"),
    *("activation", "num_experts", "float_class", "_row_format", ORIGINAL, OWN_SCALE, OWN_INPUTS),
)


def unpack(
    model: Module, requires_grad: bool, fallbacks: Mapping[Module, Original] | None = None
) -> None:
    """Checks every module before it changes one. Each stays the same object, with its hooks.

    Args:
        fallbacks: the originals of modules that do not know their own.
    """
    modules, offloaded = packed_modules(model), offloads(model)
    originals, keys = {}, {}
    for name, module in modules.items():
        label = name or "the model"
        known = original_of(module) or (fallbacks or {}).get(module)
        original = originals[module] = known or _plain_layer(label, module)
        for layer in packed_matrices(module).values():
            _check_at_hand(label, layer, layer in offloaded)
            # Before any codes are freed, since their address could then be used again.
            keys[layer] = _identity(layer), original.transposed
    weights: dict[Hashable, Parameter] = {}
    for module, original in originals.items():
        tensors = biases_of(module)
        for name, layer in packed_matrices(module).items():
            if (key := keys.pop(layer)) not in weights:
                weights[key] = Parameter(_values(layer, original.transposed), requires_grad)
            tensors[name] = weights[key]
        _restore(module, original, tensors)
    follow_conversions(model)


def _plain_layer(name: str, module: Module) -> Original:
    if isinstance(module, Embedding):
        settings = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
        attributes = {each: getattr(module, each) for each in settings}
        return Original(torch.nn.Embedding, ("weight",), False, {}, attributes)
    if not isinstance(module, Linear):
        raise ValueError(
            f"{name} was built as a packed {type(module).__name__}, and has no float class to go "
            "back to. Its layers' `packed.dequantize()` gives their values"
        )
    sizes = {"in_features": module.in_features, "out_features": module.out_features}
    return Original(torch.nn.Linear, ("weight", "bias"), False, {}, sizes)


def _check_at_hand(name: str, layer: Weighted, is_offloaded: bool) -> None:
    if is_offloaded:
        raise ValueError(f"{name} is offloaded; to unpack the model, load it without offloading")
    if any(type(each) not in PLAIN_TYPES for each in _parts(layer)):
        raise ValueError(f"{name} is sharded; unpack the model before sharding it")
    if "bias" not in layer._parameters:
        raise ValueError(f"the bias of {name} is pruned or parametrised; make that permanent first")
    packed_holder(layer).check(layer)


def _parts(layer: Weighted) -> list[Tensor]:
    return [each for each in packed_holder(layer).parts(layer) if each is not None]


def _identity(layer: Weighted) -> Hashable:
    """Equal for layers that are tied. Tensors on the meta device have no address."""
    places = [
        id(each) if each.is_meta else (each.device, each.data_ptr()) for each in _parts(layer)
    ]
    return layer.weight.shape, layer.weight.dtype, *places


def _values(layer: Weighted, transposed: bool) -> Tensor:
    """One matrix at a time, since dequantising goes through fp32."""
    packed, dtype = layer.packed, packed_holder(layer).dtype
    *stack, rows, columns = packed.shape
    shape = (*stack, columns, rows) if transposed else (*stack, rows, columns)
    values = torch.empty(shape, dtype=dtype, device=packed.device)
    k_last = values.mT if transposed else values
    for index in range(stack[0]) if stack else [slice(None)]:
        k_last[index] = packed[index].dequantize(dtype)
    return values


def _restore(module: Module, original: Original, tensors: Mapping[str, Tensor]) -> None:
    state = vars(module)
    parameters, buffers = module._beside_table() if isinstance(module, Embedding) else ({}, {})
    for name in _PACKED_ATTRIBUTES:
        state.pop(name, None)
    state.update(original.attributes | state)
    state["_parameters"] = dict.fromkeys(original.parameters) | parameters | dict(tensors)
    state["_buffers"], state["_modules"] = buffers, dict(original.children)
    module.__class__ = original.kind
    module.train(module.training)
    follow_class(module)
