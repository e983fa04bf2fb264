"""DeepGEMM: E4M3 under scales of 1x128 and 128x128. Padding its groups is not timed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.bench.peers.base import Peer, PeerCalls, RefusalError
from narrowgemm.formats.format import NAMED_FORMATS
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, linear_scale

Pair = tuple[Tensor, Tensor]  # codes and scales

_GROUP_ALIGNMENT = 128
# Every masked group is as tall as the tallest, so skewed routing would ask for many gigabytes.
_MOST_MASKED_ELEMENTS = 2**31


class DeepGemm(Peer):
    name, module = "DeepGEMM", "deep_gemm"
    requirements = "sgl-deep-gemm==0.1.5.post1 apache-tvm-ffi==0.1.11"
    tokens, formats = NAMED_FORMATS["fp8_1x128"], (NAMED_FORMATS["fp8_128x128"],)
    grouped_modes = ("contiguous", "masked")
    n_multiple, k_multiple = 8, 128

    def prepare(self, weights: ScaledTensor) -> Pair:
        return weights.data.view(torch.float8_e4m3fn), linear_scale(weights)

    def enter(
        self, prepared: Sequence[Pair], a: Operand, sizes: Tensor | None, mode: str
    ) -> PeerCalls:
        import deep_gemm

        assert isinstance(a, ScaledTensor)
        codes, scales, n = a.data.view(torch.uint8), linear_scale(a), prepared[0][0].shape[-2]
        if sizes is None:
            dense = functools.partial(deep_gemm.fp8_gemm_nt, compiled_dims="nk")
            return PeerCalls(_calls(dense, codes, scales, prepared))

        tallest = sizes.max().expand_as(sizes) if mode == "masked" else sizes
        heights = (tallest + _GROUP_ALIGNMENT - 1) // _GROUP_ALIGNMENT * _GROUP_ALIGNMENT
        total, gaps, experts = int(heights.sum()), heights - sizes, torch.repeat_interleave(sizes)
        if mode == "masked" and total * max(n, a.shape[-1]) > _MOST_MASKED_ELEMENTS:
            raise RefusalError(f"would pad {len(a)} rows to {total}")
        rows = torch.arange(len(a), device=a.device) + (gaps.cumsum(0) - gaps)[experts]
        codes, scales = (
            each.new_zeros(total, each.shape[1]).index_copy_(0, rows, each)
            for each in (codes, scales)
        )
        if mode == "contiguous":
            run = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
            expert_of_row = experts.new_full((total,), -1).index_copy_(0, rows, experts).int()
            return PeerCalls(_calls(run, codes, scales, prepared, expert_of_row), rows)
        run = deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked
        codes, scales = (each.unflatten(0, (len(sizes), -1)) for each in (codes, scales))
        usual_size = max(1, len(a) // len(sizes))
        return PeerCalls(_calls(run, codes, scales, prepared, sizes.int(), usual_size), rows)


def _calls(
    run: Callable[..., None], codes: Tensor, scales: Tensor, weights: Sequence[Pair], *layout: Any
) -> list[Callable[[], Tensor]]:
    from deep_gemm import get_mn_major_tma_aligned_tensor

    a = codes.view(torch.float8_e4m3fn), get_mn_major_tma_aligned_tensor(scales)
    out = codes.new_zeros(*codes.shape[:-1], weights[0][0].shape[-2], dtype=torch.bfloat16)

    def multiply(b: Pair) -> Tensor:
        run(a, b, out, *layout)
        return out.flatten(0, -2)

    return [functools.partial(multiply, b) for b in weights]
