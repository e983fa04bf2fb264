"""The parts of a model that can run packed, but are left in float unless they are asked for."""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch.nn import Module

from narrowgemm import conventions
from narrowgemm.nn.walking import modules_of

_PRETRAINED = ("transformers.modeling_utils", "PreTrainedModel")


class Part(Enum):
    """The reason that a module is left, and the word of `include` that asks for it, if any."""

    output_head = "it is the output head", "head"
    task_head = "it is a head of the model", "head"
    router = "it is a router", None
    token_table = "it is an embedding", "embeddings"
    other_table = "it is an embedding, and not of tokens", None
    tower = "it is part of a vision or audio tower", "towers"

    def __init__(self, reason: str, word: str | None) -> None:
        self.reason, self.word = reason, word


TABLES = {Part.token_table, Part.other_table}


def is_pretrained(module: object) -> bool:
    """Whether it is a model of transformers, which need not be installed."""
    return any((base.__module__, base.__name__) == _PRETRAINED for base in type(module).__mro__)


def optional_parts(model: Module) -> dict[str, Part]:
    """By the name of each such module. It covers all that is inside that module."""
    modules = modules_of(model)
    has_language_model = any(_is_language_model(name, each) for name, each in modules.items())
    return {
        name: part
        for name, module in modules.items()
        if name and (part := _part_of(name, modules, has_language_model))
    }


def parts_around(names: Iterable[str], parts: Mapping[str, Part]) -> list[Part]:
    """Those that a layer of these names is, or is inside, from the inside out."""
    found = [parts[each] for name in names for each in _outwards(name) if each in parts]
    if Part.output_head in found:  # which transformers may also build beside the base model
        found = [part for part in found if part != Part.task_head]
    return list(dict.fromkeys(found))


def parts_by_name(layers: Collection[str]) -> dict[str, list[Part]]:
    """As `parts_around`, for the layers of a checkpoint whose architecture is unknown."""
    words = {word for layer in layers for word in layer.split(".")}
    signs = (*conventions.LANGUAGE_MODELS, *conventions.OUTPUT_HEADS, conventions.TOKEN_TABLE)
    patterns = {
        Part.output_head: rf"(^|\.)({'|'.join(conventions.OUTPUT_HEADS)})$",
        Part.token_table: conventions.EMBEDDING_PATTERN,
        Part.router: rf"\b({'|'.join(conventions.ROUTERS)})(\.layer)?$",
        Part.task_head: rf"(^|\.)({'|'.join(conventions.TASK_HEADS)})(\.[^\d.]+)?$",
    }
    parts = {}
    for layer in layers:
        own = [part for part, pattern in patterns.items() if re.search(pattern, layer)][:1]
        parts[layer] = [_table(layer)] if own == [Part.token_table] else own
        if not words.isdisjoint(signs) and not set(layer.split(".")).isdisjoint(conventions.TOWERS):
            parts[layer].append(Part.tower)
    return parts


def _outwards(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _part_of(name: str, modules: Mapping[str, Module], has_language_model: bool) -> Part | None:
    above, _, leaf = name.rpartition(".")
    parent, module = modules[above], modules[name]
    if leaf in conventions.ROUTERS and hasattr(parent, conventions.EXPERTS):
        return Part.router
    if leaf in conventions.OUTPUT_HEADS:
        return Part.output_head
    if isinstance(module, torch.nn.Embedding):
        return _table(name)
    if has_language_model and _is_tower(parent, leaf, module):
        return Part.tower
    return Part.task_head if is_pretrained(parent) and _is_head(parent, leaf, module) else None


def _table(name: str) -> Part:
    is_other = re.search(conventions.OTHER_TABLE_PATTERN, name.rpartition(".")[2])
    return Part.other_table if is_other else Part.token_table


def _is_head(model: Any, name: str, child: Module) -> bool:
    """transformers builds a model for a task from a base model and, beside it, the heads."""
    has_base = model.base_model is not model and is_pretrained(model.base_model)
    is_beside_base = has_base and not any(map(is_pretrained, child.modules()))
    return is_beside_base or name in conventions.TASK_HEADS


def _is_language_model(name: str, module: Module) -> bool:
    """A model that writes text keeps a cache. CLIP's text encoder, for one, does not."""
    if name.rpartition(".")[2] in conventions.LANGUAGE_MODELS:
        return True
    return is_pretrained(module) and "use_cache" in inspect.signature(module.forward).parameters


def _is_tower(parent: Any, name: str, child: Any) -> bool:
    """An encoder-decoder, such as Whisper, is one model: its encoder is no tower."""
    if name in conventions.TOWERS:
        return True
    if not is_pretrained(parent) or _is_language_model(name, child):
        return False
    if name in conventions.TASK_HEADS or name.endswith("head"):
        return False
    # transformers puts the language model in one child, and its towers and projectors beside it.
    beside = {key: each for key, each in parent.named_children() if key != name}
    texts = (*conventions.LANGUAGE_MODELS, conventions.TEXT_MODEL)
    if any(_is_language_model(key, beside[key]) for key in texts if key in beside):
        return True
    is_whole = parent.config.is_encoder_decoder or child is parent.base_model
    return is_pretrained(child) and not is_whole and "text" not in child.input_modalities
