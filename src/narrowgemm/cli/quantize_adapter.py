"""What `narrowgemm quantize --adapter` adds to the command's steps."""

import importlib.util
from pathlib import Path

from narrowgemm.checkpoint.adapters import Adapter
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import ADAPTER_CONFIG
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.side_files import SideFiles, copy_side_files
from narrowgemm.checkpoint.staging import check_apart


def merge_into(reader: Reader, adapter: Adapter, output: Path) -> list[str]:
    """Makes the reader give the merged model. Returns the names of the tensors that change."""
    check_apart(output, adapter.folder, "adapter")
    if reader.packed:
        raise CheckpointError(
            f"{reader.folder} is already quantised. Rounding its weights again would put most of "
            "them back where they were, and so lose the adapter. Give the float model that it was "
            "made from, or keep the adapter apart: from_pretrained and chat take its folder"
        )
    if (reader.folder / ADAPTER_CONFIG).exists() and not reader.folder.samefile(adapter.folder):
        raise CheckpointError(
            f"{reader.folder} has an adapter of its own beside its weights; move that away, or "
            "name that folder in --adapter"
        )
    if importlib.util.find_spec("peft") is None:
        raise CheckpointError("--adapter needs `pip install peft`")
    from narrowgemm.integrations.peft.merging import merge_adapter

    return merge_adapter(reader, adapter)


def copy_files(reader: Reader, adapter: Adapter | None, stage: Path) -> SideFiles:
    """The source's side files. The tokenizer that an adapter was trained with replaces its own."""
    newer = SideFiles([], {})
    if adapter is not None:
        newer = copy_side_files(adapter.folder, stage, is_wanted=adapter.provides)

    def is_wanted(name: str) -> bool:
        return adapter is None or not adapter.outdates(name)

    own = copy_side_files(reader.folder, stage, reader.hub_name, is_wanted, reader.hub_options)
    return SideFiles(sorted(newer.copied + own.copied), newer.left | own.left)
