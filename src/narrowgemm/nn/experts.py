"""`Experts`: the experts of a mixture, called as transformers calls its fused ones."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from narrowgemm.errors import require_tensor, wrong_type
from narrowgemm.formats.format import Format
from narrowgemm.nn.configuring import configure
from narrowgemm.nn.float_tools import refuse_float_tools
from narrowgemm.nn.fused import UnknownExperts, describe_experts
from narrowgemm.nn.inputs import autocast, check_routed, grouped_product, shaped_like
from narrowgemm.nn.linear import FETCH, GroupedLinear, Operands
from narrowgemm.nn.own_steps import NORM, ExpertActivation, OwnGate, is_gated
from narrowgemm.nn.settings import Settings
from narrowgemm.nn.weighted import bias_for
from narrowgemm.operands.epilogue import Epilogue
from narrowgemm.operands.groups import Groups
from narrowgemm.ops.experts import SWIGLU, moe
from narrowgemm.ops.products import grouped_gemm
from narrowgemm.ops.routing import combine, route

# The factors A [E, r, K] and B [E, N, r] of a low-rank update to a stack of weights.
Update = tuple[Tensor, Tensor]
# A last step before the experts' results are summed. It takes their rows, and each expert's count.
Finish = Callable[[Tensor, Tensor], Tensor]


class Experts(torch.nn.Module):
    """`moe` over two packed `GroupedLinear`s, which only hold the weights.

    Args:
        gate_up: [E, 2 * I, H], or [E, I, H] if `activation` is not a `Gated`.
        down: [E, H, I].
        activation: as in `moe`.
        precision, batch_invariant: are set on both layers. By default those keep their own.

    Example:
        >>> experts = ng.nn.Experts(ng.nn.GroupedLinear(4, 64, 64), ng.nn.GroupedLinear(4, 32, 64))
        >>> ids, weights = torch.tensor([[0, 3], [2, 1]]), torch.full((2, 2), 0.5)
        >>> experts(torch.randn(2, 64), ids, weights).shape
        torch.Size([2, 64])
    """

    def __init__(
        self,
        gate_up: GroupedLinear,
        down: GroupedLinear,
        activation: ExpertActivation | None = SWIGLU,
        *,
        precision: str | None = None,
        batch_invariant: bool | None = None,
    ) -> None:
        super().__init__()
        for name, layer in (("gate_up", gate_up), ("down", down)):
            if not isinstance(layer, GroupedLinear):
                raise wrong_type(name, layer, "a GroupedLinear")
            if layer.format is None:
                raise ValueError(f"{name} trains under a recipe; expected a packed GroupedLinear")
        if not isinstance(activation, OwnGate):
            Epilogue(activation=activation)  # which checks it
        self.activation = activation
        widening = 2 if is_gated(activation) else 1
        if gate_up.packed.shape[:2] != (down.num_groups, widening * down.in_features):
            raise ValueError(
                f"gate_up has shape {tuple(gate_up.packed.shape)}; expected "
                f"[{down.num_groups}, {widening * down.in_features}, H], to fit down"
            )
        self.gate_up, self.down = gate_up, down
        self.num_experts = down.num_groups
        configure(self, precision=precision, batch_invariant=batch_invariant)

    @classmethod
    def from_float(
        cls, experts: torch.nn.Module, weights: Format | str | None = None, **options: Any
    ) -> Self:
        """Packs a module that has 3-D `gate_up_proj` and `down_proj`, as transformers' have.

        It takes the keywords of `GroupedLinear.from_weight`, and shares nothing with `experts`.

        Example:
            >>> class FloatExperts(torch.nn.Module):
            ...     def __init__(self):
            ...         super().__init__()
            ...         self.up_proj = torch.nn.Parameter(torch.randn(4, 32, 64))
            ...         self.down_proj = torch.nn.Parameter(torch.randn(4, 64, 32))
            ...
            ...     def forward(self, x, ids, weights):
            ...         inner = torch.einsum("th,tkih->tki", x, self.up_proj[ids]).relu()
            ...         return torch.einsum("tk,tki,tkhi->th", weights, inner, self.down_proj[ids])
            >>> ng.nn.Experts.from_float(FloatExperts(), "mxfp4").activation
            'relu'
        """
        try:
            fused = describe_experts(experts)
        except UnknownExperts as error:
            raise ValueError(f"experts cannot be packed: {error}") from error
        gate_up, down = [
            GroupedLinear.from_weight(weight, bias_for(bias, options), weights=weights, **options)
            for weight, bias in (fused.gate_up.k_last(), fused.down.k_last())
        ]
        if fused.takes_routing and not fused.has_norm:
            return cls(gate_up, down, fused.activation).train(experts.training)
        from narrowgemm.nn.expert_kinds import packed_experts  # whose classes derive from this one

        packed: Any = packed_experts(fused, experts, gate_up, down)
        if fused.has_norm:
            packed.add_module(NORM, copy.deepcopy(packed.get_submodule(NORM)))
        return packed.train(experts.training)

    @property
    def precision(self) -> str:
        """That of both layers. Assigning it sets theirs."""
        return self._settings().precision

    @precision.setter
    def precision(self, value: str) -> None:
        configure(self, precision=value)

    @property
    def batch_invariant(self) -> bool:
        """That of both layers. Assigning it sets theirs."""
        return self._settings().batch_invariant

    @batch_invariant.setter
    def batch_invariant(self, value: bool) -> None:
        configure(self, batch_invariant=value)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        gate_up_update: Update | None = None,
        down_update: Update | None = None,
    ) -> Tensor:
        """[..., H], and the routing as [..., k]. Ids of no expert are dropped.

        An update is LoRA's two factors, A as [E, r, K] and B as [E, N, r]. The result is that of
        the weights `W + B @ A`, which are never formed. PEFT's wrappers pass these.
        """
        x, layers = autocast(hidden_states), self._layers()
        gate_up, down = _operands(layers[0], x), _operands(layers[1], x)
        y = self._multiply(
            x, top_k_index, top_k_weights, gate_up, down, (gate_up_update, down_update)
        )
        return shaped_like(x, y.to(hidden_states.dtype))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def __getattr__(self, name: str) -> Any:
        if name in ("gate_up_proj", "up_proj", "down_proj"):
            refuse_float_tools(name, "packed experts")
        return super().__getattr__(name)

    def _layers(self) -> tuple[Any, Any]:
        return self._modules["gate_up"], self._modules["down"]

    def _settings(self) -> Settings:
        gate_up, down = self._layers()
        settings: Settings = gate_up._holder.settings
        if settings != down._holder.settings:
            raise ValueError(
                f"gate_up has {settings} and down has {down._holder.settings}; expected the same. "
                "Set precision and batch_invariant on the Experts that holds them"
            )
        return settings

    def _multiply(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Operands,
        down: Operands,
        updates: Sequence[Update | None] = (None, None),
    ) -> Tensor:
        first, second = self._layers()
        formats = first.activations, second.activations
        return experts_product(
            x,
            ids,
            weights,
            (gate_up, down),
            formats,
            self.activation,
            self._settings(),
            updates=updates,
            finish=self._finish(),
        )

    def _finish(self) -> Finish | None:
        return None


def experts_product(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    operands: tuple[Operands, Operands],
    formats: Sequence[Format | None],
    activation: ExpertActivation | None,
    settings: Settings,
    expert_map: Tensor | None = None,
    updates: Sequence[Update | None] = (None, None),
    finish: Finish | None = None,
) -> Tensor:
    """`moe`, where each of the two products may have its own input format, scales and update."""
    gate_up, down = operands
    own_gate, activation = (
        (activation, None) if isinstance(activation, OwnGate) else (None, activation)
    )
    is_plain = own_gate is None and finish is None and not any(updates)
    if is_plain and _has_one_dynamic_format(formats, gate_up.input_scale, down.input_scale):
        return moe(
            x,
            gate_up.weight,
            down.weight,
            ids,
            weights,
            activation=activation,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            input_format=formats[0],
            expert_map=expert_map,
            precision=settings.precision,
            batch_invariant=settings.batch_invariant,
        )
    check_routed(x, ids, weights)
    count, top_k = math.prod(x.shape[:-1]), ids.shape[-1]
    routing = route(ids.reshape(count, top_k), down.weight.shape[0], expert_map)
    groups = Groups.from_sizes(routing.sizes)
    rows = x.reshape(count, x.shape[-1])[routing.tokens]
    for format, (weight, bias, scale), each, gate, update in zip(
        formats, operands, (activation, None), (own_gate, None), updates, strict=True
    ):
        epilogue = Epilogue(activation=each)
        if update is not None:
            low_rank = _low_rank_product(rows, update, groups, settings)
            epilogue = Epilogue(c=low_rank, beta=1.0, activation=each)
        rows = grouped_product(
            rows, format, scale, weight, bias, groups, epilogue=epilogue, settings=settings
        )
        if gate is not None:
            rows = gate(rows, settings.batch_invariant)
    if finish is not None:
        rows = finish(rows, routing.sizes)
    return combine(rows, routing.places, weights.reshape(count, top_k))


def fits_moe(
    layers: Sequence[GroupedLinear], gate_up_scale: Tensor | None, down_scale: Tensor | None
) -> bool:
    """`moe` takes one input format for both products, and no static input scale."""
    return _has_one_dynamic_format([each.activations for each in layers], gate_up_scale, down_scale)


def _has_one_dynamic_format(formats: Sequence[Format | None], *scales: Tensor | None) -> bool:
    return all(scale is None for scale in scales) and formats[0] == formats[1]


def _low_rank_product(rows: Tensor, update: Update, groups: Groups, settings: Settings) -> Tensor:
    """From rows that are not quantised, as LoRA on a Linear layer has them."""
    for factor in update:
        weight = require_tensor("an update's factor", factor).to(rows).contiguous()
        rows = grouped_gemm(rows, weight, groups, batch_invariant=settings.batch_invariant)
    return rows


def _operands(layer: GroupedLinear, x: Tensor) -> Operands:
    """The layer's tensors. It is called for them only if a hook must first make them ready."""
    fetched: Any
    if "bias" not in layer._parameters:  # pruning computes it in a hook before the call
        fetched = layer(x, FETCH)
    elif "forward" in layer.__dict__:  # accelerate's wrapper brings offloaded tensors in
        fetched = layer.forward(x, FETCH)
    else:
        return layer._operands()
    return Operands(*[None if each is None else each.to(x.device) for each in fetched])
