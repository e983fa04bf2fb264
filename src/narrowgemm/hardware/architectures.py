"""One row for each architecture, with everything that the package knows about it.

No other module compares architecture names or numbers: each reads a field of the row. To add an
architecture, add its row to `_ROWS`, and run `make docs`.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from narrowgemm.hardware import cards
from narrowgemm.hardware.offers import Offer


class Maker(StrEnum):
    NVIDIA = "NVIDIA"
    AMD = "AMD"


@dataclass(frozen=True)
class Architecture:
    """The defaults describe a device of which nothing is known."""

    name: str
    maker: Maker | None = None  # None for anything but a GPU

    # Shared memory in KiB: the most that one block may ask for, and what the driver adds to each.
    shared_kib: int = 64
    reserved_shared_kib: int = 0

    card: cards.Card | None = None  # whose rates stand for the architecture's

    # Tensor cores.
    multiplies_16_bits: bool = False  # both bf16 and fp16, with an fp32 accumulator
    multiplies_tf32: bool = False
    fp8_elements: tuple[str, ...] = ()
    # The scale types of its block-scaled instructions, as far as Triton reaches them: E8M0 for the
    # MX formats, and E4M3 for NVFP4.
    block_scale_types: tuple[str, ...] = ()
    # Whether Triton keeps that instruction for FP4 times FP8. If not, our kernel first turns the
    # FP4 codes into E4M3, which is exact.
    mixes_fp4_with_fp8: bool = True

    # Other instructions.
    has_mma_sync: bool = False  # mma.sync.m16n8k16 on bf16, for mma.cu and multistage.cu
    # mma.sync.m16n8k32 on FP8. Hopper emulates it, which serves to test it there. On the later
    # cards that do so too, Triton's kernels reach the FP8 tensor cores instead.
    has_fp8_mma_sync: bool = False
    has_wgmma: bool = False  # with TMA and clusters, which wgmma.cu is built on
    has_async_copy: bool = False  # cp.async, without which more than two stages gain nothing
    has_dependent_launch: bool = False  # programmatic dependent launch: griddepcontrol
    converts_fp8: bool = False  # from E4M3 and E5M2 to wider floats
    rounds_to_fp8: bool = False  # from fp32 in one step; on sm_89, Triton rounds twice

    # Compilers.
    # The oldest virtual architecture that has every instruction which mma.cu uses on this one.
    # Where NVRTC does not know the GPU, it writes PTX for this, and the driver compiles that.
    portable_ptx: str | None = None
    least_torch_for_triton: str | None = None  # earlier ones bring a Triton that does not know it
    least_torch_for_block_scales: str | None = None  # or one that emulates `block_scale_types`

    # What torch and cuBLAS run by themselves.
    offers: Mapping[str, Offer] = field(default_factory=dict, hash=False)
    is_surveyed: bool = False  # whether a feature missing from `offers` is known not to run

    @property
    def shared_kib_per_sm(self) -> int:
        return self.shared_kib + self.reserved_shared_kib

    @property
    def number(self) -> int:
        """An NVIDIA GPU's compute capability, as compilers take it. Do not compare it."""
        return int(self.name.removeprefix("sm_"))


# What each of NVIDIA's generations adds, and every later one keeps.
_TURING = Architecture("sm_75", Maker.NVIDIA)
_AMPERE = replace(
    _TURING,
    name="sm_80",
    shared_kib=99,
    reserved_shared_kib=1,
    multiplies_16_bits=True,
    multiplies_tf32=True,
    has_mma_sync=True,
    has_async_copy=True,
    portable_ptx="compute_80",
    card=cards.RTX_3090,
)
_ADA = replace(
    _AMPERE,
    name="sm_89",
    fp8_elements=("e4m3", "e5m2"),
    converts_fp8=True,
    has_fp8_mma_sync=True,
    card=cards.RTX_4090,
)
_HOPPER = replace(
    _ADA,
    name="sm_90",
    has_dependent_launch=True,
    rounds_to_fp8=True,
    portable_ptx="compute_90",
    card=cards.H100,
)
_GENERATIONS = (_TURING, _AMPERE, _ADA, _HOPPER)
_AMD = Architecture("gfx", Maker.AMD, multiplies_16_bits=True)

