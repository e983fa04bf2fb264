"""`quant_method` "modelopt": NVIDIA's Model Optimizer."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from narrowgemm.checkpoint.documents import Section, read_json
from narrowgemm.checkpoint.exporters.spellings import MULTIPLIERS
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import MODELOPT_CONFIG
from narrowgemm.checkpoint.schemes import Method, Scheme, declared_cache, spelt, uniform
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4, Format, block_sides
from narrowgemm.nn.names import IN_BLOCK, enclosing

NAME = "modelopt"
_FP8_TENSOR, _FP8_ROW, _FP8_TILES, _MXFP8 = (
    NAMED_FORMATS[name] for name in ("fp8_tensor", "fp8_row", "fp8_128x128", "mxfp8")
)
_NVFP4_WEIGHTS = Scheme(NVFP4, global_scale=".weight_scale_2", input_scale=".input_scale")
ALGORITHMS = {
    "NVFP4": replace(_NVFP4_WEIGHTS, activations=NVFP4),
    "NVFP4_AWQ": replace(_NVFP4_WEIGHTS, activations=NVFP4, pre_scale=".pre_quant_scale"),
    "W4A16_NVFP4": _NVFP4_WEIGHTS,
    "W4A8_NVFP4_FP8": replace(_NVFP4_WEIGHTS, activations=_FP8_TENSOR, stored_block=32),
    "MXFP4": Scheme(MXFP4, activations=MXFP4),
    "W4A16_MXFP4": Scheme(MXFP4),
    "W4A8_MXFP4_FP8": Scheme(MXFP4, activations=_FP8_TENSOR, input_scale=".input_scale"),
    "MXFP8": Scheme(_MXFP8, activations=_MXFP8),
    "FP8": Scheme(_FP8_TENSOR, activations=_FP8_TENSOR, input_scale=".input_scale"),
    "W8A16_FP8": Scheme(_FP8_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(_FP8_ROW, activations=_FP8_ROW),
    "FP8_PB_WO": Scheme(_FP8_TILES),
    "FP8_BLOCK_SCALES": Scheme(_FP8_TILES, activations=NAMED_FORMATS["fp8_1x128"]),
}
_MIXED = "MIXED_PRECISION"
_GROUP_SIZES = (16, 32, 64, 128, 256)


def has_own_file(config: Section) -> bool:
    return config.file.with_name(MODELOPT_CONFIG).exists()


def read_method(section: Section | None, config: Section) -> Method:
    """ModelOpt writes config.json and hf_quant_config.json alike; older releases only the last."""
    own = read_json(config.file.with_name(MODELOPT_CONFIG)) if has_own_file(config) else None
    sections = [
        each.section("quantization") if each.has("quantization") else each
        for each in (section, own)
        if each is not None
    ]
    cache = declared_cache(*sections)
    telling = [each for each in sections if each.has("quant_algo")]
    if cache and not telling:
        return Method(NAME, [], lambda _: None, cache)
    algorithms = [each.choice("quant_algo", [*ALGORITHMS, _MIXED]) for each in telling or sections]
    if len(set(algorithms)) > 1:
        raise CheckpointError(
            f"{telling[0].file} has the quant_algo {algorithms[0]}, "
            f"and {telling[1].file} has {algorithms[1]}"
        )
    if algorithms[0] != _MIXED:
        sized = next((each for each in telling if each.has("group_size")), telling[0])
        return uniform(NAME, variants(_scheme(sized)), cache)
    listing = next((each for each in sections if each.has("quantized_layers")), sections[0])
    layers = listing.section("quantized_layers")
    schemes = {name: _scheme(layers.section(name)) for name in layers.entries}
    by_ending = _by_ending(schemes)

    def choose(layer: str) -> Scheme | None:
        """An entry may name the module that holds a layer, such as all of a block's experts.

        The entries have the loaded model's names, whose prefix the tensors may not have.
        """
        ending = IN_BLOCK.search(layer)
        return enclosing(layer, schemes) or enclosing(ending[0] if ending else "", by_ending)

    spellings = {each: variants(each) for each in dict.fromkeys(schemes.values())}
    return Method(NAME, list(spellings), choose, cache, spellings)


def variants(scheme: Scheme) -> list[Scheme]:
    """ModelOpt falls back on one scale for a matrix that is smaller than a tile.

    It also scales a stack of experts by matrix, where a dense layer is scaled by row.
    """
    is_coarser = scheme.format.scale == "fp32" and scheme.format.block != "tensor"
    coarser = [replace(scheme, stored_block="tensor")] * is_coarser
    return [variant for each in (scheme, *coarser) for variant in spelt(each, MULTIPLIERS)]


def _scheme(section: Section) -> Scheme:
    scheme = ALGORITHMS[section.choice("quant_algo", ALGORITHMS)]
    usual = block_sides(scheme.stored_format)[1]
    if not usual or (size := section.get("group_size", int, usual)) == usual:
        return scheme
    if size not in _GROUP_SIZES or scheme.format.scale == "e8m0":
        raise section.unknown("group_size", str(usual))
    if scheme.format == _FP8_TILES:
        return replace(scheme, format=Format("e4m3", (size, size), "fp32"))
    inputs = Format("e2m1", size, "e4m3") if scheme.activations == NVFP4 else scheme.activations
    return replace(scheme, stored_block=None if size == 16 else size, activations=inputs)


def _by_ending(schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """Without their prefixes, where those that then have one name agree."""
    found = defaultdict(set)
    for name, scheme in schemes.items():
        if ending := IN_BLOCK.search(name):
            found[ending[0]].add(scheme)
    return {ending: alike.pop() for ending, alike in found.items() if len(alike) == 1}
