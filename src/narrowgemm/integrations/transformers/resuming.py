"""Lets a packed model's `load_state_dict` take the tensors of the folder that it saved.

`Trainer` resumes that way, one shard at a time and with `strict=False`. The folder's names are not
the `state_dict`'s, so without this the model would skip them, or raise. A shard may end in the
middle of a stack of experts, and the rest of that stack then keeps its values.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from narrowgemm.checkpoint import compressed, experts
from narrowgemm.checkpoint.faults import brief
from narrowgemm.formats.format import NVFP4, block_sides
from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.conversions import derivations
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.nn import stored
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.migration import holds_own_codes
from narrowgemm.nn.weighted import Weighted, packed_holder
from narrowgemm.operands.stored_bits import unprotected

_SCALE = ".weight_scale"
_STACKS = ("gate_up", "down")  # the layers inside `Experts`


def as_state_dict(
    model: PreTrainedModel, given: Mapping[str, Any], own: Mapping[str, Tensor]
) -> Mapping[str, Any]:
    """Translates what is in the folder's layout, and leaves the rest for torch to judge.

    Args:
        own: the model's tensors, by name.
    """
    if holds_own_codes(model, given):
        return given
    try:
        skeleton = Skeleton(internals.class_of(model), model.config)
    except TypeError:  # its class needs more than a config, and so could not have been saved
        return given
    state: Any = OrderedDict(given)
    vars(state).update(getattr(given, "__dict__", {}))  # torch keeps its metadata there
    weights: dict[str, _Weight] = {}
    for stem in [key.removesuffix(_SCALE) for key in given if key.endswith(_SCALE)]:
        half = skeleton.half(f"{stem}.weight")
        if place := Place(half[0], 0) if half else skeleton.place(f"{stem}.weight"):
            name, layer, rows = _rows_of(model, place, stem)
            if half:
                rows = experts.GATE_AND_UP.rows(half[1], layer.out_features)
            if name not in weights:
                weights[name] = _Weight(layer)
            weights[name].take(state, stem, place.member.expert if place.member else 0, rows)
    _translate_floats(model, skeleton, state, own, is_folder=bool(weights))
    for name, weight in weights.items():
        state |= {f"{name}.{key}": tensor for key, tensor in weight.entries().items()}
    return state


def _rows_of(model: PreTrainedModel, place: Place, stem: str) -> tuple[str, Weighted, slice]:
    """The packed layer that holds a stored matrix, after its name, and that matrix's rows in it."""
    module: Any = model.get_submodule(place.module)
    if isinstance(module, Experts) and place.member and place.member.expert < module.num_experts:
        name = _STACKS[place.matrix]
        layer: Weighted = getattr(module, name)
        stack = experts.stacks_for(module.activation)[place.matrix]
        rows = stack.rows(place.member.projection, layer.out_features)
        return f"{place.module}.{name}", layer, rows
    if isinstance(module, Weighted) and module.format is not None:
        return place.module, module, slice(None)
    raise RuntimeError(f"{brief(stem)} is packed, and the model has no packed layer for it")


