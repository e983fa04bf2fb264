"""The last resort, on any device: plain PyTorch, a tile of weights at a time."""

import torch
from torch import Tensor

from narrowgemm.backends.base import Kernel, Launch
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import block_sides
from narrowgemm.hardware.target import Target
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.passes.epilogue import PendingScales, apply_epilogue
from narrowgemm.passes.parts import (
    KSpan,
    gathered_rows,
    run_in_parts,
    with_row_scales,
    zero_outside,
)
from narrowgemm.problem import Problem

_TILE_VALUES = 1 << 20


class EagerTiles(Kernel):
    name = "eager.tiles"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def invariance_refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        return lambda call: run_in_parts(call, _multiply)


def _multiply(call: Call, k_span: KSpan) -> None:
    # In float64, because autocast and torch's TF32 settings would round fp32 operands. Apple's GPUs
    # have no float64, but no such settings either.
    dtype = torch.float32 if call.b.device.type == "mps" else torch.float64
    tokens, weights = _values(gathered_rows(call), k_span, dtype), with_row_scales(call.b)
    accumulator = tokens.new_empty((len(tokens), len(weights)), dtype=torch.float32)
    step = max(1, _TILE_VALUES // max(tokens.shape[1], 1))
    multiply = _token_by_token if call.batch_invariant else torch.matmul
    for first in range(0, len(weights), step):
        tile = _values(weights[first : first + step], k_span, dtype)
        accumulator[:, first : first + step] = multiply(tokens, tile.T)
    apply_epilogue(accumulator, PendingScales(), call)


def _token_by_token(tokens: Tensor, tile: Tensor) -> Tensor:
    """BLAS orders a sum by the number of rows, a row's place among them, and its alignment."""
    return torch.stack(
        [token.clone(memory_format=torch.contiguous_format) @ tile for token in tokens]
    )


def _values(operand: Operand, k_span: KSpan, dtype: torch.dtype) -> Tensor:
    if k_span is None or isinstance(k_span[0], Tensor):
        whole = operand.to(dtype) if isinstance(operand, Tensor) else operand.dequantize(dtype)
        return zero_outside(whole, k_span)
    begin, end = k_span
    if isinstance(operand, Tensor):
        return operand[:, begin:end].to(dtype)
    block = block_sides(operand.format)[1] or 4
    first, last = begin // block * block, min(ceil_div(end, block) * block, operand.shape[1])
    return operand.narrow(1, first, last - first).dequantize(dtype)[:, begin - first : end - first]


KERNELS = (EagerTiles(),)
