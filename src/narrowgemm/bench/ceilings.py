"""What the device can do at best, and so the least time that a product can take."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from narrowgemm.bench.timing import device_sampler
from narrowgemm.hardware.features import supports
from narrowgemm.hardware.target import Target
from narrowgemm.torch_internals import scaled_mm

_READ_BYTES = {"cuda": 2**30, "cpu": 2**28}
_PRODUCT_SIDES = {"cuda": (4096, 8192), "cpu": (512, 2048)}  # M, and N = K
_SAMPLES = 4


@dataclass(frozen=True)
class Ceilings:
    """Peak rates. `flops` is that of torch's plain product, and `fp8_flops` of its FP8 one."""

    bytes_per_second: float
    flops: float
    fp8_flops: float | None = None

    def least_microseconds(self, nbytes: float, operations: float, fp8_cores: bool) -> float:
        rate = self.fp8_flops if fp8_cores and self.fp8_flops else self.flops
        return 1e6 * max(nbytes / self.bytes_per_second, operations / rate)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """A CPU multiplies in fp32, whatever the tokens are."""
    m, side = _PRODUCT_SIDES[device.type]
    dtype = dtype if device.type == "cuda" else torch.float32
    a, b = (torch.randn(rows, side, device=device, dtype=dtype) for rows in (m, side))
    bandwidth, operations = _bandwidth(device), 2 * m * side * side
    flops = operations / _least_seconds(functools.partial(F.linear, a, b), device)
    support = supports("torch.scaled_mm.fp8_tensor", Target.of(device))
    if device.type != "cuda" or not support:
        return Ceilings(bandwidth, flops)
    fp8 = torch.float8_e4m3fnuz if support.fnuz else torch.float8_e4m3fn
    a, b, one = a.to(fp8), b.to(fp8), torch.ones((), device=device)
    product = functools.partial(
        scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    return Ceilings(bandwidth, flops, operations / _least_seconds(product, device))


def _bandwidth(device: torch.device) -> float:
    """The better of a read, and a copy from one half of the buffer to the other."""
    buffer = torch.ones(_READ_BYTES[device.type] // 4, device=device)
    source, destination = buffer.chunk(2)
    moves = (buffer.sum, functools.partial(destination.copy_, source))
    return buffer.nbytes / min(_least_seconds(move, device) for move in moves)


def _least_seconds(call: Callable[[], object], device: torch.device) -> float:
    sample = device_sampler([call], device)
    return min(sample() for _ in range(_SAMPLES)) / 1e6
