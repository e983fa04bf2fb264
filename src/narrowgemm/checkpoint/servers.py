"""What vLLM and SGLang make of a checkpoint in the compressed-tensors layout.

This is read from the source of vLLM 0.36.0 and SGLang 1.0.1, for NVIDIA GPUs and default flags.
Neither checks that every parameter of a quantised model was loaded, and SGLang skips most tensors
that it does not know, so many mismatches are silent.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from narrowgemm import conventions
from narrowgemm.checkpoint.compressed import is_spelt_as_groups
from narrowgemm.checkpoint.contents import Contents, PackedLayer, Verdict, verdict_from
from narrowgemm.checkpoint.experts import as_member
from narrowgemm.formats.format import NAMED_FORMATS, NVFP4, block_sides, element_of
from narrowgemm.nn.siblings import named_siblings

_TILE = 128
_FP8_TILES = NAMED_FORMATS["fp8_128x128"]
_NONE, _STATIC_NVFP4, _STATIC_FP8 = "float", "calibrated nvfp4", "calibrated fp8_tensor"
# Given one of these, a server quantises inputs in whichever way its kernel for the weights does.
_DYNAMIC = {"fp8_tensor", "fp8_row", "fp8_1x128", "mxfp8", "mxfp4"}


class _Accepted(NamedTuple):
    """For each format of weights, the inputs that a server has a kernel for."""

    dense: Mapping[str, set[str]]
    experts: Mapping[str, set[str]]


_VLLM_MICROSCALED = {
    "nvfp4": {_NONE, _STATIC_NVFP4},
    "mxfp4": {_NONE, *_DYNAMIC},
    "mxfp6_e2m3": {_NONE, "mxfp8"},
    "mxfp8": {_NONE, *_DYNAMIC},
}
_FP8_DENSE = dict.fromkeys(("fp8_tensor", "fp8_row"), {_NONE, _STATIC_FP8, *_DYNAMIC})  # noqa: RUF024
# Both from compressed_tensors.py and compressed_tensors_moe.py, and the schemes that they choose.
_VLLM = _Accepted(
    dense=_VLLM_MICROSCALED | _FP8_DENSE | {"fp8_128x128": {_NONE, *_DYNAMIC}},
    experts=_VLLM_MICROSCALED
    | {"fp8_tensor": {_STATIC_FP8}, "fp8_row": {"fp8_row"}, "fp8_128x128": _DYNAMIC - {"fp8_row"}},
)
_SGLANG_FP4 = {"nvfp4": {_NONE, _STATIC_NVFP4}, "mxfp4": {_NONE, *_DYNAMIC}}
_SGLANG = _Accepted(
    dense=_SGLANG_FP4 | _FP8_DENSE | {"fp8_128x128": _DYNAMIC},
    experts=_SGLANG_FP4
    | {"fp8_tensor": {_STATIC_FP8, "fp8_tensor"}, "fp8_row": {"fp8_row"}, "fp8_128x128": _DYNAMIC},
)
# SGLang registers MXFP4 experts under a name that only these models' loaders translate.
_SGLANG_FINDS_MXFP4_EXPERTS = {"deepseek_v2", "deepseek_v3", "deepseek_v32", "qwen3_5_moe_text"}
# Both build these in float: the indexer and the compressors of DeepSeek's sparse attention.
_BUILT_IN_FLOAT = re.compile(r"\bindexer\.(wk|weights_proj)$|\bcompressor\.")
_BLOCK_DIAGONAL = re.compile(r"\.wo_a$")  # of DeepSeek-V4
# The beginnings of the model types whose layers in vLLM do not all call a quantisation method.
OWN_KERNELS_IN_VLLM = ("deepseek_v4",)
_LLAMA4_PERMUTED = re.compile(r"\blayers\.\d+\.self_attn\.[qk]_proj$")
# vLLM quantises the head of these, if a target names it. Some other models' heads stay in float.
_VLLM_PACKS_HEAD = {
    *("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "granite", "granitemoe"),
    *("deepseek_v2", "deepseek_v3", "glm4", "glm4_moe", "minimax_m2"),
}
# The layers that SGLang's models call what their checkpoints do.
_SGLANG_KEEPS_NAME = re.compile(
    r"\.\d+\.(self_attn|mlp(\.shared_experts?)?)\.([qkvo]|qkv|gate|up|gate_up|down|(q|kv)_[ab])_proj"
)


class Hazards(NamedTuple):
    """What only the model, and not the checkpoint's names, can show."""

    unshared: Sequence[Sequence[str]]  # groups of siblings whose global scales differ
    split: Sequence[str]  # see `ModelView.split_layers`
    tables: Sequence[str]  # the packed embeddings


