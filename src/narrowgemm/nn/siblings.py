"""Layers that a server fuses into one product, and that must therefore share a global scale."""

import ast
import functools
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.conventions import SIBLINGS, Siblings
from narrowgemm.formats import rules
from narrowgemm.formats.format import Format

Item = TypeVar("Item", bound=Hashable)


def sibling_groups(in_features: Mapping[str, int], model: Module | None = None) -> list[list[str]]:
    """The groups of two or more among the layers that `in_features` names.

    With `model`, they include the layers of a transformers module that read the same tensor,
    since vLLM's transformers backend fuses those whatever their names.
    """
    groups = [members for _, _, members in named_siblings(in_features)]
    if model is not None:
        groups += _fed_alike(model)
    of_one_size = defaultdict(list)
    for index, group in enumerate(groups):
        for name in filter(in_features.__contains__, group):
            of_one_size[index, in_features[name]].append(name)
    return [group for group in merged(of_one_size.values()) if len(group) > 1]


def named_siblings(layers: Iterable[str]) -> Iterator[tuple[str, Siblings, list[str]]]:
    """For each row of `SIBLINGS` and each parent: its prefix, the row, and the members present."""
    names = dict.fromkeys(layers)
    for prefix in dict.fromkeys(name[: name.rfind(".") + 1] for name in names):
        for row in SIBLINGS:
            members = [prefix + each for each in row.members if prefix + each in names]
            if len(members) > 1 and f"{prefix}{row.unless}" not in names:
                yield prefix, row, members


def merged(groups: Iterable[Iterable[Item]]) -> list[list[Item]]:
    """Joins the groups that have an item in common."""
    group_of: dict[Item, list[Item]] = {}
    for group in groups:
        union = list(dict.fromkeys(each for item in group for each in group_of.get(item, [item])))
        group_of |= dict.fromkeys(union, union)
    return list({id(group): group for group in group_of.values()}.values())


def shared_global_scale(amaxes: Iterable[Tensor], format: Format, scale_rule: str | None) -> float:
    """The global scale that `quantize` would find for the matrices stacked into one."""
    amax = torch.stack([each.float().cpu() for each in amaxes]).max()
    limit = rules.global_range(format, rules.as_rule(scale_rule, format))
    return rules.stretch_to(limit, amax).reciprocal().item()


def amax_of(weight: Tensor) -> Tensor:
    """NaN if the weight holds one. It makes no copy of the weight."""
    return torch.stack(weight.detach().aminmax()).abs().max()


def _fed_alike(model: Module) -> Iterator[list[str]]:
    for name, module in model.named_modules(remove_duplicate=False):
        # The second package holds the code that comes with a checkpoint.
        if type(module).__module__.startswith(("transformers.", "transformers_modules.")):
            for children in _children_fed_alike(type(module).forward):
                yield [f"{name}.{child}".lstrip(".") for child in children]


@functools.cache
def _children_fed_alike(forward: Callable[..., object]) -> list[list[str]]:
    try:
        source = inspect.getsource(forward)
    except OSError:  # there is no source, and so vLLM cannot rewrite it either
        return []
    calls = _CallsByArgument()
    calls.visit(ast.parse(textwrap.dedent(source)))
    return list(calls.children.values())


class _CallsByArgument(ast.NodeVisitor):
    """Collects each `self.child(variable)`, by the variable and the assignment that it reads."""

    def __init__(self) -> None:
        self.children: dict[tuple[str, int], list[str]] = defaultdict(list)
        self._assignments: dict[str, int] = defaultdict(int)

    def visit_Assign(self, node: ast.Assign) -> None:
        # In `x = self.child(x)` the call comes first.
        for each in (node.value, *node.targets):
            self.visit(each)

    def visit_Name(self, node: ast.Name) -> None:
        self._assignments[node.id] += isinstance(node.ctx, ast.Store)

    def visit_Call(self, node: ast.Call) -> None:
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), child), [ast.Name(variable)], []):
                self.children[variable, self._assignments[variable]].append(child)
        self.generic_visit(node)
