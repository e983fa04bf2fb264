"""`quant_method` "fp8", "mxfp8" and "fbgemm_fp8", in which models' makers release their weights."""

from dataclasses import replace

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.exporters import modelopt
from narrowgemm.checkpoint.exporters.spellings import MULTIPLIERS
from narrowgemm.checkpoint.schemes import (
    Method,
    Scheme,
    declared_cache,
    for_stacks,
    fp8_blocks,
    spelt,
    uniform,
)
from narrowgemm.conventions import EXPERTS
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4, Format, block_sides

_FP8_TENSOR, _FP8_ROW, _MXFP8 = (NAMED_FORMATS[name] for name in ("fp8_tensor", "fp8_row", "mxfp8"))
_ELEMENT_NAMES = ("e4m3", "float8_e4m3fn", "fp8_e4m3")
# Routed experts may be in MXFP4. DeepSeek says so under the first key, and MiMo under the second.
_EXPERT_KEYS = ("expert_dtype", "store_dtype")
_EXPERTS_ARE_MXFP4 = {"fp8": False, "fp4": True, "mxfp4": True}
_MXFP4_BY_DEFAULT = ("deepseek_v4",)
# Under a `moe_quant_algo` of "NVFP4", the experts' layout for each `moe_quant_format`.
_NVFP4_EXPERTS = {
    "modelopt": modelopt.variants(modelopt.ALGORITHMS["NVFP4"]),
    "nvfp4-pack-quantized": [
        compressed.scheme_for(NVFP4, NVFP4, calibrated) for calibrated in (False, True)
    ],
}
_FBGEMM = [
    {},
    *for_stacks({"scale": ".{}_scale"}, {"scale": ".{}_scale", "row_scales_as_column": True}),
]
# Qwen's tables of n-grams have one scale, among layers that are in tiles.
_TABLE = Scheme(_FP8_TENSOR)


def read_fp8(section: Section, config: Section) -> Method:
    if not section.has("weight_block_size"):
        return _method("fp8", section, config, [Scheme(_FP8_TENSOR, activations=_FP8_TENSOR)])
    section.list_of("weight_block_size", int)
    format = fp8_blocks(section, "weight_block_size")
    along_k = Format("e4m3", block_sides(format)[1], "fp32")
    schemes = [Scheme(format, scale=".weight_scale_inv", activations=along_k)]
    if along_k.block == _MXFP8.block:  # and it is MXFP8, if the scales turn out to be bytes
        tile = None if format == along_k else format.block
        schemes.insert(0, replace(schemes[0], format=_MXFP8, activations=_MXFP8, stored_block=tile))
    return _method("fp8", section, config, schemes)


def read_mxfp8(section: Section, config: Section) -> Method:
    if section.get("weight_block_size", list, [1, 32]) != [1, 32]:
        raise section.unknown("weight_block_size", "[1, 32]")
    scheme = Scheme(_MXFP8, scale=".weight_scale_inv", activations=_MXFP8)
    return _method("mxfp8", section, config, [scheme])


def read_fbgemm(section: Section, config: Section) -> Method:
    return uniform("fbgemm_fp8", spelt(Scheme(_FP8_ROW, activations=_FP8_ROW), _FBGEMM), {})


def _method(name: str, section: Section, config: Section, schemes: list[Scheme]) -> Method:
    section.choice("fmt", _ELEMENT_NAMES, "e4m3")
    if section.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static":
        schemes = [replace(e, activations=_FP8_TENSOR, input_scale=".input_scale") for e in schemes]
    dense = [variant for each in schemes for variant in spelt(each, [{}, *MULTIPLIERS])]
    dense.append(_TABLE)
    # Whatever the config says, some experts, such as a draft layer's, may be like the dense layers.
    experts = _narrower_experts(section, config, schemes[0]) + dense
    variants = {dense[0]: dense, experts[0]: experts}

    def choose(layer: str) -> Scheme:
        return experts[0] if f".{EXPERTS}." in f".{layer}." else dense[0]

    return Method(name, list(variants), choose, declared_cache(section), variants)


def _narrower_experts(section: Section, config: Section, dense: Scheme) -> list[Scheme]:
    schemes = []
    if section.has("moe_quant_algo"):
        section.choice("moe_quant_algo", ["NVFP4"])
        schemes += _NVFP4_EXPERTS[section.choice("moe_quant_format", _NVFP4_EXPERTS, "modelopt")]
    declared = [
        _EXPERTS_ARE_MXFP4[each.choice(key, _EXPERTS_ARE_MXFP4)]
        for each in (section, config)
        for key in _EXPERT_KEYS
        if each.has(key)
    ]
    if any(declared) or config.entries.get("model_type") in _MXFP4_BY_DEFAULT:
        schemes += spelt(replace(dense, format=MXFP4, stored_block=None), MULTIPLIERS)
    return schemes
