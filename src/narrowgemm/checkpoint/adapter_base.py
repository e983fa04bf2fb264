"""The record, in an adapter's file, of layers that were packed in memory when it was trained.

Such an adapter names the float checkpoint as its base, which is not the model that it was trained
on. The record is safetensors metadata, so it travels with the weights and other loaders ignore it.
"""

import json
import os
from collections import Counter
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn import Module

from narrowgemm.checkpoint.faults import CheckpointError, brief
from narrowgemm.checkpoint.folders import ADAPTER_WEIGHTS
from narrowgemm.nn.marks import OWN_INPUTS
from narrowgemm.nn.pretrained import packed_layers

_KEY = "narrowgemm_packed_layers"


def record_base(model: Module, folder: str | os.PathLike[str]) -> None:
    """Follows the saving of one of the model's adapters into `folder`."""
    file = Path(folder, ADAPTER_WEIGHTS)
    # `quantize_model` leaves this mark on each module that it packs.
    if not (file.is_file() and any(OWN_INPUTS in vars(each) for each in model.modules())):
        return
    with safe_open(file, "pt", backend="pread") as opened:
        tensors = {name: opened.get_tensor(name) for name in opened.offset_keys()}
        metadata = (opened.metadata() or {}) | {_KEY: json.dumps(_count_formats(model))}
    staged = file.with_name(f".{file.name}.{os.getpid()}")  # every rank may be saving
    try:
        save_file(tensors, staged, metadata)
        staged.replace(file)
    finally:
        staged.unlink(missing_ok=True)


def require_base(model: Module, file: Path) -> None:
    """Raises if `model` lacks packed layers that the adapter in `file` was trained on."""
    with safe_open(file, "pt", backend="pread") as opened:
        record = (opened.metadata() or {}).get(_KEY, "{}")
    try:
        missing = Counter(dict(json.loads(record))) - _count_formats(model)
    except (TypeError, ValueError, RecursionError):
        raise CheckpointError(
            f"{_KEY} in {file} is {brief(record)}; expected a count of layers for each format"
        ) from None
    if missing:
        raise CheckpointError(
            f"{file} was trained on a model that was packed in memory, and its base lacks those "
            f"packed layers: {brief(dict(missing))}. Pack the base as it was in training, with "
            "NarrowConfig or quantize_model, and call peft.PeftModel.from_pretrained. Or save that "
            "packed model, and make it the adapter's base_model_name_or_path"
        )


def _count_formats(model: Module) -> Counter[str]:
    """Not by name, since PEFT's wrappers and another task's head rename the layers."""
    return Counter(str(layer.format) for layer in packed_layers(model).values())
