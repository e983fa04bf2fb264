"""`quant_method` "quark": AMD's Quark."""

import fnmatch
from dataclasses import replace

from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.schemes import Method, Scheme, fp8_blocks, spelt
from narrowgemm.formats.format import NVFP4, Format, block_sides

_ELEMENTS = {
    "fp4": "e2m1",
    "fp6_e2m3": "e2m3",
    "fp6_e3m2": "e3m2",
    "fp8_e4m3": "e4m3",
    "fp8_e5m2": "e5m2",
}
_WHOLE_AXES = {"per_tensor": "tensor", "per_channel": "row"}
_SCALE_FORMATS = {"e8m0": "e8m0", "float32": "fp32"}
# The last two are kept from a source in FP8, for the layers that Quark copies.
_SPELLINGS = [{"scale": each} for each in (".weight_scale", ".weight_scale_inv", ".scale")]
# Rotations that a loader must apply as the model runs. The others are already in the weights.
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


def read_method(section: Section, config: Section) -> Method:
    export = _optional(section, "export")
    export.choice("weight_format", ["real_quantized"], "real_quantized")
    for algorithm in _sections(section, "algo_config"):
        for key in filter(algorithm.entries.get, _ONLINE_ROTATIONS):
            raise algorithm.unknown(key, "false, since we cannot apply a rotation")
    by_class, layers = (_optional(section, f"layer_{kind}quant_config") for kind in ("type_", ""))
    usual = _scheme(
        by_class.section("Linear")
        if by_class.has("Linear")
        else section.section("global_quant_config")
    )
    named = {pattern: _scheme(layers.section(pattern)) for pattern in layers.entries}
    patterns = [pattern for pattern in named if "*" in pattern]

    def choose(layer: str) -> Scheme | None:
        matching = (each for each in patterns if fnmatch.fnmatchcase(layer, each))
        return named.get(layer if layer in named else next(matching, ""), usual)

    variants = {each: spelt(each, _SPELLINGS) for each in (usual, *named.values()) if each}
    has_cache = section.entries.get("kv_cache_quant_config") or export.entries.get("kv_cache_group")
    cache = {"kv_cache_quant_algo": "FP8"} if has_cache else {}
    return Method("quark", list(variants), choose, cache, variants)


def _scheme(layer: Section) -> Scheme | None:
    if layer.has("bias"):
        raise layer.unknown("bias", "none, for a bias in float")
    if not layer.has("weight"):
        return None
    format, first = _format(layer, "weight"), _sections(layer, "weight")[0]
    if format.block == "row" and first.get("ch_axis", int, 0) != 0:
        raise first.unknown("ch_axis", "0, for a scale on each row")
    scheme = Scheme(format, global_scale=".weight_scale_2" if format.scale == "e4m3" else None)
    if format.scale == "e8m0" and isinstance(format.block, tuple):
        along_k = Format(format.element, format.block[1], "e8m0")
        scheme = Scheme(along_k, stored_block=format.block)
    if not layer.has("input_tensors"):
        return scheme
    inputs = _format(layer, "input_tensors")
    is_static = not _sections(layer, "input_tensors")[-1].get("is_dynamic", bool, False)
    input_scale = ".input_scale_2" if inputs == NVFP4 else ".input_scale"
    return replace(scheme, activations=inputs, input_scale=input_scale if is_static else None)


def _format(layer: Section, key: str) -> Format:
    """A second step, if there is one, quantises the scales of the first."""
    steps = _sections(layer, key)
    if len(steps) not in (1, 2):
        raise layer.unknown(key, "one step, or two for NVFP4")
    first = steps[0]
    element = _ELEMENTS[first.choice("dtype", _ELEMENTS)]
    if not first.get("symmetric", bool, True):
        raise first.unknown("symmetric", "true")
    kind = first.choice("qscheme", [*_WHOLE_AXES, "per_group", "per_block"])
    if steps[1:]:
        steps[1].choice("dtype", ["fp8_e4m3"])
        steps[1].choice("qscheme", ["per_tensor"])
        if (element, kind, first.entries.get("group_size")) != ("e2m1", "per_group", 16):
            raise layer.unknown(key, "fp4 in groups of 16, where there are two steps")
        return NVFP4
    if kind in _WHOLE_AXES:
        return Format(element, _WHOLE_AXES[kind], "fp32")
    if kind == "per_block":
        tiles = fp8_blocks(first, "block_size")
        has_bytes = first.entries.get("scale_type") == "float8_e8m0fnu"
        is_mx = has_bytes and block_sides(tiles)[1] == 32
        return Format(element, tiles.block, "e8m0" if is_mx else "fp32")
    if first.get("ch_axis", int, -1) not in (-1, 1):
        raise first.unknown("ch_axis", "-1, for groups along K")
    scale = _SCALE_FORMATS[first.choice("scale_format", _SCALE_FORMATS, "float32")]
    return Format(element, fp8_blocks(first, "group_size").block, scale)


def _optional(section: Section, key: str) -> Section:
    return section.section(key) if section.has(key) else Section({}, section.file)


def _sections(section: Section, key: str) -> list[Section]:
    """Quark writes a list of objects, or one alone, or nothing."""
    if not isinstance(section.entries.get(key), list):
        return [section.section(key)] if section.has(key) else []
    members = enumerate(section.list_of(key, dict))
    return [Section(each, section.file, f"{section.prefix}{key}.{i}.") for i, each in members]
