"""One quantised weight in a checkpoint: how its parts are read, and what is wrong with them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.formats.codec import scale_values
from narrowgemm.formats.elements import ELEMENTS, Element, Specials
from narrowgemm.formats.format import NVFP4, Format, block_sides, element_of
from narrowgemm.formats.layouts import unswizzle
from narrowgemm.operands.scaled_tensor import ScaledTensor, linear_scale_shape


def bad_block_scales(scale: Tensor, scale_type: str) -> Tensor:
    """Which are negative, NaN or Inf. A block's scale may be zero, as for a block of zeros."""
    if scale.dtype.itemsize > 1:
        return ~(scale.isfinite() & (scale >= 0))
    codes = scale.view(torch.uint8)  # which saves decoding them to four times the memory
    return (codes >= 0x7F) & (codes != 0x80) if scale_type == "e4m3" else codes == 0xFF


def bad_codes(codes: Tensor, element: Element) -> str | None:
    """Says which codes are NaN or Inf, if any are. Only FP8 has such codes."""
    if element.specials not in (Specials.fn, Specials.ieee) or codes.is_meta or not codes.numel():
        return None
    # These find the largest positive code and the largest negative one, and allocate nothing.
    positive, negative = codes.view(torch.int8).amax(), codes.view(torch.uint8).amax()
    if max(int(positive), int(negative) - element.sign_bit) <= element.max_code:
        return None
    return f"NaN or Inf in {_places(codes.view(torch.uint8) & 0x7F > element.max_code)}"


