"""Builds the packed module for each of a model's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from narrowgemm.nn.block_diagonal import BlockDiagonalLinear, is_block_diagonal
from narrowgemm.nn.embedding import Embedding, standing_in
from narrowgemm.nn.expert_kinds import packed_experts
from narrowgemm.nn.fused import Matrix
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.offloading import Offload
from narrowgemm.nn.options import Packing
from narrowgemm.nn.rounding import Rounding, Site, to_nearest
from narrowgemm.nn.siblings import amax_of, merged, shared_global_scale, sibling_groups
from narrowgemm.nn.walking import Layer
from narrowgemm.nn.weighted import Weighted, packed_holder
from narrowgemm.operands.scaled_tensor import ScaledTensor


def packed_layer(
    module: Module, weight: ScaledTensor, bias: Tensor | None, **options: Any
) -> Weighted:
    """The layer for one of a float module's matrices. It takes the keywords of `from_weight`."""
    if isinstance(module, torch.nn.Embedding):
        return standing_in(Embedding.from_weight(weight, bias, **options), module)
    if is_block_diagonal(module):
        return BlockDiagonalLinear.from_weight(weight, bias, **options)
    return (Linear if weight.ndim == 2 else GroupedLinear).from_weight(weight, bias, **options)


def tie_where_shared(layers: Sequence[Weighted]) -> None:
    """Of layers that were made on one weight, ties those that still have the first one's memory.

    Otherwise each would get its own copy when the model moves.
    """
    first, *rest = [packed_holder(layer).parts(layer)[0] for layer in layers]
    for layer, codes in zip(layers[1:], rest, strict=True):
        if codes.device == first.device and not codes.is_meta and codes.is_set_to(first):
            packed_holder(layer).tie(layer, layers[0])


@dataclass
class Packer:
    """Changes nothing in the model. `packings` has one for each matrix of each layer."""

    packings: Mapping[Layer, Sequence[Packing]]
    offloads: Mapping[Module, Offload] = field(default_factory=dict)
    rounding: Rounding = to_nearest
    _global_scales: dict[Layer, float] = field(default_factory=dict)
    # By the identity of the float weight, so that tied layers stay tied.
    _packed: dict[tuple[int, bool, Packing], Weighted] = field(default_factory=dict)

    def scale_groups(self, model: Module) -> list[list[Layer]]:
        """The layers that share a global scale, since a server fuses them or they are tied."""
        dense = {
            name: layer
            for layer, (packing, *_) in self.packings.items()
            for name in layer.names
            if layer.is_dense and packing.format.scale == "e4m3"
        }
        in_features = {name: layer.in_features for name, layer in dense.items()}
        fused = [[dense[name] for name in group] for group in sibling_groups(in_features, model)]
        tied: dict[int, list[Layer]] = {}
        for layer in dense.values():
            tied.setdefault(id(layer.matrices[0].weight), []).append(layer)
        siblings = {layer for group in fused for layer in group}
        return [each for each in merged([*fused, *tied.values()]) if not siblings.isdisjoint(each)]

    def share_scale(self, group: Sequence[Layer]) -> None:
        """Call it before any layer of the group is packed."""
        amaxes = [self._amax(layer, self._read(layer, layer.matrices[0])) for layer in group]
        if found := [amax for amax in amaxes if amax is not None]:
            for layer in group:
                packing = self.packings[layer][0]
                scale = shared_global_scale(found, packing.format, packing.scale_rule)
                self._global_scales[layer] = scale

    def pack(self, layer: Layer) -> Module:
        packed = self._module_for(layer)
        if (offload := self.offloads.get(layer.module)) is not None:
            offload.receive(packed)
        return packed

    def _module_for(self, layer: Layer) -> Module:
        first, *rest = [self._pack_matrix(layer, index) for index in range(len(layer.matrices))]
        if layer.experts is None:
            return first
        return packed_experts(layer.experts, layer.module, first, rest[0])  # type: ignore[arg-type]

    def _pack_matrix(self, layer: Layer, index: int) -> Weighted:
        matrix, packing = layer.matrices[index], self.packings[layer][index]
        key, values = (id(matrix.weight), matrix.transposed, packing), self._read(layer, matrix)
        weight, bias = values.k_last()
        options = {"activations": packing.activations, "dtype": weight.dtype}
        if (first := self._packed.get(key)) is not None:
            tied = packed_layer(
                layer.module, first.packed, bias, input_scale=first.input_scale, **options
            )
            packed_holder(tied).tie(tied, first)
            return tied
        self._amax(layer, values)
        site = Site(layer.names[0], index)
        packed, input_scale = self.rounding(site, weight, packing, self._global_scales.get(layer))
        self._packed[key] = packed_layer(
            layer.module, packed, bias, input_scale=input_scale, **options
        )
        return self._packed[key]

    def _read(self, layer: Layer, matrix: Matrix) -> Matrix:
        """The matrix with its values, which a hook may be keeping."""
        if (offload := self.offloads.get(layer.module)) is None:
            return matrix
        bias = matrix.bias
        if bias is not None:
            bias = Parameter(offload.read(matrix.bias_name), bias.requires_grad)
        return matrix._replace(weight=offload.read(matrix.name), bias=bias)

    def _amax(self, layer: Layer, matrix: Matrix) -> Tensor | None:
        """None for a weight without values. Raises for one that cannot be quantised."""
        if matrix.weight.is_meta or matrix.weight.numel() == 0:
            return None
        if not (amax := amax_of(matrix.weight)).isfinite():
            where = f"{layer.names[0]}.{matrix.name}".lstrip(".")
            raise ValueError(f"{where} holds NaN or Inf; expected finite values, or it in skip")
        return amax
