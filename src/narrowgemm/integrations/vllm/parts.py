"""A packed weight as the parameters of a vLLM layer, which keep the checkpoint's names and bytes.

A reload writes into the same memory, so captured graphs see it. Only global scales are derived:
each member of a fused layer keeps its own, as a scale on each of its rows.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.experts import row_format
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.packed import bad_block_scales, bad_codes
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.format import (
    NAMED_FORMATS,
    NVFP4,
    SCALE_DTYPES,
    Format,
    block_sides,
    element_of,
)
from narrowgemm.integrations.vllm.options import ServingOptions
from narrowgemm.integrations.vllm.spelling import TensorRole, suffixes_of
from narrowgemm.nn.inputs import require_invariant_input
from narrowgemm.nn.linear import Operands
from narrowgemm.operands.scaled_tensor import assemble, linear_scale_shape


def require_whole_blocks(layer: str, format: Format, length: int, share: int) -> None:
    """`share` is one rank's part of K, whose whole is `length`."""
    block = block_sides(format)[1]
    if share != length and block and share % block:
        raise UnsupportedError(
            f"tensor parallelism gives each rank {share} of the {length} columns of {layer}, "
            f"which cuts {format}'s blocks of {block}. Choose a --tensor-parallel-size that leaves "
            "whole blocks, or for experts, --enable-expert-parallel"
        )