_YES = Offer()
_V1_ONLY = "through torch._scaled_mm only"
_V2_ONLY = "through torch.nn.functional only"
_NOT_IN_X86_WHEELS = "torch's x86 wheels hold no code for it"
_NEW_SWIZZLE = "development builds of torch take scales in a 32x8 swizzle from this ROCm on"
_THROUGH_CUTLASS = Offer("through CUTLASS, which Windows builds lack", cutlass=True)
_UNKNOWN = Offer("nothing is known either way", runs=False, confirmed=False)
_TRAPS_ON_HOPPER = Offer("torch launches a Blackwell kernel", runs=False, traps=True)


def _each(path: str, formats: str, offer: Offer) -> dict[str, Offer]:
    return {f"{path}.{format}": offer for format in formats.split()}


_GROUPED_LOOPS = _each(
    "torch.grouped_mm",
    "bf16 fp16 fp32",
    Offer("as a loop, which copies the offsets to the host", loops=True),
)
_GROUPED_FUSED = {"torch.grouped_mm.bf16": Offer("as one fused kernel", cutlass=True)}
_GROUPED_BY_CUBLASLT = _each(
    "torch.grouped_mm_cublaslt",
    "bf16 fp16",
    Offer(
        "once torch.backends.cuda.matmul.prefer_cublaslt_grouped_gemm is set",
        cuda="13.3",
        torch="2.14",
    ),
)

