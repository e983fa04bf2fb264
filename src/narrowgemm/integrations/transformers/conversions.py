"""Makes one of a model's tensors from a checkpoint's, by transformers' own rules.

transformers applies those rules only to a whole model at once.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from narrowgemm.checkpoint.shards import Stored
from narrowgemm.integrations.transformers.internals import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class Derivation:
    """How the model's tensor `name` comes from stored ones, perhaps with others split from them.

    Attributes:
        converter: None for a tensor that is only renamed.
        sources: the stored names, each with the pattern of the converter that it matches.
    """

    name: str
    converter: WeightConverter | None
    sources: dict[str, str | None] = field(default_factory=dict)

    def run(self, model: PreTrainedModel, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(next(iter(self.sources)))}
        converter: Any = copy.deepcopy(self.converter)
        for source, pattern in self.sources.items():
            converter.add_tensor(self.name, source, pattern, functools.partial(read, source))
        results = converter.convert(self.name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


@dataclass(frozen=True)
class Derived(Stored):
    """A tensor as the model holds it, which is made from its stored `sources` at each read."""

    sources: Mapping[str, Stored] = field(compare=False)
    derivation: Derivation = field(compare=False)
    model: PreTrainedModel = field(compare=False)

    def read(self) -> Tensor:
        results = self.derivation.run(self.model, lambda name: self.sources[name].read())
        return results[self.name].contiguous()


def derivations(
    model: PreTrainedModel, rules: Iterable[Any], stored: Iterable[str], state: Mapping[str, Any]
) -> list[Derivation]:
    """For the entries of the model's `state` that the `stored` names lead to."""
    rules = copy.deepcopy(list(rules))  # some remember the names that they have seen
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, Derivation] = {}
    prefix, known = model.base_model_prefix, dict(state)
    for source in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(source, renamings, converters, prefix, known)
        if name not in known and source in known:
            name, pattern = source, None
        if name in known:
            converter = None if pattern is None else by_pattern[pattern]
            found.setdefault(name, Derivation(name, converter)).sources[source] = pattern
    return list(found.values())
