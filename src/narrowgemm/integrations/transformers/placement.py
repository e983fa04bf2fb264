"""Decides what becomes of each entry of a checkpoint, and checks that they fit the model."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from narrowgemm.checkpoint.experts import as_member
from narrowgemm.checkpoint.faults import UNKNOWN_LAYOUT, CheckpointError, brief, raise_any
from narrowgemm.checkpoint.packed import PackedWeight, Prescaled
from narrowgemm.checkpoint.reader import Entry, Reader
from narrowgemm.integrations.transformers.float_stacks import with_float_stacks
from narrowgemm.integrations.transformers.internals import tied_weights
from narrowgemm.integrations.transformers.leftovers import is_harmless
from narrowgemm.integrations.transformers.rearranging import rearranged_sources
from narrowgemm.integrations.transformers.sizes import check_bytes
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.integrations.transformers.sources import Source, check_shape, sources_of
from narrowgemm.nn.recipes.history import is_history

_Packed = dict[Place, PackedWeight]


@dataclass
class Placement:
    """Where a checkpoint's entries go.

    Attributes:
        layers: for each module that stays packed, the source of each of its matrices.
        floats: what transformers loads, by stored name. A packed entry here is dequantised.
        dequantized: each of those, with the reason.
        unused: what the model has no place for, and is right without.
        histories: the amax histories of a training recipe, which are not loaded.
    """

    layers: dict[str, list[Source]] = field(default_factory=dict)
    floats: dict[str, Entry] = field(default_factory=dict)
    dequantized: list[str] = field(default_factory=list)
    unused: dict[str, Entry] = field(default_factory=dict)
    histories: list[Entry] = field(default_factory=list)


def place_entries(reader: Reader, skeleton: Skeleton) -> Placement:
    """Reads no tensor."""
    placement, strays = Placement(), []
    packed: _Packed = {}
    entries = with_float_stacks(_with_prescaled(placement, skeleton, reader.entries), skeleton)
    rearranged, used = rearranged_sources(entries, skeleton)
    for name, entry in entries.items():
        if name in used:
            continue
        own = skeleton.own_name(name)[0]
        if is_history(name):
            placement.histories.append(entry)
        elif isinstance(entry, PackedWeight) and (place := skeleton.place(name)):
            if place in packed:
                raise CheckpointError(f"{entry} and {packed[place]} are one weight")
            packed[place] = entry
        elif own in skeleton.state:
            _add_float(placement, skeleton, name, entry)
        elif is_harmless(skeleton.model, own, entry.shape):
            placement.unused[name] = entry
        else:
            # An exporter may have rebuilt the experts under names of its own.
            is_expert = isinstance(entry, PackedWeight) and "expert" in name
            strays.append(
                f"nothing consumed {entry}: the config's {type(skeleton.model).__name__} lacks it"
                + (
                    f". {UNKNOWN_LAYOUT}"
                    if is_expert
                    else ", so the weights are those of another model"
                )
            )
    raise_any(strays)
    _resolve_ties(placement, skeleton, packed)
    by_module: dict[str, _Packed] = defaultdict(dict, {each.module: {} for each in rearranged})
    for place, weight in packed.items():
        if place._replace(member=None) in rearranged:
            raise CheckpointError(
                f"{weight} and {rearranged[place._replace(member=None)].weights[0]} are one weight"
            )
        by_module[place.module][place] = weight
    for module, weights in by_module.items():
        placement.layers[module] = sources_of(module, skeleton.layers[module], weights, rearranged)
    _check_floats(placement, skeleton)
    check_bytes(reader, _unstored(placement, skeleton))
    return placement


def _with_prescaled(
    placement: Placement, skeleton: Skeleton, entries: dict[str, Entry]
) -> dict[str, Entry]:
    """Notes each `Prescaled`. A layer's experts run together, so the others become floats too."""
    prescaled = [name for name, entry in entries.items() if isinstance(entry, Prescaled)]
    modules = {place.module for name in prescaled if (place := skeleton.place(name))}
    placement.dequantized += [
        f"{entries[name]}: AWQ left a factor on each column of its input" for name in prescaled
    ]
    others = {
        name: Prescaled.of(entry, None)
        for name, entry in entries.items()
        if modules and isinstance(entry, PackedWeight)
        if (place := skeleton.place(name)) and place.module in modules
    }
    placement.dequantized += [f"{each}: it runs with one that is" for each in others.values()]
    return entries | others


