"""Lets PEFT adapt packed modules.

PEFT adapts a fused weight by adding the update to the whole of it in each call, and has no hook for
a weight that is not a float Parameter. So a few of its functions are wrapped. Each wrapper acts on
packed modules alone, and leaves every other model to PEFT's own code.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from narrowgemm.checkpoint.adapter_base import record_base
from narrowgemm.conventions import DOWN
from narrowgemm.integrations.peft import internals
from narrowgemm.integrations.peft.internals import Function
from narrowgemm.nn.block_diagonal import BlockDiagonalLinear
from narrowgemm.nn.embedding import Embedding
from narrowgemm.nn.experts import Experts, Update
from narrowgemm.nn.linear import Linear
from narrowgemm.nn.originals import (
    biases_of,
    is_conv1d,
    is_transposed,
    packed_matrices,
    packed_modules,
)
from narrowgemm.nn.read_only import READ_ONLY, ReadOnlyWeight
from narrowgemm.nn.unpacking import unpack


@functools.cache
def extend_peft() -> None:
    """Applies all of the extensions, or none: with only some, half of an adapter could apply."""
    if all(map(internals.has, _EXTENSIONS)):
        for target, extension in _EXTENSIONS.items():
            internals.extend(target, extension)
    elif internals.has(internals.INJECT_ADAPTER):
        # Packing must go on working beside any release of PEFT, and so must LoRA on Linear layers.
        internals.extend(internals.INJECT_ADAPTER, _refusing_parameters)


def _refusing_parameters(
    own: Function, tuner: Any, model: Module, *rest: Any, **named: Any
) -> None:
    own(tuner, model, *rest, **named)
    configs = tuner.peft_config.values()
    if packed_modules(model) and any(getattr(each, "target_parameters", None) for each in configs):
        raise RuntimeError(
            "this release of PEFT cannot apply target_parameters to a packed model; install "
            "peft 0.22, or unpack the model with narrowgemm.dequantize_model"
        )


# Finding what to adapt.


@contextlib.contextmanager
def _with_float_names(model: Module) -> Iterator[None]:
    """Within the block, packed modules also list the Parameters of their float originals.

    They cannot always do so: accelerate and FSDP would try to move and shard them.
    """
    modules = packed_modules(model).values()
    added = [(each, name) for each in modules for name in packed_matrices(each)]
    for module, name in added:
        module._parameters[name] = _stand_in(module, name)  # type: ignore[assignment]
    try:
        yield
    finally:
        for module, name in added:
            del module._parameters[name]


def _stand_in(module: Module, name: str) -> Tensor:
    """A packed weight in the float module's layout, from which PEFT takes the adapter's shapes."""
    weight = packed_matrices(module)[name].weight
    if not is_transposed(module):
        return weight
    like = torch.empty(weight.shape, dtype=weight.dtype, device="meta").mT
    return ReadOnlyWeight(like, weight.device, lambda: weight.clone().mT)


def _converting_config(own: Function, config: Any, model: Module, *rest: Any, **named: Any) -> None:
    """PEFT turns `target_modules` such as "gate_proj" into the fused weights that it can find."""
    with _with_float_names(model):
        own(config, model, *rest, **named)


def _injecting_parameters(
    own: Function, tuner: Any, peft_config: Any, model: Module, *rest: Any, **named: Any
) -> Any:
    endings = tuple(f".{target}" for target in peft_config.target_parameters)
    for prefix, module in packed_modules(model).items():
        names = list(biases_of(module)) if isinstance(module, Experts) else []
        is_plain = isinstance(module, Linear) and not isinstance(module, BlockDiagonalLinear)
        names += [] if is_plain or isinstance(module, Experts) else packed_matrices(module)
        for name in (f"{internals.unwrapped(prefix)}.{each}" for each in names):
            if f".{name}".endswith(endings):
                raise ValueError(
                    f"target_parameters names {name}, of a packed {type(module).__name__}; they "
                    "reach only the weights of packed experts and plain Linear layers. Unpack "
                    "that module first, with narrowgemm.dequantize_model"
                )
    with _with_float_names(model):
        return own(tuner, peft_config, model, *rest, **named)


# Running an adapter.


def _getting_parameter(own: Function, wrapper: Any) -> Any:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    return _stand_in(module, name) if name in packed_matrices(module) else own(wrapper)


def _running(own: Function, wrapper: Any, x: Tensor, *rest: Any, **named: Any) -> Any:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    # A merged adapter is in the packed values: the model was packed after `merge_adapter`.
    if name not in packed_matrices(module) or wrapper.merged or wrapper.disable_adapters:
        return own(wrapper, x, *rest, **named)
    internals.check_arguments(wrapper, x, *rest, **named)
    named.pop("adapter_names", None)
    adapters = [each for each in wrapper.active_adapters if each in wrapper.lora_A]
    if not adapters:
        return wrapper.base_layer(x, *rest, **named)
    update = _update(wrapper, adapters, is_transposed(module))
    if isinstance(module, Experts):
        named["down_update" if name == DOWN else "gate_up_update"] = update
        return wrapper.base_layer(x, *rest, **named)
    y = wrapper.base_layer(x, *rest, **named)
    a, b = (factor[0].to(x) for factor in update)
    return y + F.linear(F.linear(x, a), b)


def _update(wrapper: Any, adapters: list[str], transposed: bool) -> Update:
    """The factors for the weight with K last. Several adapters join along their ranks."""
    factors = [internals.factors(wrapper, each) for each in adapters]
    a = torch.cat([each.a for each in factors], 1)
    b = torch.cat([each.b * each.scaling for each in factors], 2)
    return (a, b) if factors[0].transposed == transposed else (b.mT, a.mT)


# Merging.


def _checking_merge(own: Function, tuner: Any) -> None:
    """Before any layer is merged, so that the model keeps its whole adapter."""
    for wrapper in internals.wrappers(tuner.model):
        if packed_matrices(wrapper.get_base_layer()):
            raise RuntimeError(READ_ONLY)
    own(tuner)


def _merging_parameter(own: Function, wrapper: Any, *rest: Any, **named: Any) -> None:
    if packed_matrices(wrapper.get_base_layer()):
        raise RuntimeError(READ_ONLY)
    own(wrapper, *rest, **named)


# What trains beside the adapter.


def _freezing(own: Function, tuner: Any, model: Module) -> None:
    """`bias="all"` means names that end in ".bias", which the biases of float experts do not."""
    own(tuner, model)
    for module in packed_modules(model).values():
        if isinstance(module, Experts):
            module.requires_grad_(False)


def _choosing_biases(own: Function, kind: type, model: Module, *rest: Any, **named: Any) -> Any:
    experts = [name for name, each in packed_modules(model).items() if isinstance(each, Experts)]
    prefixes = tuple(f"{name}." for name in experts)
    biases = own(kind, model, *rest, **named)
    return {key: bias for key, bias in biases.items() if not key.startswith(prefixes)}


def _finding_ties(own: Function, model: Any) -> list[str]:
    """PEFT gives a tied head the embeddings' adapter, and looks for ties among float weights."""
    names: list[str] = own(model)
    model = model.model if hasattr(model, "tuner_layer_cls") else model
    modules = packed_modules(model)
    has_table = any(isinstance(each, Embedding) for each in modules.values())
    if not has_table or not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return names
    for table in packed_modules(model.get_input_embeddings()).values():
        codes = next(table.parameters())
        tied = [name for name, each in modules.items() if next(each.parameters()) is codes]
        names += [internals.unwrapped(name) for name in tied if modules[name] is not table]
    return sorted(set(names))