@dataclass
class Parts:
    """The parameters for one fused matrix, or for a stack of them.

    Attributes:
        label: the layer's name, for messages.
        scheme: the `served_scheme` of each member.
        widths: the rows that each member has on this rank.
        length: this rank's part of K.
        stack: the number of local experts, or nothing for a linear layer.
        stem: what starts each parameter's name.
        cuts_tiles: whether a member or a shard ends inside a tile. Each row then gets the scales
            of its tiles, which rounds nothing.
    """

    label: str
    scheme: Scheme
    widths: Sequence[int]
    length: int
    options: ServingOptions
    stack: tuple[int, ...] = ()
    stem: str = ""
    cuts_tiles: bool = False

    def __post_init__(self) -> None:
        scheme = self.scheme
        self.format = row_format(scheme.format) if self.cuts_tiles else scheme.format
        self.activations = scheme.activations if self.options.activations else None
        self.is_calibrated = self.activations is not None and scheme.input_scale is not None
        if self.options.settings.batch_invariant:
            try:
                require_invariant_input(self.activations, self.is_calibrated)
            except ValueError as error:
                raise UnsupportedError(f"VLLM_BATCH_INVARIANT, in {self.label}: {error}") from None
        self.names = {role: self.stem + each[1:] for role, each in suffixes_of(scheme).items()}
        self._multipliers, self._input = f"{self.stem}multipliers", f"{self.stem}input_multiplier"

    @cached_property
    def kind(self) -> Hashable:
        """Weights of one kind need the same kernels."""
        sizes = tuple(self.widths), self.length, self.stack
        return self.format, self.activations, self.is_calibrated, sizes

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stack, sum(self.widths), self.length)

    def is_one_per_member(self, role: TensorRole) -> bool:
        is_whole = role == TensorRole.scale and self.format.block == "tensor"
        return is_whole or role in (TensorRole.global_scale, TensorRole.input_scale)

    def new_tensor(self, role: TensorRole) -> Tensor:
        """Rows that vLLM adds as padding are never loaded, and must come out as zeros."""
        if self.is_one_per_member(role):
            return torch.ones(*self.stack, len(self.widths), dtype=torch.float32)
        if role == TensorRole.scale:
            shape = linear_scale_shape(self.format, self.shape)
            return torch.zeros(shape, dtype=compressed.SCALE_DTYPE[self.format.scale])
        row_bytes = element_of(self.format).row_bytes(self.length)
        return torch.zeros(*self.shape[:-1], row_bytes, dtype=self._code_dtype)

    def received(self, role: TensorRole, tensor: Tensor) -> Tensor:
        """A checkpoint's tensor, in the dtype and with the axes of its parameter, not yet sharded.

        vLLM would cast whatever it is given, and so take a float weight for codes.
        """
        scale = self.format.scale if role == TensorRole.scale else "fp32"
        allowed = (self._code_dtype,) if role == TensorRole.data else SCALE_DTYPES[scale]
        if tensor.dtype not in allowed:
            raise CheckpointError(
                f"{self.label}.{self.names[role]} is given as {tensor.dtype}; expected "
                f"{allowed[0]}, as the layer was started in {self.scheme.format}"
            )
        if role == TensorRole.data:
            return tensor
        tensor = tensor.float() if scale == "fp32" else tensor.view(compressed.SCALE_DTYPE[scale])
        if self.is_one_per_member(role):
            return tensor.reshape(1)
        if self.format.block == "row":
            return tensor.reshape(-1, 1)
        height = block_sides(self.scheme.format)[0]
        return tensor.repeat_interleave(height, -2) if self.cuts_tiles else tensor

    def finish(self, layer: Module) -> None:
        """Checks what has just been loaded, and derives the other scales from it."""
        for role, name in self.names.items():
            param = getattr(layer, name)
            is_used = role != TensorRole.input_scale or self.is_calibrated
            if role == TensorRole.data and param.filled:
                if fault := bad_codes(param.data, element_of(self.format)):
                    raise CheckpointError(f"{self.label}.{name} was loaded with {fault}")
            elif is_used and param.filled:
                self._check_scales(role, param.data)
        whole = TensorRole.scale if self.format.block == "tensor" else TensorRole.global_scale
        if whole in self.names:
            by_member = self._multiplier(layer, whole, self.format)
            each = [by_member[..., [i]].expand(*self.stack, n) for i, n in enumerate(self.widths)]
            _keep(layer, self._multipliers, torch.cat(each, -1) if each[1:] else by_member[..., 0])
        if self.is_calibrated:
            # The members share one input. Under the largest scale, none of it saturates.
            by_member = self._multiplier(layer, TensorRole.input_scale, self.activations)
            _keep(layer, self._input, by_member.amax(-1))

    def operands(self, layer: Module, bias: Tensor | None) -> Operands:
        """Over the layer's own memory."""
        # `detach` sheds vLLM's subclasses of Parameter, which an eager product takes more slowly.
        data = getattr(layer, self.names[TensorRole.data]).detach()
        format, global_scale = self.format, None
        if format.block == "tensor":
            scale = getattr(layer, self._multipliers)
            format = NAMED_FORMATS["fp8_row"] if len(self.widths) > 1 else format
        else:
            scale = getattr(layer, self.names[TensorRole.scale]).detach()
            if TensorRole.global_scale in self.names:
                global_scale = getattr(layer, self._multipliers)
        input_scale = getattr(layer, self._input) if self.is_calibrated else None
        return Operands(assemble(data, scale, format, global_scale, "linear", 0), bias, input_scale)

    @property
    def _code_dtype(self) -> torch.dtype:
        element = element_of(self.format)
        return element.dtype if element.dtype and element.bits == 8 else torch.uint8

    def _multiplier(self, layer: Module, role: TensorRole, owner: Format | None) -> Tensor:
        stored: Tensor = getattr(layer, self.names[role]).data
        return stored.reciprocal() if self.scheme.divides and owner == NVFP4 else stored

    def _check_scales(self, role: TensorRole, scales: Tensor) -> None:
        is_bad = bad_block_scales(scales, self.format.scale)
        if self.is_one_per_member(role):  # only a block's scale may be zero
            is_bad |= scales == 0
        if is_bad.any():
            raise CheckpointError(
                f"{self.label}.{self.names[role]} was loaded with a scale that is NaN, infinite, "
                "negative or zero. `narrowgemm inspect` lists such scales"
            )


def track(param: Any, places: frozenset[Hashable]) -> None:
    """Starts a record of which of a parameter's `places`, its members or experts, are loaded.

    The record is on the parameter, since one way of reloading loads into new copies of it.
    """
    param.places, param.filled, param.has_values = places, frozenset(), False


def note_filled(param: Any, places: frozenset[Hashable]) -> None:
    if not param.is_meta:  # vLLM first rehearses a reload on meta tensors
        param.filled |= places


def require_filled(label: str, param: Any) -> None:
    """A parameter that has values may be left out of a reload, but not loaded in part."""
    if (missing := param.places - param.filled) and (param.filled or not param.has_values):
        some = ", ".join(sorted(map(str, missing))[:4])
        which = f" for {some}" if param.filled else ""
        raise CheckpointError(f"vLLM's loader gave {label} no values{which}")


def start_again(param: Any) -> None:
    param.filled, param.has_values = frozenset(), True


def _keep(layer: Module, name: str, value: Tensor) -> None:
    """As a parameter, since every way of reloading then keeps its address."""
    if (old := getattr(layer, name, None)) is None:
        layer.register_parameter(name, Parameter(value.clone(), requires_grad=False))
    else:
        old.data.copy_(value)
