"""`Linear` and `GroupedLinear`."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from narrowgemm.errors import wrong_type
from narrowgemm.formats.format import Format
from narrowgemm.nn.inputs import autocast, quantized_product, shaped_like
from narrowgemm.nn.recipes import Recipe
from narrowgemm.nn.stored import GLOBAL_SCALE
from narrowgemm.nn.weighted import Weighted, initial_tensors
from narrowgemm.operands.call import Call
from narrowgemm.operands.groups import Groups, check_indices
from narrowgemm.ops.execution import repeat_layer
from narrowgemm.ops.products import gemm, grouped_gemm
from narrowgemm.torch_internals import is_traced, may_autocast


class Linear(Weighted, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight is packed, or trains under a recipe.

    The result has the input's dtype, or autocast's. Gradients reach the input and the bias, and
    pass straight through an input's quantiser.

    Args:
        weights: the packed weight's format: "nvfp4" by default.
        activations: a format that the input is quantised to.
        input_scale: a calibrated scale for the input, in place of one from its amax: the global
            scale of "nvfp4", or the one scale of "fp8_tensor". It multiplies.
        recipe: in place of those three. `weight` is then an ordinary Parameter.
    """

    _AXES = ("N", "K")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weights: Format | str | None = None,
        activations: Format | str | None = None,
        input_scale: Tensor | float | None = None,
        recipe: Recipe | str | None = None,
    ) -> None:
        tensors = initial_tensors((out_features, in_features), bias, device, dtype)
        self._set_up(*tensors, weights, None, activations, input_scale, recipe, dtype)

    @classmethod
    def from_float(
        cls, linear: torch.nn.Linear, weights: Format | str | None = None, **options: Any
    ) -> Self:
        """Takes the keywords of `from_weight`. `linear` is unchanged."""
        _check_float("linear", linear)
        module = cls.from_weight(linear.weight, linear.bias, weights=weights, **options)
        return module.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        parameters = self._parameters
        bias = parameters["bias"]
        if self.format is not None and self.activations is None and _is_eager_on_cpu(input):
            keys, global_scale = self._keys, self._buffers[GLOBAL_SCALE]
            tensors = [input, parameters[keys.data], parameters[keys.scale]]
            if global_scale is not None:
                tensors.append(global_scale)
            if bias is not None:
                tensors.append(bias)
            sizes = input.numel(), self.in_features, self.out_features
            layer = keys, sizes, len(tensors), bias is None
            if (y := repeat_layer(layer, tensors, self._call_of)) is not None:
                return y
        return self._multiply(self.weight if self.format is None else self.packed, bias, input)

    def _call_of(self, x: Tensor) -> Call:
        return Call(x, self.packed, bias=self._parameters["bias"])

    def _multiply(self, weight: Any, bias: Tensor | None, input: Tensor) -> Tensor:
        if self.format is None:
            return self.product(input, weight, bias)
        x = autocast(input)
        if self.activations is None:
            return gemm(x, weight, bias=bias)
        # As one matrix, so that a scale for the whole input does not depend on the batch's shape.
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        y = quantized_product(rows, self.activations, self.input_scale, weight, bias)
        return shaped_like(x, y)


class GroupedLinear(Weighted):
    """A `Linear` for each group of rows, in one `grouped_gemm`. The weight is [E, N, K].

    It takes the keywords of `Linear`. `input_scale` may be one for each group.
    """

    _AXES = ("E", "N", "K")

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weights: Format | str | None = None,
        activations: Format | str | None = None,
        input_scale: Tensor | float | None = None,
        recipe: Recipe | str | None = None,
    ) -> None:
        tensors = initial_tensors((num_groups, out_features, in_features), bias, device, dtype)
        self._set_up(*tensors, weights, None, activations, input_scale, recipe, dtype)

    @classmethod
    def from_float(
        cls, linears: Sequence[torch.nn.Linear], weights: Format | str | None = None, **options: Any
    ) -> Self:
        """Stacks layers of one shape. Takes the keywords of `from_weight`."""
        if not isinstance(linears, list | tuple | torch.nn.ModuleList):
            raise wrong_type("linears", linears, "a list of torch.nn.Linear")
        for i, linear in enumerate(linears):
            _check_float(f"linears[{i}]", linear)
        kinds = {(tuple(linear.weight.shape), linear.bias is not None) for linear in linears}
        if len(kinds) != 1:
            raise ValueError(f"linears has the (shape, bias) pairs {sorted(kinds)}; expected one")
        weight = torch.stack([linear.weight.detach() for linear in linears])
        biases = [linear.bias.detach() for linear in linears if linear.bias is not None]
        bias = torch.stack(biases) if biases else None
        return cls.from_weight(weight, bias, weights=weights, **options)

    @property
    def num_groups(self) -> int:
        return self._parameters["weight" if self.format is None else self._keys.data].shape[0]

    def forward(self, input: Tensor, groups: Groups, gather: Tensor | None = None) -> Tensor:
        """`input` is [M, K], or [E, M, K] for masked groups. The rest is as in `grouped_gemm`."""
        weight = self.weight if self.format is None else self.packed
        return self._multiply(weight, self._parameters["bias"], input, groups, gather)

    def _multiply(
        self,
        weight: Any,
        bias: Tensor | None,
        input: Tensor,
        groups: Groups,
        gather: Tensor | None = None,
    ) -> Tensor:
        if self.format is None:
            return self.product(input, weight, bias, groups, gather)
        x = autocast(input)
        if self.activations is None:
            return grouped_gemm(x, weight, groups, gather=gather, bias=bias)
        if not isinstance(groups, Groups):
            raise wrong_type("groups", groups, "a Groups, such as Groups.from_sizes(sizes)")
        rows = x if gather is None else _gathered(x, gather)
        return quantized_product(rows, self.activations, self.input_scale, weight, bias, groups)

    def extra_repr(self) -> str:
        return f"num_groups={self.num_groups}, {super().extra_repr()}"


def _is_eager_on_cpu(x: Tensor) -> bool:
    is_plain = not is_traced() and type(x) is Tensor
    return is_plain and x.is_cpu and not may_autocast()


def _check_float(argument: str, linear: torch.nn.Linear) -> None:
    if isinstance(linear, Linear) and linear.format is not None:
        raise ValueError(f"{argument} is already packed, in {linear.format}; expected a float one")
    if not isinstance(linear, torch.nn.Linear):
        raise wrong_type(argument, linear, "a torch.nn.Linear")
    if type(linear).forward not in (torch.nn.Linear.forward, Linear.forward):
        raise wrong_type(argument, linear, "a torch.nn.Linear without a forward of its own")


def _gathered(x: Tensor, gather: Tensor) -> Tensor:
    """Rows are quantised after they are gathered, since each takes the scale of its group."""
    check_indices("gather", gather)
    count = x.shape[0]
    outside = (gather < 0) | (gather >= count)
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[gather.masked_fill(outside, count)]
