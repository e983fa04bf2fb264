"""`dequantize_model`."""

import copy
from typing import Any, TypeVar

import torch
from torch.nn import Module

from narrowgemm.errors import wrong_type
from narrowgemm.integrations.peft.internals import unwrapped
from narrowgemm.nn.optional_parts import is_pretrained
from narrowgemm.nn.originals import Original, original_of, packed_modules
from narrowgemm.nn.unpacking import unpack

Model = TypeVar("Model", bound=Module)


def dequantize_model(model: Model) -> Model:
    """Unpacks every packed layer in place, to the class that it had before it was packed.

    The weights hold the packed values, rounded to the model's dtype, and inputs are no longer
    quantised. PEFT can then merge an adapter, and `model.save_pretrained` writes a float
    checkpoint. The weights can be trained, unless the model has an adapter or is all frozen.

    Returns:
        `model` itself.

    Raises:
        ValueError: a layer is offloaded or sharded, or is experts that were built packed. The
            model is then unchanged.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8))
        >>> report = ng.quantize_model(model)
        >>> ng.dequantize_model(model)[0]
        Linear(in_features=64, out_features=8, bias=True)
    """
    if not isinstance(model, Module):
        raise wrong_type("model", model, "a torch.nn.Module")
    pretrained: list[Any] = list(filter(is_pretrained, model.modules()))
    fallbacks: dict[Module, Original] = {}
    for each in pretrained:
        fallbacks |= _from_config(each, fallbacks)
    unpack(model, _trains(model), fallbacks)
    for each in pretrained:
        from narrowgemm.integrations.transformers.internals import retie
        from narrowgemm.integrations.transformers.withholding import forget_quantizer

        retie(each, unwrapped)
        forget_quantizer(each)
    return model


def _trains(model: Module) -> bool:
    if any("peft_config" in vars(module) for module in model.modules()):
        return False
    floats = [each for each in model.parameters() if each.is_floating_point()]
    return not floats or any(each.requires_grad for each in floats)


def _from_config(model: Any, known: dict[Module, Original]) -> dict[Module, Original]:
    """The originals of layers that were packed by hand, or that an earlier release pickled."""
    unknown = {
        unwrapped(name): module
        for name, module in packed_modules(model).items()
        if original_of(module) is None and module not in known
    }
    if not unknown:
        return {}
    with torch.device("meta"):
        fresh = type(model)(copy.deepcopy(model.config))
    # A class of the user's own may build packed layers itself.
    floats = dict(fresh.named_modules()).items() - packed_modules(fresh).items()
    return {unknown[name]: Original.of(module) for name, module in floats if name in unknown}
