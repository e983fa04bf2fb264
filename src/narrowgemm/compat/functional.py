"""The scaled products of `torch.nn.functional`, whose callers declare the scaling types."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from narrowgemm.compat import v2

__all__ = ["scaled_grouped_mm", "scaled_mm"]


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | Sequence[Tensor],
    scale_recipe_a: ScalingType | Sequence[ScalingType],
    scale_b: Tensor | Sequence[Tensor],
    scale_recipe_b: ScalingType | Sequence[ScalingType],
    swizzle_a: SwizzleType | Sequence[SwizzleType] | None = None,
    swizzle_b: SwizzleType | Sequence[SwizzleType] | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_mm`, on any device. The two scaling types may differ.

    Args:
        mat_a: [M, K] of float8, or [M, K / 2] of `float4_e2m1fn_x2`.
        mat_b: [K, N], or [K / 2, N].
        scale_a, scale_b: a tensor, or a list of block scales and then a global scale.
        scale_recipe_a, scale_recipe_b: a `ScalingType` for each of those tensors.
        swizzle_a, swizzle_b: the layout of one-byte block scales. None is `NO_SWIZZLE`.
        bias: N elements.
        output_dtype: None is the dtype of `mat_a`.
        contraction_dim: empty, or the last axis of `mat_a` and the first of `mat_b`.
        use_fast_accum: changes nothing.

    Example:
        >>> a = torch.ones(2, 32).to(torch.float8_e4m3fn)
        >>> b = torch.ones(8, 32).to(torch.float8_e4m3fn).T
        >>> half, by_tensor = torch.tensor(0.5), torch.nn.functional.ScalingType.TensorWise
        >>> ng.compat.functional.scaled_mm(a, b, half, by_tensor, half, by_tensor)[0, 0]
        tensor(8., dtype=torch.bfloat16)
    """
    return v2.scaled_mm_v2(
        mat_a,
        mat_b,
        scale_a=scale_a,
        recipe_a=scale_recipe_a,
        swizzle_a=swizzle_a,
        scale_b=scale_b,
        recipe_b=scale_recipe_b,
        swizzle_b=swizzle_b,
        bias=bias,
        out_dtype=output_dtype,
        contraction_dim=contraction_dim,
        use_fast_accum=use_fast_accum,
    )


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | Sequence[Tensor],
    scale_recipe_a: ScalingType | Sequence[ScalingType],
    scale_b: Tensor | Sequence[Tensor],
    scale_recipe_b: ScalingType | Sequence[ScalingType],
    swizzle_a: SwizzleType | Sequence[SwizzleType] | None = None,
    swizzle_b: SwizzleType | Sequence[SwizzleType] | None = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_grouped_mm`, on any device.

    Operands, `offs` and `bias` are as in `compat.scaled_grouped_mm`, and scaling types as in
    `scaled_mm`. A tensor or global scale is one number, or one for each group.

    Example:
        >>> a = torch.ones(3, 32).to(torch.float8_e4m3fn)
        >>> b = torch.ones(2, 8, 32).to(torch.float8_e4m3fn).mT
        >>> scale_a, scale_b = torch.ones(3), torch.tensor([[1.0] * 8, [2.0] * 8])
        >>> offs = torch.tensor([1, 3], dtype=torch.int32)
        >>> by_row = torch.nn.functional.ScalingType.RowWise
        >>> product = ng.compat.functional.scaled_grouped_mm
        >>> product(a, b, scale_a, by_row, scale_b, by_row, offs=offs)[:, 0]
        tensor([32., 64., 64.], dtype=torch.bfloat16)
    """
    return v2.scaled_grouped_mm_v2(
        mat_a,
        mat_b,
        scale_a=scale_a,
        recipe_a=scale_recipe_a,
        swizzle_a=swizzle_a,
        scale_b=scale_b,
        recipe_b=scale_recipe_b,
        swizzle_b=swizzle_b,
        offs=offs,
        bias=bias,
        out_dtype=output_dtype,
        contraction_dim=contraction_dim,
        use_fast_accum=use_fast_accum,
    )
