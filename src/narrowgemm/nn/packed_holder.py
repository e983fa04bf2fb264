"""`PackedHolder`: a frozen weight, kept as the codes and scales that `stored.py` lays out."""

import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from narrowgemm.errors import require_memory
from narrowgemm.formats.format import Format, block_sides, element_of
from narrowgemm.nn import borrowing, stored
from narrowgemm.nn.holder import Conversion, Holder, Layer, bias_of
from narrowgemm.nn.inputs import autocast, grouped_product, linear_product
from narrowgemm.nn.read_only import READ_ONLY, ReadOnlyWeight
from narrowgemm.nn.save_guard import guard_saving
from narrowgemm.nn.stored import GLOBAL_SCALE
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.operands.stored_bits import PLAIN_TYPES, StoredParameter, protect, unprotect
from narrowgemm.ops.execution import repeat_layer
from narrowgemm.ops.quantization import quantize
from narrowgemm.torch_internals import is_traced, may_autocast

# Unpickled layers, by the id of their Parameter of codes, to find those that are tied.
_unpickled: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


class PackedHolder(Holder):
    """Codes and scales are frozen Parameters, since FSDP shards no buffers. The global scale and
    the input's are buffers, since it cannot shard a scalar.

    Codes, scales and the global scale only make sense together. So two layers share either all
    three, as the same objects (they are *tied*), or nothing that either will overwrite.

    Attributes:
        padding: the codes at the end of each row that only fill its last bytes.
        dtype: that in which `.weight` reads. It follows the casts of the module.
    """

    def __init__(
        self, format: Format, keys: stored.Keys, shape: Sequence[int], dtype: torch.dtype
    ) -> None:
        """`shape` is [N, K]."""
        self.format, self.keys, self.dtype = format, keys, dtype
        self.padding = -shape[-1] % element_of(format).pack_codes
        # Names this kind of layer in the cache of plans. A string's hash is computed only once.
        self._kind = f"{format._spelling} {shape[0]} {shape[1]}"

    def hold(self, layer: Layer, weight: ScaledTensor, input_scale: Tensor | None) -> None:
        """Registers the tensors of a new layer."""
        data, scale, global_scale = stored.stored_parts(weight)
        scale, global_scale = self._own_common_scales(data, scale, global_scale)
        for key, part in ((self.keys.data, data), (self.keys.scale, scale)):
            layer.register_parameter(key, Parameter(part, requires_grad=False))
        layer.register_buffer(GLOBAL_SCALE, None if global_scale is None else global_scale.detach())
        if layer.activations is not None:
            bits = None if input_scale is None else stored.as_bits(input_scale).clone()
            layer.register_buffer(self.keys.input_scale, bits)
        self._protect(layer)
        guard_saving()

    def tie(self, layer: Layer, first: Layer) -> None:
        """Gives `layer` the very tensors of `first`."""
        for key in (self.keys.data, self.keys.scale):
            layer._parameters[key] = first._parameters[key]
        layer._buffers[GLOBAL_SCALE] = first._buffers[GLOBAL_SCALE]

    def parts(self, layer: Layer) -> list[Any]:
        """The stored codes, scales and global scale. The last may be None."""
        parameters, keys = layer._parameters, self.keys
        return [parameters[keys.data], parameters[keys.scale], layer._buffers[GLOBAL_SCALE]]

    def input_scale(self, layer: Layer) -> Tensor | None:
        bits = layer._buffers.get(self.keys.input_scale)
        if bits is None:
            return None
        require_memory(self.keys.input_scale, bits)
        return stored.as_floats("input scales", bits)

    # The weight, and its products.

    def operand(self, layer: Layer) -> ScaledTensor:
        parameters, keys = layer._parameters, self.keys
        data, scale = parameters[keys.data], parameters[keys.scale]
        global_scale = layer._buffers[GLOBAL_SCALE]
        return stored.from_stored(data, scale, global_scale, self.format, self.padding)

    def linear(self, layer: Layer, weight: Any, bias: Tensor | None, input: Tensor) -> Tensor:
        format = layer.activations
        scale = None if format is None else self.input_scale(layer)
        return linear_product(autocast(input), format, scale, weight, bias)

    def grouped(
        self,
        layer: Layer,
        weight: Any,
        bias: Tensor | None,
        input: Tensor,
        groups: Groups,
        gather: Tensor | None = None,
    ) -> Tensor:
        format = layer.activations
        scale = None if format is None else self.input_scale(layer)
        return grouped_product(autocast(input), format, scale, weight, bias, groups, gather)

    def forward_linear(self, layer: Layer, input: Tensor) -> Tensor:
        """On a CPU, a call like an earlier one goes straight to its kernel."""
        parameters = layer._parameters
        bias = parameters["bias"] if "bias" in parameters else bias_of(layer)
        is_plain = layer.activations is None and not is_traced() and type(input) is Tensor
        if is_plain and input.is_cpu and not may_autocast():
            keys = self.keys
            tensors = [input, parameters[keys.data], parameters[keys.scale]]
            if (global_scale := layer._buffers[GLOBAL_SCALE]) is not None:
                tensors.append(global_scale)
            if bias is not None:
                tensors.append(bias)
            key = self._kind, input.numel(), len(tensors), bias is None
            if (y := repeat_layer(key, tensors, layer._call_of)) is not None:
                return y
        return self.linear(layer, self.operand(layer), bias, input)

    def formats(self, layer: Layer) -> list[Format]:
        return [self.format] if layer.activations is None else [self.format, layer.activations]

    # The layer's attributes.

    def packed(self, layer: Layer) -> ScaledTensor:
        if torch.compiler.is_compiling():
            return self.operand(layer)
        self.check(layer)
        parts = self.parts(layer)
        # Not the Parameters themselves, which could later move away from the global scale.
        data, scale = map(Tensor.detach, parts[:2])
        return stored.from_stored(data, scale, parts[2], self.format, self.padding)

    def weight(self, layer: Layer) -> Tensor:
        if torch.compiler.is_compiling():
            return self._dequantize(layer)
        shape = (*self.stack_shape(layer), layer.out_features, layer.in_features)
        like = torch.empty(shape, dtype=self.dtype, device="meta")
        device = layer._parameters[self.keys.data].device
        return ReadOnlyWeight(like, device, MethodType(self._dequantize, layer))

    def set_weight(self, layer: Layer, value: Tensor) -> None:
        # PEFT, as it unloads an adapter, assigns a module its own weight.
        if not (isinstance(value, ReadOnlyWeight) and value.is_weight_of(layer)):
            raise RuntimeError(READ_ONLY)

    def delete_weight(self, layer: Layer) -> None:
        raise RuntimeError(READ_ONLY)

    def stack_shape(self, layer: Layer) -> tuple[int, ...]:
        return tuple(layer._parameters[self.keys.data].shape[:-2])

    def redraw(self, layer: Layer, draw: Conversion) -> None:
        shape, device = layer.packed.shape, self.parts(layer)[0].device
        values = draw(torch.empty(shape, dtype=self.dtype, device=device))
        data, scale, global_scale = stored.stored_parts(quantize(values, self.format))
        if global_scale is None and (old := layer._buffers[GLOBAL_SCALE]) is not None:
            global_scale = stored.as_bits(torch.ones_like(old))
        self._ready_weight(layer, global_scale)
        self._ready_bias(layer)
        for part, fresh in zip(self.parts(layer), (data, scale, global_scale), strict=True):
            if part is not None:
                part.copy_(fresh)
        self._protect(layer)

    # A module's life.

    def convert(self, layer: Layer, fn: Conversion, apply: Callable[[Conversion], Any]) -> None:
        def keeping_bits(tensor: Tensor) -> Tensor:
            """`Module.type` casts integers too."""
            # torch can make a Parameter only of a plain tensor.
            result = fn(Tensor.detach(tensor) if type(tensor) is StoredParameter else tensor)
            is_cast = result.dtype != tensor.dtype and not tensor.is_floating_point()
            return Tensor.detach(tensor).to(result.device) if is_cast else result

        data, _, global_scale = self.parts(layer)
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=data.device)).dtype
        apply(keeping_bits)
        # torch moves a Parameter in place and replaces a buffer, which would undo part of a tie.
        new_data, _, moved = self.parts(layer)
        if new_data is data and moved is not global_scale:
            _replace_in_place(layer, global_scale, moved)
        self._protect(layer)

    def check(self, layer: Layer) -> None:
        """A tensor may have been cast, or its storage freed. Products check for themselves."""
        dtypes, tensors = self._dtypes(layer), layer._parameters | layer._buffers
        for name, tensor in tensors.items():
            if tensor is not None:
                if tensor.dtype != dtypes.get(name, tensor.dtype):
                    raise stored.was_cast(f"values in {name}", tensor, dtypes[name])
                require_memory(name, tensor)
        # Once they are handed out, the references to a storage no longer say who borrowed it.
        borrowing.unmark_unshared(tensors.values())

    def metadata(self, layer: Layer) -> dict[str, Any]:
        return {stored.IN_FEATURES: layer.in_features}

    def before_loading(
        self, layer: Layer, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        entries, keys = self._checked_entries(layer, state, prefix, metadata), self.keys
        if metadata.get("assign_to_params_buffers"):
            entries = self._to_assign(entries)
            reshaped = [GLOBAL_SCALE, keys.input_scale]
        else:
            reshaped = [keys.input_scale]
            if entries:
                self.check(layer)
            if entries.keys() - {keys.input_scale}:
                self._ready_weight(layer, entries.get(GLOBAL_SCALE))
            if f"{prefix}bias" in state:
                self._ready_bias(layer)
        # torch loads only into a buffer of the entry's shape.
        for name in entries.keys() & reshaped:
            if not _has_shape_of(layer._buffers[name], entries[name]):
                layer._buffers[name] = entries[name].to(self.parts(layer)[0].device, copy=True)
        for buffer in layer.buffers(recurse=False):
            unprotect(buffer)
        return state | {prefix + name: value for name, value in entries.items()}

    def after_loading(self, layer: Layer) -> None:
        self._protect(layer)

    def after_unpickling(self, layer: Layer) -> None:
        """`torch.save` keeps memory shared. Older pickles tie only the Parameters of two layers."""
        data = layer._parameters[self.keys.data]
        first = _unpickled.setdefault(id(data), layer)
        if first._parameters.get(self.keys.data) is data:
            self.tie(layer, first)
        else:  # the id is of a Parameter that has gone
            _unpickled[id(data)] = layer
        borrowing.mark_borrowed([*self.parts(layer), layer._parameters.get("bias")])
        self._protect(layer)
        guard_saving()

    def _dequantize(self, layer: Layer) -> Tensor:
        values: Tensor = layer.packed.dequantize(self.dtype)
        return values.contiguous()

    def _dtypes(self, layer: Layer) -> dict[str, torch.dtype]:
        """Of every integer tensor that the layer may hold, by name."""
        keys = self.keys
        dtypes = {keys.data: torch.uint8, keys.scale: stored.scale_dtype(self.format)}
        buffers = [name for name in (GLOBAL_SCALE, keys.input_scale) if name in layer._buffers]
        return dtypes | dict.fromkeys(buffers, torch.int32)

    def _protect(self, layer: Layer) -> None:
        tensors = layer._parameters | layer._buffers
        for name in self._dtypes(layer):
            if tensors[name] is not None:
                protect(tensors[name])

    def _checked_entries(
        self, layer: Layer, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
    ) -> dict[str, Tensor]:
        keys, (data, scale, _) = self.keys, self.parts(layer)
        shapes = {
            keys.data: [data.shape],
            keys.scale: [scale.shape],
            GLOBAL_SCALE: [(), data.shape[:-2], data.shape[:-1]],
            keys.input_scale: [(), data.shape[:-2]],
        }
        entries = stored.checked_entries(state, prefix, self._dtypes(layer), shapes)
        for name, value in entries.items():
            require_memory(prefix + name, value)
        if (codes := entries.get(keys.data)) is not None:
            lengths = layer.in_features, metadata.get(stored.IN_FEATURES)
            stored.check_row_length(prefix + keys.data, codes, self.format, *lengths)
        return entries

    def _to_assign(self, entries: dict[str, Tensor]) -> dict[str, Any]:
        """What the layer keeps under `assign=True`: the state's memory, as `hold` would take it."""
        keys = self.keys
        kept: dict[str, Any] = dict(entries)
        # A state of Parameters, from `keep_vars=True`, ties the layer to their owner.
        if not isinstance(data := entries.get(keys.data), Parameter):
            kept = {name: Tensor.detach(value) for name, value in entries.items()}
            if data is not None:
                scales = self._own_common_scales(data, kept.get(keys.scale), kept.get(GLOBAL_SCALE))
                kept[keys.scale], kept[GLOBAL_SCALE] = scales
        if keys.input_scale in kept:
            kept[keys.input_scale] = kept[keys.input_scale].clone()
        return {name: kept[name] for name in entries}

    def _own_common_scales(self, data: Tensor, scale: Any, global_scale: Any) -> tuple[Any, Any]:
        """Rows cut from a larger weight get copies of the scales that the other rows use too.

        Copy-on-write cannot see a loader that writes into the tensors of a `state_dict`.
        """
        if not borrowing.is_part_of_more(data):
            return scale, global_scale
        if scale is not None and block_sides(self.format)[0] == 0:
            scale = scale.clone()
        return scale, None if global_scale is None else global_scale.clone()

    def _ready_weight(self, layer: Layer, new_global_scale: Tensor | None) -> None:
        """Makes it safe to overwrite the weight in place, and gives it room for a global scale."""
        parts = self.parts(layer)
        data, _, global_scale = parts
        if new_global_scale is None or _has_shape_of(global_scale, new_global_scale):
            if borrowing.any_shared(parts):
                borrowing.move_to_copies(parts)
            return
        # Whatever else is over these codes would keep its old global scale, so it keeps them too.
        room = new_global_scale.to(data.device, copy=True)
        if global_scale is None:
            for key in (self.keys.data, self.keys.scale):
                layer._parameters[key] = Parameter(layer._parameters[key].clone(), False)
            layer._buffers[GLOBAL_SCALE] = room
        else:
            borrowing.move_to_copies(parts)
            _replace_in_place(layer, global_scale, room)

    def _ready_bias(self, layer: Layer) -> None:
        bias = [layer._parameters.get("bias")]
        if borrowing.any_shared(bias):
            borrowing.move_to_copies(bias)


def _has_shape_of(buffer: Tensor | None, value: Tensor) -> bool:
    return buffer is not None and buffer.shape == value.shape


def _replace_in_place(layer: Layer, global_scale: Tensor, new: Tensor) -> None:
    """Keeps the buffer the same object, for any tied layer, where torch can."""
    if global_scale.is_meta == new.is_meta and type(new) in PLAIN_TYPES:
        global_scale.data = new
        new = global_scale
    layer._buffers[GLOBAL_SCALE] = new
