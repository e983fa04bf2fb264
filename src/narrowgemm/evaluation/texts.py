"""The text that a model is scored on, cut into windows of tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

WINDOW = 512
DEFAULT_TOKENS = 8 * WINDOW
# Tokenising takes about a hundred times the text's size in memory.
MAX_CHARACTERS = 20_000_000
# Enough for the tokens that are asked for, unless the text is mostly runs of one character.
_CHARACTERS_PER_TOKEN = 64


def default_text() -> str:
    """Python's language reference, which every installation of Python holds."""
    from pydoc_data import topics

    return "".join(topics.topics[key] for key in sorted(topics.topics))


def read_text(file: Path, tokens: int | None) -> str:
    """All of a UTF-8 file, or enough of its start for `tokens`."""
    wanted = MAX_CHARACTERS + 1 if tokens is None else _CHARACTERS_PER_TOKEN * tokens
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(wanted if tokens is None else min(wanted, MAX_CHARACTERS))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error.reason}; save it as UTF-8") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{file} has over {MAX_CHARACTERS:,} characters; pass --tokens")
    if not (text := text.strip()):
        raise ValueError(f"{file} holds no text")
    return text


def windows_of(text: str, tokenizer: Any, size: int, tokens: int | None) -> list[Tensor]:
    """The text's first `tokens`, or all of them, in windows of at most `size` that do not overlap.

    If the tokenizer starts a text with a special token, each window starts with it: models such as
    Gemma predict badly without one.
    """
    if tokens is not None:
        text = text[: _CHARACTERS_PER_TOKEN * tokens]
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:tokens]
    first = tokenizer("a")["input_ids"][0]
    start = [first] if first == tokenizer.bos_token_id else []
    step = size - len(start)
    windows = [start + ids[i : i + step] for i in range(0, len(ids), step)]
    # A window's first token is given, and not predicted.
    if not (scored := [torch.tensor(window) for window in windows if len(window) > 1]):
        raise ValueError(f"the text has {len(ids)} tokens, which leaves none to predict")
    return scored
