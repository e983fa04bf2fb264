"""`torch._scaled_mm` and `torch._scaled_grouped_mm`, which guess each operand's scaling type."""

import torch
from torch import Tensor

from narrowgemm.compat import products
from narrowgemm.compat.scaling_types import guessed


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch._scaled_mm`, on any device and for any sizes and strides.

    Args:
        input: [M, K] of float8, or [M, K / 2] of `float4_e2m1fn_x2`.
        mat2: [K, N], or [K / 2, N].
        scale_a, scale_b: fp32 for each tensor, row, 1x128 or 128x128 block; or swizzled, as
            `float8_e8m0fnu` for MX and `float8_e4m3fn` for NVFP4.
        bias: N elements.
        scale_result: multiplies an FP8 result before it is rounded. Other results ignore it.
        out_dtype: by default that of `out`, or else of `input`.
        use_fast_accum: changes nothing.
        out: is overwritten and returned. An empty one is resized.

    Example:
        >>> a = torch.ones(2, 32).to(torch.float8_e4m3fn)
        >>> b = torch.ones(8, 32).to(torch.float8_e4m3fn).T
        >>> half = torch.tensor(0.5)
        >>> ng.compat.scaled_mm(a, b, half, half, out_dtype=torch.float32)[0, 0]
        tensor(8.)
    """
    a = guessed("input", "a", input, scale_a, grouped=False)
    b = guessed("mat2", "b", mat2, scale_b, grouped=False)
    products.check_options(a, b, use_fast_accum)
    dtype = products.result_dtype("out_dtype", out_dtype, input.dtype, out)
    return products.dense(a, b, dtype, bias, scale_result, out)


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch._scaled_grouped_mm`, on any device. What lies past the last offset is zero.

    | input | mat2 | `offs` divides | result | row scales |
    |---|---|---|---|---|
    | [M, K] | [E, K, N] | M | [M, N] | [M] and [E, N] |
    | [M, K] | [K, N] | K | [E, M, N] | [E * M] and [E * N] |
    | [E, M, K] | [K, N] | N | [M, N] | [E, M] and [N] |
    | [E, M, K] | [E, K, N] | nothing | [E, M, N] | [E, M] and [E, N] |

    Args:
        scale_a, scale_b: fp32 row scales, or block scales padded and swizzled for each group.
        offs: each group's end, in elements. It stays on the device.
        bias: [N], or [E, N] unless offs divides N.
        out_dtype: by default bf16.

    Example:
        >>> a = torch.ones(3, 32).to(torch.float8_e4m3fn)
        >>> b = torch.ones(2, 8, 32).to(torch.float8_e4m3fn).mT
        >>> scale_a, scale_b = torch.ones(3), torch.tensor([[1.0] * 8, [2.0] * 8])
        >>> offs = torch.tensor([1, 3], dtype=torch.int32)
        >>> ng.compat.scaled_grouped_mm(a, b, scale_a, scale_b, offs)[:, 0]
        tensor([32., 64., 64.], dtype=torch.bfloat16)
    """
    a = guessed("input", "a", input, scale_a, grouped=True)
    b = guessed("mat2", "b", mat2, scale_b, grouped=True)
    products.check_options(a, b, use_fast_accum)
    dtype = products.result_dtype("out_dtype", out_dtype, torch.bfloat16)
    return products.grouped(a, b, offs, dtype, bias, scale_result)
