"""Which compilers this machine has, and why one that is installed cannot serve.

The choice of a kernel depends on these answers, so they are found before anything is launched.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path, PureWindowsPath

from narrowgemm.hardware.architectures import Architecture, Maker

# The latest major version of CUDA whose ptxas any Triton that we know of brings. A driver that
# supports it can load whatever Triton compiles, so we need not import Triton to ask.
_NEWEST_PTXAS_MAJOR = 13
# Windows users name these in CC for Triton, but they cannot build our kernels, which are GNU C.
_NOT_GNU = ("cl", "clang-cl", "tcc")
# Fails without Python's headers or the C library's. Including Python.h would take five times as
# long, and every process's first product waits for this.
_PROBE = """
#if !__has_include(<Python.h>) || !__has_include(<stdlib.h>)
#error "Python.h or the C library's stdlib.h is missing"
#endif
"""


def is_windows() -> bool:
    return sys.platform == "win32"


def c_compiler() -> list[str]:
    """The command that compiles our C kernels, or nothing where there is none."""
    named = _words(os.environ.get("CC", ""))
    if named and PureWindowsPath(named[0]).stem.lower() in _NOT_GNU:
        named = []
    for program, *options in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(program):
            return [path, *options]
    return []


def installed_compilers(is_gpu: bool) -> list[str]:
    """NVRTC is loaded only for a GPU, which is about to need it."""
    find = importlib.util.find_spec
    found = {
        "cc": c_compiler(),
        "nvrtc": nvrtc_version() if is_gpu else find("cuda") and find("cuda.bindings"),
        "triton": find("triton"),
    }
    return [name for name, present in found.items() if present]


def obstacles(gpu: Architecture, compilers: list[str]) -> dict[str, str]:
    """For each of `compilers` whose kernels could not be launched on this GPU, the reason."""
    driver = _driver_version() if gpu.maker is Maker.NVIDIA else None
    found = {}
    if "nvrtc" in compilers:
        found["nvrtc"] = _driver_obstacle("NVRTC", nvrtc_version(), driver)
    if "triton" in compilers:
        found["triton"] = _launcher_obstacle() or _ptxas_obstacle(gpu, driver)
    return {compiler: reason for compiler, reason in found.items() if reason}


def nvrtc_version() -> tuple[int, int] | None:
    """None unless both the bindings and an NVRTC of their major version are installed."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return None
    return major, minor


def _driver_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver supports."""
    try:
        from cuda.bindings import driver

        status, number = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return None
    return None if status else (number // 1000, number % 1000 // 10)


def _driver_obstacle(
    compiler: str, version: tuple[int, ...] | None, driver: tuple[int, int] | None
) -> str | None:
    """A driver loads the machine code of any CUDA up to its own major version."""
    if version is None or driver is None or version[0] <= driver[0]:
        return None
    return (
        f"needs a driver for CUDA {version[0]}, to load what {compiler} {version[0]}.{version[1]} "
        f"builds, and this driver is for CUDA {driver[0]}.{driver[1]}"
    )


def _ptxas_obstacle(gpu: Architecture, driver: tuple[int, int] | None) -> str | None:
    if driver is None or driver[0] >= _NEWEST_PTXAS_MAJOR:
        return None
    from triton.backends.nvidia.compiler import get_ptxas

    version = tuple(map(int, get_ptxas(gpu.number).version.split(".")))
    return _driver_obstacle("Triton's ptxas", version, driver)


def _launcher_obstacle() -> str | None:
    """Triton launches kernels through a Python extension, which it compiles on first use."""
    # Debian's own scheme points into /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_paths(scheme=scheme)["include"]
    no_headers = (
        f"needs Python.h to build its launchers, and {headers} lacks it: "
        "install Python's development package, such as python3-dev"
    )
    has_headers = Path(headers, "Python.h").is_file()
    if is_windows():  # there Triton brings a compiler of its own
        return None if has_headers else no_headers
    # As Triton does, take CC as the name of one program, and do not try `cc`.
    program = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang") or "")
    if not shutil.which(program):
        return (
            "needs a C compiler to build its launchers: gcc or clang on the PATH, "
            "or a program without options in CC"
        )
    done = subprocess.run(
        [program, "-E", "-x", "c", f"-I{headers}", "-"],
        input=_PROBE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode == 0:
        return None
    complaint = next((line for line in done.stderr.splitlines() if "error" in line), "")
    broken = f"needs a C compiler to build its launchers, and {program} fails"
    return f"{broken}: {complaint}".removesuffix(": ") if has_headers else no_headers


def _words(command: str) -> list[str]:
    """A path may hold spaces, and on Windows a backslash escapes nothing."""
    if shutil.which(command):
        return [command]
    try:
        return shlex.split(command.replace("\\", "\\\\") if is_windows() else command)
    except ValueError:  # an unclosed quote
        return [command]
