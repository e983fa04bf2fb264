"""How the Triton product is cut up. It stands apart so that choosing one imports no compiler."""

from typing import NamedTuple


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    # What multiplies: bf16, fp16, fp8 or tf32 tensor cores; ieee multiply-adds; block-scaled
    # instructions, which as scaled8 get FP4 as E4M3; or none.
    dot: str
    native_fp8: bool  # whether the target converts E4M3 and E5M2 by itself
