"""Stops transformers' `save_pretrained` from writing a folder that loads with random weights.

A module does not know its parents, so a layer that is packed by hand, or in a part of a model,
cannot guard the model around it. The guard therefore goes on transformers' base class, once the
process has made a packed layer. It lets every other model through.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from narrowgemm.formats.format import Format

_MARK = "refuses_packed_layers"


@functools.cache
def guard_saving() -> None:
    """Is called whenever a packed layer is made or unpickled. It never imports transformers."""
    if not _guard_base_class():
        # transformers may be imported later, but no later than its models get their submodules.
        register_module_module_registration_hook(_on_new_submodule)


def GuardedSave(model: Any) -> Callable[..., Any]:
    """Version 1 pickles call this to restore a packed model's `save_pretrained`."""
    guard_saving()
    return functools.partial(type(model).save_pretrained, model)


def _on_new_submodule(parent: Module, name: str, submodule: Module) -> None:
    if not torch.compiler.is_compiling():
        _guard_base_class()


def _guard_base_class() -> bool:
    """False while transformers is not imported."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None and not hasattr(base.save_pretrained, _MARK):
        base.save_pretrained = _guarded(base.save_pretrained)
    return base is not None


def _guarded(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save_pretrained)
    def save(model: Any, *arguments: Any, **options: Any) -> Any:
        # With an adapter of its own, transformers writes only that.
        if (lost := _layers_that_would_be_lost(model)) and not _has_adapter(model):
            raise RuntimeError(
                f"this model has packed layers, such as {min(lost)}, which transformers would "
                "save under names that it then loads as random weights. "
                "Use narrowgemm.save_pretrained(model, folder)"
            )
        return save_pretrained(model, *arguments, **options)

    setattr(save, _MARK, True)
    return save


def _has_adapter(model: Any) -> bool:
    try:
        model.active_adapters()
    except ValueError:  # also where PEFT is not installed
        return False
    return True


def _layers_that_would_be_lost(model: Any) -> set[str]:
    """A class of the user's own may build packed layers itself, and then loads them again."""
    packed = _packed_layers(model)
    if not packed or type(model).__module__.startswith("transformers."):
        return packed
    with torch.device("meta"):
        return packed - _packed_layers(type(model)(copy.deepcopy(model.config)))


def _packed_layers(model: Module) -> set[str]:
    modules = model.named_modules()
    return {name for name, each in modules if isinstance(vars(each).get("format"), Format)}
