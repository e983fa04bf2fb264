"""Humming: FP4 weights, which it repacks, by bf16 tokens."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.bench.peers.base import Peer, PeerCalls
from narrowgemm.formats.format import MXFP4, NVFP4
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, linear_scale

_SCALES = {
    NVFP4: {"scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"},
    MXFP4: {"scale_dtype": "float8e8m0", "group_size": 32},
}
_SCALE_DTYPES = {NVFP4: torch.float8_e4m3fn, MXFP4: torch.float8_e8m0fnu}


class Humming(Peer):
    name, module, requirements = "Humming", "humming", "humming-kernels==0.1.21.post1"
    tokens, formats = torch.bfloat16, (NVFP4, MXFP4)
    grouped_modes = ("grouped_contiguous",)
    n_multiple, k_multiple = 256, 128

    def builds(self, weights: ScaledTensor, tokens: Sequence[int]) -> list[Callable[[], object]]:
        """It compiles one kernel for each shape of weight and each tuning, in other processes."""
        from humming.kernel.humming import HummingKernel

        config = self.prepare(weights).humming_config
        distinct = {tuple(_configs(config, m, "dense").items()) for m in tokens}
        build = functools.partial(HummingKernel.prepare_kernels, config.to_str())
        return [functools.partial(build, **dict(each), device=weights.device) for each in distinct]

    def prepare(self, weights: ScaledTensor) -> Any:
        from humming.layer import HummingLayer

        layer = HummingLayer(
            shape_n=weights.shape[-2],
            shape_k=weights.shape[-1],
            weight_config={"dtype": "float4e2m1", **_SCALES[weights.format]},
            input_config=None,
            num_experts=len(weights) if weights.ndim == 3 else None,
            torch_dtype=torch.bfloat16,
        ).to(weights.device)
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


def _configs(layer_config: Any, m: int, mode: str) -> dict[str, Any]:
    """The keywords that select the kernel which its own heuristic picks."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer_config, shape_m=m, gemm_type=mode)
    return {"compute_config": json.dumps({"gemm_type": mode}), "tuning_config": json.dumps(tuning)}
