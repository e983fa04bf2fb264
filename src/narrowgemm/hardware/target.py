"""`Target`: a device and its software as a value, so that choosing a kernel needs neither."""

import functools
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field

import torch as pytorch
from packaging.version import InvalidVersion, Version

from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.hardware import toolchain, torch_build
from narrowgemm.hardware.architectures import Architecture, architecture
from narrowgemm.hardware.cards import Card

COMPILERS = ("cc", "nvrtc", "triton")
# The fields of a target that hold versions, and how their owners spell them.
LIBRARIES = {"cuda": "CUDA", "cublas": "cuBLAS", "rocm": "ROCm", "torch": "torch"}
_USUAL_SMS = 132  # an H100's, for a target that does not say


@dataclass(frozen=True)
class Target:
    """A device to plan for. A fact that is omitted never rules a kernel out.

    Args:
        arch: "cpu", an NVIDIA architecture such as "sm_90", or an AMD one such as "gfx950".
        cuda, cublas, rocm, torch: versions, as strings.
        multiprocessors: how many SMs the GPU has.
        shared_memory: the most bytes of shared memory that one block may use.
        compilers: those present, of "cc", "nvrtc" and "triton".
        avx2: whether a CPU has AVX2, FMA and F16C.
        mslk: whether torch was built with USE_MSLK, which some of its products need.
        windows: whether it runs Windows, where torch is built without its CUTLASS kernels.
        obstacles: for "nvrtc" or "triton", why it cannot serve although it is present, such as an
            old driver. `explain` gives this as the reason.

    Example:
        >>> ng.Target("gfx942:xnack-", rocm="7.0").arch
        'gfx942'
        >>> ng.Target.of("cpu").arch
        'cpu'
    """

    arch: str
    _: KW_ONLY
    cuda: str | None = None
    cublas: str | None = None
    rocm: str | None = None
    torch: str | None = None
    multiprocessors: int | None = None
    shared_memory: int | None = None
    compilers: Collection[str] | None = None
    avx2: bool | None = None
    mslk: bool | None = None
    windows: bool | None = None
    obstacles: Mapping[str, str] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.arch, str):
            raise wrong_type("arch", self.arch, "a name such as 'sm_90'")
        # Feature suffixes, as in "gfx942:xnack-" and "sm_90a", name the same chip.
        named = re.fullmatch(r"(sm_\d{2,})[af]?|(gfx\w+)(?::.*)?|([a-z]+)", self.arch.lower())
        if not named:
            raise ValueError(f"arch is {self.arch!r}; expected one like 'cpu', 'sm_90' or 'gfx950'")
        object.__setattr__(self, "arch", named[1] or named[2] or named[3])
        for name in LIBRARIES:
            if getattr(self, name) is not None:
                _release(name, getattr(self, name))
        if self.compilers is not None:
            for compiler in self.compilers:
                require_one_of("an entry of compilers", compiler, COMPILERS)
            object.__setattr__(self, "compilers", frozenset(self.compilers))
        if self.obstacles is not None:
            if not isinstance(self.obstacles, Mapping):
                raise wrong_type("obstacles", self.obstacles, "a dict of reasons, by compiler")
            for compiler in self.obstacles:
                require_one_of("a key of obstacles", compiler, ("nvrtc", "triton"))
            object.__setattr__(self, "obstacles", dict(self.obstacles))

    @staticmethod
    def of(device: pytorch.device | str | int) -> "Target":
        """Reads a device of this machine."""
        device = pytorch.device(device)
        if device.type == "cuda" and device.index is None:
            device = pytorch.device("cuda", pytorch.cuda.current_device())
        return _read(device)


def default_target() -> Target:
    """This machine's current GPU, or its CPU."""
    return Target.of("cuda" if pytorch.cuda.is_available() else "cpu")


def architecture_of(target: Target) -> Architecture:
    return architecture(target.arch)


