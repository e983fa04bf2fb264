"""A checkpoint's weights, under the names that vLLM gives its layers.

The tensors say which layers are packed. A config's lists of ignored layers are not used: they are
in whichever spelling the exporter saw, and a name that fails to match goes unnoticed.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from narrowgemm import conventions
from narrowgemm.checkpoint.experts import as_member
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry

_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")
_LANGUAGE_MODEL = "language_model"


class Inventory:
    """`entries` are a `Reader`'s. Below, a name is a key of them, and a prefix is vLLM's name.

    Attributes:
        found: the tensors that some linear layer or module of experts has asked for.
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self.found: set[str] = set()
        self._spellings = {name: [name] for name in entries}
        self._blocks: set[str] = set()

    def rename(self, renamed: Callable[[str], str | None]) -> None:
        """Adds a spelling. A model and each model inside it may bring their own rules."""
        for spellings in self._spellings.values():
            if (new := renamed(spellings[-1])) and new not in spellings:
                spellings.append(new)
        self.__dict__.pop("_names", None)
        self.__dict__.pop("_experts", None)

    def spellings(self, name: str) -> Sequence[str]:
        return self._spellings.get(name, [name])

    def add_module(self, prefix: str) -> None:
        """Notes that this process has the numbered block that the module is in."""
        if block := block_of(prefix):
            self._blocks.update(_endings(block))

    def is_in_built_block(self, name: str) -> bool:
        """False for a block of another pipeline stage, a draft layer or a tower that is off."""
        return any(block_of(each) in self._blocks for each in self.spellings(name))

    def weights_of(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
        """The matrices of a linear layer. `fused` gives the members of the model's fused layers."""
        for ending in _endings(prefix):
            parent, dot, last = ending.rpartition(".")
            usual = [row.members for row in conventions.SIBLINGS if row.fused == last]
            for members in ([last], fused.get(last, ()), *usual):
                spelt = (f"{parent}{dot}{member}.weight" for member in members)
                if names := [self._names[each] for each in spelt if each in self._names]:
                    return names
        return []

    def experts_of(self, prefix: str) -> list[str]:
        """Each projection of each expert, or the stacks of them, with any biases."""
        return next((self._experts[each] for each in _endings(prefix) if each in self._experts), [])

    def packed(self, names: Sequence[str]) -> list[PackedWeight]:
        return [each for name in names if isinstance(each := self.entries[name], PackedWeight)]

    @cached_property
    def _names(self) -> dict[str, str]:
        """The tensor that each name stands for. Later updates take precedence.

        A language model inside a multimodal one may leave out the start of its layers' names.
        """
        spelt = [(each, name) for name, all in self._spellings.items() for each in all]
        shortened = sorted(spelt, key=lambda pair: _LANGUAGE_MODEL in pair[0])
        names = {ending: name for each, name in shortened for ending in _endings(each)}
        names |= {name: name for name in self.entries}
        return names | {each: name for each, name in spelt if each != name}

    @cached_property
    def _experts(self) -> dict[str, list[str]]:
        found: dict[str, dict[str, None]] = {}
        for spelling, name in self._names.items():
            if module := experts_module(spelling):
                found.setdefault(module, {})[name] = None
        return {module: list(names) for module, names in found.items()}


def block_of(name: str) -> str | None:
    """The name up to its first number, as in "model.layers.3"."""
    found = _BLOCK.match(name)
    return found and found[0]


def experts_module(name: str) -> str | None:
    """The module of experts that a tensor belongs to, if any."""
    member = as_member(name)
    if member and "expert" in member.module:
        return member.module
    module, found, _ = name.rpartition(f".{conventions.EXPERTS}.")
    return f"{module}.{conventions.EXPERTS}" if found else None


def _endings(prefix: str) -> Iterator[str]:
    """The name, then without each part before its list of blocks, such as "model."."""
    parts = prefix.split(".")
    first_number = next((i for i, part in enumerate(parts) if part.isdigit()), 0)
    for start in range(max(first_number, 1)):
        yield ".".join(parts[start:])
