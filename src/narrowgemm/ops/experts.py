"""`moe`: a whole mixture-of-experts layer."""

import math

import torch
from torch import Tensor

from narrowgemm.formats.format import Format, as_format, block_sides
from narrowgemm.formats.rules import output_rule
from narrowgemm.operands.call import Call, check_operand, check_wide
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue, Gated
from narrowgemm.operands.groups import Groups, check_indices
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.ops import tracing
from narrowgemm.ops.products import grouped_gemm, straight_through
from narrowgemm.ops.quantization import quantize
from narrowgemm.ops.routing import combine, route

_SWIGLU = Gated()


def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: Gated | str | None = _SWIGLU,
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
    hidden_epilogue = Epilogue(activation=activation, out_format=format)
    _check_weights(x, gate_up, down, gate_up_bias, down_bias, hidden_epilogue)
    _check_routing(x, topk_ids, topk_weights, expert_map)
    count, top_k = math.prod(x.shape[:-1]), topk_ids.shape[-1]
    tokens = x.reshape(count, x.shape[-1])
    ids, weights = topk_ids.reshape(count, top_k), topk_weights.reshape(count, top_k)

    routing = route(ids, gate_up.shape[0], expert_map, backend)
    groups, gather = Groups.from_sizes(routing.sizes), routing.tokens
    if format is not None and tracing.wants_gradient((x, gate_up, gate_up_bias)):
        # A product that quantises its result would end the backward pass, so that is a step apart.
        a, plain = _quantize_routed(tokens, format, routing.places), Epilogue(activation=activation)
        rest = (None, precision, backend)
        first = Call(a, gate_up, groups, gather, gate_up_bias, plain, torch.float32, *rest)
        wide = straight_through(tokens, first)
        hidden = quantize(wide, format, scale_rule=output_rule(format), groups=groups)
        second = Call(hidden, down, groups, None, down_bias, NO_EPILOGUE, x.dtype, *rest)
        rows = straight_through(wide, second)
    else:
        hidden = grouped_gemm(
            tokens if format is None else _quantize_routed(tokens, format, routing.places),
            gate_up,
            groups,
            gather=gather,
            bias=gate_up_bias,
            epilogue=hidden_epilogue,
            out_dtype=x.dtype if format is None else None,
            precision=precision,
            backend=backend,
        )
        rows = grouped_gemm(
            hidden,
            down,
            groups,
            bias=down_bias,
            out_dtype=x.dtype,
            precision=precision,
            backend=backend,
        )
    return combine(rows, routing.places, weights, backend).reshape(*x.shape[:-1], down.shape[1])


def _quantize_routed(tokens: Tensor, format: Format, places: Tensor) -> Operand:
    """Tokens that reach no expert may be padding, and must stay out of scales that others share."""
    if format.scale == "e4m3" or block_sides(format)[0] != 1:
        tokens = tokens.masked_fill((places < 0).all(1, keepdim=True), 0)
    return quantize(tokens, format)


def _check_weights(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    epilogue: Epilogue,
) -> None:
    check_wide("x", x)
    for name, operand in (("x", x), ("gate_up", gate_up), ("down", down)):
        check_operand(name, operand)
    widening = 2 if isinstance(epilogue.activation, Gated) else 1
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
