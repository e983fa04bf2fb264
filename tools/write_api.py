"""Writes docs/api.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import narrowgemm as ng

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_WIDTH = 100
_LISTS = ("Args", "Attributes", "Raises")
_SECTIONS = (*_LISTS, "Returns", "Yields", "Example")
_INTRODUCTION = """\
# API reference

<!-- tools/write_api.py writes this page from the docstrings. Edit those, and run it again. -->

These are all the public functions and classes. Each example runs on a CPU, after `import torch` and
`import narrowgemm as ng`.
"""


def modules(name: str = "ng", module: ModuleType = ng) -> Iterator[tuple[str, ModuleType]]:
    yield name, module
    for key in module.__all__:
        if inspect.ismodule(inner := getattr(module, key)):
            yield from modules(f"{name}.{key}", inner)


def exported(name: str, module: ModuleType) -> dict[str, Any]:
    """A module's public functions and classes, by their full names."""
    values = {key: getattr(module, key) for key in sorted(module.__all__, key=str.lower)}
    return {f"{name}.{key}": value for key, value in values.items() if not inspect.ismodule(value)}


def members(name: str, value: Any) -> dict[str, Any]:
    """A class's public methods and properties that the package defines and documents."""
    bases = inspect.getmro(value) if inspect.isclass(value) else ()
    ours = [base for base in reversed(bases) if base.__module__.startswith("narrowgemm")]
    keys = {key for base in ours for key in vars(base) if not key.startswith("_")}
    found = {f"{name}.{key}": getattr(value, key, None) for key in sorted(keys)}
    return {
        key: member
        for key, member in found.items()
        if (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__
    }


def page() -> str:
    contents, body = ["| module | names |", "|---|---|"], []
    for module_name, module in modules():
        entries = exported(module_name, module)
        links = [f"[{name.rpartition('.')[2]}](#{_anchor(name)})" for name in entries]
        contents.append(f"| `{module_name}` | {', '.join(links)} |")
        body += [f"## {module_name}", _docstring(module).partition("\n\n")[0]]
        for name, value in entries.items():
            body += _entry("###", name, value)
            for member_name, member in members(name, value).items():
                body += _entry("####", member_name, member)
    return "\n\n".join([_INTRODUCTION.rstrip(), "\n".join(contents), *filter(None, body)]) + "\n"


def _anchor(name: str) -> str:
    return name.lower().replace(".", "")


def _docstring(value: Any) -> str:
    """Never an inherited one, which would be torch's and vary with its version."""
    return inspect.cleandoc(value.__doc__ or "")


def _entry(level: str, name: str, value: Any) -> Iterator[str]:
    yield f"{level} {name}"
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"A `{value.__bases__[0].__name__}`."
    elif callable(value):
        yield f"```python signature\n{_signature(name, value)}\n```"
    # A section runs from its heading to the next line that is not indented.
    pattern = rf"^({'|'.join(_SECTIONS)}):\n((?:(?: .*)?(?:\n|\Z))+)"
    yield re.sub(pattern, _section, _docstring(value), flags=re.MULTILINE).strip()


def _section(found: re.Match[str]) -> str:
    title, text = found[1], textwrap.dedent(found[2]).strip()
    if title == "Example":
        return f"```pycon\n{text}\n```\n\n"
    if title not in _LISTS:
        return f"{title}: {text}\n\n"
    items = []
    for item in re.split(r"\n(?=\S)", text):
        names, _, meaning = " ".join(item.split()).partition(": ")
        items.append(f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {meaning}\n")
    return f"{'Arguments' if title == 'Args' else title}:\n\n{''.join(items)}\n"


def _signature(name: str, value: Any) -> str:
    """Without annotations, whose spelling depends on the versions of Python and torch."""
    words, previous = [], None
    for parameter in inspect.signature(value).parameters.values():
        starts_keywords = previous not in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        if parameter.kind == parameter.KEYWORD_ONLY and starts_keywords:
            words.append("*")
        if parameter.name != "self":
            words.append(str(parameter.replace(annotation=parameter.empty)))
        previous = parameter.kind
    line = f"{name}({', '.join(words)})"
    if len(line) <= _WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {word},\n" for word in words) + ")"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
