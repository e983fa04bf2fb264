"""`quantize`, beside a copy that moves as many bytes."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from narrowgemm.bench.rows import QuantizeRow
from narrowgemm.bench.setup import BenchJob, Setup, Shape
from narrowgemm.bench.timing import median_microseconds, rotation
from narrowgemm.errors import WrongResultError
from narrowgemm.formats.format import NAMED_FORMATS, Format
from narrowgemm.operands.scaled_tensor import ScaledTensor, linear_scale
from narrowgemm.ops.quantization import quantize

BLOCK_FORMATS = [name for name, each in NAMED_FORMATS.items() if not isinstance(each.block, str)]
_CHECKED_ROWS = 256  # no tile of scales is taller
_GLOBAL_SCALE = 0.003  # takes Gaussian values near the top of E4M3 scales


def jobs(setup: Setup, shapes: Sequence[Shape]) -> list[BenchJob]:
    side = 8192 if setup.device.type == "cuda" else 1024
    return [
        BenchJob(f"quantize to {format}", 1, functools.partial(_measure, setup, shape, format))
        for shape in shapes or [(side, side)]
        for format in setup.formats
    ]


def _measure(setup: Setup, shape: Shape, format: Format) -> Iterator[QuantizeRow]:
    ceilings, inputs = setup.ceilings, rotation([setup.randn(*shape)])
    scale = torch.tensor(_GLOBAL_SCALE, device=setup.device) if format.scale == "e4m3" else None
    ours = [functools.partial(quantize, x, format, global_scale=scale) for x in inputs]
    packed = ours[0]()
    _check_bytes(inputs[0], packed)

    moved = inputs[0].nbytes + packed.nbytes
    words = torch.randint(2**31 - 1, (-(-moved // 8),), dtype=torch.int32, device=setup.device)
    sources = rotation([words])
    # The driver's copy and an elementwise kernel each lead on some devices.
    copies = [
        [functools.partial(copy, each) for each in sources] for copy in (torch.clone, torch.neg)
    ]
    time, *copy_times = median_microseconds([ours, *copies], setup.device, setup.seconds)
    yield QuantizeRow(
        format=str(format),
        n=shape[0],
        k=shape[1],
        microseconds=time,
        plain_microseconds=min(copy_times),
        bytes_moved=moved,
        limit_microseconds=ceilings.least_microseconds(moved, 0, False),
    )


def _check_bytes(x: Tensor, packed: ScaledTensor) -> None:
    """The last rows, where a fault in an index shows first."""
    first = 0 if packed.format.block == "tensor" else max(len(x) // _CHECKED_ROWS - 1, 0)
    rows = slice(first * _CHECKED_ROWS, None)
    found = packed[rows].to("cpu")
    scale = _GLOBAL_SCALE if packed.format.scale == "e4m3" else None
    expected = quantize(x[rows].cpu(), packed.format, global_scale=scale)
    parts = {
        "codes": (found.data, expected.data),
        "scales": (linear_scale(found), linear_scale(expected)),
    }
    for name, (ours, theirs) in parts.items():
        if wrong := int((_bytes_of(ours) != _bytes_of(theirs)).sum()):
            raise WrongResultError(
                f"quantize to {packed.format}: {wrong} bytes of the {name} differ from the CPU's, "
                f"in the rows from {rows.start} on"
            )


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)
