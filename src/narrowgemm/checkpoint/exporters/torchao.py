"""`quant_method` "torchao", as it saves to safetensors. Older releases wrote only pickles.

Its config leaves much to defaults that have changed, so it is asked only for the kind of format.
The shapes of a weight's scales then say what shares one, and whether they are swizzled.
"""

from collections.abc import Callable
from dataclasses import replace

from narrowgemm.checkpoint.compressed import target_patterns
from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.schemes import Method, Scheme, Spelling, for_stacks, spelt
from narrowgemm.conventions import FIRST_STACKS
from narrowgemm.formats.format import NAMED_FORMATS, NVFP4, Block, Format

_ELEMENTS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float4_e2m1fn_x2": "e2m1"}
# What shares a scale in a weight, and in its input.
_FP8_BLOCKS: dict[Block, Block] = {"row": "row", "tensor": "tensor", (128, 128): 128}
_PARTS = {
    "data": "._{}_qdata",
    "scale": "._{}_scale",
    "global_scale": "._{}_per_tensor_scale",
    "input_scale": "._{}_act_per_tensor_scale",
}
_SPELLINGS: list[Spelling] = [
    {part: suffix.format("weight") for part, suffix in _PARTS.items()},
    *for_stacks(_PARTS),
]
_BY_NAME = {"FqnToConfig": "fqn_to_config", "ModuleFqnToConfig": "module_fqn_to_config"}
_DEFAULT = "_default"


def _fp8(options: Section, has_inputs: bool) -> list[Scheme]:
    weights, inputs = _element(options, "weight_dtype"), _element(options, "activation_dtype")
    return [
        Scheme(
            Format(weights, block, "fp32"),
            activations=Format(inputs, input_block, "fp32") if has_inputs else None,
        )
        for block, input_block in _FP8_BLOCKS.items()
    ]


def _nvfp4(options: Section, has_inputs: bool) -> list[Scheme]:
    """A weight has a global scale, or a calibrated one for its input, only if it is stored."""
    bare = Scheme(NVFP4, activations=NVFP4 if has_inputs else None)
    scaled = replace(bare, global_scale=_PARTS["global_scale"])
    calibrated = [replace(each, input_scale=_PARTS["input_scale"]) for each in (bare, scaled)]
    return _swizzled_or_not([bare, scaled, *calibrated])


def _microscaled(options: Section, has_inputs: bool) -> list[Scheme]:
    if options.get("block_size", int, 32) != NAMED_FORMATS["mxfp8"].block:
        raise options.unknown("block_size", "32")
    weights, inputs = (
        Format(_element(options, key), 32, "e8m0") for key in ("weight_dtype", "activation_dtype")
    )
    return _swizzled_or_not([Scheme(weights, activations=inputs if has_inputs else None)])


# For each of torchao's classes: what reads its options, and whether it quantises inputs too.
_CLASSES: dict[str, tuple[Callable[[Section, bool], list[Scheme]], bool]] = {
    "Float8DynamicActivationFloat8WeightConfig": (_fp8, True),
    "Float8WeightOnlyConfig": (_fp8, False),
    "NVFP4DynamicActivationNVFP4WeightConfig": (_nvfp4, True),
    "NVFP4WeightOnlyConfig": (_nvfp4, False),
    "MXDynamicActivationMXWeightConfig": (_microscaled, True),
}


def read_method(section: Section, config: Section) -> Method:
    whole = section.section("quant_type").section("default")
    kind = whole.choice("_type", [*_CLASSES, *_BY_NAME])
    declared, patterns = {_DEFAULT: _variants(whole)} if kind in _CLASSES else {}, {}
    if kind in _BY_NAME:
        options = whole.section("_data")
        names = options.section(_BY_NAME[kind])
        declared = {n: _variants(names.section(n)) if names.has(n) else [] for n in names.entries}
        patterns = target_patterns(options, _BY_NAME[kind], declared)

    def choose(layer: str) -> Scheme | None:
        """An entry names a module or its parameter: exactly, or else by the first pattern."""
        own = [*(f"{layer}.{parameter}" for parameter in ("weight", *FIRST_STACKS)), layer]
        keys = [name for name in own if name in declared]
        keys += [key for name in own for key, each in patterns.items() if each.fullmatch(name)]
        return next(iter(declared.get([*keys, _DEFAULT][0], ())), None)

    variants = {each[0]: each for each in declared.values() if each}
    return Method("torchao", list(variants), choose, {}, variants)


def _variants(described: Section) -> list[Scheme]:
    read, has_inputs = _CLASSES[described.choice("_type", _CLASSES)]
    schemes = read(described.section("_data"), has_inputs)
    return [variant for each in schemes for variant in spelt(each, _SPELLINGS)]


def _element(options: Section, key: str) -> str:
    return (
        _ELEMENTS[options.section(key).choice("_data", _ELEMENTS)] if options.has(key) else "e4m3"
    )


def _swizzled_or_not(schemes: list[Scheme]) -> list[Scheme]:
    return [replace(each, swizzled=swizzled) for swizzled in (True, False) for each in schemes]
