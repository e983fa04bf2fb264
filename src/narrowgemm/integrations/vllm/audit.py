"""Finds the float parameters that vLLM never filled, and the tensors that it may have no place for.

vLLM checks neither in a quantised model. Packed layers keep a record of their own, in `parts`.
"""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

from narrowgemm import conventions
from narrowgemm.checkpoint.faults import raise_any
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.integrations.vllm.inventory import Inventory


def built_modules(model: Module) -> Iterator[tuple[str, Module]]:
    """Those that this process runs."""
    missing = (PPMissingLayer, StageMissingLayer)
    return (each for each in model.named_modules() if not isinstance(each[1], missing))


def mark_unfilled(model: Module, is_draft: bool) -> dict[str, Tensor]:
    """Puts a NaN at the start of each float matrix and bias, and returns those parameters.

    The names that a model reports as loaded would not do: a layer may be registered under two. A
    draft model takes its embedding and its head from its target, later.
    """
    kinds = (LinearBase, RoutedExperts, *[VocabParallelEmbedding] * (not is_draft))
    marks = {
        f"{prefix}.{name}": param
        for prefix, module in built_modules(model)
        if isinstance(module, kinds)
        for name, param in module.named_parameters(recurse=False)
        if name in ("weight", "bias", "w13_weight", "w2_weight")
        and param.dtype in WIDE_DTYPES
        and param.numel()
    }
    for param in marks.values():
        _first(param).fill_(torch.nan)
    return dict(marks)


def require_overwritten(marks: dict[str, Tensor]) -> None:
    raise_any(
        [
            f"vLLM's loader gave {name} no values"
            for name, param in marks.items()
            if _first(param).isnan()
        ]
    )


def doubted(model: Module, inventory: Inventory, cache_scales: Collection[str]) -> set[str]:
    """The float tensors of this process's blocks for which no parameter is in sight."""
    places = model.state_dict(keep_vars=True).keys()
    mappers = {
        id(mapper): mapper
        for _, module in built_modules(model)
        if (mapper := getattr(module, "hf_to_vllm_mapper", None))
    }
    names = [
        name
        for name, entry in inventory.entries.items()
        if type(entry) is Stored
        and name not in inventory.found
        and places.isdisjoint(inventory.spellings(name))
        and name.rpartition(".")[2] not in conventions.COMPUTED_TENSORS
        and len(entry.shape) < 4  # GPT-2's stored mask
    ]
    return {
        name
        for name in (*names, *cache_scales)
        if inventory.is_in_built_block(name)
        # A model's rules may drop a tensor on purpose.
        and all(mapper.apply_list([name]) for mapper in mappers.values())
    }


def _first(param: Tensor) -> Tensor:
    return param.data[(0,) * param.ndim]
