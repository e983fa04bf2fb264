"""A packed module's `state_dict`: a stored format, which every later release must open.

Every tensor is of integers, which no cast of a model touches: codes and 8-bit scales are `uint8`,
and an fp32 number is its bits in `int32`. Keys spell the format out, so that no loader, however it
works, can put one format's bytes in another's place.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.formats.format import Format
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble, linear_scale

GLOBAL_SCALE = "global_scale"
# What the keys of a weight start with, in this layout and in those of other libraries.
_WEIGHT_PREFIXES = ("weight", "scale", "input_scale")


class Keys(NamedTuple):
    data: str
    scale: str
    input_scale: str


def keys_for(weights: Format, activations: Format | None) -> Keys:
    element, block, scale = weights._spelling.split(":")
    suffix = "" if activations is None else "_" + activations._spelling.replace(":", "_")
    return Keys(f"weight_{element}", f"scale_{block}_{scale}", f"input_scale{suffix}")


def as_bits(values: Tensor) -> Tensor:
    return values.detach().float().contiguous().view(torch.int32)


def stored_parts(weight: ScaledTensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and the global scale. What is already laid out as stored is not copied."""
    scale, global_scale = linear_scale(weight), weight.global_scale
    if global_scale is None and weight.format.scale == "e4m3":
        global_scale = torch.ones(weight.shape[:-2], dtype=torch.float32, device=weight.device)
    return (
        weight.data.view(torch.uint8).contiguous(),
        as_bits(scale) if weight.format.scale == "fp32" else scale.view(torch.uint8).contiguous(),
        None if global_scale is None else as_bits(global_scale),
    )


def from_stored(
    data: Tensor, scale: Tensor, global_scale: Tensor | None, format: Format, padding: int
) -> ScaledTensor:
    scale = scale.view(torch.float32) if format.scale == "fp32" else scale
    if global_scale is not None:
        global_scale = global_scale.view(torch.float32)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # DDP rewrites buffers at each call. Autograd must not take that for a change.
            global_scale = global_scale.data
    return assemble(data, scale, format, global_scale, "linear", padding)


def checked_entries(
    state: Mapping[str, Tensor], prefix: str, dtypes: Mapping[str, torch.dtype]
) -> dict[str, Tensor]:
    """One module's entries of `state`, in the `dtypes` that it stores them in.

    Raises:
        ValueError: an entry is of another format, or a copy would convert its values.
    """
    entries = {}
    for key, value in state.items():
        name = key.removeprefix(prefix)
        if not key.startswith(prefix) or "." in name:
            continue
        if name not in dtypes:
            if name.startswith(_WEIGHT_PREFIXES):
                raise ValueError(
                    f"{key} is of another format; this module takes {', '.join(dtypes)}. "
                    "Load a state_dict into modules of the formats that it was saved from"
                )
        elif dtypes[name] == torch.int32 and value.dtype == torch.float32:
            entries[name] = as_bits(value)
        elif value.dtype == dtypes[name]:
            entries[name] = value
        else:
            raise ValueError(f"{key} has dtype {value.dtype}; expected {dtypes[name]}")
    return entries
