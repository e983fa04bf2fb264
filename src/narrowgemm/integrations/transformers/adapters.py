"""A PEFT adapter that lies beside a checkpoint's weights, which transformers would apply."""

import importlib.util
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from narrowgemm.checkpoint.documents import read_json
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from narrowgemm.checkpoint.shards import tensors_in
from narrowgemm.integrations.transformers.configs import blaming


def has_adapter(folder: Path) -> bool:
    """Raises if there is one that cannot be applied."""
    file = folder / ADAPTER_CONFIG
    if not file.exists():
        return False
    config = read_json(file)
    if config.has("megatron_config"):
        raise config.fault("megatron_config", "none, since it makes PEFT import a named module")
    advice = "To load the model without its adapter, move that file away"
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(f"{file} has no {ADAPTER_WEIGHTS} beside it. {advice}")
    if importlib.util.find_spec("peft") is None:
        raise CheckpointError(f"{file} needs `pip install peft`. {advice}")
    tensors_in(folder / ADAPTER_WEIGHTS)
    return True


def apply_adapter(model: PreTrainedModel, folder: Path) -> None:
    """Applies all of it, or raises."""
    file = folder / ADAPTER_WEIGHTS
    with blaming(file):
        outcome: Any = model.load_adapter(str(folder))
    raise_any(
        [
            f"nothing consumed the adapter's {brief(name)} in {file}"
            for name in sorted(outcome.unexpected_keys)
        ]
        + [f"{file} has no tensor for {brief(name)}" for name in sorted(outcome.missing_keys)]
    )
