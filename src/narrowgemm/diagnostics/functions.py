"""Trials of `quantize`, `moe` and gradients, on whichever kernels dispatch chooses for them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm import reference
from narrowgemm.diagnostics.specs import Kind, kind_name
from narrowgemm.diagnostics.trials import gaussian_operand, moved_to
from narrowgemm.formats.format import MXFP4, NAMED_FORMATS, NVFP4, Format, element_of
from narrowgemm.operands.scaled_tensor import ScaledTensor, tensors_of
from narrowgemm.ops.experts import moe
from narrowgemm.ops.products import gemm
from narrowgemm.ops.quantization import quantize
from narrowgemm.testing import integer_operand
from narrowgemm.testing.bounds import Expectation, scale_of_each
from narrowgemm.testing.closeness import mismatch

_CPU = torch.device("cpu")
_FP8_BLOCKS = NAMED_FORMATS["fp8_128x128"]
# Of each row's norm. On the way, `moe` and its gradients round a few times to bf16, by 2^-9 each.
_MOE_TOLERANCE = 2.0**-6


@dataclass(frozen=True)
class QuantizeTrial:
    subject: ClassVar[str] = "quantize"
    weights: Format
    scale_rule: str | None = None
    scale_layout: str = "linear"

    def __str__(self) -> str:
        return f"{self.weights}; {self.scale_rule or 'default'} rule; {self.scale_layout} scales"

    def fault(self, device: torch.device) -> str | None:
        """Each value must be the nearest under its scale, and the bytes those that a CPU writes."""
        torch.manual_seed(0)
        x = (torch.randn(131, 416) * 2.0 ** torch.randint(-2, 2, (131, 1))).bfloat16()
        x[5] = 0
        options: Any = {"scale_rule": self.scale_rule, "scale_layout": self.scale_layout}
        found = moved_to(quantize(x.to(device), self.weights, **options), _CPU)
        exact, values = x.double(), reference.dequantize(found)
        if fault := mismatch(values, _expectation(exact, _rounding_errors(exact, found))):
            return f"Against the nearest values, {fault}"
        # Under a poor scale, even the nearest values lie far away.
        error = (values - exact).norm() / exact.norm()
        allowed = 2.0 ** -(element_of(self.weights).mantissa_bits + 1)
        if not error <= allowed:
            return f"The values are off by {error:.3g} of their norm, where {allowed} is allowed."
        expected = quantize(x, self.weights, **options)
        parts = zip(
            ("codes", "scales", "global scale"), *map(_bytes_of, (found, expected)), strict=False
        )
        differing = [name for name, mine, theirs in parts if not torch.equal(mine, theirs)]
        return f"A CPU writes other bytes for the {' and '.join(differing)}." if differing else None


@dataclass(frozen=True)
class GradientTrial:
    subject: ClassVar[str] = "gradients"
    weights: Kind
    tokens: int

    def __str__(self) -> str:
        return f"gemm; bf16 x {kind_name(self.weights)}; {self.tokens} tokens"

    def fault(self, device: torch.device) -> str | None:
        """On small integers, each gradient must be float64's, rounded once."""
        torch.manual_seed(0)
        n, k = 1160, 384
        x, dy, bias = [
            integer_operand(torch.bfloat16, shape)
            for shape in ((self.tokens, k), (self.tokens, n), (n,))
        ]
        weights = integer_operand(self.weights, (n, k))
        truths = {"a": dy.double() @ reference.dequantize(weights), "bias": dy.double().sum(0)}
        if isinstance(weights, Tensor):
            truths["b"] = dy.double().T @ x.double()
        inputs = moved_to({"a": x, "b": weights, "bias": bias}, device)
        leaves = [inputs[name].requires_grad_() for name in truths]
        gradients = torch.autograd.grad(gemm(**inputs), leaves, dy.to(device))
        for (name, truth), found in zip(truths.items(), gradients, strict=True):
            rounded = truth.bfloat16().double()
            if fault := mismatch(found, _expectation(rounded, torch.zeros_like(rounded))):
                return f"In the gradient of {name}, {fault}"
        return None


