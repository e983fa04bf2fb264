"""Patterns for a model's layers, whose dotted names differ mostly in their numbers."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from narrowgemm.errors import require_one_of, wrong_type

Kind = TypeVar("Kind", bound=Hashable)
Value = TypeVar("Value")

# Finds a name from its list of blocks on, as in "layers.3.mlp.gate".
IN_BLOCK = re.compile(r"[^.]+\.\d+(\..*|$)")


def as_patterns(argument: str, given: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(given, Iterable):
        raise wrong_type(argument, given, "a list of module names")
    patterns = (given,) if isinstance(given, str) else tuple(given)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise wrong_type(f"a name in {argument}", pattern, "a string")
    return patterns


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether it is a run of the dotted parts of any name, to the letter or by shell wildcards."""
    return any(
        f".{pattern}." in f".{name}." or fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
        for name in names
    )


def require_match(argument: str, pattern: str, names: Collection[str], expected: str) -> None:
    if not matches(pattern, names):
        spellings = {each for name in names for each in (name, *name.split(".")) if each}
        require_one_of(f"a name in {argument}", pattern, spellings, expected)


def enclosing(name: str, by_module: Mapping[str, Value]) -> Value | None:
    """The entry for this module, or else for the nearest one around it. "" is the whole model."""
    while name and name not in by_module:
        name = name.rpartition(".")[0]
    return by_module.get(name)


def gathered(kinds: Mapping[str, Kind]) -> list[tuple[str, Kind, list[str]]]:
    """A label, the kind and the names, for those alike but in their layer's or expert's number."""
    alike = defaultdict(list)
    for name, kind in kinds.items():
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), kind].append(name)
    return [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", kind, names)
        for (pattern, kind), names in alike.items()
    ]
