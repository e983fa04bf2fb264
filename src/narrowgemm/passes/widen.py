"""Widening: a narrow operand as a bf16 or fp16 tensor, exactly.

E8M0 and E4M3 block scales are multiplied in. fp32 and global scales have too many bits for that.
Only their power of two, the lift, is multiplied in, and the rest is left for the accumulator.
"""

import torch
from torch import Tensor

from narrowgemm.enums import Precision, Scaling
from narrowgemm.formats.codec import unit_scale
from narrowgemm.formats.lifting import lift_of
from narrowgemm.hardware.target import Target, architecture_of, runs_triton
from narrowgemm.operands.scaled_tensor import (
    Operand,
    assemble,
    broadcastable,
    linear_scale,
)
from narrowgemm.problem import OperandSpec, operand_spec


def widening_refusal(spec: OperandSpec, dtype: torch.dtype, precision: str) -> str | None:
    name = str(dtype).removeprefix("torch.")
    if spec.scaling == Scaling.per_k_block or dtype not in spec.exact_dtypes:
        return f"{name} cannot hold {spec.name} exactly"
    if spec.least_exact_scale and precision != Precision.fast:
        return f"{name} loses bits of {spec.name} at its least scales, so needs precision='fast'"
    return None


def widen(operand: Operand, dtype: torch.dtype, boost: int = 0) -> Tensor:
    """A matrix or a stack, without its `pending_scale`, and times 2^boost.

    It is exact where `widening_refusal` has none, or with a boost of the `least_exact_scale`.
    """
    if isinstance(operand, Tensor) and operand.dtype == dtype:
        return operand
    if runs_triton(operand.device):
        from narrowgemm.kernels.triton.widen import widen as fused_widen

        wide = torch.empty(operand.shape, dtype=dtype, device=operand.device)
        native_fp8 = architecture_of(Target.of(operand.device)).converts_fp8
        fused_widen(operand, operand_spec(operand), wide, native_fp8, boost)
        return wide
    if isinstance(operand, Tensor):
        return operand.to(dtype, memory_format=torch.contiguous_format)
    scale = unit_scale("fp32", operand.scale) if operand.format.scale == "fp32" else operand.scale
    lift = _lift(operand, dtype)
    if lift is not None:
        lift = lift[..., 0].expand(operand.shape[:-1])
    inner = assemble(
        operand.data, scale, operand.format, lift, operand.scale_layout, operand._padding
    )
    return (inner.dequantize() * 2.0**boost).to(dtype, memory_format=torch.contiguous_format)


def pending_scale(operand: Operand, dtype: torch.dtype) -> Tensor | None:
    """The scale that `widen` leaves for the accumulator."""
    scale, lift = epilogue_scale(operand), _lift(operand, dtype)
    return scale if scale is None or lift is None else scale / lift


def _lift(operand: Operand, dtype: torch.dtype) -> Tensor | None:
    scale = epilogue_scale(operand)
    if scale is None or isinstance(operand, Tensor) or dtype != torch.bfloat16:
        return None
    return lift_of(scale, operand.format)


def epilogue_scale(operand: Operand) -> Tensor | None:
    """The global scale times an fp32 row or tensor scale: [..., rows or 1, 1]."""
    if isinstance(operand, Tensor):
        return None
    scale = (
        None if operand.global_scale is None else broadcastable(operand.global_scale, operand.ndim)
    )
    if operand.format.scale == "fp32" and isinstance(operand.format.block, str):
        own = linear_scale(operand).float()
        return own if scale is None else own * scale
    return scale
