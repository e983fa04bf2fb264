"""Every name of transformers that is not part of its public interface, in one place.

When a new release of transformers moves one of them, only this file changes.
"""

import copy
import functools
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
import transformers.pipelines as pipelines
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    Transpose,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION, HfQuantizer
from transformers.utils.hub import convert_file_size_to_int
from transformers.utils.quantization_config import QuantizationConfigMixin

__all__ = [
    "ConversionOps",
    "HfQuantizer",
    "QuantizationConfigMixin",
    "Transpose",
    "WeightConverter",
    "WeightRenaming",
    "convert_file_size_to_int",
    "custom_object_save",
    "dot_natural_key",
    "get_model_conversion_mapping",
    "load_state_dict",
    "register_quantization_config",
    "register_quantizer",
    "rename_source_key",
    "revert_weight_conversion",
]

# Older releases keep a renamed tensor of a quantised checkpoint in the dtype that it is stored in.
CASTS_RENAMED_SCALES = hasattr(HfQuantizer, "get_new_dtype")


def tied_weights(model: PreTrainedModel) -> dict[str, str]:
    """For each weight that is tied to another, the name of that other."""
    return model.all_tied_weights_keys


def untie(model: PreTrainedModel, names: Collection[str]) -> None:
    """Makes `tie_weights` leave these weights alone, and keep every other tie.

    Call it before they are packed. A model may name its ties by patterns, and "decoder.weight"
    would then match the packed "decoder.weight_e2m1", whose codes would be replaced by floats.
    """
    for prefix, module in model.named_modules():
        # A part that never called `post_init`, such as Inkling's audio model, has no ties.
        if isinstance(module, PreTrainedModel) and hasattr(module, "all_tied_weights_keys"):
            own = {name.removeprefix(f"{prefix}.") for name in names if name.startswith(prefix)}
            ties = module.get_expanded_tied_weights_keys()
            if ties != (kept := _without(ties, own)):
                module._tied_weights_keys = kept
            module.all_tied_weights_keys = _without(module.all_tied_weights_keys, own)


