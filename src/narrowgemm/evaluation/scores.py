"""Perplexity, and the KL divergence and top-1 agreement with a reference model."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.errors import WrongResultError

# Rows of logits that are compared at once. A vocabulary may have 262,144 columns.
_ROWS = 256


class Scores(NamedTuple):
    """Each is a mean over the predicted tokens. The last three need a reference."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # KL(reference || model), in nats
    top1_agreement: float | None = None


@torch.inference_mode()
def score(
    model: Any, windows: Iterable[Tensor], reference: Callable[[Tensor], Tensor] | None = None
) -> Scores:
    """`reference` gives another model's logits for a window, as `logits_of` does."""
    count, sums = 0, torch.zeros(1 if reference is None else 4, dtype=torch.float64)
    for window in windows:
        logits = logits_of(model, window)
        both = [logits] if reference is None else [logits, reference(window).to(logits.device)]
        if logits.shape != both[-1].shape:
            raise ValueError(
                f"the models have vocabularies of {logits.shape[1]} and {both[-1].shape[1]} "
                "tokens; expected the same"
            )
        targets = window[1:, None].to(logits.device)
        for rows in zip(*(each.split(_ROWS) for each in (targets, *both)), strict=True):
            sums += _sums(*rows).cpu()
        count += len(targets)
    loss, *rest = sums / count
    if not rest:
        return Scores(count, float(loss.exp()))
    reference_loss, kl, agreement = rest
    return Scores(
        count, float(loss.exp()), float(reference_loss.exp()), float(kl), float(agreement)
    )


@torch.inference_mode()
def logits_of(model: Any, window: Tensor) -> Tensor:
    """[tokens - 1, vocabulary]: the prediction of each token but the first."""
    name = model.name_or_path or type(model).__name__
    if (highest := int(window.max())) >= model.config.get_text_config().vocab_size:
        raise ValueError(f"the tokenizer gave the token {highest}, which {name} does not have")
    logits = model(input_ids=window[None].to(model.device), use_cache=False).logits[0, :-1]
    # Minus infinity is allowed: it is how a model rules a token out.
    if not logits.amax(-1).isfinite().all():
        raise WrongResultError(f"{name} gives NaN or Inf for the text")
    return logits


def _sums(targets: Tensor, logits: Tensor, reference_logits: Tensor | None = None) -> Tensor:
    own = logits.float().log_softmax(-1)
    terms = [-own.gather(1, targets)]
    if reference_logits is not None:
        reference = reference_logits.float().log_softmax(-1)
        probability = reference.exp()
        terms += [
            -reference.gather(1, targets),
            (probability * (reference - own)).where(probability > 0, 0).sum(-1),
            own.argmax(-1) == reference.argmax(-1),
        ]
    return torch.stack([term.double().sum() for term in terms])
