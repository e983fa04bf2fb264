"""How a quantised weight is laid out in a checkpoint. Only a config says which way applies."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from narrowgemm.checkpoint.documents import Section
from narrowgemm.conventions import STORED_STACKS
from narrowgemm.formats.format import Block, Format


@dataclass(frozen=True)
class Scheme:
    """A weight's format, and what follows its layer's name in the name of each stored part."""

    format: Format
    data: str = ".weight"
    scale: str = ".weight_scale"
    global_scale: str | None = None
    activations: Format | None = None
    input_scale: str | None = None  # of the activations, where calibration fixed it
    divides: bool = False  # NVFP4's global scales are stored as divisors
    weight: str = ".weight"  # the suffix that the weight would have in a float checkpoint
    data_in_blocks: bool = False  # the data's last axis is split into [blocks, bytes]
    transposed: bool = False  # codes and scales have N last. Only a stack's shapes tell this.
    row_scales_as_column: bool = False  # they are [E, N, 1], even beside codes that have N last
    swizzled: bool = False  # each matrix's scales are in tiles of 128 x 4
    stored_block: Block | None = None  # one stored scale serves this, which is several blocks
    pre_scale: str | None = None  # a factor on each column of the input, in layers that have it
    input_amax: bool = False  # the input's largest value is stored, in place of its scale
    unused: str | None = None  # a part that only repeats what the others say

    @property
    def stored_format(self) -> Format:
        """`format`, with the blocks that the stored scales have."""
        if self.stored_block is None:
            return self.format
        return Format(self.format.element, self.stored_block, self.format.scale)


# A row of fields of `Scheme`: one way in which an exporter names and arranges a weight's parts.
Spelling = Mapping[str, Any]


def spelt(scheme: Scheme, spellings: Iterable[Spelling]) -> list[Scheme]:
    """The scheme in each spelling. A row only renames the global and input scales that it has."""
    optional = ("global_scale", "input_scale")
    lacking: Spelling = {part: None for part in optional if not getattr(scheme, part)}
    return [replace(scheme, **{**row, **lacking}) for row in spellings]


def for_stacks(*spellings: Spelling) -> list[Spelling]:
    """The rows for each stack of experts, whose name takes the place of "{}"."""
    return [
        {"data": f".{stack}", "weight": f".{stack}"}
        | {key: each.format(stack) if isinstance(each, str) else each for key, each in row.items()}
        for stack in STORED_STACKS
        for row in spellings
    ]


@dataclass(frozen=True)
class Method:
    """What a config declares. `choose` gives a layer's scheme, or None if it declares none.

    One config may stand for several spellings of a scheme, which `variants` then lists. They differ
    in their parts' names, dtypes or shapes, so a layer's tensors fit only the right one.
    """

    name: str
    schemes: Sequence[Scheme]
    choose: Callable[[str], Scheme | None]
    cache_scheme: Mapping[str, Any]  # the config's entries that declare a quantised KV cache
    variants: Mapping[Scheme, Sequence[Scheme]] = field(default_factory=dict)

    def variants_of(self, scheme: Scheme) -> Sequence[Scheme]:
        return self.variants.get(scheme, [scheme])


def uniform(name: str, variants: Sequence[Scheme], cache_scheme: Mapping[str, Any]) -> Method:
    """Every layer has the first scheme, or else another of them."""
    usual = variants[0]
    return Method(name, [usual], lambda _: usual, cache_scheme, {usual: variants})


def declared_cache(*sections: Section) -> dict[str, Any]:
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    return {key: each.entries[key] for each in reversed(sections) for key in keys if each.has(key)}


def fp8_blocks(section: Section, key: str, scale: str = "fp32") -> Format:
    """The FP8 format whose tile, or length along K, is under `key`."""
    block = section.entries.get(key, ())
    if not isinstance(block, str):  # which `Format` would take for "row" or "tensor"
        with contextlib.suppress(TypeError, ValueError):
            return Format("e4m3", block, scale)
    raise section.unknown(key, "a block of 16 to 512 along K, in powers of two")
