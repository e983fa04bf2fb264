"""The NARROWGEMM_DUMP switch: a folder for the code of each GPU kernel that is loaded."""

import hashlib
import os
import shutil
import subprocess
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path


def folder() -> Path | None:
    name = os.environ.get("NARROWGEMM_DUMP")
    return Path(name).expanduser() if name else None


def write(kernel: str, identity: str, files: Mapping[str, str], cubin: bytes | None) -> None:
    """Gives one build of a kernel a subfolder. `identity` is text that tells builds apart."""
    root = folder()
    assert root is not None
    own = root / f"{kernel}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    try:
        own.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (own / name).write_text(text, encoding="utf-8")
        if cubin is not None:
            (own / "kernel.cubin").write_bytes(cubin)
    except OSError as error:
        raise OSError(f"NARROWGEMM_DUMP is {root}, which cannot be written: {error}") from error
    if cubin is not None:
        try:
            (own / "kernel.sass").write_text(disassemble(own / "kernel.cubin"), encoding="utf-8")
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            warnings.warn(f"NARROWGEMM_DUMP wrote no SASS for {own}: {error}", stacklevel=1)


def disassemble(cubin: Path) -> str:
    """Its SASS and register count, by the CUDA toolkit's cuobjdump or the one that Triton ships."""
    triton = find_spec("triton")
    packages = (triton.submodule_search_locations or []) if triton else []
    shipped = [os.path.join(package, "backends", "nvidia", "bin") for package in packages]
    # cuobjdump looks for nvdisasm on the PATH.
    path = os.pathsep.join([*shipped, os.environ.get("PATH", os.defpath)])
    tool = shutil.which("cuobjdump", path=path) or "cuobjdump"
    command = [tool, "--dump-resource-usage", "--dump-sass", str(cubin)]
    return subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
