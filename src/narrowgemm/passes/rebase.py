"""An MX operand to E4M3 under one power of two for each row, as FP8 tensor cores can take them."""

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

# Under two such scales, in any order, no step overflows before the result does.
_CAP = 2.0**SPARE_BINADES


def rebase(
    operand: ScaledTensor,
    interleaves: bool = True,
    capped: Tensor | None = None,
    fused: bool | None = None,
) -> Tensor:
    """Flat bytes: the rows, padded with zeros to a multiple of 128, and then their fp32 scales.

    With `interleaves`, word i of block q of each 128 moves to place 4i + q, for wgmma.cu.
    A row that is not finite gets a NaN scale. `capped` gets a column of the scales as well, each
    held to a cap that `uncap` makes up for. `fused` forces or forbids the kernel.
    """
    rows, depth = math.prod(operand.shape[:-1]), ceil_div(operand.shape[-1], 128) * 128
    flat = torch.empty(rows * (depth + 4), dtype=torch.uint8, device=operand.device)
    if runs_triton(operand.device) if fused is None else fused:
        from narrowgemm.kernels.triton.rebase import rebase as fused_rebase

        fused_rebase(operand, operand_spec(operand), flat, capped, _CAP, depth, interleaves)
        return flat
    values = F.pad(operand.dequantize().reshape(rows, -1), (0, depth - operand.shape[-1]))
    amax = values.abs().amax(1, keepdim=True)
    # The amax lands in (224, 448].
    exponent = ((amax.view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp(1, 247)
    scales = (exponent << 23).view(torch.float32)
    codes = saturating_cast(values / scales, torch.float8_e4m3fn).view(torch.uint8)
    flat[: rows * depth] = (
        codes.view(-1, 4, 8, 4).transpose(1, 2) if interleaves else codes
    ).flatten()
    scales.masked_fill_(~amax.isfinite(), torch.nan)
    flat[rows * depth :] = scales.view(torch.uint8).flatten()
    if capped is not None:
        torch.clamp(scales, max=_CAP, out=capped)
    return flat


def uncap(out: Tensor, a_scale: Tensor, b_scale: Tensor, fused: bool | None = None) -> None:
    """Multiplies a product under capped scales by what these, the whole ones, have above the cap.

    That is exact: both are powers of two, and a result under a capped scale is never subnormal.
    """
    if runs_triton(out.device) if fused is None else fused:
        from narrowgemm.kernels.triton.uncap import uncap as fused_uncap

        fused_uncap(out, a_scale, b_scale, _CAP)
        return
    for scale in (a_scale, b_scale.T):
        out *= torch.where(scale > _CAP, scale / _CAP, 1.0)
