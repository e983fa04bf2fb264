"""Calibration text that a causal language model of transformers writes for itself."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

LENGTH = 256
# Sequences that are written side by side. Each step reads every weight once for all of them.
_SEQUENCES = 128
# Rows of logits that are sampled at once, so that the temporaries stay in a CPU's cache.
_ROWS = 16


def can_write_text(model: Any) -> bool:
    can_generate = hasattr(model, "generate") and getattr(model, "can_generate", bool)()
    takes_text = getattr(model, "main_input_name", None) == "input_ids"
    return bool(can_generate and takes_text and not model.config.is_encoder_decoder)


def shape_for(model: Any, tokens: int) -> tuple[int, int]:
    """The number of sequences, and their length."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length = min(LENGTH, tokens, context if isinstance(context, int) and context > 2 else LENGTH)
    return math.ceil(tokens / length), length


def steps_for(model: Any, tokens: int) -> int:
    count, length = shape_for(model, tokens)
    return math.ceil(count / _SEQUENCES) * (length - 1)


def generate(
    model: Any, tokens: int, seed: int, device: torch.device, on_step: Callable[[], None]
) -> Tensor:
    """[sequences, length], sampled at temperature 1, and on past any token that ends a text.

    No tokenizer is needed. A chat model writes chats as well as plain text.
    """
    generator = torch.Generator().manual_seed(seed)
    count, length = shape_for(model, tokens)
    openings = _openings(model, count, generator).to(device)
    with _without_settings(model), _GroupedDecoding():
        parts = [
            _continued(model, each, length, generator, on_step)
            for each in openings.split(_SEQUENCES)
        ]
    return torch.cat(parts).cpu()


@contextlib.contextmanager
def _without_settings(model: Any) -> Iterator[None]:
    """The model's own settings would stop sequences early, or narrow their choice of tokens.

    In a wrapper such as PEFT's, they belong to a model inside it.
    """
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if (own := vars(module).get("generation_config")) is not None:
                undo.callback(setattr, module, "generation_config", own)
                module.generation_config = type(own)()
        yield


def _openings(model: Any, count: int, generator: torch.Generator) -> Tensor:
    """Each sequence's first two tokens. The model chooses those that are negative.

    Some models need their start token and others never see it, so half the sequences have it.
    """
    config = model.config.get_text_config()
    # Squaring favours low ids, which tokenizers give to common tokens.
    random = (torch.rand(count, generator=generator, device="cpu") ** 2 * config.vocab_size).long()
    openings = torch.stack([random, torch.full_like(random, -1)], 1)
    start = getattr(config, "bos_token_id", None)
    if isinstance(start, int) and 0 <= start < config.vocab_size:
        openings[1::4, 1] = random[1::4]
        openings[1::2, 0] = start
    return openings


def _continued(
    model: Any,
    openings: Tensor,
    length: int,
    generator: torch.Generator,
    on_step: Callable[[], None],
) -> Tensor:
    first, second = openings.split(1, dim=1)

    def sample(ids: Tensor, logits: Tensor) -> Tensor:
        if not logits.amax(-1).isfinite().all():
            raise FloatingPointError("the model's output holds NaN or Inf")
        draws = torch.rand(len(logits), 1, generator=generator, device="cpu").to(logits.device)
        chosen = torch.cat(list(map(_drawn, logits.split(_ROWS), draws.split(_ROWS))))
        if ids.shape[1] == 1:
            chosen = torch.where(second < 0, chosen, second)
        on_step()
        return logits.scatter_(1, chosen, math.inf)  # which greedy decoding then takes

    written: Tensor = model.generate(
        input_ids=first,
        attention_mask=torch.ones_like(first),
        max_new_tokens=length - 1,
        do_sample=False,
        use_cache=True,
        logits_processor=[sample],
    )
    return written


def _drawn(logits: Tensor, draws: Tensor) -> Tensor:
    """By inverting the distribution, which takes one random number for a row, on any device."""
    sums = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(sums, draws * sums[:, -1:]).clamp(max=logits.shape[1] - 1)


class _GroupedDecoding(TorchFunctionMode):
    """Attends from one token by plain products. In bf16, a CPU's fused kernel is 8 times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            query, key, value = args
            is_plain = kwargs.get("attn_mask") is None and not kwargs.get("is_causal")
            if is_plain and query.is_cpu and query.ndim == 4 and query.shape[2] == 1:
                size = query.shape[-1]
                grouped = query.reshape(*key.shape[:2], -1, size)
                scores = (grouped @ key.mT).float() * (kwargs.get("scale") or size**-0.5)
                return (scores.softmax(-1).to(value.dtype) @ value).reshape(*query.shape[:3], -1)
        return func(*args, **kwargs)