@dataclass(frozen=True)
class MoeTrial:
    weights: Format
    tokens: int
    backward: bool = False

    @property
    def subject(self) -> str:
        return "gradients" if self.backward else "moe"

    def __str__(self) -> str:
        return f"moe; bf16 x {self.weights}; {self.tokens} tokens"

    def fault(self, device: torch.device) -> str | None:
        """One expert gets no token, and one choice names no expert."""
        torch.manual_seed(0)
        experts, hidden, inner = 6, 256, 128
        gate_up = gaussian_operand(self.weights, (experts, 2 * inner, hidden))
        down = gaussian_operand(self.weights, (experts, hidden, inner))
        x, dy = (torch.randn(2, self.tokens, hidden) * hidden**-0.5).bfloat16()
        shares, ids = torch.randn(self.tokens, experts - 1).softmax(-1).topk(3)
        ids[-1, -1] = -1

        def results(layer: Any, x: Tensor, *operands: Any) -> dict[str, Tensor]:
            leaves = [each.detach().requires_grad_(self.backward) for each in (x, operands[-1])]
            y = layer(leaves[0], *operands[:-1], leaves[1])
            if not self.backward:
                return {"result": y}
            of_x, of_shares = torch.autograd.grad(y, leaves, dy.to(y))
            # A token's few weights may all have gradients that cancel, so they count as one row.
            return {"gradient of x": of_x, "gradient of topk_weights": of_shares.flatten()}

        found = results(moe, *moved_to((x, gate_up, down, ids, shares), device))
        truths = results(_moe_in_float64, x.double(), gate_up, down, ids, shares.double())
        for name, truth in truths.items():
            misses = (found[name].detach().cpu() - truth).norm(dim=-1) / truth.norm(dim=-1)
            if not misses.max() <= _MOE_TOLERANCE:
                return (
                    f"In the {name}, a row is off by {misses.max():.3g} of its norm, "
                    f"where {_MOE_TOLERANCE} is allowed."
                )
        return None


FunctionTrial = QuantizeTrial | GradientTrial | MoeTrial


def function_trials(formats: Collection[Format] = ()) -> list[FunctionTrial]:
    """Given `formats`, only the trials in one of them."""
    trials: list[FunctionTrial] = [
        *map(QuantizeTrial, NAMED_FORMATS.values()),
        QuantizeTrial(NVFP4, "four_over_six", "swizzled"),
        QuantizeTrial(MXFP4, "mse", "swizzled"),
        MoeTrial(NVFP4, 3),
        MoeTrial(MXFP4, 150),
        MoeTrial(_FP8_BLOCKS, 40),
        GradientTrial(NVFP4, 267),
        GradientTrial(MXFP4, 13),
        GradientTrial(_FP8_BLOCKS, 131),
        GradientTrial(torch.bfloat16, 37),
        MoeTrial(MXFP4, 40, backward=True),
    ]
    return [trial for trial in trials if not formats or trial.weights in formats]


def _moe_in_float64(
    x: Tensor, gate_up: ScaledTensor, down: ScaledTensor, ids: Tensor, shares: Tensor
) -> Tensor:
    """Every expert takes every token, and counts by the token's weight for it."""
    gate, up = (x @ reference.dequantize(gate_up).mT).chunk(2, -1)
    by_expert = (F.silu(gate) * up) @ reference.dequantize(down).mT
    is_chosen = ids == torch.arange(len(down))[:, None, None]
    return (by_expert * (shares * is_chosen).sum(-1, keepdim=True)).sum(0)


def _rounding_errors(exact: Tensor, packed: ScaledTensor) -> Tensor:
    """The furthest that each value may lie from the nearest element under its stored scale."""
    element, scales = element_of(packed.format), scale_of_each(packed).abs()
    magnitudes = (exact / scales).abs().nan_to_num(0, math.inf)
    spacing = (magnitudes.log2().floor() - element.mantissa_bits).exp2().clamp(min=element.smallest)
    # Dividing in fp32 can tip a near tie either way.
    errors = torch.maximum(spacing / 2, magnitudes - element.max) + magnitudes * 2.0**-21
    return (errors * scales).nan_to_num(0)


def _expectation(values: Tensor, bounds: Tensor) -> Expectation:
    return Expectation(values, bounds, torch.zeros_like(values, dtype=torch.bool))


def _bytes_of(packed: ScaledTensor) -> list[Tensor]:
    return [part.flatten().view(torch.uint8) for part in tensors_of(packed)]
