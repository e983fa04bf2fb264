"""What torch and cuBLAS run on each architecture. Data alone: `features.py` reads it.

A feature lists its cells. The first cell that names an architecture gives the answer for it, and a
later one replaces that answer where the target is known to have reached its versions.
"""

from typing import NamedTuple

from narrowgemm.formats.format import NAMED_FORMATS

# The release of torch that the cells describe, unless they ask for a later one.
DESCRIBED_TORCH = "2.11"


class Cell(NamedTuple):
    """A feature on some architectures. Versions are the least that will do."""

    archs: tuple[str, ...]
    note: str = ""
    cuda: str | None = None
    cublas: str | None = None
    rocm: str | None = None
    torch: str | None = None
    mslk: bool = False
    fnuz: bool = False
    confirmed: bool = True
    runs: bool = True
    traps: bool = False


_CPU = ("cpu",)
_AMPERE, _ADA, _HOPPER = ("sm_80", "sm_86", "sm_87"), ("sm_89",), ("sm_90",)
_B200, _B300, _THOR, _RTX = ("sm_100",), ("sm_103",), ("sm_110",), ("sm_120", "sm_121")
_BLACKWELL = (*_B200, *_B300, *_THOR, *_RTX)
_SM100_TO_110 = (*_B200, "sm_101", *_B300, *_THOR)
_MI300, _MI350, _RDNA4, _GFX1250 = ("gfx942",), ("gfx950",), ("gfx1200", "gfx1201"), ("gfx1250",)
_AMD = (*_MI300, *_MI350, *_RDNA4)
KNOWN_ARCHS = (*_CPU, "sm_75", *_AMPERE, *_ADA, *_HOPPER, *_BLACKWELL, *_AMD)

_V1_ONLY = "through torch._scaled_mm only"
_V2_ONLY = "through torch.nn.functional only"
_CUTLASS = "through CUTLASS, which Windows builds reportedly lack"
_THOR_BUILD = "torch's x86 wheels hold no code for it"
_LOOP = "as a loop, which copies the offsets to the host"
_NEW_SWIZZLE = "development builds of torch take scales in a 32x8 swizzle from this ROCm on"

_MX_ON_GFX1250 = Cell(_GFX1250, rocm="7.14", torch="2.14")
_BLOCK_SCALED_BY_CUBLAS = (
    Cell((*_B200, *_B300, *_RTX), cuda="12.8", cublas="12.8"),
    Cell(_THOR, _THOR_BUILD, cuda="12.8", cublas="12.8"),
)
_BLOCKS_OF_128 = Cell(
    _HOPPER,
    "with 1x128 scales on one side at least; use torch.nn.functional.scaled_mm, since "
    "torch._scaled_mm is silently wrong unless K makes a multiple of four blocks",
    cuda="12.9",
    cublas="12.9",
)

_SCALED_MM = {
    "fp8_tensor": (
        Cell(_CPU, _V1_ONLY),
        Cell(_CPU, torch="2.13"),
        Cell(_ADA, cublas="12.1.3"),
        Cell((*_HOPPER, *_B200, *_B300, *_RTX)),
        Cell(_THOR, _THOR_BUILD),
        Cell(_MI300, fnuz=True),
        Cell((*_MI350, *_RDNA4), rocm="6.5"),
        _MX_ON_GFX1250._replace(confirmed=False),
    ),
    "fp8_row": (
        Cell(_CPU, _V1_ONLY, confirmed=False),
        Cell(_CPU, torch="2.13"),
        Cell(_HOPPER, "through cuBLASLt from cuBLAS 12.9 on, else through CUTLASS"),
        Cell((*_ADA, *_B200, *_B300, *_RTX), _CUTLASS),
        Cell(_THOR, _CUTLASS, confirmed=False),
        Cell(_MI300, fnuz=True),
        Cell(_MI350, rocm="7.1"),
        Cell((*_RDNA4, *_GFX1250), "nothing is known either way", runs=False, confirmed=False),
    ),
    "fp8_1x128": (_BLOCKS_OF_128,),
    "fp8_128x128": (_BLOCKS_OF_128,),
    "mxfp8": (
        *_BLOCK_SCALED_BY_CUBLAS,
        Cell(_MI350, rocm="7.0"),
        Cell(_MI350, _NEW_SWIZZLE, rocm="7.14", confirmed=False),
        _MX_ON_GFX1250,
    ),
    "nvfp4": _BLOCK_SCALED_BY_CUBLAS,
    "mxfp4": (
        Cell((*_B200, *_B300), _V2_ONLY, mslk=True),
        Cell(_MI350, rocm="7.0"),
        Cell(_MI350, _NEW_SWIZZLE, rocm="7.13", confirmed=False),
        _MX_ON_GFX1250,
    ),
}