def vllm_verdict(contents: Contents, hazards: Hazards) -> Verdict:
    def misreadings() -> Iterator[str]:
        yield from _misreadings_of_both(contents, hazards)
        for layer in _llama4_permuted(contents):
            if block_sides(layer.format)[0] > 1:
                yield f"it reorders the rows of {layer.name}, whose tiles then have other scales"

    def failures() -> Iterator[str]:
        yield from _failures_of_both(contents, _VLLM)
        for layer in _falcon_sorted(contents):
            if block_sides(layer.format)[0] > 1:
                yield f"it sorts the rows of {layer.name} by head, and a tile spans several"
        for name in filter(_is_head, contents.packed):
            if not _vllm_packs_head(contents, contents.packed[name]):
                yield f"it may build {name} in float"

    return verdict_from(misreadings(), failures())


def plugin_refusal(contents: Contents, split: Sequence[str]) -> str | None:
    """Why vLLM would not open it even with `--quantization narrowgemm`, which raises on these."""

    def reasons() -> Iterator[str]:
        types = contents.model_types
        if contents.has_adapter:
            yield "an adapter lies beside the weights"
        for name in split:
            yield f"it expects {name} inside a larger tensor"
        if any(each.startswith(OWN_KERNELS_IN_VLLM) for each in types):
            yield "its model passes weights to kernels of its own"
        for layer in _llama4_permuted(contents) + _falcon_sorted(contents):
            if block_sides(layer.format)[0] > 1:
                yield f"it reorders the rows of {layer.name}, and the tiles' scales cannot follow"
        for layer in contents.packed.values():
            if "gpt2" in types and layer.format.element == "e4m3":
                yield "it transposes GPT-2's FP8 weights, and not their scales"
        for name in _tied_heads(contents):
            yield f"it ties {name} to the embedding"
        kinds: dict[tuple[str, bool], set[object]] = {}
        for name in (*contents.packed, *contents.floats):
            if (member := as_member(f"{name}.weight")) and "expert" in member.module:
                packed = contents.packed.get(name)
                product = member.module, member.projection == conventions.DOWN
                kinds.setdefault(product, set()).add(packed and (packed.format, _inputs_of(packed)))
        for (module, is_down), found in kinds.items():
            other = kinds.get((module, not is_down), found)
            if len(found) > 1 or (None in found) != (None in other):
                yield f"the experts of {module} are not all quantised alike"

    return next(reasons(), None)


def sglang_verdict(contents: Contents, hazards: Hazards) -> Verdict:
    def misreadings() -> Iterator[str]:
        yield from _misreadings_of_both(contents, hazards)
        for name in contents.packed:
            if _is_head(name) or not re.search(r"\.\d+\.", f".{name}."):
                yield f"it may build {name} in float, as it does heads and projectors"
        for layer in _llama4_permuted(contents):
            if layer.format.block != "tensor":
                yield f"it reorders the rows of {layer.name} without their scales"
        for layer in (layer for group in contents.groups[1:] for layer in group):
            if not (layer.member or _SGLANG_KEEPS_NAME.search(layer.name)):
                yield f"it may call {layer.name} by another name, and so miss its format"
        formats = {str(layer.format) for layer in contents.experts}
        if "mxfp4" in formats and contents.model_types.isdisjoint(_SGLANG_FINDS_MXFP4_EXPERTS):
            yield "it skips this model's experts in mxfp4"
        if "opt" in contents.model_types and any("out_proj" in name for name in contents.floats):
            yield "it calls OPT's out_proj by another name, and so takes a float one for packed"

    def failures() -> Iterator[str]:
        yield from _failures_of_both(contents, _SGLANG)
        for layer in contents.packed.values():
            if layer.name.endswith("kv_b_proj") and element_of(layer.format).bits < 8:
                yield f"it reads {layer.name} directly, and only in float or FP8"
        for layer in contents.experts:
            hidden, inner = layer.shape
            is_down = layer.member and layer.member.projection == conventions.DOWN
            if is_down and layer.format == NVFP4 and (hidden % 128 or inner % 64):
                yield "its nvfp4 experts need sizes in multiples of 128 and 64"

    return verdict_from(misreadings(), failures())


