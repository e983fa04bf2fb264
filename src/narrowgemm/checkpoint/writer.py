"""Writes the compressed-tensors layout, tensor by tensor."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.faults import CheckpointError, brief
from narrowgemm.checkpoint.folders import CONFIG, Location
from narrowgemm.checkpoint.methods import KEY
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.checkpoint.shard_writer import ShardWriter, write_json
from narrowgemm.checkpoint.staging import staged
from narrowgemm.errors import wrong_type
from narrowgemm.formats.format import NAMED_FORMATS, NVFP4, Format, block_sides
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, linear_scale

SHARD_BYTES = 4_000_000_000


class Writer:
    """`stage` takes any other file that is to appear with the checkpoint.

    `unquantized` gathers the layers that a reader must not expect to find packed.
    """

    def __init__(self, stage: Path, shards: ShardWriter) -> None:
        self.stage, self.shards = stage, shards
        self.unquantized = {"lm_head"}  # which is not written at all where it is tied
        self._layers: dict[Scheme, list[str]] = {}

    def add(
        self,
        name: str,
        tensor: Operand,
        activations: Format | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        layer = name.removesuffix(".weight")
        if isinstance(tensor, Tensor):
            self.unquantized |= {layer} if tensor.ndim == 2 and layer != name else set()
            self.shards.add({name: tensor})
            return
        scheme = compressed.scheme_for(tensor.format, activations, input_scale is not None)
        try:
            if layer == name:
                raise CheckpointError("compressed-tensors packs only a layer's '.weight'")
            parts = _weight_parts(tensor, scheme) | _input_parts(scheme, input_scale)
        except CheckpointError as error:
            raise CheckpointError(f"{brief(name)} cannot be saved: {error}") from None
        self.shards.add({layer + ending: part for ending, part in parts.items()})
        self._layers.setdefault(scheme, []).append(layer)

    def finish(self, config: Mapping[str, Any]) -> None:
        self.shards.finish()
        config = without_quantization(config)
        if self._layers:
            ignored = self.unquantized.difference(*self._layers.values())
            config[KEY] = compressed.describe(self._layers, ignored)
        write_json(self.stage / CONFIG, config)


@contextlib.contextmanager
def writing(
    folder: Location, config: Mapping[str, Any], overwrite: bool, shard_bytes: int
) -> Iterator[Writer]:
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"shard_bytes is {shard_bytes!r}; expected a positive integer")
    with (
        staged(Path(folder).expanduser(), overwrite) as stage,
        contextlib.closing(ShardWriter(stage, shard_bytes)) as shards,
    ):
        writer = Writer(stage, shards)
        yield writer
        writer.finish(config)


def save(
    tensors: Mapping[str, Operand] | Iterable[tuple[str, Operand]],
    folder: Location,
    *,
    config: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes the compressed-tensors layout. Nothing appears in `folder` until all is written.

    Args:
        tensors: by unquantised name, as `load` returns or `stream` yields them. Each
            `ScaledTensor` must be a matrix whose name ends in ".weight".
        config: the rest of config.json.
        overwrite: replaces a checkpoint that is already in the folder.
        shard_bytes: the most that a shard holds, unless one weight alone is larger.

    Raises:
        CheckpointError: for a weight that the layout cannot hold.
    """
    with writing(folder, config or {}, overwrite, shard_bytes) as writer:
        for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if not isinstance(tensor, Tensor | ScaledTensor):
                raise wrong_type(f"tensors[{name!r}]", tensor, "a tensor or a ScaledTensor")
            writer.add(name, tensor)


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != KEY
    }


def format_refusal(format: Format) -> str | None:
    if compressed.holds(format):
        return None
    held = ", ".join(name for name, each in NAMED_FORMATS.items() if compressed.holds(each))
    return f"compressed-tensors has no layout for {format}; it holds {held}"


def activations_refusal(format: Format) -> str | None:
    if compressed.holds(format) and not isinstance(format.block, tuple):
        return None
    return f"compressed-tensors cannot describe activations in {format}"


def shape_refusal(format: Format, shape: Sequence[int]) -> str | None:
    block = block_sides(format)[1]
    if len(shape) != 2 or not all(shape):
        return f"its shape is {tuple(shape)}, and compressed-tensors packs only matrices"
    if format.scale != "fp32" and shape[1] % block:
        return f"K is {shape[1]}, and compressed-tensors needs a multiple of {block} for {format}"
    return None


def _weight_parts(weight: ScaledTensor, scheme: Scheme) -> dict[str, Tensor]:
    format = weight.format
    if refusal := format_refusal(format) or shape_refusal(format, weight.shape):
        raise CheckpointError(refusal)
    data = weight.data.view(torch.float8_e4m3fn if format.element == "e4m3" else torch.uint8)
    scale, given = linear_scale(weight), weight.global_scale
    global_scale = _one_value(torch.ones(1) if given is None else given).to(scale.device)
    if format == NVFP4:
        assert scheme.global_scale is not None
        parts = {
            scheme.scale: scale.view(torch.float8_e4m3fn),
            scheme.global_scale: _divisor(global_scale),
        }
    elif format.scale == "fp32":
        scale = scale if given is None else scale.float() * global_scale
        parts = {scheme.scale: _one_value(scale) if format.block == "tensor" else scale}
    elif global_scale == 1:
        parts = {scheme.scale: scale.view(torch.uint8)}
    else:
        raise CheckpointError(f"it has a global scale, which compressed-tensors' {format} lacks")
    return {scheme.data: data} | parts


def _input_parts(scheme: Scheme, input_scale: Tensor | None) -> dict[str, Tensor]:
    format = scheme.activations
    if format is None:
        return {}
    if refusal := activations_refusal(format):
        raise CheckpointError(refusal)
    if scheme.input_scale is None or input_scale is None:
        return {}
    if format != NVFP4 and format.block != "tensor":
        raise CheckpointError(f"compressed-tensors has no fixed scale for activations in {format}")
    scale = _one_value(input_scale)
    return {scheme.input_scale: _divisor(scale) if format == NVFP4 else scale}


def _one_value(scale: Tensor) -> Tensor:
    values = scale.flatten()
    if not (values.isfinite() & (values > 0)).all():
        raise CheckpointError("its global scale is not finite and above zero")
    if (values != values[0]).any():
        raise CheckpointError("its rows differ in global scale; compressed-tensors holds only one")
    return values[:1]


def _divisor(multiplier: Tensor) -> Tensor:
    """In binary floating point 1 / (1 / (1 / x)) is 1 / x, so a reciprocal comes back exactly.

    That covers the global scales that `quantize` finds, and those read from this layout. Any
    other may come back one unit in the last place away.
    """
    multiplier = multiplier.float().cpu()
    # A weight of next to nothing gets the reciprocal of fp32's largest, whose own overflows.
    largest = torch.tensor(torch.finfo(torch.float32).max, dtype=torch.float32, device="cpu")
    if multiplier < largest.reciprocal():
        raise CheckpointError(f"its global scale, {multiplier.item()}, has no reciprocal in fp32")
    return multiplier.reciprocal().minimum(largest)