_SM_89_OFFERS = {
    "torch.scaled_mm.fp8_tensor": Offer(cublas="12.1.3"),
    "torch.scaled_mm.fp8_row": _THROUGH_CUTLASS._replace(contiguous_only=True),
    **_GROUPED_LOOPS,
    "cublas.matmul.fp8_tensor": Offer(cublas="12.1.3"),
}
_SM_90_OFFERS = {
    "torch.scaled_mm.fp8_tensor": _YES,
    "torch.scaled_mm.fp8_row": Offer(
        "through cuBLASLt from cuBLAS 12.9 on, else through CUTLASS",
        cutlass=True,
        cutlass_until_cublas="12.9",
    ),
    **_each(
        "torch.scaled_mm",
        "fp8_1x128 fp8_128x128",
        Offer(
            "with 1x128 scales on one side at least; use torch.nn.functional.scaled_mm, since "
            "torch._scaled_mm is silently wrong unless K makes a multiple of four blocks",
            cuda="12.9",
            cublas="12.9",
        ),
    ),
    "torch.scaled_grouped_mm.fp8_row": Offer(cutlass=True),
    "torch.scaled_grouped_mm.mxfp8": _TRAPS_ON_HOPPER,
    **_each("torch.scaled_grouped_mm", "nvfp4 mxfp4", _TRAPS_ON_HOPPER._replace(confirmed=False)),
    **_GROUPED_LOOPS,
    **_GROUPED_FUSED,
    **_GROUPED_BY_CUBLASLT,
    "cublas.matmul.fp8_tensor": _YES,
    **_each("cublas.matmul", "fp8_row fp8_1x128 fp8_128x128", Offer(cublas="12.9")),
    **_each("cublas.grouped", "bf16 fp8_1x128 fp8_128x128", Offer(cublas="13.4")),
    "cublas.grouped.fp8_tensor": Offer(cublas="13.5"),
}
_BLACKWELL_CUBLAS = {
    "cublas.matmul.fp8_tensor": _YES,
    **_each("cublas.matmul", "mxfp8 nvfp4", Offer(cublas="12.8")),
}
_BLACKWELL_CUBLAS_GROUPED = {
    **_GROUPED_BY_CUBLASLT,
    **_each("cublas.grouped", "bf16 fp8_tensor mxfp8", Offer(cublas="13.3")),
    "cublas.grouped.nvfp4": Offer(cublas="13.4"),
}
_SM_120_OFFERS = {
    "torch.scaled_mm.fp8_tensor": _YES,
    "torch.scaled_mm.fp8_row": _THROUGH_CUTLASS,
    **_each("torch.scaled_mm", "mxfp8 nvfp4", Offer(cuda="12.8", cublas="12.8")),
    **_GROUPED_LOOPS,
    **_BLACKWELL_CUBLAS,
}
_SM_100_OFFERS = {
    **_SM_120_OFFERS,
    "torch.scaled_mm.mxfp4": Offer(_V2_ONLY, mslk=True, cutlass=True, contiguous_only=True),
    "torch.scaled_grouped_mm.fp8_row": Offer(
        "torch launches a Hopper kernel", runs=False, traps=True
    ),
    "torch.scaled_grouped_mm.mxfp8": Offer(mslk=True),
    **_each("torch.scaled_grouped_mm", "nvfp4 mxfp4", Offer(_V2_ONLY, mslk=True)),
    **_GROUPED_FUSED,
    **_BLACKWELL_CUBLAS_GROUPED,
}
_SM_103_OFFERS = {
    **_SM_100_OFFERS,
    "torch.scaled_grouped_mm.mxfp8": Offer(mslk=True, confirmed=False),
    **_each("torch.scaled_grouped_mm", "nvfp4 mxfp4", Offer(_V2_ONLY, mslk=True, confirmed=False)),
}
_SM_110_OFFERS = {
    "torch.scaled_mm.fp8_tensor": Offer(_NOT_IN_X86_WHEELS),
    "torch.scaled_mm.fp8_row": _THROUGH_CUTLASS._replace(confirmed=False),
    **_each(
        "torch.scaled_mm", "mxfp8 nvfp4", Offer(_NOT_IN_X86_WHEELS, cuda="12.8", cublas="12.8")
    ),
    **_GROUPED_LOOPS,
    **_BLACKWELL_CUBLAS,
    **_BLACKWELL_CUBLAS_GROUPED,
}
_GFX942_OFFERS = {
    **_each("torch.scaled_mm", "fp8_tensor fp8_row", Offer(fnuz=True)),
    "torch.scaled_grouped_mm.fp8_row": Offer(mslk=True, fnuz=True),
    **_GROUPED_LOOPS,
}
_GFX950_OFFERS = {
    "torch.scaled_mm.fp8_tensor": Offer(rocm="6.5"),
    "torch.scaled_mm.fp8_row": Offer(rocm="7.1"),
    "torch.scaled_mm.mxfp8": Offer(
        rocm="7.0", later=Offer(_NEW_SWIZZLE, rocm="7.14", confirmed=False)
    ),
    "torch.scaled_mm.mxfp4": Offer(
        rocm="7.0", later=Offer(_NEW_SWIZZLE, rocm="7.13", confirmed=False)
    ),
    "torch.scaled_grouped_mm.fp8_row": Offer(rocm="6.5", mslk=True, confirmed=False),
    **_GROUPED_LOOPS,
}
_GFX1200_OFFERS = {
    "torch.scaled_mm.fp8_tensor": Offer(rocm="6.5"),
    "torch.scaled_mm.fp8_row": _UNKNOWN,
    **_GROUPED_LOOPS,
}
_GFX1250_OFFERS = {
    "torch.scaled_mm.fp8_tensor": Offer(rocm="7.14", torch="2.14", confirmed=False),
    "torch.scaled_mm.fp8_row": _UNKNOWN,
    **_each("torch.scaled_mm", "mxfp8 mxfp4", Offer(rocm="7.14", torch="2.14")),
}
_CPU_OFFERS = {
    "torch.scaled_mm.fp8_tensor": Offer(_V1_ONLY, later=Offer(torch="2.13")),
    "torch.scaled_mm.fp8_row": Offer(_V1_ONLY, confirmed=False, later=Offer(torch="2.13")),
    **_GROUPED_LOOPS,
}

