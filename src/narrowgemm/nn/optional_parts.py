"""The parts of a model that can run packed, but are left in float unless they are asked for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.nn import Module

from narrowgemm import conventions
from narrowgemm.nn.walking import modules_of

_PRETRAINED = ("transformers.modeling_utils", "PreTrainedModel")


def is_pretrained(module: object) -> bool:
    """Whether it is a model of transformers, which need not be installed."""
    return any((base.__module__, base.__name__) == _PRETRAINED for base in type(module).__mro__)


def optional_parts(model: Module) -> dict[str, str]:
    """The name of each such module, with the reason that it and all inside it are left."""
    return dict(_heads_and_routers(model))


def reasons_for(names: Iterable[str], parts: Mapping[str, str]) -> list[str]:
    """Those of `parts` that are given for a layer of these names, or for a module around it."""
    reasons = []
    for name in names:
        while name:
            reasons.append(parts.get(name))
            name = name.rpartition(".")[0]
    return list(dict.fromkeys(filter(None, reasons)))


def _children(model: Module) -> Iterator[tuple[str, Module, str, Module]]:
    """Each module's full name, its parent, its name in that parent, and the module."""
    modules = modules_of(model)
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
