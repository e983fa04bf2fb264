"""The gradient that calibration sends back from a model's output.

It is random, and its covariance is the curvature of the loss that a change of the output causes:
the KL divergence for logits, and half the squared error for any other output.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from narrowgemm.torch_internals import pytree

# Rows of logits that are taken at once, so that the temporaries stay in a CPU's cache.
_ROWS = 16
# So many that neighbouring rows' windows seldom lie close together.
_WINDOWS = 1 << 16


def backpropagate(output: Any, mask: Any, generator: torch.Generator) -> int:
    """Returns how many rows of output there are, without those that an attention `mask` hides."""
    logits = output.get("logits") if isinstance(output, Mapping) else None
    has_classes = isinstance(logits, Tensor) and logits.ndim > 1 and logits.shape[-1] > 1
    leaves = [logits] if has_classes else pytree.tree_leaves(output)
    tensors = [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]
    # A loss beside other outputs says nothing that they do not.
    tensors = [each for each in tensors if each.ndim] or [each[None] for each in tensors]
    gradients, counts = [], []
    for tensor in tensors:
        rows = tensor.detach().flatten(0, -2) if tensor.ndim > 1 else tensor.detach()[:, None]
        # Minus infinity is how a model rules a class out.
        if not (rows.amax(-1) if has_classes else rows).isfinite().all():
            raise FloatingPointError("the model's output holds NaN or Inf")
        gradient = (
            _of_logits(rows, generator) if has_classes else _signs(rows.shape, generator, rows)
        )
        is_masked = isinstance(mask, Tensor) and mask.shape == tensor.shape[:-1]
        if is_masked:
            gradient[mask.flatten().to(rows.device) == 0] = 0
        gradients.append(gradient.view(tensor.shape))
        counts.append(int(mask.count_nonzero()) if is_masked else len(rows))
    if tensors:
        torch.autograd.backward(tensors, gradients, retain_graph=True)
    return max(counts, default=0)


def _signs(shape: tuple[int, ...], generator: torch.Generator, like: Tensor) -> Tensor:
    bits = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(like)


def _of_logits(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Its covariance is diag(p) - p p^T, as with a sampled label, but its size varies far less."""
    count, classes = logits.shape
    # Drawing a sign for each logit would be slow, so each row takes a window of one long draw.
    windows = _signs((classes + _WINDOWS + count,), generator, logits).unfold(0, classes, 1)
    starts = torch.randperm(len(windows), generator=generator, device="cpu")[:count]
    gradient = logits.new_empty(logits.shape)
    parts = [each.split(_ROWS) for each in (logits, starts.to(logits.device), gradient)]
    for rows, first, out in zip(*parts, strict=True):
        probabilities = rows.float().softmax(-1)
        noise = probabilities.sqrt().mul_(windows[first])
        out.copy_(noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1))
    return gradient