def _misreadings_of_both(contents: Contents, hazards: Hazards) -> Iterator[str]:
    packed, model_types = contents.packed, contents.model_types
    if contents.has_adapter:
        yield "it would run the model without the adapter beside its weights"
    for name in hazards.split:
        yield f"it expects {name} inside a larger tensor"
    for name in hazards.tables:
        yield f"it has no packed form of the embedding {name}"
    for name in _tied_heads(contents):
        yield f"it ties {name} to the embedding, and skips the packed one"
    for group in hazards.unshared:
        yield f"it gives {group[0]} and the layers fused with it one global scale"
    for _, row, names in named_siblings([*packed, *sorted(contents.floats)]):
        # A row without a name is fused in only some models, which keep its float members apart.
        names = names if row.fused else [name for name in names if name in packed]
        if len({_scheme_of(packed.get(name)) for name in names}) > 1:
            yield f"it fuses {' and '.join(names)}, which are not quantised alike"
    if contents.experts and "gpt_oss" in model_types:
        yield "it reads gpt-oss's experts only from OpenAI's own layout, and skips these"
    as_groups = {
        each
        for each in {layer.format for layer in packed.values()}
        if is_spelt_as_groups(each, packed.values())
    }
    mixtures = _mixtures(contents)
    for layer in packed.values():
        format = layer.format
        is_in_tiles = format.scale == "fp32" and not isinstance(format.block, str)
        if layer.lacks_calibration:
            yield "it takes the missing scales of nvfp4 inputs from uninitialised memory"
        if is_in_tiles and format != _FP8_TILES and format not in as_groups:
            yield f"it takes the tiles of {format} for 128 x 128"
        if is_in_tiles and layer.member and layer.input_scale is not None:
            yield "it gives experts in FP8 tiles a kernel that takes no calibrated input scale"
        if _is_router(layer.name, mixtures) or _BUILT_IN_FLOAT.search(layer.name):
            yield f"it builds {layer.name} in float, and drops its scales"
        if layer.member and layer.member.projection == conventions.GATE_UP:
            yield f"it expects the gate and up of {layer.name} apart"
        if _BLOCK_DIAGONAL.search(layer.name) and format != _FP8_TILES:
            yield f"it reads {layer.name} directly, and only in float or in FP8 tiles"
        if "gpt2" in model_types and format.element == "e4m3":
            yield "it transposes GPT-2's FP8 weights, and not their scales"


def _failures_of_both(contents: Contents, accepted: _Accepted) -> Iterator[str]:
    for layer in contents.packed.values():
        kind, table = ("experts", accepted.experts) if layer.member else ("layers", accepted.dense)
        inputs = _inputs_of(layer)
        if inputs not in table.get(str(layer.format), ()):
            yield f"it has no kernel for {kind} with {layer.format} weights and {inputs} inputs"
    for _, row, names in named_siblings(contents.packed):
        # The last part may end in a partial tile, unless experts are stacked after it.
        for layer in map(contents.packed.__getitem__, names if row.fused else ()):
            is_last = layer.name == names[-1] and not layer.member
            if layer.format == _FP8_TILES and layer.shape[0] % _TILE and not is_last:
                yield f"it fuses {layer.name}, whose rows end inside a tile"
    schemes: dict[str, tuple[object, ...]] = {}
    for layer in contents.experts:
        scheme = layer.format, _inputs_of(layer)
        if layer.member and schemes.setdefault(layer.member.module, scheme) != scheme:
            yield f"it needs one format for all projections of {layer.member.module}"
    if contents.cache_scheme and contents.cache_scheme.get("num_bits") != 8:
        yield "it takes only an FP8 KV cache from this layout"


def _inputs_of(layer: PackedLayer) -> str:
    if layer.activations is None:
        return _NONE
    return (
        str(layer.activations) if layer.input_scale is None else f"calibrated {layer.activations}"
    )


def _scheme_of(layer: PackedLayer | None) -> object:
    """What fused layers must agree in. Of NVFP4's input scales, a server keeps the smallest."""
    if layer is None:
        return None
    return layer.format, _inputs_of(layer), layer.activations == NVFP4 and layer.input_scale


def _mixtures(contents: Contents) -> set[str]:
    """The modules that hold experts."""
    marker = f".{conventions.EXPERTS}."
    names = (f".{name}." for name in (*contents.packed, *contents.floats))
    return {name.partition(marker)[0][1:] for name in names if marker in name}


def _is_router(name: str, mixtures: set[str]) -> bool:
    parts = name.split(".")
    return any(
        part in conventions.ROUTERS and ".".join(parts[:index]) in mixtures
        for index, part in enumerate(parts)
    )


def _is_head(name: str) -> bool:
    return not {*conventions.OUTPUT_HEADS, *conventions.TASK_HEADS}.isdisjoint(name.split("."))


def _tied_heads(contents: Contents) -> list[str]:
    """The packed heads that the config ties to the embedding."""
    is_tied = contents.config.get("tie_word_embeddings")
    return [name for name in conventions.OUTPUT_HEADS if is_tied and name in contents.packed]


def _vllm_packs_head(contents: Contents, head: PackedLayer) -> bool:
    """It cuts a head's tensors by the rows of the vocabulary, which a tile's scales do not have."""
    is_known = contents.config.get("model_type") in list(_VLLM_PACKS_HEAD)
    return is_known and head.name == conventions.OUTPUT_HEADS[0] and head.format != _FP8_TILES


def _falcon_sorted(contents: Contents) -> list[PackedLayer]:
    """vLLM sorts the rows of Falcon's fused q, k and v by head."""
    layers = contents.packed.values() if "falcon" in contents.model_types else ()
    return [layer for layer in layers if layer.name.endswith("query_key_value")]


def _llama4_permuted(contents: Contents) -> list[PackedLayer]:
    """Both servers reorder the rows of Llama 4's q and k for their rotary embedding."""
    if contents.model_types.isdisjoint(("llama4", "llama4_text")):
        return []
    return [layer for layer in contents.packed.values() if _LLAMA4_PERMUTED.search(layer.name)]