def _weight_name(skeleton: Skeleton, place: Place) -> str:
    """The matrix's key in the float model's `state_dict`."""
    return f"{place.module}.{skeleton.layers[place.module].matrices[place.matrix].name}"


def _add_float(placement: Placement, skeleton: Skeleton, name: str, entry: Entry) -> None:
    own, rearranged = skeleton.own_name(name)
    if isinstance(entry, PackedWeight):
        reason = f"{entry}: {skeleton.why_unpackable(name)}"
        if len(entry.shape) > 2:  # nothing says whether the model wants such a stack with K last
            raise CheckpointError(f"the model cannot run {reason}")
        placement.dequantized.append(reason)
    if not rearranged:
        check_shape(entry, skeleton.state[own].shape)
    placement.floats[name] = entry


def _check_floats(placement: Placement, skeleton: Skeleton) -> None:
    members = {as_member(name) for name in placement.floats}
    for name, entry in placement.floats.items():
        place = None if name.endswith("bias") else skeleton.place(name)
        if place and place.module in placement.layers:
            raise CheckpointError(f"nothing consumed {entry}: its layer's weights are packed")
        # transformers stacks whichever experts it finds, so a gap would shift the later ones.
        member = as_member(name) if place and place.member else None
        if member and member.expert and member._replace(expert=member.expert - 1) not in members:
            raise CheckpointError(f"{entry} is stored, but expert {member.expert - 1} is not")


def _resolve_ties(placement: Placement, skeleton: Skeleton, packed: _Packed) -> None:
    """Finds a stored value for each tied weight that transformers would tie to a packed one.

    It would otherwise be tied to the packed weight's placeholder. Weights that are all stored keep
    their own values, as they do in transformers.
    """
    groups: dict[str, list[str]] = {}
    for follower, leader in tied_weights(skeleton.model).items():
        groups.setdefault(leader, [leader]).append(follower)
    places = {_weight_name(skeleton, place): place for place in packed}
    floats = {skeleton.own_name(name)[0]: entry for name, entry in placement.floats.items()}
    for group in groups.values():
        stored = [name for name in group if name in places or name in floats]
        missing = [name for name in group if name not in stored]
        if not missing or places.keys().isdisjoint(group):
            continue
        # transformers takes the value of the group's first weight. If that is not stored, prefer a
        # float weight to a packed one, which has been rounded.
        donor = group[0] if group[0] in stored else min(stored, key=places.__contains__)
        if donor in floats:
            placement.floats |= dict.fromkeys(missing, floats[donor])
        elif all(skeleton.place(name) for name in missing):
            _share_packed(skeleton, packed, places[donor], missing)
        else:
            weight = packed.pop(places[donor])
            check_shape(weight, skeleton.state[donor].shape)
            placement.floats |= dict.fromkeys([donor, *missing], weight)
            placement.dequantized.append(f"{weight}: it is tied to {brief(missing[0])}")


def _share_packed(skeleton: Skeleton, packed: _Packed, donor: Place, names: list[str]) -> None:
    parts = {place: weight for place, weight in packed.items() if place[:2] == donor[:2]}
    for name in names:
        target = skeleton.place(name)
        assert target is not None
        for place, weight in parts.items():
            member = place.member and place.member._replace(module=target.module)
            packed[target._replace(member=member)] = weight


def _unstored(placement: Placement, skeleton: Skeleton) -> dict[str, torch.Tensor]:
    """The model's tensors that loading would have to allocate and fill by itself."""
    tensors = dict(skeleton.model.named_buffers()) | skeleton.state
    stored = {skeleton.own_name(name)[0] for name in placement.floats}
    for module in placement.layers:
        stored |= {f"{module}.{matrix.name}" for matrix in skeleton.layers[module].matrices}
    ties = tied_weights(skeleton.model)
    stored |= ties.keys() | {leader for follower, leader in ties.items() if follower in stored}
    return {name: tensor for name, tensor in tensors.items() if name not in stored}