_BLACKWELL_KERNEL = Cell(_HOPPER, "torch launches a Blackwell kernel", runs=False, traps=True)
_GROUPED_FP4 = (
    _BLACKWELL_KERNEL._replace(confirmed=False),
    Cell(_B200, _V2_ONLY, mslk=True),
    Cell(_B300, _V2_ONLY, mslk=True, confirmed=False),
)
_SCALED_GROUPED_MM = {
    "fp8_row": (
        Cell(_HOPPER),
        Cell((*_B200, *_B300), "torch launches a Hopper kernel", runs=False, traps=True),
        Cell(_MI300, mslk=True, fnuz=True),
        Cell(_MI350, rocm="6.5", mslk=True, confirmed=False),
    ),
    "mxfp8": (_BLACKWELL_KERNEL, Cell(_B200, mslk=True), Cell(_B300, mslk=True, confirmed=False)),
    "nvfp4": _GROUPED_FP4,
    "mxfp4": _GROUPED_FP4,
}

_LOOPS = Cell((*_CPU, *_AMPERE, *_ADA, *_HOPPER, *_BLACKWELL, *_AMD), _LOOP)
_GROUPED_MM = {
    "bf16": (
        Cell((*_HOPPER, *_B200, *_B300), "as one fused kernel"),
        _LOOPS._replace(archs=(*_CPU, *_AMPERE, *_ADA, *_THOR, *_RTX, *_AMD)),
    ),
    "fp16": (_LOOPS,),
    "fp32": (_LOOPS,),
}
_PREFERRING_CUBLASLT = Cell(
    (*_HOPPER, *_SM100_TO_110),
    "once torch.backends.cuda.matmul.prefer_cublaslt_grouped_gemm is set",
    cuda="13.3",
    torch="2.14",
)

_CUBLAS_MATMUL = {
    "fp8_tensor": (Cell(_ADA, cublas="12.1.3"), Cell((*_HOPPER, *_SM100_TO_110, *_RTX))),
    "fp8_row": (Cell(_HOPPER, cublas="12.9"),),
    "fp8_1x128": (Cell(_HOPPER, cublas="12.9"),),
    "fp8_128x128": (Cell(_HOPPER, cublas="12.9"),),
    "mxfp8": (Cell((*_SM100_TO_110, *_RTX), cublas="12.8"),),
    "nvfp4": (Cell((*_SM100_TO_110, *_RTX), cublas="12.8"),),
}
_CUBLAS_GROUPED = {
    "bf16": (Cell(_HOPPER, cublas="13.4"), Cell(_SM100_TO_110, cublas="13.3")),
    "fp8_tensor": (Cell(_HOPPER, cublas="13.5"), Cell(_SM100_TO_110, cublas="13.3")),
    "fp8_1x128": (Cell(_HOPPER, cublas="13.4"),),
    "fp8_128x128": (Cell(_HOPPER, cublas="13.4"),),
    "mxfp8": (Cell(_SM100_TO_110, cublas="13.3"),),
    "nvfp4": (Cell(_SM100_TO_110, cublas="13.4"),),
}

_NO_RECIPES: dict[str, tuple[Cell, ...]] = dict.fromkeys(NAMED_FORMATS, ())
# A feature's name is a path and one of its formats, joined by a dot.
PATHS: dict[str, dict[str, tuple[Cell, ...]]] = {
    "torch.scaled_mm": _NO_RECIPES | _SCALED_MM,
    "torch.scaled_grouped_mm": _NO_RECIPES | _SCALED_GROUPED_MM,
    "torch.grouped_mm": _GROUPED_MM,
    "torch.grouped_mm_cublaslt": dict.fromkeys(("bf16", "fp16"), (_PREFERRING_CUBLASLT,)),
    "cublas.matmul": _NO_RECIPES | _CUBLAS_MATMUL,
    "cublas.grouped": _NO_RECIPES | _CUBLAS_GROUPED,
}
