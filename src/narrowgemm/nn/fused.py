"""Establishes what a module of fused experts computes, by running it.

Names and shapes only suggest candidates. One is accepted if it gives what the module's own forward
does on random weights, so an unfamiliar variant is refused rather than guessed at.
"""

import copy
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from narrowgemm.conventions import DOWN, FIRST_STACKS
from narrowgemm.enums import ACTIVATIONS
from narrowgemm.operands.epilogue import Gated
from narrowgemm.passes.activations import activated

# The magnitudes of the probe's tokens. Small ones tell activations apart, and large ones reach any
# clamp.
_MAGNITUDES = (0.5, 2.0, 30.0, 3000.0)
# The hidden and the intermediate size of a small probe: unequal, so that a transpose cannot fit.
_SMALL = (56, 24)
# GELU and its tanh approximation differ by over 1e-4.
_TOLERANCE = 1e-5


class UnknownExperts(Exception):
    """The message says why a module's arithmetic could not be established."""


class Matrix(NamedTuple):
    """A module's own weight and bias, and the weight's name in it."""

    name: str
    weight: Tensor
    bias: Tensor | None
    transposed: bool  # whether the weight is stored with N last

    @property
    def bias_name(self) -> str:
        return "bias" if self.name == "weight" else f"{self.name}_bias"

    def k_last(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.mT if self.transposed else self.weight, self.bias


class FusedExperts(NamedTuple):
    """The module's forward is `moe` over these."""

    gate_up: Matrix
    down: Matrix
    activation: Gated | str


def holds_experts(module: Module) -> bool:
    stacks = {name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3}
    return DOWN in stacks and not stacks.isdisjoint(FIRST_STACKS)


def describe_experts(module: Module) -> FusedExperts:
    """Reads no weight, so it also serves on the meta device.

    Raises:
        UnknownExperts: `moe` would compute something else, or that cannot be ruled out.
    """
    if not isinstance(module, Module) or not holds_experts(module):
        raise UnknownExperts(f"{type(module).__name__} has no 3-D gate_up_proj and down_proj")
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    first = next(name for name in FIRST_STACKS if name in tensors)
    others = tensors.keys() - {first, f"{first}_bias", DOWN, f"{DOWN}_bias"}
    if others:
        raise UnknownExperts(f"it also holds {', '.join(sorted(others))}")
    if any(isinstance(child, torch.nn.Dropout) and child.p for child in module.modules()):
        raise UnknownExperts("it applies dropout")
    reason = "the shapes of its weights do not fit each other"
    # Small weights are quick. A forward that relies on its own sizes needs them at full size.
    for most in (_SMALL, (math.inf, math.inf)):
        ran = False
        for transposed in (False, True):
            gate_up, down = [
                Matrix(name, tensors[name], tensors.get(f"{name}_bias"), transposed)
                for name in (first, DOWN)
            ]
            try:
                activation = _identify(module, gate_up, down, most)
            except UnknownExperts as error:
                reason = str(error) or reason
                continue
            if activation is not None:
                return FusedExperts(gate_up, down, activation)
            ran = True
        if ran:
            raise UnknownExperts("it does not compute what moe does, with any of moe's activations")
    raise UnknownExperts(reason)


@torch.no_grad()
def _identify(
    module: Module, gate_up: Matrix, down: Matrix, most: tuple[float, float]
) -> Gated | str | None:
    """The activation that explains the module's result, if any. Raises if it cannot be run so."""
    (experts, rows, width), down_shape = gate_up.k_last()[0].shape, down.k_last()[0].shape
    inner = down_shape[2]
    if down_shape[:2] != (experts, width) or rows not in (inner, 2 * inner):
        raise UnknownExperts
    is_gated, width, inner = rows != inner, int(min(width, most[0])), int(min(inner, most[1]))
    generator = torch.Generator().manual_seed(0)
    gate_up = _random_like(gate_up, (experts, (1 + is_gated) * inner, width), generator)
    down = _random_like(down, (experts, width, inner), generator)
    chosen = [0, experts - 1][:experts]
    ids = torch.tensor([chosen, chosen[::-1]] * (len(_MAGNITUDES) // 2), device="cpu")
    weights = _random(ids.shape, generator).abs() + 0.5
    x = _random((len(ids), width), generator)
    x *= x.new_tensor(_MAGNITUDES)[:, None] / math.sqrt(width)
    try:
        expected = _own_forward(module, (gate_up, down), x.clone(), ids.clone(), weights.clone())
    except Exception as error:  # whatever code of unknown origin may raise
        raise UnknownExperts(
            f"its forward failed on (hidden_states, top_k_index, top_k_weights): {error}"
        ) from error
    if not isinstance(expected, Tensor) or expected.shape != x.shape:
        return None
    candidates: list[Gated | str] = list(_gates(module) if is_gated else ACTIVATIONS)
    results = x.new_zeros(len(candidates), *x.shape)
    for expert in chosen:
        hidden = _project(gate_up, expert, x)
        inner_values = torch.stack([activated(hidden, each) for each in candidates])
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        results += share * _project(down, expert, inner_values)
    misses = ((results - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).amax(-1)
    return candidates[int(misses.argmin())] if misses.min() < _TOLERANCE else None


def _random(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _random_like(matrix: Matrix, shape: tuple[int, int, int], generator: torch.Generator) -> Matrix:
    """`shape` has K last. Rows overlap in memory, so a stack of any size takes next to none."""
    weight = _random([3 * sum(shape)], generator).as_strided(shape, (3, 2, 1))
    bias = None if matrix.bias is None else _random(shape[:2], generator)
    return matrix._replace(weight=weight.mT if matrix.transposed else weight, bias=bias)


def _own_forward(module: Module, matrices: Sequence[Matrix], *arguments: Tensor) -> object:
    twin = copy.copy(module)
    parameters = vars(twin)["_parameters"] = dict(module._parameters)
    for matrix in matrices:
        parameters |= {matrix.name: matrix.weight, matrix.bias_name: matrix.bias}
    forward = type(module).forward
    if hasattr(module, "has_gate"):
        # transformers wraps the plain definition in a choice among kernels, which take no float64.
        forward = inspect.unwrap(forward)
    with torch.device("cpu"):
        return forward(twin, *arguments)


def _project(matrix: Matrix, expert: int, x: Tensor) -> Tensor:
    weight, bias = matrix.k_last()
    return F.linear(x, weight[expert], None if bias is None else bias[expert])


def _gates(module: Module) -> Iterator[Gated]:
    def numbers(*names: str) -> list[float]:
        values = [getattr(module, name, None) for name in names]
        return [float(v) for v in values if isinstance(v, int | float) and 0 < v < math.inf]

    # A limit that the probe never reaches ties with no limit. It is listed first, so that it wins.
    limits = [*numbers("limit", "swiglu_limit"), None]
    curves = [(name, 1.0) for name in ACTIVATIONS]
    curves += [("silu", alpha) for alpha in numbers("alpha", "swiglu_alpha")]
    choices = itertools.product(limits, curves, ("halves", "interleaved"), (0.0, 1.0))
    for limit, (name, alpha), layout, up_offset in choices:
        yield Gated(name, layout=layout, alpha=alpha, limit=limit, up_offset=up_offset)
