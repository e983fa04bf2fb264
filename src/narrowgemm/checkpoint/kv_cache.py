"""A quantised KV cache, moved from the layout that it was read in to compressed-tensors'."""

import re
from collections.abc import Collection, Iterable, Mapping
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
    is_kept = method == compressed.NAME and isinstance(declared.get(_KEY), dict)
    scheme = declared[_KEY] if is_kept else _scheme_for(declared)
    attentions = {each[1] for each in map(_ATTENTION_LAYER.fullmatch, tensor_names) if each}
    moved = {
        new: torch.atleast_1d(scale)
        for name, scale in scales.items()
        for new in _new_names(name, attentions)
    }
    if scheme.get("dynamic") or scheme.get("strategy", "tensor") != "tensor":
        return KVCache(scheme, moved)
    # A scale that is not stored is 1 to the servers, and uninitialised memory to transformers.
    # Where some layers have scales, those of another part, such as a vision tower, have no cache.
    cached = set(map(_without_numbers, moved))
    names = (f"{attention}.{part}_scale" for attention in attentions for part in "kv")
    ones = {name: torch.ones(1) for name in names if not moved or _without_numbers(name) in cached}
    return KVCache(scheme, ones | moved)


def _scheme_for(declared: Mapping[str, Any]) -> dict[str, Any]:
    given = declared.get(_KEY)
    is_fp4 = "FP4" in str(declared).upper() or (
        isinstance(given, dict) and given.get("num_bits") == 4
    )
    scheme = {"type": "float", "num_bits": 4 if is_fp4 else 8, "strategy": "tensor"}
    return scheme | {"symmetric": True, "dynamic": False}


def _new_names(name: str, attentions: Collection[str]) -> list[str]:
    """compressed-tensors keeps a scale for K and one for V, on the attention module.

    ModelOpt keeps each on its projection, vLLM on an inner `attn`, and AutoFP8 has one for both.
    Quark calls it the scale of the projection's output.
    """
    name = re.sub(r"(_proj\.|_)output_scale$", "_scale", name)
    module, _, last = name.rpartition(".")
    parent, _, child = module.rpartition(".")
    if last.endswith("_scale") and (
        child.endswith("_proj") or (child == "attn" and parent in attentions)
    ):
        module = parent
    lasts = ["k_scale", "v_scale"] if last == "kv_scale" else [last]
    return [f"{module}.{each}" for each in lasts]


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.|[kv]_scale$", ".", name)
