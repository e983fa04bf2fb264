"""A quantised KV cache, moved from the layout that it was read in to compressed-tensors'."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.checkpoint import compressed

_KEY = "kv_cache_scheme"
_ATTENTION_LAYER = re.compile(r"(.+)\.(k_proj|qkv_proj|kv_b_proj)\.weight")


class KVCache(NamedTuple):
    scheme: Mapping[str, Any]
    scales: Mapping[str, Tensor]


def converted_cache(
    method: str | None,
    declared: Mapping[str, Any],
    scales: Mapping[str, Tensor],
    tensor_names: Iterable[str],
) -> KVCache | None:
    """`declared` is the config's entries for the cache, and `method` their `quant_method`."""
    if not declared:
        return None
    if method == compressed.NAME:
        return KVCache(declared[_KEY], scales)
    given = declared.get(_KEY)
    is_fp4 = "FP4" in str(declared).upper() or (
        isinstance(given, dict) and given.get("num_bits") == 4
    )
    scheme = {"type": "float", "num_bits": 4 if is_fp4 else 8, "strategy": "tensor"}
    # ModelOpt keeps a scale on the projection, and stores none that is 1. compressed-tensors keeps
    # each on the attention module.
    attentions = filter(None, map(_ATTENTION_LAYER.fullmatch, tensor_names))
    ones = {f"{each[1]}.{part}_scale": torch.ones(1) for each in attentions for part in "kv"}
    moved = {
        re.sub(r"\.\w+_proj(\.[qkv]_scale)$", r"\1", name): torch.atleast_1d(scale)
        for name, scale in scales.items()
    }
    return KVCache(scheme | {"symmetric": True, "dynamic": False}, moved or ones)
