"""Whether a folder would load, found without holding its model in memory."""

import importlib.util

from narrowgemm.checkpoint.folders import Location
from narrowgemm.checkpoint.hub import HubOptions
from narrowgemm.checkpoint.reader import Reader


def check_loadable(folder: Location, variant: str | None = None) -> None:
    """Raises the `CheckpointError` that loading `folder` would.

    The loader is `from_pretrained` where transformers is installed and has the architecture, and
    `checkpoint.load` otherwise. Of the tensors, only the scales are read.
    """
    reader = Reader(folder, options=HubOptions(variant=variant))
    reader.check_scales()
    if importlib.util.find_spec("transformers") is not None:
        from narrowgemm.integrations.transformers.configs import is_known
        from narrowgemm.integrations.transformers.loading import rehearse

        if is_known(reader.config):
            rehearse(reader)
