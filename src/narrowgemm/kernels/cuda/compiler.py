"""Turns a kernel's source and one variant's constants into machine code, with NVRTC."""

import functools
from importlib import resources
from typing import Any, NamedTuple

from narrowgemm.errors import CompileError
from narrowgemm.kernels.cache import cached

Constant = bool | int | str


class Variant(NamedTuple):
    """One build of source/<kernel>.cu, whose entry point is narrowgemm_<kernel>."""

    kernel: str
    arch: str  # sm_90 for machine code, compute_90 for PTX
    generated: tuple[tuple[str, str], ...]  # headers, by name


class Build(NamedTuple):
    image: bytes
    log: str


def literal(value: Constant) -> str:
    """Strings are C++ expressions."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def config_header(constants: dict[str, Constant], macros: dict[str, Constant]) -> tuple[str, str]:
    lines = [f"#define {name} {literal(value)}" for name, value in macros.items()]
    lines += [f"constexpr auto {name} = {literal(value)};" for name, value in constants.items()]
    return "config.cuh", "\n".join(lines) + "\n"


def image_of(variant: Variant) -> bytes:
    version = _checked(_nvrtc().nvrtcVersion())
    inputs = [repr(variant), repr(version), *_sources().values()]
    return cached(".cubin", inputs, lambda: build(variant).image).payload


def build(variant: Variant) -> Build:
    """Compiles without the cache. For a GPU newer than NVRTC, the driver finishes the job."""
    nvrtc = _nvrtc()
    files = {**_sources(), **dict(variant.generated)}
    name = f"{variant.kernel}.cu"
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    arch = (
        variant.arch if int(variant.arch.partition("_")[2].rstrip("a")) in known else "compute_80"
    )
    options = [b"-std=c++17", b"--ptxas-options=-v", f"--gpu-architecture={arch}".encode()]
    if _checked(nvrtc.nvrtcVersion()) >= (12, 9):
        options.append(b"--no-cache")  # we have our own, and a hit in NVRTC's comes without a log
    names, texts = [key.encode() for key in files], [text.encode() for text in files.values()]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(files[name].encode(), name.encode(), len(files), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC could not compile {name} for {variant.arch}:\n{log}")
        return Build(_fetch(program, "CUBIN" if arch.startswith("sm_") else "PTX"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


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
