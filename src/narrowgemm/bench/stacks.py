"""Random weights for a stack of experts, in each form that a benchmark needs."""

import functools

import torch
from torch import Tensor

from narrowgemm.bench.setup import Setup
from narrowgemm.bench.timing import rotation
from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.quantization import quantize
from narrowgemm.passes.relative_error import RelativeError

StackShape = tuple[int, int, int]  # experts, N, K

_WEIGHTS_AT_ONCE = 2**26


class TimedStack:
    """`plain` and `packed` hold the copies that a timed loop rotates."""

    def __init__(self, setup: Setup, shape: StackShape, format: Format) -> None:
        matrices = setup.randn(*shape).mul_(shape[2] ** -0.5)
        self.shape, self.format = shape, format
        self.plain, self.packed = rotation([matrices]), rotation([quantize(matrices, format)])

    @functools.cached_property
    def values(self) -> Tensor:
        """Of the packed weights, in fp32."""
        return values_of(self.packed[0])

    @functools.cached_property
    def quantization_error(self) -> RelativeError:
        error, step = RelativeError(), _experts_at_once(self.packed[0])
        for values, plain in zip(self.values.split(step), self.plain[0].split(step), strict=True):
            error.add(values, plain)
        return error

    def live_bytes(self, live_experts: float) -> float:
        return self.packed[0].nbytes * live_experts / self.shape[0]


def values_of(stack: ScaledTensor) -> Tensor:
    """In fp32, without temporaries as large as the result."""
    values, step = stack.data.new_empty(stack.shape, dtype=torch.float32), _experts_at_once(stack)
    for first in range(0, len(stack), step):
        values[first : first + step] = stack[first : first + step].dequantize(torch.float32)
    return values


def _experts_at_once(stack: ScaledTensor) -> int:
    return max(1, _WEIGHTS_AT_ONCE // (stack.shape[-2] * stack.shape[-1]))
