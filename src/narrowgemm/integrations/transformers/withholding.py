"""Keeps transformers from loading the weights that will be packed.

While it loads the rest, each such weight is a plain attribute of its module, on the meta device. A
Parameter of one element stands in for it, and is said to take the packed layer's bytes. So a
`device_map` is worked out from packed sizes, and the stand-in shows where its layer belongs.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedModel

from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.devices import Destination, OffloadFolder, destinations

_STAND_IN = "narrowgemm_stand_in"


class Withheld(NamedTuple):
    """The names of a module's matrices, and their bytes once they are packed."""

    matrices: Collection[str]
    nbytes: int


class WithholdingQuantizer(internals.HfQuantizer):
    """A subclass calls `withhold` before transformers loads, and `restore` after."""

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self._withheld: Mapping[str, Withheld] = {}
        self._weights: dict[str, Parameter] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._ignored: Any = None

    def withhold(self, model: PreTrainedModel, modules: Mapping[str, Withheld]) -> None:
        """The checkpoint must hold the other tensors of these modules, such as their biases."""
        self._withheld = modules
        self._weights = {
            f"{name}.{matrix}": model.get_parameter(f"{name}.{matrix}")
            for name, withheld in modules.items()
            for matrix in withheld.matrices
        }
        internals.untie(model, self._weights)
        for key, weight in self._weights.items():
            name, _, matrix = key.rpartition(".")
            module, dtype = model.get_submodule(name), internals.loaded_dtype(model, key, weight)
            weight.data = weight.data.to(dtype)
            module._parameters[matrix] = None  # which keeps its place in the `state_dict`'s order
            vars(module)[matrix] = weight
            module._parameters[_STAND_IN] = Parameter(weight.new_empty(1, 1))
            internals.mark_initialized(weight)
            # Initialisation is also what fills an unstored buffer, such as Gemma's embed_scale.
            if not any(True for _ in module.buffers(recurse=False)):
                internals.mark_initialized(module)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._ignored = internals.ignore_keys(model, _STAND_IN, self._weights)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        module, _, last = param_name.rpartition(".")
        withheld = self._withheld.get(module) if last == _STAND_IN else None
        return param.element_size() if withheld is None else withheld.nbytes

    def misshapen(self, model: PreTrainedModel) -> list[tuple[str, torch.Size, torch.Size]]:
        """Names, with the shapes loaded and needed. Under a quantiser, 5.17 checks no shape."""
        return [
            (name, tensor.shape, self._shapes[name])
            for name, tensor in model.state_dict().items()
            if tensor.shape != self._shapes.get(name, tensor.shape)
        ]

    def restore(
        self,
        model: PreTrainedModel,
        folder: OffloadFolder | None = None,
        device: torch.device | None = None,
    ) -> dict[str, Destination]:
        """Makes the weights Parameters again, still without values.

        `device`, if it is given, is that of every layer.
        """
        modules = {name: model.get_submodule(name) for name in self._withheld}
        loaded_on = {
            name: device or getattr(each, _STAND_IN).device for name, each in modules.items()
        }
        for module in modules.values():
            module._parameters.pop(_STAND_IN, None)
        found = destinations(model, loaded_on, folder)
        for key, weight in self._weights.items():
            name, _, matrix = key.rpartition(".")
            vars(modules[name]).pop(matrix, None)
            modules[name]._parameters[matrix] = weight
        internals.restore_ignored_keys(model, self._ignored)
        self._withheld, self._weights, self._shapes, self._ignored = {}, {}, {}, None
        return found

    def postprocess_model(self, model: PreTrainedModel, **options: Any) -> Any:
        """transformers' own would send some models down a path that is meant for bitsandbytes."""
        return self._process_model_after_weight_loading(model, **options)

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def forget_quantizer(model: torch.nn.Module) -> None:
    """Removes the marks that transformers puts on a model that it loads through our quantisers."""
    for module in model.modules():
        if isinstance(vars(module).get("hf_quantizer"), WithholdingQuantizer):
            for name in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(module).pop(name, None)
            vars(module.config).pop("quantization_config", None)
