"""Establishes what a module of fused experts computes, by running it.

Names and shapes only suggest candidates. One is accepted if it gives what the module's own forward
does on random weights, so an unfamiliar variant is refused rather than guessed at.
"""

import contextlib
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

from narrowgemm.conventions import DOWN, FIRST_STACKS, HIDDEN_SIZE_NAMES
from narrowgemm.enums import ACTIVATIONS
from narrowgemm.nn.own_steps import NORM, ExpertActivation, OwnGate, has_norm, normalized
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
    """The module's forward is `moe` over these, but for what the last three fields say.

    Attributes:
        takes_routing: otherwise it is given equally many rows for each expert, and sums nothing.
        has_norm: whether each expert's result goes through the module's `NORM`.
    """

    gate_up: Matrix
    down: Matrix
    activation: ExpertActivation
    takes_routing: bool = True
    has_norm: bool = False

    @property
    def is_moe(self) -> bool:
        return self.takes_routing and not self.has_norm and not isinstance(self.activation, OwnGate)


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
    if has_norm(module):
        others -= {f"{NORM}.{name}" for name, _ in module.get_submodule(NORM).named_parameters()}
    if others:
        raise UnknownExperts(f"it also holds {', '.join(sorted(others))}")
    if any(isinstance(child, torch.nn.Dropout) and child.p for child in module.modules()):
        raise UnknownExperts("it applies dropout")
    reason = "the shapes of its weights do not fit each other"
    takes_routing = _takes_routing(module)
    if not takes_routing and tensors.keys() != {first, DOWN}:
        raise UnknownExperts("it takes no routing, and holds more than two stacks of weights")
    # Small weights are quick. A forward that relies on its own sizes needs them at full size, which
    # is too slow if it runs every expert.
    for most in (_SMALL, (math.inf, math.inf))[: 1 + takes_routing]:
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
                return FusedExperts(gate_up, down, activation, takes_routing, has_norm(module))
            ran = True
        if ran and not takes_routing:
            raise UnknownExperts(
                "it takes no routing, and its forward failed to give each expert its share of rows"
            )
        if ran:
            raise UnknownExperts("it does not compute what moe does, with any of moe's activations")
    raise UnknownExperts(reason)


@torch.no_grad()
def _identify(
    module: Module, gate_up: Matrix, down: Matrix, most: tuple[float, float]
) -> ExpertActivation | None:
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
    twin = _twin(module, (gate_up, down), width, generator)
    try:
        expected = _own_forward(twin, experts, x.clone(), ids.clone(), weights.clone())
    except Exception as error:  # whatever code of unknown origin may raise
        arguments = "hidden_states" + ", top_k_index, top_k_weights" * _takes_routing(module)
        raise UnknownExperts(f"its forward failed on ({arguments}): {error}") from error
    if not isinstance(expected, Tensor) or expected.shape != x.shape:
        return None

    def best_of(candidates: Sequence[ExpertActivation]) -> ExpertActivation | None:
        results = x.new_zeros(len(candidates), *x.shape)
        for expert in chosen:
            hidden = _project(gate_up, expert, x)
            inner_values = torch.stack([activate(hidden, each) for each in candidates])
            rows = _project(down, expert, inner_values).flatten(0, 1)
            if has_norm(module):
                rows = normalized(type(module), twin, rows, ids.new_full((len(rows),), expert))
            results += (weights * (ids == expert)).sum(1, keepdim=True) * rows.view_as(results)
        errors = (results - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)
        misses = errors.amax(-1)
        return candidates[int(misses.argmin())] if misses.min() < _TOLERANCE else None

    found = best_of(list(_gates(module) if is_gated else ACTIVATIONS))
    # The module's own gate is the last resort, since no kernel can fuse it.
    if found is None and is_gated and _takes_routing(module) and (own := OwnGate.of(module)):
        with contextlib.suppress(Exception):  # it may need the weights, which its twin lacks
            return best_of([own])
    return found


def activate(x: Tensor, activation: ExpertActivation | None) -> Tensor:
    return activation(x) if isinstance(activation, OwnGate) else activated(x, activation)


def _takes_routing(module: Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return len(parameters) != 2 or any(each.kind == each.VAR_POSITIONAL for each in parameters)


def _random(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _random_like(matrix: Matrix, shape: tuple[int, int, int], generator: torch.Generator) -> Matrix:
    """`shape` has K last. Rows overlap in memory, so a stack of any size takes next to none."""
    weight = _random([3 * sum(shape)], generator).as_strided(shape, (3, 2, 1))
    bias = None if matrix.bias is None else _random(shape[:2], generator)
    return matrix._replace(weight=weight.mT if matrix.transposed else weight, bias=bias)


def _twin(
    module: Module, matrices: Sequence[Matrix], width: int, generator: torch.Generator
) -> Module:
    """The module with these weights, for tokens of `width`."""
    twin = copy.copy(module)
    state = vars(twin)
    parameters = state["_parameters"] = dict(module._parameters)
    for matrix in matrices:
        parameters |= {matrix.name: matrix.weight, matrix.bias_name: matrix.bias}
    real = matrices[0]._replace(weight=getattr(module, matrices[0].name)).k_last()[0].shape[-1]
    state.update({name: width for name in HIDDEN_SIZE_NAMES if state.get(name) == real})
    if has_norm(module):
        norm = copy.copy(module.get_submodule(NORM))
        vars(norm).update(vars(Module()))
        vars(norm).pop("forward", None)  # accelerate's, which would fetch the real weights
        for name, each in module.get_submodule(NORM).named_parameters(recurse=False):
            vars(norm)[name] = _random((*each.shape[:-1], width), generator)
        state["_modules"] = module._modules | {NORM: norm}
    return twin


def _own_forward(twin: Module, count: int, x: Tensor, ids: Tensor, weights: Tensor) -> object:
    forward = type(twin).forward
    if hasattr(twin, "has_gate"):
        # transformers wraps the plain definition in a choice among kernels, which take no float64.
        forward = inspect.unwrap(forward)
    with torch.device("cpu"):
        if _takes_routing(twin):
            return forward(twin, x, ids, weights)
        # Each slot gets a row of its own. All other rows are zero, and must add nothing to the sum.
        slots = torch.arange(ids.numel()).view_as(ids)
        rows, shares = x.new_zeros(count, *ids.shape, x.shape[1]), x.new_ones(count, ids.numel())
        rows.flatten(1, 2)[ids, slots], shares[ids, slots] = x[:, None], weights
        results = forward(twin, rows.flatten(0, 2)).view_as(rows)
        return (results * shares.view(count, *ids.shape, 1)).sum((0, 2))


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
