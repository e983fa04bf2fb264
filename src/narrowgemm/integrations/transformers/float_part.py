"""Has transformers build a checkpoint's model, and load the tensors that are not packed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.reader import Entry
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.configs import generation_config
from narrowgemm.integrations.transformers.devices import DISK, Destination, Devices, OffloadFolder
from narrowgemm.integrations.transformers.placement import Placement
from narrowgemm.integrations.transformers.requests import Request
from narrowgemm.integrations.transformers.withholding import (
    Withheld,
    WithholdingQuantizer,
    forget_quantizer,
)
from narrowgemm.operands.scaled_tensor import ScaledTensor

_METHOD = "narrowgemm_checkpoint"


@dataclass(frozen=True)
class _Unread:
    """Reads its entry when it is indexed, as a slice of a safetensors file does."""

    entry: Entry

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.entry.read()
        return (tensor.dequantize() if isinstance(tensor, ScaledTensor) else tensor)[index]


class _Plan(internals.QuantizationConfigMixin):
    """Carries the layers to withhold through transformers, which hands it to `_Quantizer`."""

    def __init__(
        self, layers: Mapping[str, Withheld], has_offload_folder: bool, is_read: bool
    ) -> None:
        self.quant_method: Any = _METHOD
        self.layers, self.has_offload_folder, self.is_read = layers, has_offload_folder, is_read

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@internals.register_quantizer(_METHOD)
class _Quantizer(WithholdingQuantizer):
    quantization_config: _Plan

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        """transformers calls it with the `device_map` as it is given, and as it is worked out."""
        device_map = options.get("device_map")
        uses_disk = isinstance(device_map, dict) and DISK in device_map.values()
        if uses_disk and not self.quantization_config.has_offload_folder:
            raise OffloadFolder.absence()

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        self.withhold(model, self.quantization_config.layers)

    def update_weight_conversions(self, weight_conversions: Any, *model: Any) -> Any:
        if self.quantization_config.is_read:
            return weight_conversions
        return internals.staying_on_meta(weight_conversions)


def load_floats(
    request: Request,
    placement: Placement,
    devices: Devices,
    dtype: torch.dtype | None = None,
    options: Mapping[str, Any] | None = None,
    is_read: bool = True,
) -> tuple[PreTrainedModel, dict[str, Destination]]:
    """The model, and where each packed layer belongs. Those layers' weights are on the meta device.

    `options` are further keywords for transformers' `from_pretrained`.
    """
    reader, skeleton = request.reader, request.skeleton
    options = {name: value for name, value in (options or {}).items() if value is not None}
    if dtype is None:
        dtype = skeleton.config.dtype if skeleton.config.dtype in WIDE_DTYPES else torch.bfloat16
    generation = options.pop("generation_config", None)
    if generation is None and skeleton.model.can_generate():
        generation = generation_config(reader, request.overrides)
    state = {
        name: _Unread(entry) if is_read else internals.NeverRead(entry.shape)
        for name, entry in placement.floats.items()
    }
    layers = {
        name: Withheld(
            [matrix.name for matrix in skeleton.layers[name].matrices],
            sum(weight.nbytes for source in sources for weight in source.weights),
        )
        for name, sources in placement.layers.items()
    }
    folder = OffloadFolder(devices.offload_folder)
    model_class: Any = type(skeleton.model)
    try:
        model, outcome = model_class.from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state,
            dtype=dtype,
            quantization_config=_Plan(layers, devices.offload_folder is not None, is_read),
            device_map=devices.device_map,
            max_memory=devices.max_memory,
            offload_folder=devices.offload_folder and folder.path,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below
            use_kernels=False,  # the hub's kernels read float weights, on the device of loading
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # as when float experts of unequal shapes cannot be stacked
        reader.check_unchanged()
        raise CheckpointError(f"transformers cannot load {reader.folder}: {error}") from error
    quantizer: _Quantizer = model.hf_quantizer
    entries = {skeleton.own_name(name)[0]: entry for name, entry in placement.floats.items()}
    raise_any(
        [
            f"nothing consumed {entries.get(name, brief(name))}: {type(model).__name__} lacks it"
            for name in sorted(outcome["unexpected_keys"])
        ]
        + [
            f"{reader.folder} has no tensor for the model's {brief(name)}"
            for name in sorted(set(outcome["missing_keys"]) - request.new)
        ]
        + [
            f"{entries.get(name, brief(name))} and the tensors joined to it have shape "
            f"{tuple(found)}; the config's model needs {tuple(needed)}"
            for name, found, needed in sorted(
                [*outcome["mismatched_keys"], *quantizer.misshapen(model)]
            )
        ]
    )
    destinations = quantizer.restore(model, folder, devices.device)
    forget_quantizer(model)
    if generation is not None:
        model.generation_config = generation
    return model, destinations
