"""What the commands that run a language model on text need to know of it."""

from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoTokenizer

from narrowgemm.checkpoint.faults import CheckpointError


def load_tokenizer(folder: Path) -> Any:
    """No code that the checkpoint names is run."""
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises all kinds
        raise CheckpointError(f"{folder} has no tokenizer that can be used: {error}") from None
    # Without its files, transformers builds some tokenizers with only their special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CheckpointError(f"{folder} has no tokenizer files, such as tokenizer.json")
    return tokenizer


def require_causal(model: Any) -> None:
    """Raises unless the model predicts each token from those before it alone."""
    config = model.config
    # BERT and its kin have a class for generation, which sees ahead unless the config forbids it.
    sees_ahead = config.model_type == "xlnet" or (
        type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    )
    if not model.can_generate() or config.is_encoder_decoder or sees_ahead:
        name = model.name_or_path or "the model"
        raise CheckpointError(
            f"{name} is a {type(model).__name__}; expected a causal language model"
        )


def context_length(model: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 1 else None
