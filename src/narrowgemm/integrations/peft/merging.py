"""Makes a float checkpoint read as if an adapter had been merged into it."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowgemm.checkpoint.adapters import Adapter
from narrowgemm.checkpoint.experts import stacks_for
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.reader import Reader, layer_order
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.integrations.peft.merged_model import MergedModel
from narrowgemm.integrations.peft.reading import new_vocabulary
from narrowgemm.integrations.transformers.configs import is_known, model_class_and_config
from narrowgemm.integrations.transformers.internals import tied_weights
from narrowgemm.integrations.transformers.placement import place_entries
from narrowgemm.integrations.transformers.rearranging import rearranged_stacks
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton

_TIE = "tie_word_embeddings"


@dataclass(frozen=True)
class _Merged(Stored):
    """`compute` gives the whole tensor, or with an index one matrix of a stack."""

    compute: Callable[..., Tensor]

    def member(self, index: int) -> Stored:
        compute = functools.partial(self.compute, index)
        return dataclasses.replace(self, shape=self.shape[1:], compute=compute)

    def read(self) -> Tensor:
        with torch.no_grad():
            return self.compute().contiguous()


def merge_adapter(reader: Reader, adapter: Adapter) -> list[str]:
    """Changes the reader's entries and config. Returns the names of the entries that changed."""
    if not is_known(reader.config):
        raise CheckpointError(
            f"transformers lacks the architecture of {reader.folder}, so the adapter cannot be "
            "matched to its tensors. Merge it with PEFT, save that model, and quantise it"
        )
    skeleton = Skeleton.of(reader)
    place_entries(reader, skeleton)  # which raises unless the tensors fit the model
    if (vocabulary := new_vocabulary(adapter, skeleton.model)) is not None:
        _change_config(reader, "vocab_size", vocabulary)
        skeleton = Skeleton.of(reader)
    model = MergedModel(skeleton.model, adapter)
    _join_stacks(reader, skeleton, model.changed)
    merger = _Merger(reader, skeleton, model)
    entries = merger.changed_entries()
    if not merger.keeps_ties():
        _change_config(reader, _TIE, False)
        entries |= merger.entries_of_tied_weights()
    merged = reader.entries | entries
    reader.entries = {name: merged[name] for name in sorted(merged, key=layer_order)}
    return [name for name in reader.entries if isinstance(entries.get(name), _Merged)]


def _join_stacks(reader: Reader, skeleton: Skeleton, changed: set[str]) -> None:
    """Changed experts that are stored in parts of their own order become the model's stacks."""
    floats = {name: each for name, each in reader.entries.items() if isinstance(each, Stored)}
    for names, stacks in rearranged_stacks(floats, skeleton):
        if changed.intersection(stacks):
            others = {name: each for name, each in reader.entries.items() if name not in names}
            reader.entries = others | stacks


