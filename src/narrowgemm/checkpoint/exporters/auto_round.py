"""`quant_method` "auto-round": Intel's AutoRound, which names its tensors as others do."""

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.schemes import Method, Scheme, fp8_blocks
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4, Format, block_sides

_MICROSCALED = {4: MXFP4, 8: NAMED_FORMATS["mxfp8"]}
# For each `data_type`, the format at each number of bits. Those of FP8 depend on `group_size`.
_FORMATS: dict[str, dict[int, Format]] = (
    dict.fromkeys(("mx_fp", "mx_fp4", "mx_fp8", "mx_fp4e2m1", "mx_fp_rceil"), _MICROSCALED)
    | {name: {4: NVFP4} for name in ("nv_fp", "nv_fp4")}
    | {name: {} for name in ("fp", "fp8")}
)
_FLOAT_BITS = 16


def read_method(section: Section, config: Section) -> Method:
    for key in filter(section.entries.get, ("rotation_config", "hadamard_config")):
        raise section.unknown(key, "none, since we cannot apply a rotation")
    schemes = [_scheme(section)]
    if section.has("extra_config"):
        layers = section.section("extra_config")
        for own in map(layers.section, layers.entries):
            schemes.append(_scheme(Section(section.entries | own.entries, own.file, own.prefix)))
    # The formats differ in their tensors, so the patterns that name the layers need no matching.
    declared = list(dict.fromkeys(filter(None, schemes)))
    usual = next(iter(declared), None)
    return Method(
        "auto-round", declared[:1], lambda _: usual, {}, {usual: declared} if usual else {}
    )


def _scheme(section: Section) -> Scheme | None:
    if (bits := section.get("bits", int)) >= _FLOAT_BITS:
        return None
    formats = _FORMATS[section.choice("data_type", _FORMATS)]
    if not formats:
        tiles = fp8_blocks(section, "group_size")
        along_k = Format("e4m3", block_sides(tiles)[1], "fp32")
        return Scheme(tiles, scale=".weight_scale_inv", activations=along_k)
    if bits not in formats:
        raise section.unknown("bits", " or ".join(map(str, formats)))
    inputs = formats.get(section.get("act_bits", int, _FLOAT_BITS))
    return compressed.scheme_for(formats[bits], inputs, calibrated=inputs == NVFP4)
