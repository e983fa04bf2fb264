"""Every name of PEFT that is not part of its public interface, in one place.

When a new release of PEFT moves one of them, only this file changes. Importing it does not import
PEFT.
"""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

Function = Callable[..., Any]
# A module or a class, and the name of a function in it.
Target = tuple[str, str]

_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_PARAMETER_WRAPPER = "peft.tuners.lora.layer:ParamWrapper"
INJECT_ADAPTER = _TUNER, "inject_adapter"
INJECT_PARAMETERS = _TUNER, "_inject_parameters"
CHECK_MERGE = _TUNER, "_check_merge_allowed"
FREEZE = _TUNER, "_mark_only_adapters_as_trainable"
CHOOSE_BIASES = _TUNER, "_get_learnable_bias_state_dict"
GET_PARAMETER = _PARAMETER_WRAPPER, "get_param"
RUN_PARAMETER = _PARAMETER_WRAPPER, "forward"
MERGE_PARAMETER = _PARAMETER_WRAPPER, "merge"
COPY_MODULE = "peft.utils.other:ModulesToSaveWrapper", "update"
NAME_EMBEDDINGS = "peft.utils.save_and_load", "get_embedding_layer_name"
FIND_TIES = "peft.utils.other", "_get_module_names_tied_with_embedding"
FIND_TIES_FOR_TUNER = _TUNER, FIND_TIES[1]
SAVE = "peft.peft_model:PeftModel", "save_pretrained"
CONVERT_CONFIG = "peft.utils.transformers_weight_conversion", "convert_peft_config_for_transformers"

# The name under which an adapter is loaded, unless it is given another.
ADAPTER = "default"
# What wrappers add to the names of the tensors inside them.
_COPY = f".modules_to_save.{ADAPTER}."
_WRAPPING = (_COPY, ".base_layer.", ".original_module.", ".token_adapter.")


def has(target: Target) -> bool:
    try:
        return target[1] in vars(pkgutil.resolve_name(target[0]))
    except (ImportError, AttributeError):
        return False


def extend(target: Target, extension: Function) -> None:
    """`extension` takes PEFT's own function, and then that function's arguments."""
    owner, name = pkgutil.resolve_name(target[0]), target[1]
    own = vars(owner)[name]
    is_classmethod = isinstance(own, classmethod)
    function = own.__func__ if is_classmethod else own

    @functools.wraps(function)
    def extended(*arguments: Any, **keywords: Any) -> Any:
        return extension(function, *arguments, **keywords)

    setattr(owner, name, classmethod(extended) if is_classmethod else extended)


def wrappers(model: Module) -> list[Any]:
    """The modules that apply an adapter to the layer inside them."""
    kind = pkgutil.resolve_name("peft.tuners.tuners_utils:BaseTunerLayer")
    return [module for module in model.modules() if isinstance(module, kind)]


def unwrapped(name: str) -> str:
    """The name that a tensor or a module had before the model was adapted."""
    name = f".{name}."
    for part in _WRAPPING:
        while part in name:
            name = name.replace(part, ".")
    return name[1:-1]


def is_trained_copy(name: str) -> bool:
    """Whether the tensor is in `modules_to_save`, and so takes the place of the base model's."""
    return _COPY in name


def repeated_key(key: str) -> str | None:
    """PEFT saves a trained copy of a bias or of embeddings twice, and loads only this other key."""
    return key.replace(".modules_to_save.", ".") if ".modules_to_save." in key else None


def reads_weight(wrapper: Module) -> bool:
    """Whether a wrapper of a plain LoRA adapter does more with its layer than call it."""
    return hasattr(wrapper, "parameter_name") or hasattr(wrapper, "trainable_tokens_delta")


def check_arguments(wrapper: Any, *arguments: Any, **keywords: Any) -> None:
    wrapper._check_forward_args(*arguments, **keywords)


def set_transposed(wrapper: Module, transposed: bool) -> None:
    for part in wrapper.modules():  # DoRA's magnitudes have the flag too
        for flag in vars(part).keys() & {"fan_in_fan_out", "is_target_conv_1d_layer"}:
            setattr(part, flag, transposed)


class Factors(NamedTuple):
    """The update of a stored weight is `scaling * b @ a`, or if `transposed` its transpose."""

    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r]
    scaling: float
    transposed: bool


def factors(wrapper: Any, adapter: str) -> Factors:
    """Of an adapter on `target_parameters`. A matrix counts as a stack of one."""
    count = wrapper.num_experts
    a = wrapper.lora_A[adapter].weight.unflatten(0, (count, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
    transposed = count > 1 and not wrapper._did_swap_in_out_features
    return Factors(a, b, wrapper.scaling[adapter], transposed)


def update_of_expert(wrapper: Any, expert: int) -> Tensor:
    """In the layout of the model's stack. The operations are PEFT's, so the bits are too."""
    a, b, scaling, transposed = factors(wrapper, ADAPTER)
    equation = "ore,eri->eio" if transposed else "ore,eri->eoi"
    chosen = slice(expert, expert + 1)
    return torch.einsum(equation, b[chosen].permute(1, 2, 0), a[chosen])[0].mul_(scaling)


def merged(wrapper: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PEFT's own merge into these tensors of the wrapped layer, which itself stays as it is."""
    held = wrapper.get_base_layer()._parameters
    before = dict(held)
    held.update({name: Parameter(each, requires_grad=False) for name, each in tensors.items()})
    try:
        wrapper.merge()
        return {name: held[name].detach() for name in tensors}
    finally:
        held.update(before)
        wrapper.merged_adapters.clear()


def variants_in(config: Any) -> list[str]:
    """The options of a LoraConfig that are set, and that make it compute more than `B @ A`."""
    marked = [each for each in dataclasses.fields(config) if each.metadata.get("is_lora_variant")]
    return [each.name for each in marked if getattr(config, each.name)]
