"""The quantisation method that vLLM knows as "narrowgemm".

Every vLLM process imports this file, whatever its release and whether or not the method is asked
for. So it uses only vLLM's base class, and leaves the rest until an instance is made.
"""

import importlib
from types import ModuleType
from typing import Any, Self

import torch
import vllm
from packaging.version import Version
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from narrowgemm.errors import UnsupportedError
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.integrations.vllm import NAME

OLDEST_VLLM, NEWEST_TESTED_VLLM = Version("0.35"), Version("0.36")


class NarrowgemmConfig(QuantizationConfig):
    """vLLM pickles it for each worker. The checkpoint is read there, by `loading`.

    vLLM's own copy of the checkpoint's config serves only its KV cache, whose classes read the
    attributes below. vLLM rewrites that copy, and may leave out hf_quant_config.json.
    """

    def __init__(self, declared: dict[str, Any] | None = None) -> None:
        super().__init__()
        if declared is None:
            raise UnsupportedError(
                f"--quantization {NAME} serves quantised checkpoints, and this one's config "
                "declares no quantisation. Make one with `narrowgemm quantize`"
            )
        is_compressed = declared.get("quant_method") == "compressed-tensors"
        self.kv_cache_scheme = declared.get("kv_cache_scheme") if is_compressed else None
        self.total_num_heads = declared.get("total_num_heads")
        self.total_num_kv_heads = declared.get("total_num_kv_heads")
        self.has_cache_scales = False
        _loading().install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _loading().install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any
    ) -> str | None:
        """Takes any checkpoint, but only on request."""
        return NAME if user_quant == NAME else None

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(WIDE_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # dispatch has a kernel for every device

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        _loading().rename(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return _loading().method_for(self, layer, prefix)


def release() -> Version:
    """Of the installed vLLM, without its patch number."""
    return Version(".".join(map(str, Version(vllm.__version__).release[:2])))


def _loading() -> ModuleType:
    if release() < OLDEST_VLLM:
        raise UnsupportedError(
            f"--quantization {NAME} needs vLLM {OLDEST_VLLM} or later, and this is "
            f"{vllm.__version__}"
        )
    return importlib.import_module(f"{__package__}.loading")
