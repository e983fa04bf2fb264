"""Stops a model from running with part of a PEFT adapter.

PEFT looks an adapter's `target_parameters` up among the model's Parameters. A packed weight is
none, so PEFT skips it, with at most a warning, and applies the rest.
"""

import weakref
from typing import Any

from torch.nn import Module

from narrowgemm.nn.experts import Experts
from narrowgemm.nn.linear import Linear

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def guard_adapters(model: Module) -> None:
    """Makes such an adapter an error as it is loaded, or else when the model is first called."""
    weights = []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts):
            weights += [f".{name}.{weight}" for weight in _EXPERT_WEIGHTS]
        elif isinstance(module, Linear) and module.format is not None:
            weights.append(f".{name}.weight")
    # PEFT calls the model's `forward`, which runs no hook, so the hook goes on the model inside.
    inner = getattr(model, "base_model", None)
    if weights and isinstance(inner, Module):
        check = AdapterCheck(model, tuple(weights))
        inner.register_forward_pre_hook(check)
        inner.register_load_state_dict_pre_hook(check)


class AdapterCheck:
    """Refers to its model weakly, so that `del model` still frees the weights at once."""

    def __init__(self, model: Module | None, weights: tuple[str, ...]) -> None:
        self._model = None if model is None else weakref.ref(model)
        self._weights = weights

    def __reduce__(self) -> tuple[Any, ...]:
        return AdapterCheck, (self._model and self._model(), self._weights)

    def __call__(self, *hook_arguments: object) -> None:
        model = None if self._model is None else self._model()
        for adapter, config in getattr(model, "peft_config", {}).items():
            for target in getattr(config, "target_parameters", None) or ():
                if packed := [name for name in self._weights if name.endswith(f".{target}")]:
                    raise RuntimeError(
                        f"the adapter {adapter!r} has {packed[0][1:]} among its target_parameters, "
                        "and PEFT cannot adapt a packed weight that way. Leave those layers "
                        "unpacked, as with skip='experts', or merge the adapter into the float "
                        "model and quantise that"
                    )
