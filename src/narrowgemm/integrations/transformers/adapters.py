"""The adapters that `from_pretrained` applies. PEFT is imported only when there is one."""

import importlib.util
from pathlib import Path

from transformers import PreTrainedModel

from narrowgemm.checkpoint.adapters import Adapter
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import ADAPTER_CONFIG


def adapter_beside(folder: Path) -> Adapter | None:
    """That in a checkpoint's own folder, which transformers would apply too."""
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    try:
        require_peft(adapter := Adapter(folder))
    except CheckpointError as error:
        advice = f"To load the model without its adapter, move {ADAPTER_CONFIG} away"
        raise CheckpointError(f"{error}. {advice}") from None
    return adapter


def require_peft(adapter: Adapter) -> None:
    if importlib.util.find_spec("peft") is None:
        raise CheckpointError(f"{adapter.config.file} needs `pip install peft`")


def apply_adapter(model: PreTrainedModel, adapter: Adapter, is_read: bool = True) -> None:
    require_peft(adapter)
    from narrowgemm.integrations.peft.loading import load_adapter

    load_adapter(model, adapter, is_read)
