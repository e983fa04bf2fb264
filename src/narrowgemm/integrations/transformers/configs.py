"""From config.json to one of transformers' own classes. No code that a checkpoint names is run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from narrowgemm.checkpoint.documents import Section, read_json
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.methods import KEY
from narrowgemm.checkpoint.reader import Reader

GENERATION_CONFIG = "generation_config.json"
# transformers fetches and runs a kernel from any repository that one of the last two names.
_DROPPED = (KEY, "auto_map", "attn_implementation", "experts_implementation")


def model_class_and_config(reader: Reader) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    section = reader.config
    if section.get("model_type", str) not in transformers.CONFIG_MAPPING:
        known = f"one that transformers {transformers.__version__} has"
        raise section.fault("model_type", f"{known}, since a checkpoint's own code is never run")
    _check_depth(section, len(reader.entries))
    config_class = transformers.CONFIG_MAPPING[section.get("model_type", str)]
    with blaming(section.file):
        config = config_class.from_dict(_cleaned(section.entries))
    if not section.entries.get("architectures"):
        if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise section.fault("architectures", "the name of the model's class")
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class], config  # type: ignore[return-value]
    name = section.list_of("architectures", str)[0]
    with blaming(section.file):
        model_class = getattr(transformers, name, None)
    if getattr(model_class, "config_class", None) is not config_class:
        raise section.fault("architectures", f"a model that takes a {config_class.__name__}")
    return model_class, config  # type: ignore[return-value]


def generation_config(folder: Path) -> GenerationConfig | None:
    file = folder / GENERATION_CONFIG
    if not file.exists():
        return None
    entries = read_json(file).entries
    with blaming(file):
        return GenerationConfig.from_dict(entries)


@contextlib.contextmanager
def blaming(file: Path) -> Iterator[None]:
    """A model's constructor fails in any way at all on values that it did not expect."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot use {file}: {type(error).__name__}: {error}"
        ) from error


def _check_depth(section: Section, tensors: int) -> None:
    """Building a billion layers would not fail, but take all memory."""
    for key, value in section.entries.items():
        if isinstance(value, dict):
            _check_depth(section.section(key), tensors)
        elif key in ("num_hidden_layers", "num_layers", "n_layer") and (
            isinstance(value, int) and value > tensors
        ):
            raise section.fault(key, f"fewer layers than the checkpoint's {tensors} tensors")


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes Inf and NaN
        return float(value["__float__"])
    return {
        key: _cleaned(each)
        for key, each in value.items()
        if not any(word in key for word in _DROPPED)
    }
