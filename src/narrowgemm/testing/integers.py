"""Operands whose products are exact in fp32, in any order of summing."""

from collections.abc import Sequence
from typing import Any

import torch

from narrowgemm.enums import ScaleType, unhandled
from narrowgemm.errors import wrong_dtype
from narrowgemm.formats.codec import encode
from narrowgemm.formats.elements import PLAIN_DTYPES
from narrowgemm.formats.format import Format, as_format
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, linear_scale_shape

Kind = Format | str | torch.dtype


def integer_operand(
    kind: Kind,
    shape: Sequence[int],
    *,
    device: torch.device | str | int = "cpu",
    scale_layout: str = "linear",
    generator: torch.Generator | None = None,
) -> Any:
    """Random integers from -3 to 3, under scales of 1/2, 1 and 2.

    A format with E4M3 scales also gets a global scale of 1/2. The largest product of two values is
    then 144 times the smallest that is not zero, so for K up to 2^16 every partial sum is exact in
    fp32, and a correct kernel's fp32 result equals the reference.

    Args:
        kind: a format or its name, for a `ScaledTensor`; or a dtype, for a plain tensor.
        shape: the logical shape, with K last.
        generator: on the CPU, where the values are drawn so that every device gets the same.

    Example:
        >>> experts = ng.testing.integer_operand("mxfp4", (3, 16, 64))
        >>> tuple(experts.shape), bool(experts.dequantize().abs().max() <= 6)
        ((3, 16, 64), True)
    """
    sizes = shape if isinstance(shape, tuple | list) else ()
    if not sizes or not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise ValueError(f"shape is {shape!r}; expected a tuple of sizes, with K last")
    values = torch.randint(-3, 4, shape, generator=generator, device="cpu").float()
    if isinstance(kind, torch.dtype):
        if kind not in PLAIN_DTYPES:
            raise TypeError(f"{wrong_dtype('kind', kind, PLAIN_DTYPES)}, or a format")
        return values.to(kind).to(device)
    format = as_format(kind, "kind")
    exponents = torch.randint(
        -1, 2, linear_scale_shape(format, shape), generator=generator, device="cpu"
    )
    match format.scale:
        case ScaleType.e8m0:
            scale, global_scale = (exponents + 127).to(torch.uint8), None
        case ScaleType.e4m3:
            scale, global_scale = encode(exponents.float().exp2(), "e4m3"), 0.5
        case ScaleType.fp32:
            scale, global_scale = exponents.float().exp2(), None
        case _:
            raise unhandled(format.scale)
    data = encode(values, format.element)
    operand = ScaledTensor(data, scale, format, global_scale=global_scale, shape=shape)
    return operand.with_scale_layout(scale_layout).to(device)


def integer_operands(
    a_kind: Kind,
    b_kind: Kind,
    m: int,
    n: int,
    k: int,
    *,
    device: torch.device | str | int = "cpu",
    scale_layout: str = "linear",
    generator: torch.Generator | None = None,
) -> tuple[Operand, Operand]:
    """An [M, K] and an [N, K] `integer_operand`.

    Example:
        >>> a, b = ng.testing.integer_operands(torch.bfloat16, "nvfp4", m=4, n=8, k=64)
        >>> result = ng.gemm(a, b, out_dtype=torch.float32)
        >>> torch.equal(result, ng.reference.gemm(a, b, out_dtype=torch.float32))
        True
    """
    a, b = [
        integer_operand(
            kind, (rows, k), device=device, scale_layout=scale_layout, generator=generator
        )
        for kind, rows in ((a_kind, m), (b_kind, n))
    ]
    return a, b
