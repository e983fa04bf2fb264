"""How a quantised weight is laid out in a checkpoint. Only a config says which way applies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from narrowgemm.checkpoint.documents import Section
from narrowgemm.formats.format import Format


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


@dataclass(frozen=True)
class Method:
    """What a config declares. `choose` gives a layer's scheme, or None if it declares none."""

    name: str
    schemes: Sequence[Scheme]
    choose: Callable[[str], Scheme | None]
    cache_scheme: Mapping[str, Any]  # the config's entries that declare a quantised KV cache


def uniform(name: str, scheme: Scheme, cache_scheme: Mapping[str, Any]) -> Method:
    return Method(name, [scheme], lambda _: scheme, cache_scheme)


def declared_cache(*sections: Section) -> dict[str, Any]:
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    return {key: each.entries[key] for each in reversed(sections) for key in keys if each.has(key)}


def fp8_blocks(section: Section, key: str, scale: str = "fp32") -> Format:
    """The FP8 format whose tile, or length along K, is under `key`."""
    try:
        return Format("e4m3", section.entries.get(key, ()), scale)
    except (TypeError, ValueError):
        raise section.fault(key, "a block of 16 to 512 along K, in powers of two") from None
