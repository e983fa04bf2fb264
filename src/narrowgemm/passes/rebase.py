"""Rebasing: an MX operand as E4M3 with one power-of-two scale per row, for FP8 tensor cores."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.formats.codec import saturating_cast
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.lifting import SPARE_BINADES
from narrowgemm.hardware.target import runs_triton
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import operand_spec

# torch applies two row scales in an order of its own. If neither is above this, then in any order
# no step overflows unless the result does.
_CAP = 2.0**SPARE_BINADES


def rebase(
    operand: ScaledTensor,
    interleaves: bool = True,
    capped: Tensor | None = None,
    fused: bool | None = None,
) -> Tensor:
    """Flat bytes: the rows, padded with zeros to a multiple of 128, and then their fp32 scales.

    A row that is not finite gets a NaN scale.

    Args:
        interleaves: reorders each 128 bytes for the rebased main loop of the wgmma kernel. They are
            four blocks of eight 4-byte words, and word i of block q moves to place 4i + q.
        capped: receives the scales too, as a column, each at most 2^60. `uncap` applies the rest.
        fused: forces or forbids the Triton kernel.
    """
    rows, padded_k = math.prod(operand.shape[:-1]), ceil_div(operand.shape[-1], 128) * 128
    flat = torch.empty(rows * (padded_k + 4), dtype=torch.uint8, device=operand.device)
    if runs_triton(operand.device) if fused is None else fused:
        from narrowgemm.kernels.triton.rebase import rebase as fused_rebase

        fused_rebase(operand, operand_spec(operand), flat, capped, _CAP, padded_k, interleaves)
        return flat
    values = F.pad(operand.dequantize().reshape(rows, -1), (0, padded_k - operand.shape[-1]))
    amax = values.abs().amax(1, keepdim=True)
    # The amax lands in (224, 448].
    exponent = ((amax.view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp(1, 247)
    scales = (exponent << 23).view(torch.float32)
    codes = saturating_cast(values / scales, torch.float8_e4m3fn).view(torch.uint8)
    flat[: rows * padded_k] = (
        codes.view(-1, 4, 8, 4).transpose(1, 2) if interleaves else codes
    ).flatten()
    scales.masked_fill_(~amax.isfinite(), torch.nan)
    flat[rows * padded_k :] = scales.view(torch.uint8).flatten()
    if capped is not None:
        torch.clamp(scales, max=_CAP, out=capped)
    return flat


def uncap(out: Tensor, a_scale: Tensor, b_scale: Tensor, fused: bool | None = None) -> None:
    """Corrects a product that was made with capped scales. These are the scales before capping.

    That is exact: both are powers of two, and a result under a capped scale is never subnormal.
    """
    if runs_triton(out.device) if fused is None else fused:
        from narrowgemm.kernels.triton.uncap import uncap as fused_uncap

        fused_uncap(out, a_scale, b_scale, _CAP)
        return
    for scale in (a_scale, b_scale.T):
        out *= torch.where(scale > _CAP, scale / _CAP, 1.0)
