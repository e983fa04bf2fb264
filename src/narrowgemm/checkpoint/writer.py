"""Writes the compressed-tensors layout, tensor by tensor."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.contents import Contents, Loader, PackedLayer
from narrowgemm.checkpoint.faults import CheckpointError, brief
from narrowgemm.checkpoint.folders import ADAPTER_CONFIG, CONFIG, WEIGHTS_KEY, Location
from narrowgemm.checkpoint.kv_cache import KVCache
from narrowgemm.checkpoint.loaders import Verdicts, judge, shut_out
from narrowgemm.checkpoint.methods import KEY
from narrowgemm.checkpoint.model_view import ModelView
from narrowgemm.checkpoint.parts import input_parts, weight_parts
from narrowgemm.checkpoint.shard_writer import ShardWriter, write_json
from narrowgemm.checkpoint.shards import tensors_in
from narrowgemm.checkpoint.staging import staged
from narrowgemm.checkpoint.targets import ignored_names, targeted_groups
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import Operand

SHARD_BYTES = 4_000_000_000


class Writer:
    """Writes into the folder `stage`. Any other file put there appears with the checkpoint."""

    def __init__(self, stage: Path, shards: ShardWriter, config: Mapping[str, Any]) -> None:
        self.stage, self.shards = stage, shards
        self.contents = Contents(without_quantization(config))

    def add(
        self,
        name: str,
        tensor: Operand,
        activations: Format | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        if isinstance(tensor, Tensor):
            self.contents.add_float(name, tensor.ndim)
            self.shards.add({name: tensor})
            return
        layer = name.removesuffix(".weight")
        scheme = compressed.scheme_for(tensor.format, activations, input_scale is not None)
        try:
            if layer == name:
                raise CheckpointError("compressed-tensors packs only a layer's '.weight'")
            parts = weight_parts(tensor, scheme) | input_parts(scheme, input_scale)
        except CheckpointError as error:
            raise CheckpointError(f"{brief(name)} cannot be saved: {error}") from None
        self.shards.add({layer + ending: part for ending, part in parts.items()})
        self.contents.packed[layer] = PackedLayer(
            layer,
            tensor.format,
            tuple(tensor.shape),
            activations,
            global_scale=1 / parts[scheme.global_scale].item() if scheme.global_scale else None,
            input_scale=None if input_scale is None else input_scale.flatten()[0].item(),
        )

    def add_cache(self, cache: KVCache | None) -> None:
        if cache is not None:
            self.contents.cache_scheme = cache.scheme
            for name in sorted(cache.scales):
                self.shards.add({name: cache.scales[name]})

    def close_shards(self) -> None:
        """Leaves a checkpoint that `Reader` opens, though its config is not yet fit for others."""
        # Servers read every safetensors file, and a side file may hold a draft model's layers.
        for file in self.stage.glob("*.safetensors"):
            with contextlib.suppress(CheckpointError):  # it is not ours to check
                for tensor in tensors_in(file).values():
                    if tensor.dtype in WIDE_DTYPES:
                        self.contents.add_float(tensor.name, len(tensor.shape))
        self.contents.has_adapter = (self.stage / ADAPTER_CONFIG).exists()
        self.shards.finish()
        self._write_config(ModelView(), {})

    def finish(
        self, view: ModelView, wanted: Loader | None, own_scales: Collection[str] | None
    ) -> Verdicts:
        """Follows `close_shards`. The arguments are those of `judge`."""
        verdicts = judge(self.contents, view, wanted, own_scales)
        # Without a model type, no other loader can even begin.
        is_model = self.contents.packed and self.contents.model_types
        self._write_config(view, verdicts if is_model else {})
        return verdicts

    def _write_config(self, view: ModelView, verdicts: Verdicts) -> None:
        contents, config = self.contents, dict(self.contents.config)
        if contents.packed or contents.cache_scheme:
            ignored = ignored_names(contents, view)
            config[KEY] = compressed.describe(
                targeted_groups(contents, view), ignored, contents.cache_scheme
            )
            shut_out(config[KEY], verdicts)
        write_json(self.stage / CONFIG, config)


@contextlib.contextmanager
def writing(
    folder: Location,
    config: Mapping[str, Any],
    overwrite: bool,
    shard_bytes: int,
    source: Path | None = None,
) -> Iterator[Writer]:
    """The block must end with `close_shards` and `finish`. See `staged` for `source`."""
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"shard_bytes is {shard_bytes!r}; expected a positive integer")
    with (
        staged(folder, overwrite, source) as stage,
        contextlib.closing(ShardWriter(stage, shard_bytes)) as shards,
    ):
        yield Writer(stage, shards, config)


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops what describes the folder that the config came from, rather than the model."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (KEY, WEIGHTS_KEY, "compression_config")
    }
