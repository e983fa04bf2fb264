"""Humming: weights that it repacks, by bf16 tokens, which it may first quantise to E4M3."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.bench.checks import E4M3_ROUNDING
from narrowgemm.bench.peers.base import Peer, PeerCalls
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4, Format
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, linear_scale
from narrowgemm.ops.quantization import quantize

_FP8_BLOCKS = NAMED_FORMATS["fp8_128x128"]
_WEIGHT_CONFIGS = {
    NVFP4: {
        "dtype": "float4e2m1",
        "scale_dtype": "float8e4m3",
        "group_size": 16,
        "scale_2_type": "tensor",
    },
    MXFP4: {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    _FP8_BLOCKS: {
        "dtype": "float8e4m3",
        "scale_dtype": "float32",
        "group_size": 128,
        "group_size_n": 128,
        "scale_type": "block",
    },
}
_SCALE_DTYPES = {
    NVFP4: torch.float8_e4m3fn,
    MXFP4: torch.float8_e8m0fnu,
    _FP8_BLOCKS: torch.float32,
}


class Humming(Peer):
    name, module, requirements = "Humming", "humming", "humming-kernels==0.1.21.post1"
    tokens = torch.bfloat16
    formats: tuple[Format, ...] = (NVFP4, MXFP4)
    grouped_modes = ("grouped_contiguous",)
    n_multiple, k_multiple = 256, 128

    def builds(self, weights: ScaledTensor, tokens: Sequence[int]) -> list[Callable[[], object]]:
        """It compiles one kernel for each shape of weight and each tuning, in other processes."""
        from humming.kernel.humming import HummingKernel

        config = self.prepare(weights).humming_config
        mode = self.grouped_modes[0] if weights.ndim == 3 else "dense"
        distinct = {tuple(_configs(config, m, mode).items()) for m in tokens}
        build = functools.partial(HummingKernel.prepare_kernels, config.to_str())
        products = [
            functools.partial(build, **dict(each), device=weights.device) for each in distinct
        ]
        return [*products, *self._quantizer_builds(config, weights, tokens)]

    def prepare(self, weights: ScaledTensor) -> Any:
        from humming.layer import HummingLayer

        weights = self.stand_in(weights)
        with weights.device:
            layer = HummingLayer(
                shape_n=weights.shape[-2],
                shape_k=weights.shape[-1],
                weight_config=dict(_WEIGHT_CONFIGS[weights.format]),
                input_config=self._input_config(weights.format),
                num_experts=len(weights) if weights.ndim == 3 else None,
                torch_dtype=torch.bfloat16,
            )
        # Loading copies them, so the repacking never touches our bytes.
        tensors = {
            "weight": weights.data.view(torch.uint8).view(torch.int32),
            "weight_scale": linear_scale(weights).view(_SCALE_DTYPES[weights.format]),
        }
        if weights.global_scale is not None:
            tensors["weight_scale_2"] = weights.global_scale.float().reshape(-1)
        layer.load_from_tensors(tensors)
        layer.transform()
        return layer

    def enter(
        self, prepared: Sequence[Any], a: Operand, sizes: Tensor | None, mode: str
    ) -> PeerCalls:
        options = _configs(prepared[0].humming_config, len(a), mode)
        if sizes is not None:
            options["expert_layout"] = F.pad(sizes.cumsum(0), (1, 0))
        return PeerCalls([functools.partial(layer, a, **options) for layer in prepared])

    def _input_config(self, format: Format) -> dict[str, Any] | None:
        return None

    def _quantizer_builds(
        self, config: Any, weights: ScaledTensor, tokens: Sequence[int]
    ) -> list[Callable[[], object]]:
        return []


class HummingFp8(Humming):
    """Its call quantises the tokens: by row for FP4 weights, and by 128 for FP8 blocks."""

    name = "Humming FP8"
    formats = (NVFP4, MXFP4, _FP8_BLOCKS)
    rounds_tokens, tolerance = True, E4M3_ROUNDING

    def stand_in(self, weights: ScaledTensor) -> ScaledTensor:
        """NVFP4 is timed against MXFP4, the 4-bit format that E4M3 can hold."""
        if weights.format != NVFP4:
            return weights
        return quantize(weights.dequantize(torch.bfloat16), MXFP4)

    def _input_config(self, format: Format) -> dict[str, Any] | None:
        return {"dtype": "float8e4m3", "group_size": 128 if format == _FP8_BLOCKS else 0}

    def _quantizer_builds(
        self, config: Any, weights: ScaledTensor, tokens: Sequence[int]
    ) -> list[Callable[[], object]]:
        from humming.forward import may_process_input

        def quantize_zeros() -> None:  # in turn, since many counts share a kernel
            for m in tokens:
                shape = m, weights.shape[-1]
                may_process_input(config, weights.data.new_zeros(shape, dtype=torch.bfloat16))

        return [quantize_zeros]


def _configs(layer_config: Any, m: int, mode: str) -> dict[str, Any]:
    """The keywords that select the kernel which its own heuristic picks."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer_config, shape_m=m, gemm_type=mode)
    return {"compute_config": json.dumps({"gemm_type": mode}), "tuning_config": json.dumps(tuning)}