class _Merger:
    """Maps the model's tensors to the checkpoint's, which may have other names and layouts."""

    def __init__(self, reader: Reader, skeleton: Skeleton, model: MergedModel) -> None:
        self.model, self._skeleton = model, skeleton
        self._stored = [each for each in reader.entries.values() if isinstance(each, Stored)]
        self._ties = tied_weights(skeleton.model)
        # The source of each tensor that is stored as the model holds it, or is tied to one.
        named = ((skeleton.own_name(each.name), each) for each in self._stored)
        self._sources = {own: each for (own, operations), each in named if not operations}
        for follower, leader in self._ties.items():
            if follower in self._sources:
                self._sources.setdefault(leader, self._sources[follower])
        for follower, leader in self._ties.items():
            if leader in self._sources:
                self._sources.setdefault(follower, self._sources[leader])

    def changed_entries(self) -> dict[str, Stored]:
        entries, reached = {}, set(self._sources)
        for stored in self._stored:
            own = self._skeleton.own_name(stored.name)[0]
            if own in self.model.changed:
                entries[stored.name] = self._entry(stored, own)
                reached.add(own)
        raise_any(
            [
                f"the adapter changes {brief(name)}, which the base model stores in no tensor of "
                "its own. Merge it with PEFT, save that model, and quantise it"
                for name in sorted(self.model.changed - reached)
            ]
        )
        return entries

    def keeps_ties(self) -> bool:
        """An adapter on the head alone, for one, gives it other values than the embeddings.

        PEFT's own merge would then change both, and so give another model than the one trained.
        """
        pairs = [pair for pair in self._ties.items() if self.model.changed.intersection(pair)]
        return all(torch.equal(self._whole(one), self._whole(other)) for one, other in pairs)

    def entries_of_tied_weights(self) -> dict[str, Stored]:
        """For those that the checkpoint does not store."""
        stored = {self._skeleton.own_name(each.name)[0] for each in self._stored}
        names = [name for name in {*self._ties, *self._ties.values()} if name not in stored]
        sources = {name: dataclasses.replace(self._sources[name], name=name) for name in names}
        return {
            name: self._entry(source, name) if name in self.model.changed else source
            for name, source in sources.items()
        }

    def _entry(self, stored: Stored, own: str) -> Stored:
        place, shape = self._skeleton.place(stored.name), stored.shape
        is_stored_as_held = not self._skeleton.own_name(stored.name)[1]
        is_stack = len(shape) == 3 and (
            self.model.is_updated_by_expert(own) or not self.model.has_update(own)
        )
        compute: Callable[..., Tensor]
        if place and place.member and stored.name.endswith(".weight"):
            compute = functools.partial(self._projection, stored, own, place)
        elif is_stack and (is_stored_as_held or self._skeleton.flips(stored) is not None):
            compute = functools.partial(self._stack, stored, own)
        elif is_stored_as_held:
            compute, shape = functools.partial(self._whole, own), self._skeleton.state[own].shape
        else:
            raise CheckpointError(
                f"the adapter changes {brief(own)}, which transformers rearranges from {stored}. "
                "Merge it with PEFT, save that model, and quantise it"
            )
        return _Merged(stored.name, stored.version, stored.dtype, tuple(shape), 0, compute)

    def _whole(self, own: str, *index: int) -> Tensor:
        has_update = self.model.has_update(own)
        values = self.model.merged(own, self._unmerged) if has_update else self._unmerged(own)
        return values[index]

    def _unmerged(self, own: str) -> Tensor:
        source, replacement = self._sources[own], self.model.replacement(own)
        return source.read() if replacement is None else replacement.to(source.dtype, copy=True)

    def _stack(self, stored: Stored, own: str, expert: int | None = None) -> Tensor:
        if expert is None:
            return torch.stack([self._stack(stored, own, each) for each in range(stored.shape[0])])
        flips = self._skeleton.flips(stored)
        return self._expert(stored.member(expert), own, expert, lambda m: m.mT if flips else m)

    def _projection(self, stored: Stored, own: str, place: Place) -> Tensor:
        experts = self._skeleton.layers[place.module].experts
        assert experts is not None and place.member is not None
        stack, transposed = stacks_for(experts.activation)[place.matrix], experts.down.transposed
        rows = stack.rows(place.member.projection, stored.shape[0] * len(stack.projections))
        return self._expert(
            stored, own, place.member.expert, lambda m: (m.mT if transposed else m)[rows]
        )

    def _expert(
        self, stored: Stored, own: str, expert: int, as_stored: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`as_stored` takes the part that `stored` holds from an expert's matrix in the model."""
        replacement = self.model.replacement(own)
        values = stored.read() if replacement is None else as_stored(replacement[expert])
        values = values.to(stored.dtype)
        if not self.model.has_update(own):
            return values.clone()
        return values + as_stored(self.model.update_of_expert(own, expert)).to(stored.dtype)


def _change_config(reader: Reader, key: str, value: int | bool) -> None:
    """Sets it in the language model's part of the config too, where there is one."""
    before = _other_settings(reader, key)
    entries = copy.deepcopy(reader.config.entries)
    text = entries.get("text_config")
    for part in [entries, text] if isinstance(text, dict) else [entries]:
        if key in part or key == _TIE or part is text or text is None:
            part[key] = value
    reader.config = dataclasses.replace(reader.config, entries=entries)
    after = _other_settings(reader, key)
    if moved := [name for name in before if before[name] != after.get(name)]:
        raise CheckpointError(
            f"the merged model needs {key}={value}, which would also change its {moved[0]}. "
            "Keep the adapter apart from the model"
        )


def _other_settings(reader: Reader, key: str) -> dict[str, Any]:
    """T5's `tie_word_embeddings`, for one, also decides whether it scales its output."""
    settings = model_class_and_config(reader)[1].get_text_config().to_dict()
    return {name: value for name, value in settings.items() if name != key}
