"""From config.json to one of transformers' own classes. No code that a checkpoint names is run."""

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from narrowgemm.checkpoint.documents import Section, read_json
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import GENERATION_CONFIG, WEIGHTS_KEY
from narrowgemm.checkpoint.methods import KEY, OLDER_KEY
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.conventions import MODEL_TYPE_ALIASES
from narrowgemm.errors import unknown_keyword
from narrowgemm.integrations.transformers.sizes import check_counts

# The first three describe the folder, and not the model. The others name code: transformers fetches
# and runs a kernel from any repository that an implementation names.
_DROPPED: tuple[str, ...] = (KEY, OLDER_KEY, WEIGHTS_KEY)
_DROPPED += ("auto_map", "attn_implementation", "experts_implementation")


def is_known(section: Section) -> bool:
    """Whether transformers has a class for the config's model, be the rest right or wrong."""
    section = _in_own_names(section)
    model_type, names = section.entries.get("model_type"), section.entries.get("architectures")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        return False
    if not names:
        return transformers.CONFIG_MAPPING[model_type] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with blaming(section.file):
        return hasattr(transformers, names[0])


def model_class_and_config(reader: Reader) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    section = _in_own_names(reader.config)
    if section.get("model_type", str) not in transformers.CONFIG_MAPPING:
        known = f"one that transformers {transformers.__version__} has"
        raise section.fault("model_type", f"{known}, since a checkpoint's own code is never run")
    if section.has("configuration_files"):
        raise section.fault("configuration_files", "none, since only config.json itself is read")
    config_class = transformers.CONFIG_MAPPING[section.get("model_type", str)]
    model_class = _model_class(section, config_class)
    with blaming(section.file):
        entries = _cleaned(section.entries)
        check_counts(reader, entries, config_class.from_dict, model_class)
        return model_class, config_class.from_dict(entries)


def config_from(section: Section, config_class: type[PreTrainedConfig] | None) -> PreTrainedConfig:
    """Without a class, it is the one that transformers has for the model's type."""
    section = _in_own_names(section)
    if config_class is None:
        config_class = transformers.CONFIG_MAPPING[
            section.choice("model_type", list(transformers.CONFIG_MAPPING.keys()))
        ]
    with blaming(section.file):
        return config_class.from_dict(_cleaned(section.entries))


def overridden(
    config: PreTrainedConfig, overrides: Mapping[str, Any], keywords: Collection[str] = ()
) -> PreTrainedConfig:
    """A copy with these values. A dict for a sub-config, such as `text_config`, updates that.

    `keywords` are the caller's other ones, which a misspelt key may have meant.
    """
    config = copy.deepcopy(config)
    vars(config).pop(KEY, None)  # it describes a folder, and not the model
    for key in overrides:
        if not hasattr(config, key) or callable(getattr(config, key)):
            taker = f"from_pretrained or {type(config).__name__}"
            raise unknown_keyword(key, taker, [*keywords, *config.to_dict(), "num_labels"])
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            changes = overrides.get(name)
            changes = changes if isinstance(changes, dict) else {}
            setattr(config, name, overridden(part, changes))
    # Setting `num_labels` renames the labels, so any names that are given must come after it.
    for key, value in sorted(overrides.items(), key=lambda item: item[0] != "num_labels"):
        if not (isinstance(value, dict) and isinstance(getattr(config, key), PreTrainedConfig)):
            setattr(config, key, value)
    return config


def generation_config(reader: Reader, overrides: Mapping[str, Any]) -> GenerationConfig:
    """An override of the config, such as `use_cache` or `pad_token_id`, holds in generation too."""
    config = _stored_generation_config(reader)
    config.update(**{key: value for key, value in overrides.items() if hasattr(config, key)})
    return config


def _stored_generation_config(reader: Reader) -> GenerationConfig:
    """As transformers does, takes the settings from config.json where they have no file."""
    file = reader.folder / GENERATION_CONFIG
    if file.exists():
        with blaming(file):
            return GenerationConfig.from_dict(read_json(file).entries)
    with blaming(reader.config.file):
        return GenerationConfig.from_model_config(_cleaned(reader.config.entries))


@contextlib.contextmanager
def blaming(
    file: Path, library: str = "transformers", missing: str = "it does not know"
) -> Iterator[None]:
    """Turns any error into one that names `file`, since the library raises all kinds.

    `missing` goes before the key of a `KeyError`.
    """
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = missing if isinstance(error, KeyError) else f"{type(error).__name__}:"
        raise CheckpointError(f"{library} cannot use {file}: {cause} {error}") from error


def _in_own_names(section: Section) -> Section:
    """A model that was published with code of its own may have other names in transformers."""
    entries = dict(section.entries)
    model_type, names = entries.get("model_type"), entries.get("architectures")
    if isinstance(model_type, str) and model_type not in transformers.CONFIG_MAPPING:
        entries["model_type"] = MODEL_TYPE_ALIASES.get(model_type, model_type)
    name = names[0] if isinstance(names, list) and names else None
    if isinstance(name, str) and name not in (known := dir(transformers)):
        alike = (each for each in known if _letters(each) == _letters(name))
        entries["architectures"] = [next(alike, name)]
    return dataclasses.replace(section, entries=entries)


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _model_class(section: Section, config_class: type[PreTrainedConfig]) -> type[PreTrainedModel]:
    if not section.entries.get("architectures"):
        if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise section.fault("architectures", "the name of the model's class")
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]  # type: ignore[return-value]
    name = section.list_of("architectures", str)[0]
    with blaming(section.file):
        model_class: Any = getattr(transformers, name, None)
        # Some model types, such as EXAONE 3, have a config of their own and borrow another's model.
        borrowed = getattr(transformers.MODEL_MAPPING.get(config_class, None), "config_class", None)
    if getattr(model_class, "config_class", None) not in {config_class, borrowed or config_class}:
        raise section.fault("architectures", f"a model that takes a {config_class.__name__}")
    return model_class


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes Inf and NaN
        return float(value["__float__"])
    cleaned = {
        key: _cleaned(each)
        for key, each in value.items()
        if not any(word in key for word in _DROPPED)
    }
    if isinstance(labels := cleaned.get("id2label"), dict):
        # A writer that sorts keys as text leaves 0, 1, 10, 11, 2, and callers list the values.
        cleaned["id2label"] = {number: labels[number] for number in sorted(labels, key=int)}
    return cleaned