def retie(model: PreTrainedModel, own_name: Callable[[str], str]) -> None:
    """Undoes `untie` for weights that are one Parameter again. Otherwise saving refuses them.

    `own_name` gives the model's name for a Parameter inside an adapter's wrapper.
    """
    if not hasattr(model, "all_tied_weights_keys"):  # as in `untie`
        return
    leaders: dict[torch.Tensor, str] = {}
    ties = dict(model.all_tied_weights_keys)
    known = {*ties, *ties.values()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        name = own_name(name)
        if name != (leader := leaders.setdefault(parameter, name)) and name not in known:
            ties[name] = leader
    if ties != model.all_tied_weights_keys:
        model._tied_weights_keys, model.all_tied_weights_keys = ties, dict(ties)


def _without(ties: dict[str, str], names: set[str]) -> dict[str, str]:
    return {follower: leader for follower, leader in ties.items() if not names & {follower, leader}}


def is_expected_leftover(model: PreTrainedModel, name: str) -> bool:
    """Whether the model's class says that its checkpoints may hold this tensor to no purpose."""
    return any(re.search(each, name) for each in model._keys_to_ignore_on_load_unexpected or ())


def loaded_dtype(model: PreTrainedModel, name: str, empty: torch.Tensor) -> torch.dtype:
    """Some models keep a few modules in fp32, whatever dtype the rest is loaded in."""
    plan = model._get_dtype_plan(empty.dtype)
    if plan:
        pattern, globs, _ = build_glob_alternation(list(plan))
        if found := pattern.search(name):
            return plan[globs[found.lastgroup]]  # type: ignore[index]
    return empty.dtype


def mark_initialized(*holders: torch.nn.Module | torch.Tensor) -> None:
    """Loading then draws no random values for them."""
    for each in holders:
        vars(each)["_is_hf_initialized"] = True


def ignore_keys(model: PreTrainedModel, missing: str, unexpected: Iterable[str]) -> Any:
    """Loading then reports neither tensors whose last name is `missing`, nor the `unexpected`.

    Returns:
        The argument for `restore_ignored_keys`.
    """
    before = model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected
    prefix = f"{model.base_model_prefix}."  # a checkpoint's names may have it or lack it
    names = "|".join(re.escape(name.removeprefix(prefix)) for name in unexpected)
    model._keys_to_ignore_on_load_missing = {*(before[0] or ()), rf"\.{missing}$"}
    model._keys_to_ignore_on_load_unexpected = {
        *(before[1] or ()),
        f"^({re.escape(prefix)})?({names})$",
    }
    return before


def restore_ignored_keys(model: PreTrainedModel, before: Any) -> None:
    model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected = before


def has_gate(experts: torch.nn.Module) -> bool:
    return hasattr(experts, "_apply_gate")


def apply_gate(experts: Any, gate_up: torch.Tensor) -> torch.Tensor:
    """The step between the two products of a module of experts."""
    return experts._apply_gate(gate_up)


def has_expert_norm(experts: torch.nn.Module) -> bool:
    return hasattr(experts, "_apply_post_expert_norm")


def apply_expert_norm(
    kind: Any, holder: torch.nn.Module, rows: torch.Tensor, experts: torch.Tensor
) -> torch.Tensor:
    """As experts of class `kind` normalise their results, but with the norm that `holder` has."""
    return kind._apply_post_expert_norm(holder, rows, experts)


def class_of(module: torch.nn.Module) -> Any:
    """Its class, without the subclass that FSDP gives a module that it shards."""
    kind = type(module)
    return kind.__bases__[-1] if kind.__name__ == f"FSDP{kind.__bases__[-1].__name__}" else kind


def name_pipeline_models(name_of: Callable[[object], str | None]) -> None:
    """Gives `pipeline` a name, under which to find the tokenizer, for a model that is an object."""
    infer = getattr(pipelines, "_infer_pipeline_component", None)
    if infer is None:  # a later release has moved it, and the caller must pass the tokenizer
        return

    @functools.wraps(infer)
    def named(component: Any, model_name: Any, config: Any, *rest: Any, **options: Any) -> Any:
        if component is None and model_name is None and not isinstance(config, str):
            # The model itself is not passed down to here.
            for frame, _ in traceback.walk_stack(sys._getframe()):
                if frame.f_globals is vars(pipelines) and frame.f_code.co_name == "pipeline":
                    model_name = name_of(frame.f_locals.get("model"))
                    break
        return infer(component, model_name, config, *rest, **options)

    vars(pipelines)["_infer_pipeline_component"] = named


class NeverRead:
    """An entry of a `state_dict` that `from_pretrained` loads as a tensor on the meta device.

    transformers reads each entry as `entry[...].to(device=..., dtype=...)`.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def __getitem__(self, index: object) -> "NeverRead":
        return self

    def to(self, device: object, dtype: torch.dtype | None) -> torch.Tensor:
        return torch.empty(self._shape, dtype=dtype, device="meta")


def staying_on_meta(rules: Iterable[Any]) -> list[Any]:
    """Loading's rules, for `NeverRead`. Those for huge tensors copy their result to the CPU."""
    copies = copy.deepcopy(list(rules))
    for rule in copies:
        if getattr(rule, "force_cpu", False):
            rule.force_cpu = False
    return copies


def rebuilt_when_quantized(model: PreTrainedModel) -> set[str]:
    """The modules of experts that compressed-tensors gets as a list of Linear layers instead."""
    patches: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    return {
        name
        for name, module in model.named_modules()
        if "compressed-tensors"
        in patches.get(type(module).__name__, {}).get("quantization_methods", ())
    }


def unsplittable(converters: Iterable[WeightConverter], packed: Collection[str]) -> str | None:
    """A weight whose splitting makes transformers refuse every quantised checkpoint of a model.

    Unless the parts are among the `packed` layers, it adds the names of scales to the rule's
    source, and then rejects a rule of many to many. Older releases leave such rules alone.
    """
    if not hasattr(HfQuantizer, "serialized_names"):
        return None
    for converter in converters:
        source, targets = converter.source_patterns[0].rstrip("$"), converter.target_patterns
        is_packed = any(re.search(f"{targets[0]}$", f"{name}.weight") for name in packed)
        if source.endswith(".weight") and len(targets) > 1 and not is_packed:
            return source
    return None


def can_initialize(model: PreTrainedModel) -> bool:
    """Runs the initialisation that `from_pretrained` runs on every module, loaded or not."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    try:
        model.initialize_weights()
    except AttributeError:
        return False
    return True
