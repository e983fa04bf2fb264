"""`Target`: a device and its software as a value, so that choosing a kernel needs neither."""

import functools
import importlib.util
import os
import re
import shlex
import shutil
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass

import torch as pytorch
from packaging.version import InvalidVersion, Version

from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.hardware import build

COMPILERS = ("cc", "nvrtc", "triton")
# The fields of a target that hold versions, and how their owners spell them.
LIBRARIES = {"cuda": "CUDA", "cublas": "cuBLAS", "rocm": "ROCm", "torch": "torch"}
# The most shared memory that one block may ask for, in KiB, where a target does not say.
_SHARED_KIB = {
    "sm_75": 64,
    "sm_80": 163,
    "sm_87": 163,
    "sm_90": 227,
    "sm_100": 227,
    "sm_103": 227,
    "sm_110": 227,
    "gfx950": 160,
}


@dataclass(frozen=True)
class Target:
    """A device to plan for. What is omitted refuses nothing.

    Args:
        arch: "cpu", an NVIDIA architecture such as "sm_90", or an AMD one such as "gfx950".
        cuda, cublas, rocm, torch: versions, as strings.
        multiprocessors: how many the GPU has.
        shared_memory: the most bytes of shared memory that one block may use.
        compilers: those present, of "cc", "nvrtc" and "triton".
        avx2: whether a CPU has AVX2, FMA and F16C.
        mslk: whether torch was built with USE_MSLK, which some of its products need.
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


def capability(target: Target) -> int:
    """NVIDIA's compute capability, as in 90; zero for any other device."""
    return int(target.arch[3:]) if target.arch.startswith("sm_") else 0


def is_gpu(target: Target) -> bool:
    return target.arch.startswith(("sm_", "gfx"))


def multiprocessors(target: Target) -> int:
    return target.multiprocessors or 132


def shared_memory(target: Target) -> int:
    usual = 99 if capability(target) >= 80 else 64
    return target.shared_memory or 1024 * _SHARED_KIB.get(target.arch, usual)


def has_compiler(target: Target, compiler: str) -> bool:
    return target.compilers is None or compiler in target.compilers


def triton_refusal(target: Target) -> str | None:
    """Why Triton's kernels cannot run. On a CPU they can in its interpreter, which is for tests."""
    if not is_gpu(target) and not (target.arch == "cpu" and triton_interprets()):
        return f"needs an NVIDIA or AMD GPU, and this is {target.arch}"
    if not has_compiler(target, "triton"):
        return "needs Triton, which is not installed"
    if target.arch == "sm_110" and older_than(target.torch, "2.12.1"):
        return f"needs the Triton of torch 2.12.1 or later on sm_110, and this is {target.torch}"
    if not has_compiler(target, "cc"):
        return "needs a C compiler, with which Triton builds its launchers"
    return None


def triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def runs_triton(device: pytorch.device) -> bool:
    """Whether a pass on this device should be a Triton kernel."""
    return device.type == "cuda" and triton_refusal(Target.of(device)) is None


def older_than(version: str | None, needed: str) -> bool:
    return version is not None and _release("version", version) < _release("version", needed)


def c_compiler() -> list[str]:
    """The command that compiles C, or nothing where there is none."""
    for command in [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]:
        words = shlex.split(command)
        if words and (path := shutil.which(words[0])):
            return [path, *words[1:]]
    return []


def _release(argument: str, version: str) -> Version:
    """The leading numbers alone: vendors' builds end in suffixes that follow no standard."""
    if not isinstance(version, str):
        raise wrong_type(argument, version, "a string such as '13.0'")
    try:
        return Version(re.split(r"[^\d.]", version)[0].rstrip("."))
    except InvalidVersion:
        raise ValueError(f"{argument} is {version!r}; expected a version such as '13.0'") from None


def _installed_compilers(device: pytorch.device) -> list[str]:
    """NVRTC is loaded only for a GPU, which is about to need it."""
    find = importlib.util.find_spec
    found = {
        "cc": c_compiler(),
        "nvrtc": build.has_nvrtc()
        if device.type == "cuda"
        else find("cuda") and find("cuda.bindings"),
        "triton": find("triton"),
    }
    return [name for name, present in found.items() if present]


@functools.cache
def _read(device: pytorch.device) -> Target:
    version, compilers = str(pytorch.__version__), _installed_compilers(device)
    if device.type != "cuda":
        avx2 = pytorch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        return Target(device.type, torch=version, compilers=compilers, avx2=avx2)
    card = pytorch.cuda.get_device_properties(device)
    return Target(
        card.gcnArchName if pytorch.version.hip else f"sm_{card.major}{card.minor}",
        cuda=pytorch.version.cuda,
        cublas=build.cublas_version(),
        rocm=build.rocm_version(),
        torch=version,
        multiprocessors=card.multi_processor_count,
        shared_memory=getattr(card, "shared_memory_per_block_optin", None),
        compilers=compilers,
        mslk=build.has_mslk(),
    )
