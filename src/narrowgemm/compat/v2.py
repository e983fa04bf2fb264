"""`torch._scaled_mm_v2` and `torch._scaled_grouped_mm_v2`, which `torch.nn.functional` calls.

The parameters have torch's names, in which a "recipe" is a scaling type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm.compat import products
from narrowgemm.compat.scaling_types import declared


def scaled_mm_v2(
    input: Tensor,
    mat2: Tensor,
    scale_a: Any,
    recipe_a: Any,
    swizzle_a: Any,
    scale_b: Any,
    recipe_b: Any,
    swizzle_b: Any,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    a = declared("a", input, scale_a, recipe_a, swizzle_a, grouped=False)
    b = declared("b", mat2, scale_b, recipe_b, swizzle_b, grouped=False)
    products.check_options(a, b, use_fast_accum, contraction_dim)
    dtype = products.result_dtype("output_dtype", out_dtype, input.dtype, out)
    return products.dense(a, b, dtype, bias, out=out)


def scaled_grouped_mm_v2(
    input: Tensor,
    mat2: Tensor,
    scale_a: Any,
    recipe_a: Any,
    swizzle_a: Any,
    scale_b: Any,
    recipe_b: Any,
    swizzle_b: Any,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    a = declared("a", input, scale_a, recipe_a, swizzle_a, grouped=True)
    b = declared("b", mat2, scale_b, recipe_b, swizzle_b, grouped=True)
    products.check_options(a, b, use_fast_accum, contraction_dim)
    dtype = products.result_dtype("output_dtype", out_dtype, torch.bfloat16)
    return products.grouped(a, b, offs, dtype, bias)
