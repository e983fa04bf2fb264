"""Lets a packed model load a `state_dict` in which other layers are packed than its own.

`quantize_model` used to pack routers, task heads and towers, and to leave several kinds of experts.
Version 1 `state_dict`s are of such models. These hooks run before `load_state_dict`, and make each
such layer what the state holds. Pickled models name them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from narrowgemm.formats.format import Format
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.options import Packing
from narrowgemm.nn.originals import original_of, packed_matrices, packed_modules
from narrowgemm.nn.packer import Packer
from narrowgemm.nn.selection import select_layers
from narrowgemm.nn.stored import keys_for
from narrowgemm.nn.unpacking import unpack
from narrowgemm.nn.walking import replace
from narrowgemm.nn.weighted import Weighted


@dataclass(frozen=True)
class PackIfStoredPacked:
    """Goes on the parent of a layer that was left in float by choice."""

    child: str
    format: Format
    activations: Format | None

    def __call__(self, parent: Module, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        codes = keys_for(self.format, self.activations).data
        if any(f"{prefix}{self.child}.{part}{codes}" in state for part in ("", "down.")):
            module = parent.get_submodule(self.child)
            packing = Packing(self.format, self.activations)
            layers = select_layers(module).layers
            packer = Packer({layer: [packing] * len(layer.matrices) for layer in layers})
            replace(parent, [(layer.module, packer.pack(layer)) for layer in layers])


def unpack_experts_stored_in_float(
    model: Module, state: Mapping[str, Any], prefix: str, *rest: Any
) -> None:
    """Goes on the whole model. A state with nothing packed is a mistake, which stays an error."""
    if not holds_own_codes(model, state, prefix):
        return
    for name, module in packed_modules(model).items():
        is_converted = isinstance(module, Experts) and original_of(module) is not None
        if is_converted and all(
            f"{prefix}{name}.{key}" in state for key in packed_matrices(module)
        ):
            unpack(module, requires_grad=True)


def holds_own_codes(model: Module, state: Mapping[str, Any], prefix: str = "") -> bool:
    """Whether `state` is a packed model's `state_dict`, and not a float model's or a folder's."""
    return any(
        f"{prefix}{name}.{keys_for(each.format, each.activations).data}" in state
        for name, each in model.named_modules()
        if isinstance(each, Weighted) and each.format
    )