def _places(mask: Tensor) -> str:
    first = [int(each) for each in torch.unravel_index(mask.view(torch.uint8).argmax(), mask.shape)]
    return f"{int(mask.count_nonzero())} of {mask.numel()} places, first at {first}"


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

    def member(self, index: int) -> "PackedWeight":
        """One matrix of a stack. A part without the stack's first axis serves every matrix."""

        def own(part: Stored | None) -> Any:
            return part.member(index) if part and part.shape[:1] == self.shape[:1] else part

        parts = (self.data, self.scale, self.global_scale, self.input_scale)
        return PackedWeight(self.scheme, self.shape[1:], *map(own, parts))

    def read(self) -> ScaledTensor:
        codes, (scale, global_scale) = self._codes(), self.read_scales()
        if fault := bad_codes(codes, element_of(self.scheme.format)):
            raise CheckpointError(f"{self.data} is {fault}")
        return ScaledTensor(codes, scale, self.scheme.format, global_scale=global_scale)

    def read_scales(self) -> tuple[Tensor, Tensor | None]:
        """The block scales in the linear layout, and the global scale as a multiplier."""
        scheme, scale = self.scheme, self.scale.read()
        if scheme.format.scale == "fp32" and scale.itemsize == 1:
            scale = scale_values(scale, "e8m0")
        *stack, rows, columns = grid = linear_scale_shape(scheme.stored_format, self.shape)
        if scheme.swizzled:
            scale = unswizzle(scale.view(torch.uint8), grid).contiguous()
        elif scale.numel() == 1:
            scale = scale.reshape(()).expand(grid).contiguous()
        elif scheme.transposed:
            scale = scale.reshape(*stack, columns, rows).mT.contiguous()
        return self._on_each_block(scale.reshape(grid)), self._global_multiplier()

    def read_input_scale(self) -> Tensor | None:
        """Gate and up share one input. If their scales differ, the larger one clips neither."""
        if self.input_scale is None:
            return None
        scale = self._multiplier(self.input_scale)
        return scale.amax(-1) if scale.ndim > len(self.shape[:-2]) else scale

    def read_inputs(self) -> tuple[Format | None, Tensor | None]:
        """The input's format, and its calibrated scale if that is sound, for saving again.

        A layer without the scale that its config promises can only run weight-only.
        """
        if self.scheme.input_scale and self.input_scale is None:
            return None, None
        scale = None if self.input_scale_faults() else self.read_input_scale()
        return self.scheme.activations, scale

    def scale_faults(self) -> list[str]:
        return self.global_scale_faults() + self.block_scale_faults()

    def global_scale_faults(self) -> list[str]:
        """What is wrong with the scale that a whole matrix shares, if it has one."""
        whole = self.scale if self.scheme.stored_format.block == "tensor" else self.global_scale
        return self._faults(whole) if whole else []

    def block_scale_faults(self) -> list[str]:
        format = self.scheme.stored_format
        if format.block == "tensor":
            return []
        # The padding of swizzled scales may hold anything.
        scale = self.read_scales()[0] if self.scheme.swizzled else self.scale.read()
        is_bad = bad_block_scales(scale, format.scale)
        if not is_bad.any():
            return []
        return [f"{self.scale} is NaN, infinite or negative in {_places(is_bad)}"]

    def input_scale_faults(self) -> list[str]:
        return self._faults(self.input_scale) if self.input_scale else []

    def _codes(self) -> Tensor:
        if self.scheme.transposed:  # a matrix at a time, so that a stack is never in memory twice
            *stack, columns, rows = self.data.shape
            codes = torch.empty(*stack, rows, columns, dtype=self.data.dtype, device="cpu")
            for index, matrix in enumerate(codes.view(torch.uint8).view(-1, rows, columns)):
                stored = self.data.member(index) if stack else self.data
                matrix.copy_(stored.read().view(torch.uint8).T)
        else:
            codes = self.data.read()
        codes = codes.view(torch.uint8) if codes.dtype == torch.int8 else codes
        return codes.flatten(-2) if self.scheme.data_in_blocks else codes

    def _on_each_block(self, scale: Tensor) -> Tensor:
        """Repeats a stored scale for each of the format's blocks that it covers."""
        scheme = self.scheme
        if scheme.stored_block is None:
            return scale
        counts = linear_scale_shape(scheme.format, self.shape)[-2:]
        sides = zip(block_sides(scheme.stored_format), block_sides(scheme.format), strict=True)
        for axis, count, (stored, own) in zip((-2, -1), counts, sides, strict=True):
            scale = scale.repeat_interleave(stored // own if stored else count, axis)
            scale = scale.narrow(axis, 0, count)
        return scale.contiguous()

    def _global_multiplier(self) -> Tensor | None:
        """Where gate and up each have one, it is repeated on their halves of the rows."""
        if self.global_scale is None:
            return None
        scale = self._multiplier(self.global_scale)
        is_in_halves = scale.ndim > len(self.shape[:-2])
        return scale.repeat_interleave(self.shape[-2] // 2, -1) if is_in_halves else scale

    def _multiplier(self, part: Stored) -> Tensor:
        """A scalar, or one for each matrix, or for each half of each."""
        scheme, stored, stack = self.scheme, part.read().float(), self.shape[:-2]
        if stored.numel() in (1, math.prod(stack)):
            stored = stored.reshape(() if stored.numel() == 1 else stack)
        owner = scheme.activations if part is self.input_scale else scheme.format
        if part is self.input_scale and scheme.input_amax and owner is not None:
            return stored / (
                element_of(owner).max * (ELEMENTS["e4m3"].max if owner == NVFP4 else 1)
            )
        return stored.reciprocal() if scheme.divides and owner == NVFP4 else stored

    def _faults(self, part: Stored) -> list[str]:
        values = self._multiplier(part).flatten().tolist()
        return [
            f"{part} is {part.read().flatten()[index].item()}"
            + f" for expert {index * self.shape[0] // len(values)}" * (len(values) > 1)
            + "; expected a finite scale above zero"
            for index, value in enumerate(values)
            if not 0 < value < math.inf
        ]


@dataclass(frozen=True)
class Prescaled(Stored):
    """A weight whose input is first multiplied by a factor on each column, as AWQ leaves some.

    No format has room for such factors. So it reads as a float weight, with them multiplied in.
    `factors` is None for an expert that has none, and is unpacked only to run with those that do.
    """

    weight: PackedWeight
    factors: Stored | None

    @classmethod
    def of(cls, weight: PackedWeight, factors: Stored | None) -> "Prescaled":
        data = weight.data
        return cls(data.name, data.version, torch.float32, weight.shape, 0, weight, factors)

    def scale_faults(self) -> list[str]:
        is_finite = self.factors is None or bool(self.factors.read().isfinite().all())
        return self.weight.scale_faults() + [f"{self.factors} holds NaN or Inf"] * (not is_finite)

    def read(self) -> Tensor:
        values = self.weight.read().dequantize()
        return values if self.factors is None else values * self.factors.read().float()
