"""What a model's checkpoint holds and the model does not, found again when it is saved."""

import contextlib
from pathlib import Path

import huggingface_hub
from transformers import PreTrainedModel

from narrowgemm.checkpoint import hub
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import CONFIG
from narrowgemm.checkpoint.reader import Entry, Reader
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.checkpoint.side_files import copy_side_files
from narrowgemm.conventions import DRAFT_LAYER_COUNTS
from narrowgemm.integrations.transformers.carried import Carried, carried_by, keep
from narrowgemm.integrations.transformers.placement import place_entries
from narrowgemm.integrations.transformers.skeleton import Skeleton
from narrowgemm.passes.relative_error import RelativeError

# Norm-wise. Fine-tuning moves a model's vectors by far less, and another model's differ by more.
_MOST_DRIFT = 0.1


def carried_for(model: PreTrainedModel, skeleton: Skeleton) -> Carried | None:
    """transformers' own loader drops draft layers, so they are read from its folder again."""
    if (carried := carried_by(model) or _read_again(model, skeleton)) is not None:
        keep(model, carried)  # training, or this very save, may change that folder's model
        return carried
    config = model.config.get_text_config()
    counts = [key for key in DRAFT_LAYER_COUNTS if getattr(config, key, 0)]
    if counts and model.name_or_path and model.can_generate():
        raise CheckpointError(
            "the model's config declares draft layers, which transformers does not load, and "
            f"{model.name_or_path} does not hold this model in float to take them from. Set "
            "model.name_or_path to a folder that does, or load with narrowgemm.from_pretrained, "
            f"which keeps them. To save without them, set {counts[0]} to 0 in the config"
        )
    return None


def copy_side_weights(carried: Carried, stage: Path) -> None:
    """Copies a draft model's own file. The tokenizer and the like are not the model's to save."""

    def is_wanted(name: str) -> bool:
        is_weights = name.endswith(".safetensors") and "/" not in name
        return is_weights and not name.startswith("adapter_")

    if (carried.source / CONFIG).exists():
        copy_side_files(carried.source, stage, carried.hub_name, is_wanted, carried.hub_options)


def _read_again(model: PreTrainedModel, skeleton: Skeleton) -> Carried | None:
    with contextlib.suppress(CheckpointError):  # the folder has gone, or is not one that we read
        if (folder := _source_folder(model.name_or_path or "")) is None:
            return None
        reader = Reader(folder)
        if reader.config.entries.get("architectures") != [type(model).__name__] or reader.packed:
            return None
        placement = place_entries(reader, skeleton)
        if _is_still_its_source(model, skeleton, placement.floats):
            unused = {name: entry.read() for name, entry in placement.unused.items()}
            return Carried(folder.resolve(), None, unused, {}, {}, {}, None)
    return None


def _source_folder(name: str) -> Path | None:
    if name and Path(name, CONFIG).is_file():
        return Path(name)
    with contextlib.suppress(ValueError):  # it is no hub name either
        if hub.NAME.fullmatch(name):
            cached = huggingface_hub.try_to_load_from_cache(name, CONFIG)
            return Path(cached).parent if isinstance(cached, str) else None
    return None


def _is_still_its_source(
    model: PreTrainedModel, skeleton: Skeleton, floats: dict[str, Entry]
) -> bool:
    """Whether the folder still holds this model, or the one that it was fine-tuned from.

    It compares only the vectors, such as norms and biases, which are small and never packed.
    """
    state, drift = model.state_dict(), RelativeError()
    for name, entry in floats.items():
        held = state.get(skeleton.own_name(name)[0])
        if not isinstance(entry, Stored) or len(entry.shape) != 1:
            continue
        if held is None or held.shape != entry.shape:
            continue
        if held.is_meta:
            return False
        drift.add(held.cpu(), entry.read())
    return drift.missed <= _MOST_DRIFT**2 * drift.total
