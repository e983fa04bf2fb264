"""What `Linear` and `GroupedLinear` share: a weight that is packed, or else trains by a recipe."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from narrowgemm.errors import wrong_dtype, wrong_type
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.formats.format import NVFP4, Format, as_format
from narrowgemm.nn import stored
from narrowgemm.nn.inputs import checked_input_scale
from narrowgemm.nn.read_only import READ_ONLY, ReadOnlyWeight
from narrowgemm.nn.recipes import Recipe, RecipeProduct, as_recipe
from narrowgemm.operands.call import check_wide
from narrowgemm.operands.scaled_tensor import ScaledTensor
from narrowgemm.ops.quantization import quantize


class Weighted(Module):
    """Holds a weight and a bias.

    Codes and scales are frozen Parameters, since FSDP shards no buffers. The global scale and the
    input's are buffers, since it cannot shard a scalar.
    """

    _AXES: ClassVar[tuple[str, ...]]
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    in_features: int
    out_features: int
    format: Format | None
    activations: Format | None
    recipe: Recipe | None

    @classmethod
    def from_weight(
        cls,
        weight: ScaledTensor | Tensor,
        bias: Tensor | None = None,
        *,
        weights: Format | str | None = None,
        scale_rule: str | None = None,
        activations: Format | str | None = None,
        input_scale: Tensor | float | None = None,
        recipe: Recipe | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """A module around `weight`, which has K last. `bias` is shared, not copied.

        A `ScaledTensor` is taken without a copy. A float weight is quantised to `weights` by
        `scale_rule`, or with a recipe becomes the master weight itself. `dtype` is that in which
        a packed module's `.weight` reads: by default the float weight's, or else the bias's.
        """
        module = cls.__new__(cls)
        module._set_up(weight, bias, weights, scale_rule, activations, input_scale, recipe, dtype)
        return module

    @property
    def packed(self) -> ScaledTensor:
        """The weight, over the module's own memory. Do not keep it where FSDP may free that."""
        format = self.format
        if format is None:
            raise ValueError("this module trains under a recipe, so its weight is not packed")
        keys, parameters = self._keys, self._parameters
        data, scale = parameters[keys.data], parameters[keys.scale]
        global_scale = self._buffers[stored.GLOBAL_SCALE]
        return stored.from_stored(data, scale, global_scale, format, self._padding)

    @property
    def input_scale(self) -> Tensor | None:
        """The input's static scale, in fp32."""
        bits = None if self.activations is None else self._buffers[self._keys.input_scale]
        return None if bits is None else bits.view(torch.float32)

    @property
    def weight(self) -> Tensor:
        """The master weight under a recipe. Otherwise a read-only stand-in for the packed one."""
        if self.format is None:
            return self._parameters["weight"]
        if torch.compiler.is_compiling():
            return self._decoded()
        data = self._parameters[self._keys.data]
        shape = (*data.shape[:-2], self.out_features, self.in_features)
        like = torch.empty(shape, dtype=self._dtype, device="meta")
        return ReadOnlyWeight(like, data.device, self._decoded)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        # PEFT, as it unloads an adapter, assigns a module its own weight.
        if not (isinstance(value, ReadOnlyWeight) and value._decode == self._decoded):
            raise RuntimeError(READ_ONLY)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight" and self.format is not None:
            raise RuntimeError(READ_ONLY)
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        """Draws the weight and the bias as `torch.nn.Linear` does."""
        with torch.no_grad():
            if self.format is None:
                _draw(self.weight, self.in_features)
                self.product.reset_parameters()
            else:
                packed = self.packed
                values = torch.empty(packed.shape, dtype=self._dtype, device=packed.device)
                fresh = quantize(_draw(values, self.in_features), self.format)
                data, scale, self._buffers[stored.GLOBAL_SCALE] = stored.stored_parts(fresh)
                self._parameters[self._keys.data].copy_(data)
                self._parameters[self._keys.scale].copy_(scale)
            if self._parameters["bias"] is not None:
                _draw(self._parameters["bias"], self.in_features)

    def extra_repr(self) -> str:
        fields = {
            "in_features": self.in_features,
            "out_features": self.out_features,
            "bias": self._parameters["bias"] is not None,
            "weights": self.format,
            "activations": self.activations,
        }
        return ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None)

    def _decoded(self) -> Tensor:
        return self.packed.dequantize(self._dtype).contiguous()

    def _set_up(
        self,
        weight: ScaledTensor | Tensor,
        bias: Tensor | None,
        weights: Format | str | None,
        scale_rule: str | None,
        activations: Format | str | None,
        input_scale: Tensor | float | None,
        recipe: Recipe | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        Module.__init__(self)  # not `torch.nn.Linear`'s, which would allocate a float weight
        self._check_tensors(weight, bias)
        self.out_features, self.in_features = weight.shape[-2:]
        self.format = self.activations = self.recipe = None
        if recipe is not None:
            _refuse(
                "a recipe, which sets every format",
                weights=weights,
                scale_rule=scale_rule,
                activations=activations,
                input_scale=input_scale,
            )
            if not isinstance(weight, Tensor):
                raise wrong_type("weight", weight, "a float tensor, for a recipe to train")
            self.recipe = as_recipe(recipe)
            self._parameters["weight"] = _as_parameter(weight)
            self.product = RecipeProduct(self.recipe, weight.device, math.prod(weight.shape[:-2]))
        else:
            floats = [tensor.dtype for tensor in (weight, bias) if isinstance(tensor, Tensor)]
            self._dtype = dtype or (*floats, torch.get_default_dtype())[0]
            if self._dtype not in WIDE_DTYPES:
                raise wrong_dtype("the module", self._dtype, WIDE_DTYPES)
            if activations is not None:
                self.activations = as_format(activations, "activations")
            if isinstance(weight, Tensor):
                format = NVFP4 if weights is None else as_format(weights, "weights")
                weight = quantize(weight, format, scale_rule=scale_rule)
            else:
                _refuse("a weight that is already packed", weights=weights, scale_rule=scale_rule)
            self._hold(weight, input_scale)
        self.register_parameter("bias", None if bias is None else _as_parameter(bias))

    def _check_tensors(self, weight: ScaledTensor | Tensor, bias: Tensor | None) -> None:
        if not isinstance(weight, ScaledTensor | Tensor):
            raise wrong_type("weight", weight, "a ScaledTensor or a float tensor")
        if isinstance(weight, Tensor):
            check_wide("weight", weight)
        if weight.ndim != len(self._AXES):
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}; expected [{', '.join(self._AXES)}]"
            )
        if bias is not None:
            check_wide("bias", bias, tuple(weight.shape[:-1]))
            if bias.device != weight.device:
                raise ValueError(f"bias is on {bias.device}; expected {weight.device}, like weight")

    def _hold(self, weight: ScaledTensor, input_scale: Tensor | float | None) -> None:
        self.format, self._padding = weight.format, weight._padding
        self._keys = stored.keys_for(weight.format, self.activations)
        data, scale, global_scale = stored.stored_parts(weight)
        self.register_parameter(self._keys.data, Parameter(data, requires_grad=False))
        self.register_parameter(self._keys.scale, Parameter(scale, requires_grad=False))
        self.register_buffer(stored.GLOBAL_SCALE, global_scale)
        bits = None
        if input_scale is not None:
            bits = stored.as_bits(checked_input_scale(input_scale, self.activations, weight))
        if self.activations is not None:
            self.register_buffer(self._keys.input_scale, bits)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.format is None:
            return super()._apply(fn, recurse)

        def keeping_bits(tensor: Tensor) -> Tensor:
            """`Module.type` casts integers too."""
            result = fn(tensor)
            is_cast = result.dtype != tensor.dtype and not tensor.is_floating_point()
            return tensor.to(result.device) if is_cast else result

        device = self._parameters[self._keys.data].device
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=device)).dtype
        return super()._apply(keeping_bits, recurse)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if self.format is not None:
            try:
                state_dict = state_dict | self._make_room(state_dict, prefix)
            except ValueError as error:
                error_msgs.append(str(error))
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _make_room(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """Checks the entries, and shapes the buffers like theirs. Returns the entries as stored."""
        keys, data = self._keys, self._parameters[self._keys.data]
        dtypes = {name: self._parameters[name].dtype for name in (keys.data, keys.scale)}
        buffer_shapes = {stored.GLOBAL_SCALE: [(), data.shape[:-2], data.shape[:-1]]}
        if self.activations is not None:
            buffer_shapes[keys.input_scale] = [(), data.shape[:-2]]
        entries = stored.checked_entries(
            state_dict, prefix, dtypes | dict.fromkeys(buffer_shapes, torch.int32)
        )
        for name, value in entries.items():
            shapes = buffer_shapes.get(name) or [self._parameters[name].shape]
            if value.shape not in shapes:
                expected = " or ".join(dict.fromkeys(str(tuple(shape)) for shape in shapes))
                raise ValueError(
                    f"{prefix}{name} has shape {tuple(value.shape)}; expected {expected}"
                )
        for name in entries.keys() & buffer_shapes.keys():
            if self._buffers[name] is None or self._buffers[name].shape != entries[name].shape:
                self._buffers[name] = torch.empty_like(entries[name], device=data.device)
        return {prefix + name: value for name, value in entries.items()}


def initial_tensors(
    shape: Sequence[int], bias: bool, device: Any, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """A new module's weight and bias."""

    def drawn(size: Sequence[int]) -> Parameter:
        return Parameter(_draw(torch.empty(size, device=device, dtype=dtype), shape[-1]))

    return drawn(shape), drawn(shape[:-1]) if bias else None


def _draw(tensor: Tensor, fan_in: int) -> Tensor:
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    return tensor.uniform_(-bound, bound)


def _as_parameter(tensor: Tensor) -> Parameter:
    return tensor if isinstance(tensor, Parameter) else Parameter(tensor.detach())


def _refuse(situation: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} is given with {situation}; expected None")
