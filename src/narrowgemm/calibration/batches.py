"""Batches, as users give them and as the model is called with them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.calibration.holding import in_working_dtype
from narrowgemm.torch_internals import pytree

# The tokens in a batch of our own making. A GPU needs many to be busy.
_BATCH_TOKENS = {"cpu": 1024, "other": 4096}


def each_batch(batches: Iterable[Any]) -> Iterator[Any]:
    """A tensor or a mapping is one batch, although it can be iterated over."""
    return iter([batches] if isinstance(batches, Tensor | Mapping) else batches)


def arguments_for(
    model: Module, batch: Any, device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        args, kwargs = (), dict(batch)
    else:
        args, kwargs = tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}
    if not any(isinstance(each, Tensor) for each in pytree.tree_leaves((args, kwargs))):
        raise TypeError(
            f"a batch of calibration is a {type(batch).__name__} without a tensor; expected a "
            "tensor, or a tuple or mapping of the model's arguments, as a tokenizer gives with "
            "return_tensors='pt'"
        )

    def prepared(tensor: Tensor) -> Tensor:
        # The copy leaves the user's tensor alone, and is not one of inference mode.
        return in_working_dtype(tensor.detach().to(device, copy=True))

    args, kwargs = pytree.tree_map_only(Tensor, prepared, (args, kwargs))
    # A block that ran twice would add to a KV cache twice.
    parameters = inspect.signature(model.forward).parameters
    is_open = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if "use_cache" in parameters or (is_open and hasattr(model, "generate")):
        kwargs["use_cache"] = False
    return args, kwargs


def batches_of(sequences: Sequence[Sequence[int]], device: torch.device) -> list[dict[str, Tensor]]:
    """Sequences of like lengths go together. The shorter are padded with their own last token."""
    most = _BATCH_TOKENS.get(device.type, _BATCH_TOKENS["other"])
    rest, batches = sorted(sequences, key=len), []
    while rest:
        length = len(rest[-1])
        taken = [rest.pop() for _ in range(min(len(rest), max(1, most // length)))]
        ids = [[*each, *[each[-1]] * (length - len(each))] for each in taken]
        mask = [[int(i < len(each)) for i in range(length)] for each in taken]
        batches.append({"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)})
    return batches
