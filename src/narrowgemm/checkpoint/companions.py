"""Scales that a checkpoint holds beside its weights, kept between `load` and `save`.

`load` returns only weights, so these are looked up by the `ScaledTensor` itself, in `COMPANIONS`.
They follow it into any other dict and to any device, and go when it does.
"""

from typing import NamedTuple

from torch import Tensor

from narrowgemm.checkpoint.kv_cache import KVCache
from narrowgemm.formats.format import Format


class Companions(NamedTuple):
    activations: Format | None = None
    input_scale: Tensor | None = None
    cache: KVCache | None = None  # that of the whole checkpoint
