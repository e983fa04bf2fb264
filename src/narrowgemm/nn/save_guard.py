"""Stops transformers' `save_pretrained` from writing a folder that loads with random weights."""

import weakref
from typing import Any

from torch.nn import Module

from narrowgemm.nn.weighted import Weighted

_PRETRAINED = ("transformers.modeling_utils", "PreTrainedModel")


def guard_saving(root: Module) -> None:
    """Guards each of transformers' models, in `root`, that holds a packed layer."""
    for module in root.modules():
        bases = ((base.__module__, base.__name__) for base in type(module).__mro__)
        if _PRETRAINED in bases and _holds_packed(module):
            vars(module)["save_pretrained"] = GuardedSave(module)


class GuardedSave:
    """Refers to its model weakly, so that `del model` still frees the weights at once."""

    def __init__(self, model: Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return GuardedSave, (self._model(),)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model: Any = self._model()
        # With an adapter of its own, transformers writes only that.
        if model is None or (_holds_packed(model) and not model._hf_peft_config_loaded):
            raise RuntimeError(
                "this model has packed layers, which transformers would save under names that it "
                "then loads as random weights. Use narrowgemm.save_pretrained(model, folder)"
            )
        return type(model).save_pretrained(model, *arguments, **options)


def _holds_packed(model: Module) -> bool:
    return any(isinstance(each, Weighted) and each.format is not None for each in model.modules())
