"""`checkpoint.save`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from narrowgemm.checkpoint.companions import Companions
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import Location
from narrowgemm.checkpoint.kv_cache import KVCache
from narrowgemm.checkpoint.loaders import as_loader
from narrowgemm.checkpoint.model_view import ModelView
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.writer import SHARD_BYTES, writing
from narrowgemm.errors import require_bool, wrong_type
from narrowgemm.operands.companions import COMPANIONS
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor


def save(
    tensors: Mapping[str, Operand] | Iterable[tuple[str, Operand]],
    folder: Location,
    *,
    config: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    share_scales: bool = True,
    loader: str | None = None,
    activations: bool = True,
) -> None:
    """Writes the compressed-tensors layout. Nothing appears in `folder` until all is written.

    Args:
        tensors: by unquantised name, as `load` returns or `stream` yields them. Each
            `ScaledTensor` must be a matrix whose name ends in ".weight". One that came from
            `load` or `stream` brings its input scale, and its layer's KV cache scales.
        config: the rest of config.json.
        overwrite: replaces a checkpoint that is already in the folder.
        shard_bytes: the most that a shard holds, unless one weight alone is larger.
        share_scales: as in `save_pretrained`.
        loader: as in `save_pretrained`.
        activations: as in `save_pretrained`.

    Raises:
        CheckpointError: for a weight that the layout cannot hold, or a folder that would not load.
        FileExistsError: if the folder holds a model, and `overwrite` is False.

    Example:
        >>> weight = ng.quantize(torch.randn(8, 32), "nvfp4")
        >>> ng.checkpoint.save({"layer.weight": weight}, "folder")
        >>> list(ng.checkpoint.load("folder"))
        ['layer.weight']
    """
    wanted = as_loader(loader)
    require_bool("activations", activations)
    caches: dict[str, KVCache] = {}
    with writing(folder, config or {}, overwrite, shard_bytes) as writer:
        for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if not isinstance(pair, tuple | list):
                raise wrong_type("an item of tensors", pair, "a name and a tensor")
            name, tensor = pair
            if not isinstance(tensor, Tensor | ScaledTensor):
                raise wrong_type(f"tensors[{name!r}]", tensor, "a tensor or a ScaledTensor")
            companions = COMPANIONS.get(tensor) if isinstance(tensor, ScaledTensor) else None
            input_format, input_scale, cache = companions or Companions()
            writer.add(name, tensor, *((input_format, input_scale) if activations else ()))
            if cache is not None:
                caches[name.removesuffix(".weight").rpartition(".")[0]] = cache
        writer.add_cache(_cache_of(caches))
        writer.close_shards()
        reader = Reader(writer.stage)
        reader.check_scales()
        writer.finish(_view_of(reader), wanted, () if share_scales else None)


def _cache_of(caches: Mapping[str, KVCache]) -> KVCache | None:
    """The scales of those modules whose weights are saved, each from that module's checkpoint."""
    scales = {
        name: scale
        for module, cache in caches.items()
        for name, scale in cache.scales.items()
        if name.startswith(f"{module}.")
    }
    first = next(iter(caches.values()), None)
    return KVCache(first.scheme, scales) if first and (scales or not first.scales) else None


def _view_of(reader: Reader) -> ModelView:
    """Only transformers can say what it would make of a model, so this reaches up a layer."""
    if reader.config.has("model_type"):
        with contextlib.suppress(ImportError, CheckpointError):
            from narrowgemm.integrations.transformers.skeleton_view import SkeletonView

            return SkeletonView.of(reader)
    return ModelView()
