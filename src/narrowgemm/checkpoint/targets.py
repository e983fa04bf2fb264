"""The names by which a config tells each loader which layers are packed, and how.

A loader matches them against its own modules, whose names differ from the checkpoint's where it
renames a layer, fuses siblings or drops a prefix. A name that fails to match is often silent: FP8
codes are then loaded without their scales. So every name that a loader may use is listed.
"""

import re
from collections.abc import Collection, Iterable

from narrowgemm import conventions
from narrowgemm.checkpoint.contents import Contents, PackedLayer
from narrowgemm.checkpoint.experts import as_member
from narrowgemm.checkpoint.model_view import ModelView
from narrowgemm.nn.names import IN_BLOCK
from narrowgemm.nn.siblings import named_siblings


def targeted_groups(
    contents: Contents, view: ModelView
) -> list[tuple[list[PackedLayer], list[str]]]:
    """The layers of each scheme, and the config's `targets` for them."""
    groups = []
    for index, layers in enumerate(contents.groups):
        names = {layer.name for layer in layers}
        others = contents.packed.keys() - names
        if index:
            own = every_name(names, view) - others
            groups.append((layers, sorted(own) + _endings(own, every_name(others, view))))
        else:  # to a server, a head is no Linear
            groups.append((layers, ["Linear", *sorted(names & {*conventions.OUTPUT_HEADS})]))
    return groups


def _endings(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Covers layers under any prefix, since servers move a multimodal model's language model."""
    members = {name: as_member(f"{name}.weight") for name in names}
    firsts = [
        name
        for name, each in members.items()
        if not (_is_in_experts(name) and each and each.expert)
    ]
    tails = {found[0] for name in firsts if (found := IN_BLOCK.search(name))}
    taken = {name[dot.end() :] for name in others for dot in re.finditer(r"^|\.", name)}
    return [rf"re:(.*\.)?{re.escape(tail)}$" for tail in sorted(tails - taken)]


def ignored_names(contents: Contents, view: ModelView) -> list[str]:
    """The config's `ignore`."""
    floats = contents.floats | view.float_layers(contents)
    packed = every_name(contents.packed, view)
    names = every_name(floats, view) - packed
    # SGLang also takes a plain name for the end of a longer one. A pattern matches from the start.
    endings = {name[dot.end() :] for name in packed for dot in re.finditer(r"\.", name)}
    anchored = [f"re:{re.escape(name)}$" for name in sorted(names & endings)]
    return sorted(names - endings) + anchored + _patterns(names & floats, packed)


def every_name(layers: Collection[str], view: ModelView) -> set[str]:
    names = set(layers).union(*map(view.other_names, layers))
    fused = {prefix + row.fused for prefix, row, _ in named_siblings(names) if row.fused}
    # The servers learn the format of all experts from the first one, under its usual names.
    members = filter(None, (as_member(f"{name}.weight") for name in names))
    first_experts = {each.name.removesuffix(".weight") for each in members if each.expert == 0}
    return names | first_experts | {name for name in fused if not _is_in_experts(name)}


def _is_in_experts(name: str) -> bool:
    return f".{conventions.EXPERTS}." in name


def _patterns(floats: Iterable[str], packed: Collection[str]) -> list[str]:
    """Covers each wholly float part of the model under any prefix, and any names inside it."""
    holders = {prefix for name in packed for prefix in _prefixes(name)}
    tails = set()
    for name in floats:
        root = next((prefix for prefix in _prefixes(name) if prefix not in holders), None)
        if root is None:
            continue
        if in_block := IN_BLOCK.search(root):
            tails.add(in_block[0])
        elif root != name:  # a part such as "visual"
            tails.add(root.rpartition(".")[2])
    packed_text = "".join(f".{name}.\n" for name in packed)
    return [
        rf"re:(.*\.)?{re.escape(tail)}(\..*)?$"
        for tail in sorted(tails)
        if f".{tail}." not in packed_text
    ]


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
