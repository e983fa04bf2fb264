"""Loads and saves transformers' models with their weights packed."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "this needs transformers: pip install 'transformers>=5.17'", name="transformers"
    )

from narrowgemm.integrations.transformers import pipelines  # noqa: F401, for its effect
from narrowgemm.integrations.transformers.loading import from_pretrained
from narrowgemm.integrations.transformers.quantizer import NarrowConfig
from narrowgemm.integrations.transformers.saving import save_pretrained

__all__ = ["NarrowConfig", "from_pretrained", "save_pretrained"]
