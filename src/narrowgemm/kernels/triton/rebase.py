"""passes/rebase.py as one kernel. A program reads its row twice, the second time from a cache."""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgemm.hardware.instructions import converts_fp8
from narrowgemm.hardware.target import Target
from narrowgemm.kernels.triton.arguments import Encoding, Parts, launching_on, parts
from narrowgemm.kernels.triton.codec import (
    INFINITY_BITS,
    NAN_BITS,
    cast_to_fp8,
    encode,
    float_of,
    magnitude_bits,
)
from narrowgemm.kernels.triton.tiles import load_values
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.problem import OperandSpec

_COLUMNS = 4096


@triton.jit
def _load(
    operand: Parts,
    height: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    index = tl.program_id(0).to(tl.int64)
    matrix, row = index // height, tl.full((1, 1), index % height, tl.int64)
    return load_values(
        operand, matrix, row, first, 0, length, length, None, ENCODING, COLUMNS, WHOLE, False, False
    )


@triton.jit(do_not_specialize=["height"])
def rebase_kernel(
    operand: Parts,
    out: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    depth: tl.tensor,
    ENCODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    index, largest = tl.program_id(0).to(tl.int64), tl.zeros((1, COLUMNS), tl.int32)
    for first in range(0, length, COLUMNS):
        values = _load(operand, height, first, length, ENCODING, COLUMNS, WHOLE)
        largest = tl.maximum(largest, magnitude_bits(values))
    amax = tl.max(largest)
    exponent = tl.minimum(tl.maximum((amax + 0x1FFFFF >> 23) - 8, 1), 247)
    scales = (out + tl.num_programs(0).to(tl.int64) * depth).to(tl.pointer_type(tl.int32))
    tl.store(scales + index, tl.where(amax >= INFINITY_BITS, NAN_BITS, exponent << 23))
    for first in range(0, length, COLUMNS):
        values = _load(operand, height, first, length, ENCODING, COLUMNS, WHOLE)
        moved = tl.permute(tl.reshape(values, (COLUMNS // 128, 4, 8, 4)), (0, 2, 1, 3))
        values = tl.reshape(moved, (COLUMNS,)) * float_of(254 - exponent << 23)
        if ENCODING.scale_element.native:
            codes = cast_to_fp8(values, ENCODING.scale_element)
        else:
            codes = encode(values, None, ENCODING.scale_element).to(tl.uint8)
        columns = first + tl.arange(0, COLUMNS)
        tl.store(out + index * depth + columns, codes, columns < depth)


def rebase(operand: ScaledTensor, spec: OperandSpec, out: Tensor, depth: int) -> None:
    height, length = operand.shape[-2:]
    columns = min(_COLUMNS, triton.next_power_of_2(depth))
    with launching_on(out.device):
        rebase_kernel[(math.prod(operand.shape[:-1]),)](
            parts(operand, spec),
            out,
            height,
            length,
            depth,
            Encoding.of(spec, converts_fp8(Target.of(out.device))),
            columns,
            length % columns == 0,
            num_warps=max(1, columns // 512),
        )
