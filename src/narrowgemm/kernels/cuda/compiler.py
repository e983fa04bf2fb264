"""Turns a kernel's source and one variant's config into machine code, with NVRTC."""

import functools
from importlib import resources
from typing import Any, NamedTuple

from narrowgemm.errors import CompileError
from narrowgemm.hardware.architectures import architecture
from narrowgemm.kernels.cache import cached


class Variant(NamedTuple):
    """One build of source/<kernel>.cu, whose entry point is narrowgemm_<kernel>."""

    kernel: str
    arch: str  # sm_90 for machine code, compute_90 for PTX
    generated: tuple[tuple[str, str], ...] = ()  # the name and text of each generated header
    # Whether the compiler may fuse a multiplication and an addition, which it does for some tiles
    # and not for others.
    contracts: bool = True


class Build(NamedTuple):
    image: bytes
    log: str


def image_of(variant: Variant) -> bytes:
    """Machine code or PTX, from the cache if it is there."""
    inputs = [repr(variant), repr(_version()), *_options(variant), *_sources().values()]
    return cached(".cubin", inputs, lambda: build(variant).image).payload


def build(variant: Variant) -> Build:
    """Compiles without the cache."""
    nvrtc = _nvrtc()
    files = {**_sources(), **dict(variant.generated)}
    name = f"{variant.kernel}.cu"
    options = [option.encode() for option in _options(variant)]
    names, texts = [key.encode() for key in files], [text.encode() for text in files.values()]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(files[name].encode(), name.encode(), len(files), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC could not compile {name} for {variant.arch}:\n{log}")
        is_ptx = _arch(variant).startswith("compute_")
        return Build(_fetch(program, "PTX" if is_ptx else "CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(variant: Variant) -> list[str]:
    options = ["-std=c++20", "--ptxas-options=-v", f"--gpu-architecture={_arch(variant)}"]
    if not variant.contracts:
        options.append("--fmad=false")
    if _version() >= (12, 9):
        options.append("--no-cache")  # we have our own, and a hit in NVRTC's comes without a log
    return options


def _arch(variant: Variant) -> str:
    """For a GPU that NVRTC does not know it writes PTX, which the driver then compiles."""
    gpu = architecture("sm_" + variant.arch.partition("_")[2].rstrip("a"))
    (known,) = _checked(_nvrtc().nvrtcGetSupportedArchs())
    return variant.arch if gpu.number in known else gpu.portable_ptx or variant.arch


def _version() -> tuple[int, ...]:
    return _checked(_nvrtc().nvrtcVersion())


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


@functools.cache
def _sources() -> dict[str, str]:
    files = sorted((resources.files(__package__) / "source").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8") for file in files}


def _fetch(program: Any, what: str) -> bytes:
    (size,) = _checked(getattr(_nvrtc(), f"nvrtcGet{what}Size")(program))
    buffer = bytearray(size)
    _checked(getattr(_nvrtc(), f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0]!r}")
    return result[1:]
