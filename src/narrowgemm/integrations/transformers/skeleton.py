"""A model without memory, which says where each tensor of a checkpoint belongs."""

import copy
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from narrowgemm.checkpoint.experts import DOWN, Member, as_member, stacks_for
from narrowgemm.checkpoint.planning import Role
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.integrations.transformers.configs import blaming, model_class_and_config
from narrowgemm.nn.fused import Matrix
from narrowgemm.nn.walking import Layer, find_layers


class Place(NamedTuple):
    """One of a layer's matrices: the whole of it, or else one expert's projection."""

    module: str
    matrix: int
    member: Member | None = None


class Skeleton:
    """`layers` are those that can be packed. `left` has the reason for every other."""

    def __init__(self, model_class: type[PreTrainedModel], config: PreTrainedConfig) -> None:
        self.config = config
        with torch.device("meta"):
            self.model = model_class(copy.deepcopy(config))
        self.state = self.model.state_dict()
        conversions = get_model_conversion_mapping(self.model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        found, self.left = find_layers(self.model)
        self.layers = {name: layer for layer in found for name in layer.names}
        # We leave the output head alone, but a checkpoint may not have.
        for name in self.left:
            if type(linear := self.model.get_submodule(name)) is torch.nn.Linear:
                matrix = Matrix("weight", linear.weight, linear.bias, transposed=False)
                self.layers[name] = Layer((name,), linear, (matrix,), None)

    @classmethod
    def of(cls, reader: Reader) -> "Skeleton":
        model_class, config = model_class_and_config(reader)
        with blaming(reader.config.file):
            return cls(model_class, config)

    def own_name(self, name: str) -> tuple[str, bool]:
        """The model's name for a tensor, and whether transformers rearranges it on the way."""
        own, pattern = rename_source_key(
            name, self._renamings, self._converters, self.model.base_model_prefix, self.state
        )
        if own not in self.state and name in self.state:
            return name, False
        return own, pattern is not None

    def place(self, name: str) -> Place | None:
        own, rearranged = self.own_name(name)
        if member := as_member(name):
            stem = own if own in self.state else self.own_name(f"{member.module}.{DOWN}")[0]
            module = stem.rpartition(".")[0]
            if module in self.layers and self.layers[module].experts:
                return Place(module, int(member.projection == DOWN), member._replace(module=module))
        module, _, parameter = own.rpartition(".")
        layer = self.layers.get(module)
        names = [matrix.name for matrix in layer.matrices] if layer and not rearranged else []
        return Place(module, names.index(parameter)) if parameter in names else None

    def why_unpackable(self, name: str) -> str:
        own, rearranged = self.own_name(name)
        module = own.rpartition(".")[0]
        if module in self.left:
            return self.left[module]
        return "transformers rearranges it as it loads" if rearranged else "it is no layer's weight"

    def role(self, name: str) -> Role | None:
        """For quantising a float checkpoint. None for a tensor that the model does not have."""
        if name.endswith("bias"):
            return None
        place = self.place(name)
        if place is None:
            is_known = self.own_name(name)[0] in self.state
            return Role(name, self.why_unpackable(name)) if is_known else None
        layer, reason = self.layers[place.module], self.left.get(place.module)
        if place.member:
            return Role(place.module, reason)
        matrix = layer.matrices[place.matrix]
        if layer.experts is None:
            return Role(place.module, reason, matrix.transposed)
        stack = stacks_for(layer.experts.activation)[place.matrix]
        return Role(place.module, reason, matrix.transposed, stack)
