"""A model on the meta device with a real adapter, which merges one matrix when it is asked to."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import peft
from torch import Tensor
from torch.nn import Module

from narrowgemm.checkpoint.adapters import Adapter
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.integrations.peft import internals
from narrowgemm.integrations.peft.reading import PLAIN_STARTS, blaming, config_of, inject

_MERGEABLE_VARIANTS = ("use_dora",)


class MergedModel:
    """Tensors go by their names in the model without an adapter.

    Attributes:
        changed: the tensors to which the adapter gives other values.
    """

    def __init__(self, model: Module, adapter: Adapter) -> None:
        """`model` is on the meta device, and is left as it is."""
        model, config = copy.deepcopy(model), _mergeable_config(adapter)
        names = list(model.state_dict())
        matched = inject(model, config, adapter)
        model.load_state_dict(matched.added, strict=False, assign=True)
        self._file, self._has_lora_bias = adapter.file, config.lora_bias
        held = model.state_dict(keep_vars=True)
        self._values = {id(held[key]): value for key, value in matched.replacing.items()}
        self._parameters: dict[str, Tensor] = {}
        for key, tensor in held.items():
            name = internals.unwrapped(key)
            if internals.is_trained_copy(key) or name not in self._parameters:
                self._parameters[name] = tensor
        self._wrappers = self._find_wrappers(model)
        replaced = {name for name in names if id(self._parameters[name]) in self._values}
        self.changed = replaced | self._wrappers.keys()

    def replacement(self, name: str) -> Tensor | None:
        """The adapter's own values of a tensor that was trained in full."""
        return self._values.get(id(self._parameters[name]))

    def has_update(self, name: str) -> bool:
        return name in self._wrappers

    def is_updated_by_expert(self, name: str) -> bool:
        return getattr(self._wrappers.get(name), "num_experts", 1) > 1

    def update_of_expert(self, name: str, expert: int) -> Tensor:
        return internals.update_of_expert(self._wrappers[name], expert)

    def merged(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """`read` gives a tensor's values before its update, which are then overwritten."""
        wrapper, (module, _, last) = self._wrappers[name], name.rpartition(".")
        wanted = [each for each, other in self._wrappers.items() if other is wrapper]
        tensors = {each.removeprefix(f"{module}."): read(each) for each in wanted}
        with blaming(self._file):
            return internals.merged(wrapper, tensors)[last]

    def _find_wrappers(self, model: Module) -> dict[str, Any]:
        names = {module: internals.unwrapped(name) for name, module in model.named_modules()}
        found = {}
        for wrapper in internals.wrappers(model):
            layer, name = wrapper.get_base_layer(), names[wrapper]
            if hasattr(wrapper, "parameter_name"):
                found[f"{name}.{wrapper.parameter_name}"] = wrapper
                continue
            if "weight" not in layer._parameters:
                kind = type(layer).__name__
                raise CheckpointError(f"{self._file} adapts {name}, a {kind}, which is not merged")
            found[f"{name}.weight"] = wrapper
            if self._has_lora_bias and getattr(layer, "bias", None) is not None:
                found[f"{name}.bias"] = wrapper
        return found


def _mergeable_config(adapter: Adapter) -> Any:
    section = adapter.config
    section.choice("peft_type", ["LORA"])
    known = {each.name for each in dataclasses.fields(peft.LoraConfig)}
    for key in sorted(section.entries.keys() - known):
        if section.entries[key]:
            raise section.fault(key, f"only settings that peft {peft.__version__} knows")
    config = config_of(adapter)
    if config.init_lora_weights not in PLAIN_STARTS:
        raise section.fault(
            "init_lora_weights",
            "a start that leaves the base model's weights as they are. PEFT converts such an "
            "adapter when it is saved with path_initial_model_for_weight_conversion",
        )
    for option in [*internals.variants_in(config), "layer_replication"]:
        if getattr(config, option) and option not in _MERGEABLE_VARIANTS:
            raise section.fault(option, "none, since only LoRA, rsLoRA and DoRA are merged")
    config.init_lora_weights = False  # some starts read the weights, which are not here
    return config
