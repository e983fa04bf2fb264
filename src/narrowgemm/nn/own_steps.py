"""Steps of a float module of experts that no kernel has, so that its own code computes them."""

import copy
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.enums import GateLayout
from narrowgemm.operands.epilogue import Gated

# The child that normalises each expert's result, before the results are summed.
NORM = "post_expert_norm"
# accelerate's, which belong to one module as it is now, and to no copy or record of it.
HOOK_ATTRIBUTES = ("_hf_hook", "_old_forward", "forward")


@dataclass(frozen=True, eq=False, repr=False)
class OwnGate:
    """Takes the place of a `Gated`, and runs between two products. Pickled models hold this class.

    Attributes:
        twin: the float module, without its tensors and hooks.
    """

    twin: Any
    layout: str

    @classmethod
    def of(cls, module: Module) -> "OwnGate | None":
        if not (_has_transformers() and _internals().has_gate(module)):
            return None
        twin = copy.copy(module)
        vars(twin).update(vars(Module()))
        for name in HOOK_ATTRIBUTES:
            vars(twin).pop(name, None)
        for name, child in module.named_children():
            if name != NORM:
                twin.add_module(name, child)
        in_halves = getattr(module, "is_concatenated", True)
        return cls(twin, (GateLayout.halves if in_halves else GateLayout.interleaved).value)

    def __call__(self, gate_up: Tensor, batch_invariant: bool = False) -> Tensor:
        """On a CPU, how torch rounds a value depends on where in the tensor it lies."""
        pieces = gate_up.split(1) if batch_invariant and gate_up.is_cpu else [gate_up]
        results: list[Tensor] = [_internals().apply_gate(self.twin, piece) for piece in pieces]
        return results[0] if len(results) == 1 else torch.cat(results)

    def __repr__(self) -> str:
        return f"the gate of {type(self.twin).__name__}"


ExpertActivation = Gated | OwnGate | str


def is_gated(activation: ExpertActivation | None) -> TypeGuard[Gated | OwnGate]:
    return isinstance(activation, Gated | OwnGate)


def has_norm(module: Module) -> bool:
    is_child = NORM in dict(module.named_children())
    return is_child and _has_transformers() and _internals().has_expert_norm(module)


def normalized(kind: Any, module: Module, rows: Tensor, experts: Tensor) -> Tensor:
    """By the `NORM` of `module`, as the float class `kind` calls it. Each row has its expert."""
    result: Tensor = _internals().apply_expert_norm(kind, module, rows, experts)
    return result


def _has_transformers() -> bool:
    """Without it, no module can be one of its own. Packing never imports it."""
    if "transformers" not in sys.modules:
        return False
    try:
        _internals()
    except ImportError:  # a release that is older than we allow
        return False
    return True


def _internals() -> ModuleType:
    """transformers gives these steps private names. The module that knows them is a layer above."""
    from narrowgemm.integrations.transformers import internals

    return internals
