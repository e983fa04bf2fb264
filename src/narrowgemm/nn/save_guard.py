"""Version 1 pickles of a packed transformers model import this module, by this name."""

import functools
from collections.abc import Callable
from typing import Any

from narrowgemm.nn.pretrained import wrap_methods


def GuardedSave(model: Any) -> Callable[..., Any]:
    """What such a pickle sets as the model's `save_pretrained`, which used to refuse."""
    wrap_methods()
    return functools.partial(type(model).save_pretrained, model)
