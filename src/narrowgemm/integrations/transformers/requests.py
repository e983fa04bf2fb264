"""The model that a caller asks for, which may have another head or config than the checkpoint's."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from narrowgemm.checkpoint.documents import read_json
from narrowgemm.checkpoint.folders import CONFIG
from narrowgemm.checkpoint.reader import Entry, Reader
from narrowgemm.conventions import OPTIONAL_PARTS
from narrowgemm.errors import wrong_type
from narrowgemm.integrations.transformers.configs import config_from, is_known, overridden
from narrowgemm.integrations.transformers.internals import tied_weights
from narrowgemm.integrations.transformers.leftovers import is_harmless
from narrowgemm.integrations.transformers.skeleton import Skeleton


@dataclass(frozen=True)
class Request:
    """The model to build.

    Attributes:
        reader: the checkpoint, without the entries that are left out.
        dropped: the entries that only the checkpoint's own model has a place for.
        new: the tensors that only this model has, such as its head, which are initialised.
        overrides: the config's settings that the caller gave by keyword.
    """

    skeleton: Skeleton
    reader: Reader
    dropped: list[Entry] = field(default_factory=list)
    new: frozenset[str] = frozenset()
    overrides: Mapping[str, Any] = field(default_factory=dict)


def requested(
    reader: Reader,
    model_class: type | None,
    config: Any,
    overrides: Mapping[str, Any],
    ignore_mismatched_sizes: bool,
    keywords: Collection[str],
) -> Request:
    """What the caller changed excuses a difference from the checkpoint. Nothing else does.

    The arguments are `from_pretrained`'s, and `keywords` has the names of all that it takes.
    """
    if model_class is None and config is None and not overrides:
        return Request(Skeleton.of(reader), reader)
    if model_class is not None and not (_is_model_class(model_class) or _is_auto(model_class)):
        raise wrong_type(
            "model_class", model_class, "a class such as AutoModelForSequenceClassification"
        )
    stored = Skeleton.of(reader) if model_class is None or is_known(reader.config) else None
    own_class: Any = model_class if stored is None else type(stored.model)
    config_class = getattr(own_class, "config_class", None)
    if config is None:
        config = config_from(reader.config, config_class) if stored is None else stored.config
    elif isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        config = config_from(read_json(path / CONFIG if path.is_dir() else path), config_class)
    elif not isinstance(config, PreTrainedConfig):
        raise wrong_type("config", config, "a transformers config, or its file or folder")
    changed = overridden(config, overrides, keywords)
    if model_class is None and stored is not None and type(changed) is type(stored.config):
        skeleton = Skeleton(own_class, changed)
    else:
        skeleton = Skeleton(*_class_and_config(model_class or own_class, changed))
    if stored is None:
        stored = skeleton
    kept, dropped, resized = {}, [], set()
    for name, entry in reader.entries.items():
        own, before = skeleton.own_name(name)[0], stored.own_name(name)[0]
        if _has_place(stored, name):
            is_dropped = not _has_place(skeleton, name)
        else:  # such as a draft layer, which is numbered on from the checkpoint's own layers
            was_harmless = is_harmless(stored.model, before, entry.shape)
            fits = _has_place(skeleton, name) or is_harmless(skeleton.model, own, entry.shape)
            is_dropped = was_harmless and not fits
        if is_dropped:
            dropped.append(entry)
        elif ignore_mismatched_sizes and _shape(skeleton, own) != _shape(stored, before):
            resized.add(own)
        else:
            kept[name] = entry
    narrowed = copy.copy(reader)
    narrowed.entries = kept
    supplied = {skeleton.own_name(name)[0] for name in kept}
    ties = tied_weights(skeleton.model)
    tied = ties.keys() | set(ties.values())
    resized |= {name for pair in ties.items() if resized.intersection(pair) for name in pair}
    new = {
        name
        for name in skeleton.state.keys() - supplied
        if _is_head(skeleton.model, name) and (stored is skeleton or not _has_place(stored, name))
    }
    return Request(skeleton, narrowed, dropped, frozenset(new - tied | resized), overrides)


def _is_model_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, PreTrainedModel)


def _is_auto(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "from_config") and not _is_model_class(kind)


def _class_and_config(
    model_class: Any, config: PreTrainedConfig
) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """A class for text alone takes the text part of a multimodal model's config."""
    if _is_auto(model_class):
        with torch.device("meta"):
            built = model_class.from_config(copy.deepcopy(config), trust_remote_code=False)
        model_class = type(built)
        wanted = type(built.config)
    else:
        wanted = model_class.config_class or type(config)
    for candidate in (config, config.get_text_config()):
        if isinstance(candidate, wanted):
            candidate.dtype = candidate.dtype or config.dtype
            return model_class, candidate
    raise ValueError(
        f"{model_class.__name__} takes a {wanted.__name__}, "
        f"and the config is a {type(config).__name__}"
    )


def _has_place(skeleton: Skeleton, name: str) -> bool:
    return skeleton.own_name(name)[0] in skeleton.state or skeleton.place(name) is not None


def _shape(skeleton: Skeleton, name: str) -> torch.Size | None:
    return skeleton.state[name].shape if name in skeleton.state else None


def _is_head(model: PreTrainedModel, name: str) -> bool:
    is_in_base = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
    return not is_in_base or any(part in OPTIONAL_PARTS for part in name.split("."))