class _Weight:
    """A copy of a packed layer's tensors, as a stack, into which stored matrices are written."""

    def __init__(self, layer: Weighted) -> None:
        holder = packed_holder(layer)
        self._layer, self._format, self._keys = layer, holder.format, holder.keys
        self._own = data, scale, global_scale = holder.parts(layer)
        if data.is_meta:
            raise RuntimeError(
                "a packed layer is offloaded or on the meta device, and takes no values. "
                "Load the folder with narrowgemm.from_pretrained"
            )
        self._data, self._scale = [
            unprotected(each).to("cpu", copy=True).view(-1, *each.shape[-2:])
            for each in (data, scale)
        ]
        self._global = _spread(global_scale, self._data.shape[:2])
        self._input = _spread(layer._buffers.get(holder.keys.input_scale), self._data.shape[:1])
        self._written: list[tuple[str, int, Tensor, Tensor]] = []

    def take(self, state: dict[str, Any], stem: str, expert: int, rows: slice) -> None:
        """Moves one matrix's codes and scales out of `state`."""
        format, activations = self._format, self._layer.activations
        scheme = compressed.scheme_for(format, activations, calibrated=True)
        target, height = self._data[expert, rows], block_sides(format)[0]
        data, scale = state.pop(stem + scheme.data, None), state.pop(stem + scheme.scale).cpu()
        divisor = state.pop(f"{stem}.weight_global_scale", None)
        scale = scale.view(-1, 1) if scale.ndim < 2 else scale
        numbers = torch.arange(self._data.shape[1], device="cpu")[rows]
        # Tiles that an expert's projections cut through are saved as a scale for each row.
        own_rows = _block_of(torch.arange(len(target), device="cpu"), height)
        own_rows = torch.arange(len(scale), device="cpu") if len(scale) == len(target) else own_rows
        kind = compressed.SCALE_DTYPE[format.scale]
        if (
            data is None
            or (data.shape, data.dtype.itemsize) != (target.shape, 1)
            or (scale.shape, scale.dtype) != ((int(own_rows[-1]) + 1, self._scale.shape[2]), kind)
            or (divisor is None) == (format == NVFP4)
        ):
            raise self._misfit(stem)
        target.copy_(data.view(torch.uint8))
        blocks, scale = _block_of(numbers, height), scale.view(self._scale.dtype)[own_rows]
        self._scale[expert, blocks] = scale
        self._written.append((stem, expert, blocks, scale))
        if self._global is not None:  # under fp32 scales, saving multiplies it into them
            self._global[expert, rows] = 1.0 if divisor is None else divisor.cpu().reciprocal()
        for ending in (".input_scale", ".input_global_scale"):
            found = state.pop(stem + ending, None)
            if found is not None and activations is not None and ending == scheme.input_scale:
                value = found.cpu().reciprocal() if activations == NVFP4 else found.cpu()
                if self._input is None:
                    self._input = value.expand(len(self._data)).clone()
                self._input[expert] = value

    def entries(self) -> dict[str, Tensor]:
        for stem, expert, blocks, scale in self._written:
            if not torch.equal(self._scale[expert, blocks], scale):  # they share one in the layer
                raise self._misfit(stem)
        (data, scale, global_scale), keys = self._own, self._keys
        entries = {
            keys.data: self._data.view(data.shape),
            keys.scale: self._scale.view(scale.shape),
        }
        stack = data.shape[:-2]
        if self._global is not None:
            by_row = self._global.view(data.shape[:-1])
            entries[stored.GLOBAL_SCALE] = _gathered(by_row, min(global_scale.ndim, len(stack)))
        if self._input is not None:
            old = self._layer.input_scale
            entries[keys.input_scale] = _gathered(self._input.view(stack), getattr(old, "ndim", 0))
        return entries

    def _misfit(self, stem: str) -> RuntimeError:
        return RuntimeError(
            f"{brief(stem)} is of another format or shape than the model's layer, in {self._format}"
        )


def _block_of(rows: Tensor, height: int) -> Tensor:
    """A height of 0 stands for all rows."""
    return rows // height if height else torch.zeros_like(rows)


def _spread(bits: Tensor | None, shape: torch.Size) -> Tensor | None:
    """A scale that may be shared along its last axes, with an element for each place."""
    if bits is None:
        return None
    values = stored.as_floats("scales", unprotected(bits).cpu())
    return values.flatten().repeat_interleave(shape.numel() // values.numel()).view(shape)


def _gathered(values: Tensor, ndim: int) -> Tensor:
    """Undoes `_spread`, down to `ndim` axes if the values allow."""
    while values.ndim > ndim and (values == values[..., :1]).all():
        values = values[..., 0]
    return stored.as_bits(values)


def _translate_floats(
    model: PreTrainedModel,
    skeleton: Skeleton,
    state: dict[str, Any],
    own: Mapping[str, Tensor],
    is_folder: bool,
) -> None:
    """Undoes the renaming and rearranging of float tensors that saving did.

    Args:
        is_folder: `state` is known to be a folder's. Otherwise, whatever fits the model stays.
    """
    names = {name: name for name in skeleton.state if name in own}
    for module_name, layer in skeleton.layers.items():
        if isinstance(model.get_submodule(module_name), Experts):
            for matrix, child in zip(layer.matrices, _STACKS, strict=True):
                if matrix.bias is not None:
                    names[f"{module_name}.{matrix.bias_name}"] = f"{module_name}.{child}.bias"
    saved = internals.revert_weight_conversion(
        skeleton.model, {name: skeleton.state[name] for name in names}
    )
    found = {
        key: state.pop(key)
        for key in saved.keys() & state.keys()
        if is_folder or key not in own or getattr(state[key], "shape", None) != own[key].shape
    }
    rules = internals.get_model_conversion_mapping(skeleton.model)
    for derivation in derivations(skeleton.model, rules, saved, skeleton.state):
        if found.keys().isdisjoint(derivation.sources):
            continue
        sources = {key: found[key] for key in derivation.sources if key in found}
        if len(sources) < len(derivation.sources):
            current = {derivation.name: own[names[derivation.name]].detach().cpu()}
            sources = internals.revert_weight_conversion(skeleton.model, current) | sources
        made = derivation.run(skeleton.model, sources.__getitem__)
        state |= {names[name]: tensor for name, tensor in made.items()}
