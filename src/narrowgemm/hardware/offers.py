"""The products that torch and cuBLAS can offer, and the terms on which an architecture gets one.

A feature is a path and a format, joined by a dot, as in "torch.scaled_mm.nvfp4".
`architectures.py` says which features each architecture has.
"""

from typing import NamedTuple

from narrowgemm.formats.format import NAMED_FORMATS

# The release of torch that an offer describes, unless it asks for a later one.
DESCRIBED_TORCH = "2.11"

# The formats that can be asked about, by path.
PATHS: dict[str, tuple[str, ...]] = {
    "torch.scaled_mm": (*NAMED_FORMATS,),
    "torch.scaled_grouped_mm": (*NAMED_FORMATS,),
    "torch.grouped_mm": ("bf16", "fp16", "fp32"),
    "torch.grouped_mm_cublaslt": ("bf16", "fp16"),
    "cublas.matmul": (*NAMED_FORMATS,),
    "cublas.grouped": (*NAMED_FORMATS, "bf16"),
}
FEATURES = tuple(f"{path}.{format}" for path, formats in PATHS.items() for format in formats)


class Offer(NamedTuple):
    """One feature on one architecture. The default is a plain yes."""

    note: str = ""
    # The least versions that will do.
    cuda: str | None = None
    cublas: str | None = None
    rocm: str | None = None
    torch: str | None = None
    # It needs a torch that was built with USE_MSLK.
    mslk: bool = False
    # It is a CUTLASS kernel, and torch compiles none of those on Windows...
    cutlass: bool = False
    # ...but from this version of cuBLAS on, torch calls cuBLASLt in its place.
    cutlass_until_cublas: str | None = None
    # The kernel takes K as the row stride of both operands, so their rows may have no gaps.
    contiguous_only: bool = False
    # It is one product for each group, and copies the offsets to the host.
    loops: bool = False
    # It takes FP8 in the FNUZ encodings only.
    fnuz: bool = False
    # False where the answer is inferred, and neither documented nor seen.
    confirmed: bool = True
    runs: bool = True
    # torch lets the call through, and the kernel then loses the CUDA context.
    traps: bool = False
    # What replaces this offer on a target that is known to have the versions that it asks for.
    later: "Offer | None" = None
