"""`moe`: a whole mixture-of-experts layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.formats.format import Format, as_format, block_sides
from narrowgemm.formats.rules import output_rule
from narrowgemm.operands.call import Call, check_operand, check_wide
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue, Gated
from narrowgemm.operands.groups import Groups, check_indices
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.ops import tracing
from narrowgemm.ops.products import straight_through
from narrowgemm.ops.quantization import quantize
from narrowgemm.ops.routing import combine, route
from narrowgemm.passes.route import Routing

SWIGLU = Gated()


def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: Gated | str | None = SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    input_format: Format | str | None = None,
    expert_map: Tensor | None = None,
    precision: str = "high",
    backend: str | None = None,
) -> Tensor:
    """Routes each token to its experts, runs them, and sums their results. Nothing is read back.

    Args:
        x: [..., H] in bf16, fp16 or fp32, which is also the dtype of each expert's result.
        gate_up: [E, 2 * I, H], or [E, I, H] if `activation` is not a `Gated`.
        down: [E, H, I].
        topk_ids: [..., k] in int32 or int64. Ids of no expert are dropped.
        topk_weights: [..., k]. The sum is in fp32, in this order.
        gate_up_bias, down_bias: [E, rows of the weight], or one row for all experts.
        input_format: quantises the input of both products. Gradients pass straight through that.
        expert_map: for each id, the local expert or -1.
        precision, backend: as in `gemm`.
    """
    format = None if input_format is None else as_format(input_format, "input_format")
    layer = Layer(gate_up, down, gate_up_bias, down_bias, activation, format, precision, backend)
    layer.check(x, topk_ids, topk_weights, expert_map)
    count, top_k = math.prod(x.shape[:-1]), topk_ids.shape[-1]
    tokens = x.reshape(count, x.shape[-1])
    ids, weights = topk_ids.reshape(count, top_k), topk_weights.reshape(count, top_k)

    routing = route(ids, gate_up.shape[0], expert_map, backend)
    rows = layer.multiply(tokens, layer.quantized(tokens, routing.places), routing)
    return combine(rows, routing.places, weights, backend).reshape(*x.shape[:-1], down.shape[1])


class Layer(NamedTuple):
    """What `moe` does between routing and summing."""

    gate_up: Operand
    down: Operand
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Gated | str | None
    input_format: Format | None
    precision: str
    backend: str | None

    def check(self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> None:
        is_gated = isinstance(Epilogue(activation=self.activation).activation, Gated)
        _check_weights(x, self.gate_up, self.down, self.gate_up_bias, self.down_bias, is_gated)
        _check_routing(x, ids, weights, expert_map)

    def quantized(self, tokens: Tensor, places: Tensor) -> Operand:
        """Tokens that reach no expert may be padding, and must stay out of shared scales."""
        format = self.input_format
        if format is None:
            return tokens
        if format.scale == "e4m3" or block_sides(format)[0] != 1:
            tokens = tokens.masked_fill((places < 0).all(1, keepdim=True), 0)
        return quantize(tokens, format)

    def multiply(self, tokens: Tensor, a: Operand, routing: Routing) -> Tensor:
        """Each row's result. `a` is `tokens`, or their quantised form, which gradients pass."""
        gate_up, down, gate_up_bias, down_bias, activation, format, precision, backend = self
        groups, rest = Groups.from_sizes(routing.sizes), (None, precision, backend)
        # A product that quantises its result would end the backward pass, so that is a step apart.
        is_apart = format is not None and tracing.wants_gradient((tokens, gate_up, gate_up_bias))
        epilogue = Epilogue(activation=activation, out_format=None if is_apart else format)
        dtype = tokens.dtype if format is None else torch.float32 if is_apart else None
        first = Call(a, gate_up, groups, routing.tokens, gate_up_bias, epilogue, dtype, *rest)
        hidden = straight_through(None if format is None else tokens, first)
        wide = hidden if is_apart else None
        if format is not None and is_apart:
            hidden = quantize(hidden, format, scale_rule=output_rule(format), groups=groups)
        second = Call(hidden, down, groups, None, down_bias, NO_EPILOGUE, tokens.dtype, *rest)
        rows: Tensor = straight_through(wide, second)
        return rows


def _check_weights(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    is_gated: bool,
) -> None:
    check_wide("x", x)
    for name, operand in (("x", x), ("gate_up", gate_up), ("down", down)):
        check_operand(name, operand)
    widening = 2 if is_gated else 1
    if gate_up.ndim != 3 or gate_up.shape[2] != x.shape[-1] or gate_up.shape[1] % widening:
        rows = "2 * I" if widening == 2 else "I"
        raise ValueError(
            f"gate_up has shape {tuple(gate_up.shape)}; expected [E, {rows}, {x.shape[-1]}]"
        )
    experts, inner = gate_up.shape[0], gate_up.shape[1] // widening
    if down.ndim != 3 or down.shape[0] != experts or down.shape[2] != inner:
        raise ValueError(f"down has shape {tuple(down.shape)}; expected [{experts}, H, {inner}]")
    for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
        _check_device(name, weight, x)
        if bias is not None:
            check_wide(f"{name}_bias", bias, (experts, weight.shape[1]), (weight.shape[1],))
            _check_device(f"{name}_bias", bias, x)


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> None:
    check_indices("topk_ids", ids, x.ndim)
    if ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"topk_ids has shape {tuple(ids.shape)}; expected {tuple(x.shape[:-1])} and then k"
        )
    check_wide("topk_weights", weights, tuple(ids.shape))
    _check_device("topk_ids", ids, x)
    _check_device("topk_weights", weights, x)
    if expert_map is not None:
        check_indices("expert_map", expert_map)
        _check_device("expert_map", expert_map, x)


def _check_device(argument: str, operand: Operand, x: Tensor) -> None:
    if operand.device != x.device:
        raise ValueError(f"{argument} is on {operand.device}; expected {x.device}, like x")
