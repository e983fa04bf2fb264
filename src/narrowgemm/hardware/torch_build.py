"""What the installed torch was built with and has loaded. Reading it starts no CUDA context."""

import ctypes
import re
from pathlib import Path

import torch

from narrowgemm.torch_internals import extension_path


def cublas_version() -> str | None:
    """That of the cuBLASLt which torch calls, whatever other copies the machine has.

    A symbol is looked up in a library and then in those that it is linked to, so torch's own
    extension leads to the right copy. Windows has no such search, but its torch bundles the DLL.
    """
    bundled = Path(torch.__file__).with_name("lib").glob("cublasLt64_*.dll")
    library = ctypes.CDLL(str(next(bundled, extension_path())))
    if not hasattr(library, "cublasLtGetVersion"):
        return None
    library.cublasLtGetVersion.restype = ctypes.c_size_t
    number = library.cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def rocm_version() -> str | None:
    """HIP's version stands in only where torch names no ROCm, since the two have diverged."""
    if torch.version.rocm or not torch.version.hip:
        return torch.version.rocm
    # HIP's third field is a build number.
    return ".".join(torch.version.hip.partition("-")[0].split(".")[:2])


def has_mslk() -> bool:
    return re.search(r"USE_MSLK\b(?!=(OFF|0))", torch.__config__.show()) is not None
