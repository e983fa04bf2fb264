"""The config of compressed-tensors, read and written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from narrowgemm.checkpoint.contents import PackedLayer
from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.schemes import Method, Scheme, declared_cache, fp8_blocks
from narrowgemm.formats.format import (
    MXFP4,
    NAMED_FORMATS,
    NVFP4,
    Format,
    block_sides,
    element_of,
)

NAME = "compressed-tensors"
_FP8_PACKING = "float-quantized"
_PACKINGS = {
    NVFP4: "nvfp4-pack-quantized",
    MXFP4: "mxfp4-pack-quantized",
    NAMED_FORMATS["mxfp6_e2m3"]: "mxfp6-pack-quantized",
    NAMED_FORMATS["mxfp8"]: "mxfp8-quantized",
}
# The dtype in which this layout stores each type of scale. A config names only the narrow ones.
SCALE_DTYPE = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.uint8, "fp32": torch.float32}
_SCALE_DTYPE_NAMES = {scale: str(SCALE_DTYPE[scale]) for scale in ("e4m3", "e8m0")}
# A repeated group can make a match take for ever, and no exporter writes one.
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")


def holds(format: Format) -> bool:
    return format in _PACKINGS or (format.element, format.scale) == ("e4m3", "fp32")


def scheme_for(format: Format, activations: Format | None, calibrated: bool) -> Scheme:
    input_scale = ".input_global_scale" if activations == NVFP4 else ".input_scale"
    return Scheme(
        format,
        data=".weight" if format.element == "e4m3" else ".weight_packed",
        global_scale=".weight_global_scale" if format == NVFP4 else None,
        activations=activations,
        input_scale=input_scale if calibrated else None,
        divides=True,
    )


def read_method(section: Section) -> Method:
    for key in ("transform_config", "moe_sparsity_config"):
        if section.entries.get(key):
            raise section.unknown(key, "none, since we cannot apply it")
    if section.entries.get("sparsity_config"):
        section.section("sparsity_config").choice("format", ["dense"])
    groups = section.section("config_groups")
    targets: dict[str, Scheme] = {}
    patterns: dict[str, re.Pattern[str]] = {}
    for name in groups.entries:
        group = groups.section(name)
        if group.has("weights"):
            scheme = _read_scheme(group, section)
            targets |= dict.fromkeys(group.list_of("targets", str), scheme)
            patterns |= target_patterns(group, "targets", group.list_of("targets", str))
    schemes = list(dict.fromkeys(targets.values()))

    def choose(layer: str) -> Scheme | None:
        """By name, then by pattern, then by class, as compressed-tensors does."""
        if len(schemes) == 1:  # its targets may use the names that a loader gives to the modules
            return schemes[0]
        if layer in targets:
            return targets[layer]
        matching = (target for target in sorted(patterns) if patterns[target].match(layer))
        return targets.get(next(matching, "Linear"))

    return Method(NAME, schemes, choose, declared_cache(section))


def target_patterns(group: Section, key: str, names: Iterable[str]) -> dict[str, re.Pattern[str]]:
    """Those of the names under `key` that are regular expressions, as "re:" marks them."""
    targets = [target for target in names if target.startswith("re:")]
    if any(_REPEATED_GROUP.search(target) for target in targets):
        raise group.fault(key, "patterns that repeat no group")
    try:
        return {target: re.compile(target.removeprefix("re:")) for target in targets}
    except (re.error, RecursionError, OverflowError) as error:
        raise group.fault(key, f"regular expressions ({error})") from None


def _read_scheme(group: Section, whole: Section) -> Scheme:
    format = _read_format(group.section("weights"))
    packings = [_PACKINGS[format]] if format in _PACKINGS else [_FP8_PACKING, "naive-quantized"]
    if group.has("format"):
        group.choice("format", packings)
    else:
        whole.choice("format", [*packings, "mixed-precision"])
    if not group.has("input_activations"):
        return scheme_for(format, None, calibrated=False)
    inputs = group.section("input_activations")
    dynamic = inputs.entries.get("dynamic")
    if dynamic not in (None, False, True, "local"):
        raise inputs.fault("dynamic", "true, false or 'local'")
    return scheme_for(format, _read_format(inputs), calibrated=dynamic is not True)


def _read_format(arguments: Section) -> Format:
    arguments.choice("type", ["float"])
    if not arguments.get("symmetric", bool, True):
        raise arguments.unknown("symmetric", "true")
    strategies = ("tensor", "channel", "token", "block", "group", "tensor_group")
    strategy, bits = arguments.choice("strategy", strategies), arguments.get("num_bits", int)
    if bits == 8 and arguments.entries.get("scale_dtype") != _SCALE_DTYPE_NAMES["e8m0"]:
        if strategy in ("block", "group"):
            return fp8_blocks(arguments, "group_size" if strategy == "group" else "block_structure")
        arguments.choice("strategy", strategies[:3])
        return NAMED_FORMATS["fp8_tensor" if strategy == "tensor" else "fp8_row"]
    for format in _PACKINGS:
        if (element_of(format).bits, format.block) == (bits, arguments.entries.get("group_size")):
            return format
    key = "group_size" if bits in (4, 6, 8) else "num_bits"
    raise arguments.unknown(key, "4 bits in groups of 16 or 32, 6 bits in groups of 32, or 8 bits")


def describe(
    groups: Sequence[tuple[Sequence[PackedLayer], Sequence[str]]],
    ignored: Sequence[str],
    cache_scheme: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """The `quantization_config`. Each group is layers of one scheme, and the targets for them."""
    layers = [layer for members, _ in groups for layer in members]
    described = [_group(members[0], targets, layers) for members, targets in groups]
    packings = {group["format"] for group in described} or {"dense"}
    return {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(described)},
        "ignore": list(ignored),
    } | ({"kv_cache_scheme": cache_scheme} if cache_scheme else {})


def is_spelt_as_groups(format: Format, layers: Iterable[PackedLayer]) -> bool:
    """Whether FP8 weights with blocks along K get the strategy "group", rather than "block".

    The servers take any "block" for 128 x 128, and refuse "group". But compressed-tensors allows a
    partial block at the end of a row only under "block".
    """
    block = format.block
    lengths = (layer.shape[1] for layer in layers if layer.format == format)
    return isinstance(block, int) and not any(length % block for length in lengths)


def _group(
    layer: PackedLayer, targets: Sequence[str], layers: Iterable[PackedLayer]
) -> dict[str, Any]:
    format, inputs = layer.format, None
    if layer.activations is not None:
        calibrated = "local" if layer.activations == NVFP4 else False
        inputs = _arguments(layer.activations, "token", as_groups=True)
        inputs["dynamic"] = True if layer.input_scale is None else calibrated
    weights = _arguments(format, "channel", is_spelt_as_groups(format, layers))
    return {
        "targets": list(targets),
        "format": _PACKINGS.get(format, _FP8_PACKING),
        "weights": weights | {"dynamic": False},
        "input_activations": inputs,
    }


def _arguments(format: Format, row: str, as_groups: bool) -> dict[str, Any]:
    """`row` is the strategy that gives each row a scale."""
    arguments: dict[str, Any] = {
        "type": "float",
        "num_bits": element_of(format).bits,
        "symmetric": True,
    }
    if format.scale in _SCALE_DTYPE_NAMES:
        arguments["scale_dtype"] = _SCALE_DTYPE_NAMES[format.scale]
    if isinstance(format.block, str):
        return arguments | {"strategy": row if format.block == "row" else "tensor"}
    if not as_groups:
        return arguments | {"strategy": "block", "block_structure": list(block_sides(format))}
    strategy = "tensor_group" if format == NVFP4 else "group"
    return arguments | {"strategy": strategy, "group_size": format.block}
