"""Reads untrusted JSON, with limits on its size and depth, and checks the type of each value."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from narrowgemm.checkpoint.faults import UNKNOWN_LAYOUT, CheckpointError, brief

_LARGEST_JSON = 100_000_000
_DEEPEST = 64
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Section:
    """An object in a JSON file. A key that holds null counts as absent."""

    entries: dict[str, Any]
    file: Path
    prefix: str = ""

    def fault(self, key: str, expected: str) -> CheckpointError:
        value = self.entries.get(key)
        found = "missing" if value is None else brief(value)
        return CheckpointError(
            f"{self.file}: {brief(self.prefix + key)} is {found}; expected {expected}"
        )

    def unknown(self, key: str, expected: str) -> CheckpointError:
        """For a value that some exporter may well write."""
        return self.fault(key, f"{expected}. {UNKNOWN_LAYOUT}")

    def has(self, key: str) -> bool:
        return self.entries.get(key) is not None

    def get(self, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        value = self.entries[key] if self.has(key) else default
        if type(value) is not kind:
            raise self.fault(key, _KINDS[kind])
        return value

    def list_of(self, key: str, kind: type[Kind]) -> list[Kind]:
        values = self.get(key, list)
        if any(type(value) is not kind for value in values):
            raise self.fault(key, f"a list, each member {_KINDS[kind]}")
        return values

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """The choice as we spell it, whatever the file's letter case."""
        value = self.entries[key] if self.has(key) else default
        for choice in choices:
            if isinstance(value, str) and value.lower() == choice.lower():
                return choice
        raise self.unknown(key, " or ".join(map(repr, choices)))

    def section(self, key: str) -> "Section":
        return Section(self.get(key, dict), self.file, f"{self.prefix}{key}.")


def read_json(file: Path) -> Section:
    document = _parse(file)
    if not isinstance(document, dict):
        raise CheckpointError(f"{file} holds {brief(document)}; expected a JSON object")
    return Section(document, file)


def read_json_list(file: Path) -> list[Section]:
    members = Section({"contents": _parse(file)}, file).list_of("contents", dict)
    return [Section(each, file) for each in members]


def _parse(file: Path) -> Any:
    if not file.is_file():
        raise CheckpointError(f"{file} is missing")
    if (size := file.stat().st_size) > _LARGEST_JSON:
        raise CheckpointError(f"{file} has {size:,} bytes of JSON; the limit is 100 MB")
    too_deep = CheckpointError(f"{file} has JSON nested over {_DEEPEST} levels deep")
    try:
        document = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{file} does not hold valid JSON: {error}") from None
    level: list[Any] = [[document]]
    for _ in range(_DEEPEST + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in members for each in values if isinstance(each, dict | list)]
    if level:
        raise too_deep
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value:
            raise ValueError(f"{brief(key)} has two different values")
        entries[key] = value
    return entries