_row = functools.partial(replace, is_surveyed=True)
_OCP, _FNUZ = ("e4m3", "e5m2"), ("e4m3fnuz", "e5m2fnuz")
_MX, _MX_AND_NVFP4 = ("e8m0",), ("e8m0", "e4m3")
_ROWS = (
    _row(Architecture("cpu"), offers=_CPU_OFFERS),
    _row(_TURING, name="sm_75"),
    _row(_AMPERE, name="sm_80", shared_kib=163, card=cards.A100, offers=_GROUPED_LOOPS),
    _row(_AMPERE, name="sm_86", offers=_GROUPED_LOOPS),
    _row(_AMPERE, name="sm_87", shared_kib=163, card=cards.ORIN, offers=_GROUPED_LOOPS),
    _row(_ADA, name="sm_89", offers=_SM_89_OFFERS),
    _row(_HOPPER, name="sm_90", shared_kib=227, has_wgmma=True, offers=_SM_90_OFFERS),
    _row(
        _HOPPER,
        name="sm_100",
        has_fp8_mma_sync=False,
        card=cards.B200,
        shared_kib=227,
        block_scale_types=_MX_AND_NVFP4,
        offers=_SM_100_OFFERS,
    ),
    _row(
        _HOPPER,
        name="sm_101",
        has_fp8_mma_sync=False,
        card=cards.THOR,
        offers=_BLACKWELL_CUBLAS | _BLACKWELL_CUBLAS_GROUPED,
        is_surveyed=False,
    ),
    _row(
        _HOPPER,
        name="sm_103",
        has_fp8_mma_sync=False,
        card=cards.B200,
        shared_kib=227,
        block_scale_types=_MX_AND_NVFP4,
        offers=_SM_103_OFFERS,
    ),
    _row(
        _HOPPER,
        name="sm_110",
        has_fp8_mma_sync=False,
        card=cards.THOR,
        shared_kib=227,
        least_torch_for_triton="2.12.1",
        offers=_SM_110_OFFERS,
    ),
    _row(
        _HOPPER,
        name="sm_120",
        card=cards.RTX_5090,
        block_scale_types=_MX_AND_NVFP4,
        mixes_fp4_with_fp8=False,
        offers=_SM_120_OFFERS,
    ),
    _row(
        _HOPPER,
        name="sm_121",
        card=cards.DGX_SPARK,
        block_scale_types=_MX_AND_NVFP4,
        mixes_fp4_with_fp8=False,
        least_torch_for_block_scales="2.14",  # Triton 3.8
        offers=_SM_120_OFFERS,
    ),
    _row(_AMD, name="gfx942", fp8_elements=_FNUZ, offers=_GFX942_OFFERS),
    _row(
        _AMD,
        name="gfx950",
        shared_kib=160,
        fp8_elements=_OCP,
        block_scale_types=_MX,
        offers=_GFX950_OFFERS,
    ),
    _row(_AMD, name="gfx1200", fp8_elements=_OCP, offers=_GFX1200_OFFERS),
    _row(_AMD, name="gfx1201", fp8_elements=_OCP, offers=_GFX1200_OFFERS),
    _row(_AMD, name="gfx1250", offers=_GFX1250_OFFERS, is_surveyed=False),
)
ARCHITECTURES = {row.name: row for row in _ROWS}


@functools.cache
def architecture(name: str) -> Architecture:
    """The row of that name. An unlisted GPU gets only what its whole generation has."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if name.startswith("sm_"):
        number = Architecture(name).number
        earlier = [each for each in _GENERATIONS if each.number <= number]
        return replace(earlier[-1] if earlier else _TURING, name=name)
    return replace(_AMD, name=name) if name.startswith("gfx") else Architecture(name)


def names_where(holds: Callable[[Architecture], object]) -> list[str]:
    """For messages that say where something runs."""
    return [row.name for row in _ROWS if holds(row)]
