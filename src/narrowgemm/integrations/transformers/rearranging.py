"""Follows the rows of weights that transformers splits, joins or reorders as it loads them.

Moving whole rows moves codes and scales, and rounds nothing, so such a weight can stay packed. To
learn where each row goes, transformers' own conversion is run on the rows' numbers.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from narrowgemm.checkpoint.experts import row_format, stacks_for
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.integrations.transformers.conversions import Derivation, Derived
from narrowgemm.integrations.transformers.internals import dot_natural_key
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.integrations.transformers.sources import Source

_Kind = TypeVar("_Kind", Stored, PackedWeight)


class _Rows(NamedTuple, Generic[_Kind]):
    """For each of a layer's matrices: the stored ones that it draws on, and which of their rows."""

    parts: list[list[_Kind]]
    rows: list[Tensor]


@dataclass(frozen=True)
class RearrangedStack(Stored):
    """A stack of float experts as the model holds it, which is read one expert at a time."""

    origin: _Rows[Stored] = field(compare=False)

    def member(self, index: int) -> "RearrangedStack":
        origin = _Rows([self.origin.parts[index]], [self.origin.rows[index]])
        return replace(self, shape=self.shape[1:], start=index, origin=origin)

    def read(self) -> Tensor:
        pairs = zip(*self.origin, strict=True)
        matrices = [torch.cat([part.read() for part in parts])[rows] for parts, rows in pairs]
        return torch.stack(matrices).view(self.shape)


def rearranged_sources(
    entries: Mapping[str, Entry], skeleton: Skeleton
) -> tuple[dict[Place, Source], set[str]]:
    """The matrices that are made of rows of packed entries, and the names of those entries."""
    sources, used = dict[Place, Source](), set[str]()
    for group in _groups(entries, skeleton):
        weights = {name: each for name, each in group.items() if isinstance(each, PackedWeight)}
        formats = {row_format(each.scheme.format) for each in weights.values()}
        if len(weights) < len(group) or len(formats) > 1:
            continue
        for place, (parts, rows) in _follow_rows(weights, skeleton).items():
            experts = skeleton.layers[place.module].experts
            stack = experts and stacks_for(experts.activation)[place.matrix]
            sources[place] = Source(parts, stack, rows)
            used |= weights.keys()
    return sources, used


def rearranged_stacks(
    tensors: Mapping[str, Stored], skeleton: Skeleton
) -> Iterator[tuple[list[str], dict[str, Stored]]]:
    """The names of each set of float tensors that become stacks of experts, and those stacks."""
    for group in _groups(tensors, skeleton):
        first, stacks = next(iter(group)), dict[str, Stored]()
        module = skeleton.layers.get(skeleton.own_name(first)[0].rpartition(".")[0])
        if module is None or module.experts is None:
            continue
        for place, origin in _follow_rows(
            {name: tensors[name] for name in group}, skeleton
        ).items():
            matrix = skeleton.layers[place.module].matrices[place.matrix]
            name, like = f"{place.module}.{matrix.name}", tensors[first]
            shape = tuple(matrix.weight.shape)
            stacks[name] = RearrangedStack(name, like.version, like.dtype, shape, 0, origin)
        if stacks:
            yield list(group), stacks


def rearranged_layers(
    tensors: Mapping[str, Stored], skeleton: Skeleton
) -> Iterator[tuple[list[str], dict[str, Stored]]]:
    """As `rearranged_stacks`, for the weights of dense layers. These may be transposed too."""
    for group in _groups(tensors, skeleton):
        sources, like = {name: tensors[name] for name in group}, tensors[next(iter(group))]
        derivation = _derivation(sources, skeleton)
        place = skeleton.place_of_own(derivation.name)
        if place is None or skeleton.layers[place.module].experts:
            continue
        empty = {name: torch.empty(each.shape, device="meta") for name, each in sources.items()}
        origin = sources, derivation, skeleton.model
        yield (
            list(group),
            {
                name: Derived(name, like.version, like.dtype, tuple(result.shape), 0, *origin)
                for name, result in derivation.run(skeleton.model, empty.__getitem__).items()
            },
        )


def _derivation(names: Collection[str], skeleton: Skeleton) -> Derivation:
    own, converter = skeleton.conversion_of(next(iter(names)))
    assert converter is not None
    ordered = sorted(names, key=dot_natural_key)
    return Derivation(own, converter, {name: skeleton.renamed(name)[1] for name in ordered})


def _groups(entries: Mapping[str, Entry], skeleton: Skeleton) -> list[dict[str, Entry]]:
    """The entries that are converted together, unless they are simply stacked as experts."""
    groups: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        own, operations = skeleton.own_name(name)
        if operations and own in skeleton.state and skeleton.place(name) is None:
            groups[own][name] = entry
    return list(groups.values())


def _follow_rows(weights: Mapping[str, _Kind], skeleton: Skeleton) -> dict[Place, _Rows[_Kind]]:
    """Empty unless every result is a matrix that can run packed, and is made of whole rows."""
    if any(len(weight.shape) not in (2, 3) for weight in weights.values()):
        return {}
    matrices: list[_Kind] = []
    numbered, count = {}, 0
    for name, weight in weights.items():
        is_stack = len(weight.shape) == 3
        matrices += (
            [weight.member(each) for each in range(weight.shape[0])] if is_stack else [weight]
        )
        numbers = torch.arange(math.prod(weight.shape[:-1]), device="cpu") + count
        count += len(numbers)
        # A row that is cut or transposed loses its second column, the complement of the first.
        numbered[name] = torch.stack([numbers, ~numbers], -1).view(*weight.shape[:-1], 2)
    derivation = _derivation(weights, skeleton)
    try:
        results = derivation.run(skeleton.model, lambda name: numbered[name].clone())
    except Exception:  # a conversion that needs real weights may raise anything
        return {}
    found = {}
    for name, result in results.items():
        if (place := skeleton.place_of_own(name)) is None:
            return {}
        matrix = skeleton.layers[place.module].matrices[place.matrix]
        *rows, columns = matrix.weight.shape
        fits = result.shape == (*rows, 2) and result.dtype == torch.int64
        if matrix.transposed or not fits or not torch.equal(result[..., 1], ~result[..., 0]):
            return {}
        found[place] = _by_matrix(result[..., 0].reshape(-1, rows[-1]), matrices)
        if any(part.shape[1] != columns for parts in found[place].parts for part in parts):
            return {}
    return found


def _by_matrix(numbers: Tensor, matrices: list[_Kind]) -> _Rows[_Kind]:
    """Each row of `numbers` is one matrix of the model, whose rows count through `matrices`."""
    heights = torch.tensor([each.shape[0] for each in matrices], device="cpu")
    ends = heights.cumsum(0)
    parts, rows = [], []
    for wanted in numbers:
        owners = torch.bucketize(wanted.contiguous(), ends, right=True)
        used, positions = owners.unique(return_inverse=True)
        parts.append([matrices[index] for index in used.tolist()])
        rows.append(wanted - ends[owners] + heights[used].cumsum(0)[positions])
    return _Rows(parts, rows)