def _naming_embeddings(own: Function, model: Module, layer: Module | None, *rest: Any) -> Any:
    """PEFT saves embeddings with an adapter in case they were resized, which packed ones never are.

    A float model would have no place for their codes.
    """
    return None if layer is not None and packed_modules(layer) else own(model, layer, *rest)


def _copying_module(own: Function, wrapper: Any, *rest: Any, **named: Any) -> Any:
    """`modules_to_save` trains a copy of a module in full, so that copy is unpacked."""
    module = wrapper.original_module
    if not packed_modules(module):
        return own(wrapper, *rest, **named)
    unpacked = copy.deepcopy(module)
    unpack(unpacked, requires_grad=False)
    wrapper.original_module = unpacked
    try:
        return own(wrapper, *rest, **named)
    finally:
        wrapper.original_module = module.requires_grad_(False)


# Saving.


def _saving(own: Function, model: Any, *rest: Any, **named: Any) -> None:
    own(model, *rest, **named)
    given = inspect.signature(own).bind(model, *rest, **named).arguments
    if given.get("is_main_process", True):
        selected = given.get("selected_adapters")
        for name in model.peft_config if selected is None else selected:
            subfolder = "" if name == internals.ADAPTER else name
            record_base(model, Path(given["save_directory"], subfolder))


_EXTENSIONS: dict[internals.Target, Function] = {
    internals.CONVERT_CONFIG: _converting_config,
    internals.INJECT_PARAMETERS: _injecting_parameters,
    internals.GET_PARAMETER: _getting_parameter,
    internals.RUN_PARAMETER: _running,
    internals.CHECK_MERGE: _checking_merge,
    internals.MERGE_PARAMETER: _merging_parameter,
    internals.FREEZE: _freezing,
    internals.CHOOSE_BIASES: _choosing_biases,
    internals.NAME_EMBEDDINGS: _naming_embeddings,
    internals.FIND_TIES: _finding_ties,
    internals.FIND_TIES_FOR_TUNER: _finding_ties,
    internals.COPY_MODULE: _copying_module,
    internals.SAVE: _saving,
}


def follow_conversions(model: Module) -> None:
    """A packed Conv1D is a Linear, and PEFT notes which of the two it wraps only as it starts."""
    for wrapper in internals.wrappers(model):
        module = wrapper.get_base_layer()
        if not hasattr(wrapper, "parameter_name") and (is_conv1d(module) or type(module) is Linear):
            internals.set_transposed(wrapper, is_conv1d(module))
