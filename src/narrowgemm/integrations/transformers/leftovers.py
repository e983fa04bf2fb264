"""Tells a tensor that a model merely does not use from one that means the config is wrong.

A checkpoint often holds whole parts that its architecture leaves out: a pooler, another task's
head, draft layers. The model is right without them. But a further layer, or a further bias or norm
among those that the model runs, means that the weights were trained in another model.
"""

import torch
from torch.nn import Module, ModuleList
from transformers import PreTrainedModel

from narrowgemm.conventions import COMPUTED_TENSORS, DRAFT_LAYER_COUNTS, OPTIONAL_PARTS
from narrowgemm.integrations.transformers.internals import is_expected_leftover


def is_harmless(model: PreTrainedModel, name: str, shape: tuple[int, ...]) -> bool:
    """Whether the model computes what it was trained to without the tensor, which it lacks."""
    last, prefix = name.rpartition(".")[2], model.base_model_prefix
    is_mask = last == "bias" and len(shape) == 4
    if is_expected_leftover(model, name) or last in COMPUTED_TENSORS or is_mask:
        return True
    # Checkpoints are saved with the base model's prefix or without it.
    spellings = [name, f"{prefix}.{name}" if model.base_model is not model else name]
    if model.base_model is model:
        spellings.append(name.removeprefix(f"{prefix}."))
    path, rest = min((_follow(model, each) for each in spellings), key=lambda found: len(found[1]))
    owner = path[-1]
    if len(rest) == 1:  # a tensor of one of the model's own modules
        return isinstance(getattr(owner, last, None), torch.Tensor)
    if isinstance(owner, ModuleList):
        return _is_draft_layer(model, owner, rest[0])
    if any(isinstance(each, ModuleList) for each in path) or not any(owner.children()):
        return False
    is_in_base = name.startswith(f"{prefix}.") or (owner is not model and model.base_model in path)
    return not is_in_base or rest[0] in OPTIONAL_PARTS


def _follow(model: Module, name: str) -> tuple[list[Module], list[str]]:
    """The modules along a dotted name, as far as they exist, and the rest of the name."""
    path, rest = [model], name.split(".")
    while len(rest) > 1 and isinstance(child := getattr(path[-1], rest[0], None), Module):
        path.append(child)
        del rest[0]
    return path, rest


def _is_draft_layer(model: PreTrainedModel, layers: ModuleList, number: str) -> bool:
    config = model.config.get_text_config()
    counts = [each for key in DRAFT_LAYER_COUNTS if type(each := getattr(config, key, None)) is int]
    return (
        len(layers) == getattr(config, "num_hidden_layers", None)
        and number.isdecimal()
        and int(number) < len(layers) + max(counts, default=0)
    )
