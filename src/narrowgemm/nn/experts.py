"""`Experts`: the experts of a mixture, called as transformers calls its fused ones."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from narrowgemm.errors import wrong_type
from narrowgemm.formats.format import Format
from narrowgemm.nn.fused import UnknownExperts, describe_experts
from narrowgemm.nn.inputs import autocast, quantized_product, shaped_like
from narrowgemm.nn.linear import GroupedLinear
from narrowgemm.operands.epilogue import Epilogue, Gated
from narrowgemm.operands.groups import Groups
from narrowgemm.ops.experts import SWIGLU, moe
from narrowgemm.ops.products import grouped_gemm
from narrowgemm.ops.routing import combine, route


class Experts(torch.nn.Module):
    """`moe` over two packed `GroupedLinear`s, which hold the weights and are not called.

    Args:
        gate_up: [E, 2 * I, H], or [E, I, H] if `activation` is not a `Gated`.
        down: [E, H, I].
    """

    def __init__(
        self, gate_up: GroupedLinear, down: GroupedLinear, activation: Gated | str | None = SWIGLU
    ) -> None:
        super().__init__()
        for name, layer in (("gate_up", gate_up), ("down", down)):
            if not isinstance(layer, GroupedLinear):
                raise wrong_type(name, layer, "a GroupedLinear")
            if layer.format is None:
                raise ValueError(f"{name} trains under a recipe; expected a packed GroupedLinear")
        self.activation = Epilogue(activation=activation).activation
        widening = 2 if isinstance(activation, Gated) else 1
        if gate_up.packed.shape[:2] != (down.num_groups, widening * down.in_features):
            raise ValueError(
                f"gate_up has shape {tuple(gate_up.packed.shape)}; expected "
                f"[{down.num_groups}, {widening * down.in_features}, H], to fit down"
            )
        self.gate_up, self.down = gate_up, down
        self.num_experts = down.num_groups

    @classmethod
    def from_float(
        cls, experts: torch.nn.Module, weights: Format | str | None = None, **options: Any
    ) -> Self:
        """Packs a module that has 3-D `gate_up_proj` and `down_proj`, as transformers' have.

        Takes the keywords of `GroupedLinear.from_weight`. `experts` is unchanged.
        """
        try:
            fused = describe_experts(experts)
        except UnknownExperts as error:
            raise ValueError(f"experts cannot be packed: {error}") from error
        gate_up, down = [
            GroupedLinear.from_weight(*matrix.k_last(), weights=weights, **options)
            for matrix in (fused.gate_up, fused.down)
        ]
        return cls(gate_up, down, fused.activation).train(experts.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[..., H], and the routing as [..., k]. Ids of no expert are dropped."""
        x, gate_up, down = autocast(hidden_states), self.gate_up, self.down
        if self._is_one_call():
            y = moe(
                x,
                gate_up.packed,
                down.packed,
                top_k_index,
                top_k_weights,
                activation=self.activation,
                gate_up_bias=gate_up._parameters["bias"],
                down_bias=down._parameters["bias"],
                input_format=gate_up.activations,
            )
        else:
            y = self._step_by_step(x, top_k_index, top_k_weights)
        return shaped_like(x, y.to(hidden_states.dtype))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def _is_one_call(self) -> bool:
        """`moe` takes one input format, and finds its scales itself."""
        gate_up, down = self.gate_up, self.down
        is_dynamic = gate_up.input_scale is None and down.input_scale is None
        return is_dynamic and gate_up.activations == down.activations

    def _step_by_step(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each product quantises its own input, expert by expert."""
        count, top_k = math.prod(x.shape[:-1]), ids.shape[-1]
        routing = route(ids.reshape(count, top_k), self.num_experts)
        groups = Groups.from_sizes(routing.sizes)
        rows = x.reshape(count, x.shape[-1])[routing.tokens]
        for layer, activation in ((self.gate_up, self.activation), (self.down, None)):
            weight, bias = layer.packed, layer._parameters["bias"]
            epilogue = Epilogue(activation=activation)
            if layer.activations is None:
                rows = grouped_gemm(
                    rows, weight, groups, bias=bias, epilogue=epilogue, out_dtype=rows.dtype
                )
            else:
                rows = quantized_product(
                    rows, layer.activations, layer.input_scale, weight, bias, groups, epilogue
                )
        return combine(rows, routing.places, weights.reshape(count, top_k))
