"""Opens a checkpoint: finds its tensors, groups the parts of packed weights, and checks them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowgemm.checkpoint.companions import Companions
from narrowgemm.checkpoint.documents import Section, read_json
from narrowgemm.checkpoint.faults import UNKNOWN_LAYOUT, raise_any
from narrowgemm.checkpoint.folders import CONFIG, Location, hub_name, locate
from narrowgemm.checkpoint.gathering import gather_weights
from narrowgemm.checkpoint.hub import DEFAULTS, HubOptions
from narrowgemm.checkpoint.kv_cache import KVCache, converted_cache
from narrowgemm.checkpoint.methods import read_method
from narrowgemm.checkpoint.packed import PackedWeight, Prescaled
from narrowgemm.checkpoint.shards import Stored, find_tensors
from narrowgemm.checkpoint.versions import Version
from narrowgemm.operands.companions import COMPANIONS
from narrowgemm.operands.scaled_tensor import ScaledTensor

Entry = Stored | PackedWeight

# What exporters call the parts of quantised layers. None makes sense as a tensor by itself.
_PART = re.compile(
    r"((^|\.|proj_)(weight|input|output)_(scale(_\w+)?|global_scale|zero_point|packed|shape|g_idx)"
    r"|_scale_inv|pre_quant_scale|\.activation_scale|\.qweight|\.qzeros|proj_(blocks|scales)"
    r"|\.qscale_(weight|act)|\._?(gate_up|down)_proj_\w*scale)$"
)
_CACHE_SCALE = re.compile(
    r"\.(q|k|v|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$|\.([qkv]_proj\.|prob_)output_scale$"
)


class Reader:
    """An open checkpoint.

    Attributes:
        entries: every tensor and packed weight, under the name that a float checkpoint gives it.
        packed: the entries that are packed.
        cache_scales: the scales of a quantised KV cache, which are not among the entries.
        hub_name: the repository that `folder` is a snapshot of, if it was fetched.
    """

    def __init__(
        self, path: Location, revision: str | None = None, options: HubOptions = DEFAULTS
    ) -> None:
        self.folder: Path = locate(path, revision, options)
        self.hub_name, self.hub_options = hub_name(path), options
        config_version = Version.of(self.folder / CONFIG)
        self.config: Section = read_json(self.folder / CONFIG)
        self.method = read_method(self.config)
        tensors = find_tensors(self.config, options.variant)
        self._versions = {config_version, *(tensor.version for tensor in tensors.values())}
        self.check_unchanged()
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())
        self.packed = gather_weights(self.method, tensors) if self.method else {}
        declared = self.method is not None and self.method.cache_scheme
        names = [name for name in tensors if declared and _CACHE_SCALE.search(name)]
        self.cache_scales = [tensors.pop(name) for name in names]
        self._check_leftovers(tensors)
        entries: dict[str, Entry] = {**tensors, **self.packed}
        self.entries = {name: entries[name] for name in sorted(entries, key=layer_order)}

    def check_scales(self) -> None:
        """Reads the scales of every packed weight, one weight at a time."""
        raise_any(
            [
                fault
                for entry in self.entries.values()
                if isinstance(entry, PackedWeight | Prescaled)
                for fault in entry.scale_faults()
            ]
        )

    def read_cache(self) -> KVCache | None:
        """The quantised KV cache that the config declares, as we would write it."""
        if self.method is None:
            return None
        scales = {each.name: each.read() for each in self.cache_scales}
        return converted_cache(self.method.name, self.method.cache_scheme, scales, self.entries)

    def check_unchanged(self) -> None:
        """For a caller that has also read other files of the folder, such as its tokenizer."""
        for version in self._versions:
            version.check()

    def _check_leftovers(self, tensors: dict[str, Stored]) -> None:
        prescaled = {name for name, each in tensors.items() if isinstance(each, Prescaled)}
        layers = {name.removesuffix(".weight") for name in (*self.packed, *prescaled)}

        def is_stray(tensor: Stored) -> bool:
            layer, _, last = tensor.name.rpartition(".")
            codes = tensor.dtype.itemsize == 1 and (
                tensor.dtype.is_floating_point or last == "weight"
            )
            return bool(
                codes
                or tensor.name in self.packed
                or (layer in layers and last != "bias" and tensor.name not in prescaled)
                or _PART.search(tensor.name)
                or (self.method and _CACHE_SCALE.search(tensor.name))
            )

        why = (
            f"it has no place in the {self.method.name} layout that {CONFIG} declares. "
            f"{UNKNOWN_LAYOUT}"
            if self.method
            else f"it belongs to a quantised layer, and {CONFIG} has no quantization_config"
        )
        raise_any(
            [f"nothing consumed {each}: {why}" for each in tensors.values() if is_stray(each)]
        )


def load(
    path: Location,
    *,
    device: torch.device | str = "cpu",
    revision: str | None = None,
    **options: Any,
) -> dict[str, Tensor | ScaledTensor]:
    """Reads a checkpoint's tensors, under the names that a float checkpoint would give them.

    The codes and scales of a quantised weight become one `ScaledTensor`, with K last.

    Args:
        path: a folder, or a name on the Hugging Face hub.
        device: where the tensors go.
        revision: of a hub name: a branch, tag or commit.
        options: the hub's usual arguments: `token`, `cache_dir`, `subfolder`, `variant`,
            `local_files_only`, `force_download` and `proxies`.

    Raises:
        CheckpointError: naming the file and the tensor at fault.

    Example:
        >>> _ = ng.checkpoint.save({"up.weight": ng.quantize(torch.ones(4, 32), "mxfp4")}, "tiny")
        >>> weight = ng.checkpoint.load("tiny")["up.weight"]
        >>> ng.gemm(torch.ones(1, 32), weight)
        tensor([[32., 32., 32., 32.]])
    """
    return dict(stream(path, device=device, revision=revision, **options))


def stream(
    path: Location,
    *,
    device: torch.device | str = "cpu",
    revision: str | None = None,
    **options: Any,
) -> Iterator[tuple[str, Tensor | ScaledTensor]]:
    """Yields the items of `load`, reading each only when it is asked for.

    Names, shapes and scales are all checked before the first item. A file that is replaced later
    raises `CheckpointError`, so the items always come from one model.

    Example:
        >>> _ = ng.checkpoint.save({"a": torch.ones(2), "b": torch.ones(3)}, "pair")
        >>> [(name, len(tensor)) for name, tensor in ng.checkpoint.stream("pair")]
        [('a', 2), ('b', 3)]
    """
    place, reader = torch.device(device), Reader(path, revision, HubOptions.from_keywords(options))
    reader.check_scales()
    cache = reader.read_cache()

    def read(entry: Entry) -> Tensor | ScaledTensor:
        if isinstance(entry, Stored):
            return entry.read().to(place)
        weight = entry.read().to(place)
        COMPANIONS[weight] = Companions(*entry.read_inputs(), cache)
        return weight

    return ((name, read(entry)) for name, entry in reader.entries.items())


def layer_order(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(10), name)
