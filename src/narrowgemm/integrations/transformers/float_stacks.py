"""Float tensors that a checkpoint holds for each expert, where the model has one stack of them.

transformers stacks these for most models, but not Llama 4's weights or gpt-oss's biases, which
llm-compressor and Quark store one by one.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgemm.checkpoint.experts import Member, Stack, stacks_for
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.reader import Entry
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.conventions import GATE_UP
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.integrations.transformers.sources import check_shape


@dataclass(frozen=True)
class FloatStack(Stored):
    """Reads as the model's own tensor. `parts` has each expert's projections, with K last."""

    parts: tuple[tuple[Stored, ...], ...]
    stack: Stack
    transposed: bool

    def read(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        matrices = values.mT if self.transposed else values
        for matrix, projections in zip(matrices, self.parts, strict=True):
            for name, part in zip(self.stack.projections, projections, strict=True):
                matrix[self.stack.rows(name, len(matrix))] = part.read()
        return values


def with_float_stacks(entries: Mapping[str, Entry], skeleton: Skeleton) -> dict[str, Entry]:
    """The entries, with each such set replaced by one entry under the model's name."""
    kept: dict[str, Entry] = {}
    groups: dict[tuple[str, Place], dict[Member, Stored]] = defaultdict(dict)
    for name, entry in entries.items():
        is_foreign = isinstance(entry, Stored) and skeleton.own_name(name)[0] not in skeleton.state
        if is_foreign and (place := skeleton.place(name)) and place.member:
            matrix = skeleton.layers[place.module].matrices[place.matrix]
            own = f"{place.module}.{matrix.bias_name if name.endswith('bias') else matrix.name}"
            if own in skeleton.state and own not in entries:
                assert isinstance(entry, Stored)
                groups[own, place._replace(member=None)][place.member] = entry
                continue
        kept[name] = entry
    return kept | {
        own: _stacked(own, place, each, skeleton) for (own, place), each in groups.items()
    }


def _stacked(own: str, place: Place, found: dict[Member, Stored], skeleton: Skeleton) -> FloatStack:
    layer, shape = skeleton.layers[place.module], tuple(skeleton.state[own].shape)
    assert layer.experts is not None
    first = next(iter(found.values()))
    is_fused = Member(place.module, 0, GATE_UP) in found
    stack = Stack((GATE_UP,)) if is_fused else stacks_for(layer.experts.activation)[place.matrix]
    transposed = len(shape) == 3 and layer.matrices[place.matrix].transposed
    rows, *columns = shape[:0:-1] if transposed else shape[1:]

    def take(member: Member) -> Stored:
        if (part := found.pop(member, None)) is None:
            name = member.name if columns else member.name.removesuffix("weight") + "bias"
            raise CheckpointError(
                f"{first} is in float, but {brief(name)} is missing or is not; "
                "a layer's experts run together"
            )
        check_shape(part, (rows // len(stack.projections), *columns))
        return part

    parts = tuple(
        tuple(take(Member(place.module, expert, name)) for name in stack.projections)
        for expert in range(shape[0])
    )
    raise_any([f"nothing consumed {each}: the model has no such expert" for each in found.values()])
    return FloatStack(first.name, first.version, first.dtype, shape, 0, parts, stack, transposed)
