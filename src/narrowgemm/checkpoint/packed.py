"""One quantised weight in a checkpoint: its parts gathered, checked and read."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgemm.checkpoint.faults import CheckpointError, brief
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.formats.codec import scale_values
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.formats.format import NVFP4, SCALE_DTYPES, block_sides, element_of
from narrowgemm.operands.scaled_tensor import ScaledTensor, linear_scale_shape


@dataclass(frozen=True)
class PackedWeight:
    """Where the parts of a weight are stored. `shape` counts elements, and has K last."""

    scheme: Scheme
    shape: tuple[int, ...]
    data: Stored
    scale: Stored
    global_scale: Stored | None
    input_scale: Stored | None

    def __str__(self) -> str:
        return str(self.data)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scale, self.global_scale) if part)

    def read(self) -> ScaledTensor:
        data, (scale, global_scale) = self.data.read(), self.read_scales()
        data = data.flatten(-2) if self.scheme.data_in_blocks else data
        return ScaledTensor(data, scale, self.scheme.format, global_scale=global_scale)

    def read_scales(self) -> tuple[Tensor, Tensor | None]:
        """The block scales in the linear layout, and the global scale as a multiplier."""
        format, scale = self.scheme.format, self.scale.read()
        if format.scale == "fp32" and scale.dtype == torch.float8_e8m0fnu:
            scale = scale_values(scale, "e8m0")
        global_scale = self._multiplier(self.global_scale) if self.global_scale else None
        return scale.reshape(linear_scale_shape(format, self.shape)), global_scale

    def read_input_scale(self) -> Tensor | None:
        return self._multiplier(self.input_scale) if self.input_scale else None

    def global_scale_faults(self) -> list[str]:
        """What is wrong with the scale that a whole matrix shares, if it has one."""
        whole = self.scale if self.scheme.format.block == "tensor" else self.global_scale
        return self._faults(whole) if whole else []

    def block_scale_faults(self) -> list[str]:
        """A block's scale may be zero, as for a block of zeros, but not negative, NaN or Inf."""
        format = self.scheme.format
        if format.block == "tensor":
            return []
        scale = self.scale.read()
        if scale.dtype.itemsize > 1:
            is_bad = ~(scale.isfinite() & (scale >= 0))
        else:  # on the codes, which saves decoding them to four times the memory
            codes = scale.view(torch.uint8)
            is_bad = (codes >= 0x7F) & (codes != 0x80) if format.scale == "e4m3" else codes == 0xFF
        if not is_bad.any():
            return []
        first = torch.unravel_index(is_bad.view(torch.uint8).argmax(), is_bad.shape)
        return [
            f"{self.scale} is NaN, infinite or negative in {int(is_bad.count_nonzero())} of "
            f"{is_bad.numel()} places, first at {[int(index) for index in first]}"
        ]

    def input_scale_faults(self) -> list[str]:
        return self._faults(self.input_scale) if self.input_scale else []

    def _multiplier(self, part: Stored) -> Tensor:
        stored = part.read().float()
        stored = stored.reshape(() if stored.numel() == 1 else self.shape[:-2])
        owner = self.scheme.activations if part is self.input_scale else self.scheme.format
        return stored.reciprocal() if self.scheme.divides and owner == NVFP4 else stored

    def _faults(self, part: Stored) -> list[str]:
        values = self._multiplier(part).flatten().tolist()
        return [
            f"{part} is {part.read().flatten()[index].item()}"
            + f" for expert {index}" * (len(values) > 1)
            + "; expected a finite scale above zero"
            for index, value in enumerate(values)
            if not 0 < value < math.inf
        ]


def gather(layer: str, scheme: Scheme, tensors: dict[str, Stored]) -> PackedWeight:
    """Takes the layer's codes and scales out of `tensors`, and checks that they fit together."""
    data = tensors.pop(layer + scheme.data)
    shape = _logical_shape(data, scheme)
    for part in filter(None, (scheme.scale, scheme.global_scale)):
        if layer + part not in tensors:
            raise CheckpointError(
                f"{data} holds {scheme.format} codes, whose {brief(layer + part)} is missing"
            )
    scale = tensors.pop(layer + scheme.scale)
    _check_scale(scale, scheme, shape)
    whole = [
        tensors.pop(layer + part, None) if part else None
        for part in (scheme.global_scale, scheme.input_scale)
    ]
    for each in filter(None, whole):
        _check(each, WIDE_DTYPES, [shape[:-2], (), (1,), (*shape[:-2], 1)], scheme, shape)
    return PackedWeight(scheme, shape, data, scale, *whole)


def _logical_shape(data: Stored, scheme: Scheme) -> tuple[int, ...]:
    element, shape = element_of(scheme.format), data.shape
    dtype = element.dtype if element.bits == 8 else torch.uint8
    if data.dtype != dtype:
        raise CheckpointError(
            f"{data} has dtype {data.dtype}; expected {dtype}, as the config says {scheme.format}"
        )
    if scheme.data_in_blocks:
        whole = len(shape) > 2 and shape[-1] == element.row_bytes(block_sides(scheme.format)[1])
        shape = (*shape[:-2], shape[-2] * shape[-1]) if whole else ()
    if len(shape) < 2 or not all(shape) or shape[-1] % element.pack_bytes:
        raise CheckpointError(f"{data} has shape {data.shape}, which no {scheme.format} weight has")
    return (*shape[:-1], shape[-1] * 8 // element.bits)


def _check_scale(scale: Stored, scheme: Scheme, shape: tuple[int, ...]) -> None:
    format = scheme.format
    grid = linear_scale_shape(format, shape)
    shapes = [grid, grid[:-1]] if isinstance(format.block, str) else [grid]
    dtypes = SCALE_DTYPES[format.scale]
    if format.block == "tensor":
        shapes.append(grid[:-2])
    elif format.scale == "fp32":
        dtypes = (*dtypes, torch.float8_e8m0fnu)  # DeepSeek's "ue8m0"
    _check(scale, dtypes, shapes, scheme, shape)


def _check(
    part: Stored,
    dtypes: Collection[torch.dtype],
    shapes: list[tuple[int, ...]],
    scheme: Scheme,
    shape: tuple[int, ...],
) -> None:
    weight = f"for a weight of shape {shape} in {scheme.format}"
    if part.shape not in shapes:
        raise CheckpointError(f"{part} has shape {part.shape}; expected {shapes[0]} {weight}")
    if part.dtype not in dtypes:
        listed = " or ".join(map(str, dtypes))
        raise CheckpointError(f"{part} has dtype {part.dtype}; expected {listed} {weight}")
