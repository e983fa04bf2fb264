"""Reads how a config says that its weights are quantised.

Each exporter's conventions are in a module of `exporters`. Those of compressed-tensors, which is
also written, are in `compressed`.
"""

from collections.abc import Callable

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.exporters import auto_round, fp8, gpt_oss, modelopt, quark, torchao
from narrowgemm.checkpoint.schemes import Method

KEY = "quantization_config"
OLDER_KEY = "compression_config"  # where compressed-tensors once kept the same entries
# For each `quant_method`, what reads its entries. The second argument is the config around them.
_READERS: dict[str, Callable[[Section, Section], Method]] = {
    compressed.NAME: lambda section, _: compressed.read_method(section),
    "modelopt": modelopt.read_method,
    "fp8": fp8.read_fp8,
    "mxfp8": fp8.read_mxfp8,
    "fbgemm_fp8": fp8.read_fbgemm,
    "mxfp4": gpt_oss.read_method,
    "quark": quark.read_method,
    "torchao": torchao.read_method,
    "auto-round": auto_round.read_method,
}
# Other names for these, which vLLM or SGLang accept.
_ALIASES = {
    "compressed_tensors": compressed.NAME,
    "deepseek_v4_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
} | {f"modelopt_{kind}": "modelopt" for kind in ("fp4", "fp8", "mxfp8", "mixed")}


def read_method(config: Section) -> Method | None:
    """None if the config declares no quantisation."""
    holders = [config]
    if isinstance(config.entries.get("text_config"), dict):
        holders.append(config.section("text_config"))
    declared = (each.section(key) for key in (KEY, OLDER_KEY) for each in holders if each.has(key))
    if (section := next(declared, None)) is None:
        return modelopt.read_method(None, config) if modelopt.has_own_file(config) else None
    # Some releases of ModelOpt name themselves only as the producer.
    name = "modelopt" if section.has("quant_algo") or section.has("quantization") else None
    given = section.entries.get("quant_method")
    if not isinstance(given, str) or (name := _ALIASES.get(given.lower())) is None:
        name = section.choice("quant_method", _READERS, name)
    return _READERS[name](section, config)
