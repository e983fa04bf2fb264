"""The Triton product's tiles. This stands apart so that choosing them imports no compiler."""

from enum import auto
from typing import NamedTuple

from narrowgemm.enums import Choice


class Dot(Choice):
    """The instructions that the main loop multiplies with."""

    none = auto()  # there is no main loop: the kernel only runs the epilogue
    fma = auto()  # fp32 multiply-adds, without tensor cores
    tf32 = auto()
    bf16 = auto()
    fp16 = auto()
    fp8 = auto()
    block_scaled = auto()
    block_scaled_fp8 = auto()  # likewise, with FP4 converted to E4M3 first


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    dot: Dot
    native_fp8: bool  # whether the target has instructions that convert E4M3 and E5M2
