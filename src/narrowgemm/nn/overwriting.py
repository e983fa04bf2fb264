"""Readies a packed layer's tensors for new values, so that no other layer or tensor is harmed.

Codes, scales and the global scale only make sense together. So two layers either share all three,
as the same objects (they are *tied*), or share nothing that one of them will overwrite.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from narrowgemm.formats.format import Format, block_sides
from narrowgemm.nn import borrowing
from narrowgemm.nn.holder import Layer
from narrowgemm.nn.stored import GLOBAL_SCALE, Keys
from narrowgemm.operands.stored_bits import PLAIN_TYPES, unprotected


def parts_of(layer: Layer, keys: Keys) -> list[Any]:
    """The stored codes, scales and global scale. The last may be None."""
    parameters = layer._parameters
    return [parameters[keys.data], parameters[keys.scale], layer._buffers[GLOBAL_SCALE]]


def ready_weight(layer: Layer, keys: Keys, new_global_scale: Tensor | None) -> None:
    """Makes it safe to overwrite the weight in place, and gives it room for that global scale."""
    parts = parts_of(layer, keys)
    data, _, global_scale = parts
    if new_global_scale is None or _has_shape_of(global_scale, new_global_scale):
        if borrowing.any_shared(parts):
            borrowing.move_to_copies(parts)
        return
    # The global scale needs new memory. Anything else over these codes would keep the old global
    # scale, so it must keep the old codes too.
    room = new_global_scale.to(data.device, copy=True)
    if global_scale is None:  # a layer tied to this one could not see a new buffer, so untie them
        for key in (keys.data, keys.scale):
            layer._parameters[key] = Parameter(layer._parameters[key].clone(), requires_grad=False)
        layer._buffers[GLOBAL_SCALE] = room
    else:
        borrowing.move_to_copies(parts)
        set_global_scale(layer, global_scale, room)


def ready_bias(layer: Layer) -> None:
    bias = [layer._parameters.get("bias")]
    if borrowing.any_shared(bias):
        borrowing.move_to_copies(bias)


def ready_buffer(layer: Layer, keys: Keys, name: str, value: Tensor) -> None:
    """torch loads only into a buffer of the value's shape. The old buffer stays as it is."""
    if not _has_shape_of(layer._buffers[name], value):
        layer._buffers[name] = value.to(layer._parameters[keys.data].device, copy=True)


def set_global_scale(layer: Layer, buffer: Tensor, new: Tensor) -> None:
    """Keeps `buffer` the layer's object, which a tied layer also holds, wherever torch can."""
    if buffer.is_meta == new.is_meta and type(new) in PLAIN_TYPES:
        buffer.data = new
        new = buffer
    layer._buffers[GLOBAL_SCALE] = new


def to_keep(tensors: dict[str, Tensor], keys: Keys, format: Format) -> dict[str, Tensor]:
    """What a layer keeps of stored tensors that it is given, by name. Most are not copied.

    An input scale is always copied. Rows that were cut from a larger weight also get copies of
    the scales that the other rows use. Copy-on-write would not do for those: it cannot see a
    loader that writes straight into the tensors of a `state_dict`.
    """
    copied = {keys.input_scale}
    if keys.data in tensors and borrowing.is_part_of_more(tensors[keys.data]):
        spans_all_rows = block_sides(format)[0] == 0
        copied |= {GLOBAL_SCALE, keys.scale} if spans_all_rows else {GLOBAL_SCALE}
    return {
        name: tensor.clone() if name in copied else unprotected(tensor)
        for name, tensor in tensors.items()
    }


def _has_shape_of(buffer: Tensor | None, value: Tensor) -> bool:
    return buffer is not None and buffer.shape == value.shape
