"""Delayed scaling. An amax history is [3, matrices, steps], with the newest step first.

The first axis is the input, the weight and the gradient.

Only a backward pass adds to it, so evaluation does not, nor does a forward pass that activation
checkpointing runs again. Zero stands for a step that has not happened.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm.errors import require_memory
from narrowgemm.passes.amax import amax_in_force
from narrowgemm.torch_internals import max_over_ranks

# A history to add to. For a sharded layer, it comes with the name of the layer's process group.
Record = Tensor | tuple[Tensor, str]


def is_history(key: str) -> bool:
    """Whether a key of a model's `state_dict` is one that a delayed recipe added."""
    return key.endswith("product.amax_history")


def in_force(measured: Sequence[Tensor], delayed: Tensor | None) -> Sequence[Tensor]:
    """The amaxes that set the scales: the history's, or the tensor's own until there is one."""
    if delayed is None:
        return measured
    return amax_in_force(torch.stack(list(measured)), delayed[: len(measured)]).unbind()


def add_step(record: Record, measured: Sequence[Tensor]) -> None:
    """An amax that is not finite leaves its own history as it was."""
    history, group = record if isinstance(record, tuple) else (record, None)
    require_memory("amax_history", history)
    newest = torch.stack([amax.detach() for amax in measured])[..., None]
    if history.shape[1] < newest.shape[1]:
        newest = newest.amax(1, keepdim=True)
    if group is not None:  # a checkpoint stores one rank's history, which must serve them all
        newest = max_over_ranks(newest.nan_to_num(nan=torch.inf, posinf=torch.inf), group)
    moved = torch.cat([newest, history[..., :-1]], -1)
    history.copy_(torch.where(newest < torch.inf, moved, history))
