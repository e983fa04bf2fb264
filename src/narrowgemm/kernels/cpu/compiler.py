"""Builds and loads source/product.c."""

import ctypes
import functools
import platform
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

from narrowgemm.errors import CompileError
from narrowgemm.hardware.toolchain import c_compiler
from narrowgemm.kernels.cache import cached

# No fast math: loading such a library flushes subnormals for the whole process.
_OPTIONS: tuple[str, ...] = ("-O2", "-std=gnu11", "-ffp-contract=fast", "-shared")
# All code on Windows is position-independent, and clang refuses the option there.
_OPTIONS += () if sys.platform == "win32" else ("-fPIC",)


@functools.cache
def load(options: tuple[str, ...]) -> ctypes.CDLL:
    command = [*c_compiler(), *_OPTIONS, *options]
    with resources.as_file(resources.files(__package__) / "source" / "product.c") as main:
        sources = [file.read_text(encoding="utf-8") for file in sorted(main.parent.iterdir())]
        inputs = [*command, _version(), platform.machine(), *platform.libc_ver(), *sources]
        return ctypes.CDLL(str(cached(".so", inputs, lambda: _build(command, main)).path))


@functools.cache
def _version() -> str:
    return _run([*c_compiler(), "--version"])


def _build(command: list[str], source: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "product.so")
        _run([*command, str(source), "-o", str(library)])
        return library.read_bytes()


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise CompileError(
            f"{command[0]} failed; name a C compiler that works in the variable CC, "
            f"or pass backend='eager':\n{done.stderr}"
        )
    return done.stdout
