"""Makes the methods of transformers' models right for a model that holds packed layers.

A module does not know its parents, so a layer that is packed by hand, or in a part of a model,
cannot tell the model around it. The methods are therefore wrapped on transformers' base class, once
the process has made a packed layer. For every other model they do what they did.
"""

import contextlib
import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from narrowgemm.formats.format import Format

_MARK = "knows_packed_layers"


@functools.cache
def wrap_methods() -> None:
    """Is called whenever a packed layer is made or unpickled. It never imports transformers."""
    if not _wrap_base_class():
        # transformers may be imported later, but no later than its models get their submodules.
        register_module_module_registration_hook(_on_new_submodule)


def serve_pipelines() -> None:
    """Follows the packing of a transformers model, so that `pipeline` finds its tokenizer."""
    with contextlib.suppress(ImportError):  # a release of transformers that is older than we allow
        _integration("pipelines")


def packed_layers(model: Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(vars(each).get("format"), Format)}


def _integration(name: str) -> ModuleType:
    """It lies above this layer and imports transformers, so it loads only when a model needs it."""
    return importlib.import_module(f"narrowgemm.integrations.transformers.{name}")


def _on_new_submodule(parent: Module, name: str, submodule: Module) -> None:
    if not torch.compiler.is_compiling():
        _wrap_base_class()


def _wrap_base_class() -> bool:
    """False while transformers is not imported."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None and not hasattr(base.save_pretrained, _MARK):
        base.save_pretrained = _wrapped(base.save_pretrained, _save_pretrained)
        base.num_parameters = _wrapped(base.num_parameters, _num_parameters)

        # The base class inherits this one, and a subclass may mix in another after it.
        def load_state_dict(model: Module, *arguments: Any, **options: Any) -> Any:
            return super(base, model).load_state_dict(*arguments, **options)

        functools.update_wrapper(load_state_dict, Module.load_state_dict)
        base.load_state_dict = _wrapped(load_state_dict, _load_state_dict)
    return base is not None


def _wrapped(method: Callable[..., Any], for_packed: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(model: Module, *arguments: Any, **options: Any) -> Any:
        if packed_layers(model):
            return for_packed(method, model, *arguments, **options)
        return method(model, *arguments, **options)

    setattr(call, _MARK, True)
    return call


def _save_pretrained(method: Callable[..., Any], model: Module, *rest: Any, **options: Any) -> Any:
    return _integration("own_saving").save(method, model, *rest, **options)


def _load_state_dict(
    method: Callable[..., Any], model: Module, state_dict: Any, *rest: Any, **options: Any
) -> Any:
    """`Trainer` resumes by giving this method the tensors of the files that the model saved."""
    tensors = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    own = dict(tensors)
    if isinstance(state_dict, Mapping) and not all(
        isinstance(value, Tensor) and key in own and value.shape == own[key].shape
        for key, value in state_dict.items()
    ):
        state_dict = _integration("resuming").as_state_dict(model, state_dict, own)
    return method(model, state_dict, *rest, **options)


def _num_parameters(
    method: Callable[..., int],
    model: Module,
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    """Counts a packed layer's weights, in place of the bytes of its codes and scales."""
    count = method(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    seen, repeated = set(), _head_tied_across_devices(model)
    for layer in packed_layers(model).values():
        codes, scales, _ = layer._holder.parts(layer)
        if id(codes) not in seen:  # tied layers count once, as the first of them
            seen.add(id(codes))
            count -= codes.numel() + scales.numel()
            is_excluded = exclude_embeddings and isinstance(layer, torch.nn.Embedding)
            if not is_excluded and layer is not repeated:
                count += math.prod(codes.shape[:-2]) * layer.out_features * layer.in_features
    return count


def _head_tied_across_devices(model: Any) -> Module | None:
    """Offloaded, or on another device, a tied head has tensors of its own for the same table."""
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    if not is_tied or (head := model.get_output_embeddings()) is None:
        return None
    pair = packed_layers(torch.nn.ModuleList([head, model.get_input_embeddings()])).values()
    if len(pair) != 2 or len({layer.format for layer in pair}) > 1:
        return None
    own, table = [layer._holder.parts(layer)[0] for layer in pair]
    is_apart = own is not table and (own.is_meta or own.device != table.device)
    return next(iter(pair)) if is_apart else None
