"""Reads how a config says that its weights are quantised.

The conventions of ModelOpt, of DeepSeek and Qwen, and of gpt-oss are here. Those of
compressed-tensors, which is also written, are in `compressed`.
"""

from dataclasses import replace

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.documents import Section, read_json
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import MODELOPT_CONFIG
from narrowgemm.checkpoint.schemes import Method, Scheme, declared_cache, fp8_blocks, uniform
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4, Format, block_sides

KEY = "quantization_config"
_FP8_TENSOR, _FP8_ROW = NAMED_FORMATS["fp8_tensor"], NAMED_FORMATS["fp8_row"]
_MODELOPT_NVFP4 = Scheme(NVFP4, global_scale=".weight_scale_2", input_scale=".input_scale")
_MODELOPT = {
    "NVFP4": replace(_MODELOPT_NVFP4, activations=NVFP4),
    "W4A16_NVFP4": _MODELOPT_NVFP4,
    "FP8": Scheme(_FP8_TENSOR, activations=_FP8_TENSOR, input_scale=".input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(_FP8_ROW, activations=_FP8_ROW),
}
_GPT_OSS = Scheme(MXFP4, data="_blocks", scale="_scales", weight="", data_in_blocks=True)
_MIXED = "MIXED_PRECISION"


def read_method(config: Section) -> Method | None:
    """None if the config declares no quantisation."""
    if not config.has(KEY) and isinstance(config.entries.get("text_config"), dict):
        config = config.section("text_config")
    beside = config.file.with_name(MODELOPT_CONFIG)
    if not config.has(KEY):
        return _modelopt([read_json(beside).section("quantization")]) if beside.exists() else None
    section = config.section(KEY)
    # Some releases of ModelOpt name themselves only as the producer.
    default = "modelopt" if section.has("quant_algo") else None
    name = section.choice("quant_method", (compressed.NAME, "modelopt", "fp8", "mxfp4"), default)
    if name == "modelopt":
        others = [read_json(beside).section("quantization")] if beside.exists() else []
        return _modelopt([section, *others])
    if name == "mxfp4":
        return uniform(name, _GPT_OSS, {})
    return _fp8(section) if name == "fp8" else compressed.read_method(section)


def _modelopt(sections: list[Section]) -> Method:
    """ModelOpt writes config.json and hf_quant_config.json alike; older releases only the last."""
    telling = [each for each in sections if each.has("quant_algo")] or sections[:1]
    algorithms = [each.choice("quant_algo", [*_MODELOPT, _MIXED]) for each in telling]
    if len(set(algorithms)) > 1:
        raise CheckpointError(
            f"{telling[0].file} has the quant_algo {algorithms[0]}, "
            f"and {telling[1].file} has {algorithms[1]}"
        )
    cache = declared_cache(*sections)
    if algorithms[0] != _MIXED:
        (scheme,) = {_modelopt_scheme(each) for each in telling}
        return uniform("modelopt", scheme, cache)
    listing = next((each for each in sections if each.has("quantized_layers")), sections[0])
    layers = listing.section("quantized_layers")
    schemes = {name: _modelopt_scheme(layers.section(name)) for name in layers.entries}

    def choose(layer: str) -> Scheme | None:
        """An entry may name the module that holds a layer, such as all of a block's experts."""
        while layer and layer not in schemes:
            layer = layer.rpartition(".")[0]
        return schemes.get(layer)

    return Method("modelopt", list(dict.fromkeys(schemes.values())), choose, cache)


def _modelopt_scheme(section: Section) -> Scheme:
    scheme = _MODELOPT[section.choice("quant_algo", _MODELOPT)]
    if scheme.format == NVFP4 and section.get("group_size", int, 16) != 16:
        raise section.fault("group_size", "16")
    return scheme


def _fp8(section: Section) -> Method:
    section.choice("fmt", ["e4m3"], "e4m3")
    static = section.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    if section.has("weight_block_size"):
        section.list_of("weight_block_size", int)
        format = fp8_blocks(section, "weight_block_size")
        along_k = Format("e4m3", block_sides(format)[1], "fp32")
        # Despite its name, this scale multiplies.
        scheme = Scheme(format, scale=".weight_scale_inv", activations=along_k)
    else:
        scheme = Scheme(_FP8_TENSOR, activations=_FP8_TENSOR)
    if static:
        scheme = replace(scheme, activations=_FP8_TENSOR, input_scale=".input_scale")
    return uniform("fp8", scheme, declared_cache(section))
