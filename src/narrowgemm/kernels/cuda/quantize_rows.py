"""The host's side of quantize_rows.cu."""

import struct
from collections.abc import Callable
from enum import IntEnum

import torch

from narrowgemm.formats.elements import ceil_div
from narrowgemm.hardware.architectures import architecture
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Geometry, Launcher
from narrowgemm.problem import View

CHUNK = 8  # values in 16 bytes
_WARP_VALUES = 1024  # that a warp takes at a time
_MOST_WARPS = 32
_pack_addresses = struct.Struct("<QQQ").pack


class RowScaling(IntEnum):
    """As in quantize_rows.cu."""

    by_row = 0
    by_128 = 1
    power_of_two = 2


def variant(arch: str) -> Variant:
    return Variant("quantize_rows", arch)


def prepare(
    source: View,
    shape: tuple[int, int, int],
    scaling: RowScaling,
    interleaves: bool,
    arch: str,
    device: torch.device,
) -> Callable[[int, int, int], None]:
    """Returns a launch, which takes the addresses of the values, the codes and the scales.

    `shape` is matrices, rows and K. Rows must be contiguous, aligned and whole chunks.
    """
    matrices, rows, k = shape
    geometry = Geometry(
        grid=(matrices * rows, 1),
        threads=32 * min(_MOST_WARPS, ceil_div(k, _WARP_VALUES)),
        dependent_launch=architecture(arch).has_dependent_launch,
    )
    launch = Launcher(variant(arch), geometry, device.index)
    # The fields of QuantizeArguments that follow its three addresses.
    strides = source.matrix_stride // CHUNK, source.row_stride // CHUNK
    is_fp16 = source.dtype == torch.float16
    sizes = struct.pack("<qq5i4x", *strides, rows, k // CHUNK, scaling, is_fp16, interleaves)
    return lambda values, codes, scales: launch(_pack_addresses(values, codes, scales) + sizes)
