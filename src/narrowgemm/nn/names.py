"""Patterns for a model's layers, whose dotted names differ mostly in their numbers."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

Kind = TypeVar("Kind", bound=Hashable)


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether it is a run of the dotted parts of any name, to the letter or by shell wildcards."""
    return any(
        f".{pattern}." in f".{name}." or fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
        for name in names
    )


def gathered(kinds: Mapping[str, Kind]) -> list[tuple[str, Kind, list[str]]]:
    """A label, the kind and the names, for those alike but in their layer's or expert's number."""
    alike = defaultdict(list)
    for name, kind in kinds.items():
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), kind].append(name)
    return [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", kind, names)
        for (pattern, kind), names in alike.items()
    ]
