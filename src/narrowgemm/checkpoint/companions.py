"""Scales that a checkpoint holds beside its weights, kept between `load` and `save`.

`load` returns only weights, so these are looked up by the `ScaledTensor` itself, in `COMPANIONS`.
They follow it into any other dict and to any device, and go when it does.
"""

from typing import NamedTuple

from torch import Tensor

from narrowgemm.checkpoint.kv_cache import KVCache
from narrowgemm.checkpoint.parts import activations_refusal
from narrowgemm.formats.format import NVFP4, Format


class Companions(NamedTuple):
    activations: Format | None = None
    input_scale: Tensor | None = None
    cache: KVCache | None = None  # that of the whole checkpoint


def inputs_to_save(
    activations: Format | None, scale: Tensor | None
) -> tuple[Format | None, Tensor | None]:
    """Of what a checkpoint declared. NVFP4 inputs without their scale run in no server.

    Inputs that our layout cannot describe are dropped too, which leaves the weights right.
    """
    is_lost = activations is not None and activations_refusal(activations)
    return (
        (None, None)
        if is_lost or (activations == NVFP4 and scale is None)
        else (activations, scale)
    )
