"""Writes our Triton kernels' config, assembly and SASS to the folder that NARROWGEMM_DUMP names."""

from collections.abc import Mapping
from pathlib import Path
from pprint import pformat
from typing import Any

import triton

from narrowgemm.kernels import dump


def listen_if_asked() -> None:
    """Triton has one listener, which it calls for cached kernels too. Any earlier one is kept."""
    if dump.folder() is None:
        return
    earlier = triton.knobs.compilation.listener

    def listener(**facts: Any) -> None:
        source = facts["src"]
        if hasattr(source, "fn") and source.fn.__module__.startswith("narrowgemm."):
            _dump(source, facts["metadata"], facts["metadata_group"])
        if earlier is not None:
            earlier(**facts)

    triton.knobs.compilation.listener = listener


def _dump(source: Any, metadata: Mapping[str, Any], cached_files: Mapping[str, str]) -> None:
    by_suffix = {Path(name).suffix: Path(path) for name, path in cached_files.items()}
    # A constant's key is its parameter's index, followed by its place in a tuple.
    names = source.fn.arg_names
    constants = {
        names[index] + "".join(f"[{each}]" for each in place): value
        for (index, *place), value in source.constants.items()
    }
    config = {"constants": constants, "signature": source.signature, "options": dict(metadata)}
    files = {"config.txt": pformat(config, sort_dicts=False, width=100) + "\n"}
    for suffix in {".ptx", ".amdgcn"} & by_suffix.keys():
        files[f"kernel{suffix}"] = by_suffix[suffix].read_text(encoding="utf-8")
    cubin = by_suffix[".cubin"].read_bytes() if ".cubin" in by_suffix else None
    dump.write(f"triton.{source.name}", metadata["hash"], files, cubin)