def block_scale_types(target: Target) -> tuple[str, ...]:
    """The scale types for which this target's Triton emits block-scaled instructions."""
    row = architecture_of(target)
    least = row.least_torch_for_block_scales
    return () if least and older_than(target.torch, least) else row.block_scale_types


def is_gpu(target: Target) -> bool:
    return architecture_of(target).maker is not None


def multiprocessors(target: Target) -> int:
    return target.multiprocessors or _USUAL_SMS


def card_of(target: Target) -> Card:
    """The rates of an NVIDIA GPU from sm_80 on."""
    card = architecture_of(target).card
    assert card is not None
    return card.with_sms(multiprocessors(target))


def ranks_by_estimate(target: Target) -> bool:
    """Whether kernels are ranked by their estimated times, for want of measured crossovers."""
    row = architecture_of(target)
    return row.card is not None and not row.has_wgmma


def shared_memory(target: Target) -> int:
    """The most bytes that one block may use."""
    return target.shared_memory or 1024 * architecture_of(target).shared_kib


def has_compiler(target: Target, compiler: str) -> bool:
    return target.compilers is None or compiler in target.compilers


def nvrtc_refusal(target: Target) -> str | None:
    """Why our CUDA kernels cannot be compiled and loaded."""
    if not has_compiler(target, "nvrtc"):
        return "needs NVRTC and cuda-bindings, which the `compilers` extra installs"
    return (target.obstacles or {}).get("nvrtc")


def triton_refusal(target: Target) -> str | None:
    """Why Triton's kernels cannot run. On a CPU they can in its interpreter, which is for tests."""
    if not is_gpu(target) and not (target.arch == "cpu" and triton_interprets()):
        return f"needs an NVIDIA or AMD GPU, and this is {target.arch}"
    if not has_compiler(target, "triton"):
        return "needs Triton, which is not installed"
    least = architecture_of(target).least_torch_for_triton
    if least and older_than(target.torch, least):
        return (
            f"needs the Triton of torch {least} or later on {target.arch}, "
            f"and this is {target.torch}"
        )
    if not has_compiler(target, "cc") and not target.windows:  # there Triton brings its own
        return "needs a C compiler, with which Triton builds its launchers"
    return (target.obstacles or {}).get("triton")


def triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def runs_triton(device: pytorch.device) -> bool:
    """Whether a pass on this device should be a Triton kernel."""
    return device.type == "cuda" and triton_refusal(Target.of(device)) is None


def older_than(version: str | None, needed: str) -> bool:
    return version is not None and _release("version", version) < _release("version", needed)


def _release(argument: str, version: str) -> Version:
    """The leading numbers alone: vendors' builds end in suffixes that follow no standard."""
    if not isinstance(version, str):
        raise wrong_type(argument, version, "a string such as '13.0'")
    try:
        return Version(re.split(r"[^\d.]", version)[0].rstrip("."))
    except InvalidVersion:
        raise ValueError(f"{argument} is {version!r}; expected a version such as '13.0'") from None


@functools.cache
def _read(device: pytorch.device) -> Target:
    version, windows = str(pytorch.__version__), toolchain.is_windows()
    compilers = toolchain.installed_compilers(is_gpu=device.type == "cuda")
    if device.type != "cuda":
        avx2 = pytorch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        return Target(device.type, torch=version, compilers=compilers, avx2=avx2, windows=windows)
    card = pytorch.cuda.get_device_properties(device)
    arch = card.gcnArchName if pytorch.version.hip else f"sm_{card.major}{card.minor}"
    return Target(
        arch,
        cuda=pytorch.version.cuda,
        cublas=torch_build.cublas_version(),
        rocm=torch_build.rocm_version(),
        torch=version,
        multiprocessors=card.multi_processor_count,
        shared_memory=getattr(card, "shared_memory_per_block_optin", None),
        compilers=compilers,
        mslk=torch_build.has_mslk(),
        windows=windows,
        obstacles=toolchain.obstacles(architecture_of(Target(arch)), compilers),
    )
