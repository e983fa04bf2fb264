"""`from_pretrained`.

transformers builds the model and loads its float tensors, so names, ties, buffers and dtypes are
its own. The packed weights are withheld from it, and their layers are then replaced by packed ones.
"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, logging

from narrowgemm.checkpoint import hub
from narrowgemm.checkpoint.adapters import open_model
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import Location
from narrowgemm.checkpoint.hub import HubOptions
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.errors import wrong_dtype, wrong_type
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.integrations.transformers.adapters import adapter_beside, apply_adapter
from narrowgemm.integrations.transformers.assembly import install_packed_layers
from narrowgemm.integrations.transformers.carried import carry
from narrowgemm.integrations.transformers.devices import DeviceMap, Devices
from narrowgemm.integrations.transformers.float_part import load_floats
from narrowgemm.integrations.transformers.placement import Placement, place_entries
from narrowgemm.integrations.transformers.requests import Request, requested
from narrowgemm.integrations.transformers.skeleton import Skeleton
from narrowgemm.nn.configuring import configure
from narrowgemm.nn.settings import DEFAULT_SETTINGS

_META = torch.device("meta")
_FOR_TRANSFORMERS = ("experts_implementation", "generation_config", "offload_buffers")
# Scripts pass these to transformers by habit. We never run a checkpoint's code or open a pickle.
_WITHOUT_EFFECT = (
    "low_cpu_mem_usage",
    "quantization_config",
    "trust_remote_code",
    "use_safetensors",
    "weights_only",
)


def from_pretrained(
    path: Location,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    *,
    activations: bool = False,
    precision: str = "high",
    batch_invariant: bool = False,
    device_map: DeviceMap | None = None,
    max_memory: dict[int | str, int | str] | None = None,
    offload_folder: Location | None = None,
    model_class: type | None = None,
    config: PreTrainedConfig | Location | None = None,
    ignore_mismatched_sizes: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
    **keywords: Any,
) -> PreTrainedModel:
    """Loads a checkpoint as a transformers model, whose quantised weights stay packed.

    Args:
        path: a folder, or a name on the Hugging Face hub. A PEFT adapter's loads its base model,
            and then the adapter.
        dtype: of activations and float weights, or its name, such as "bfloat16". By default it is
            the config's, or else bf16.
        device: the CPU by default.
        activations: also quantises each layer's input, as the checkpoint's config declares.
        precision, batch_invariant: of every packed layer, as in `gemm`.
        device_map, max_memory, offload_folder: in place of `device`, spread the model over GPUs,
            the CPU and the disk, as in transformers. Layers count at their packed size.
        model_class: for another head, such as `AutoModelForSequenceClassification`.
        config: in place of the checkpoint's: a config, or its file or folder.
        ignore_mismatched_sizes: initialises tensors to which a changed config gives another shape.
        revision: of a hub name: a branch, tag or commit.
        attn_implementation: as in transformers.
        keywords: the hub's usual arguments, such as `token`, `cache_dir` and `subfolder`, and
            settings of the config to override, such as `num_labels`. Any other is an error.

    Raises:
        CheckpointError: naming the file and the tensor at fault.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
        >>> report = ng.quantize_model(model, "nvfp4")
        >>> _ = ng.save_pretrained(model, "tiny")
        >>> model = ng.from_pretrained("tiny", "bfloat16")
        >>> print(model.dtype, model.model.layers[0].mlp.up_proj.format)
        torch.bfloat16 nvfp4
    """
    hub_options = HubOptions.take_from(keywords)
    options = {name: keywords.pop(name) for name in _FOR_TRANSFORMERS if name in keywords}
    torch_dtype = keywords.pop("torch_dtype", None)
    wanted = _as_dtype(torch_dtype if dtype is None else dtype)
    if not isinstance(activations, bool):
        raise wrong_type("activations", activations, "a bool: the checkpoint names the format")
    DEFAULT_SETTINGS.changed(precision, batch_invariant)  # to fail before anything is read
    devices = Devices.of(device, device_map, max_memory, offload_folder)
    overrides = _overrides_in(keywords)
    reader, adapter = open_model(path, revision, hub_options)
    name = str(path) if adapter is None else adapter.base()[0]
    reader.check_scales()
    request = requested(
        reader, model_class, config, overrides, ignore_mismatched_sizes, _keywords()
    )
    placement = place_entries(request.reader, request.skeleton)
    if activations:
        _check_activations(reader, placement)
    _warn_of_changes(request, placement)
    adapter = adapter or adapter_beside(reader.folder)
    options["attn_implementation"] = attn_implementation
    model, destinations = load_floats(request, placement, devices, wanted, options)
    install_packed_layers(model, request.skeleton, placement.layers, destinations, activations)
    configure(model, precision=precision, batch_invariant=batch_invariant)
    carry(model, reader, placement.unused, placement.layers)
    model.name_or_path = model.config.name_or_path = name
    if devices.device is not None:
        model.to(devices.device)
    if adapter is not None:
        apply_adapter(model, adapter)
    reader.check_unchanged()
    return model


def rehearse(reader: Reader) -> None:
    """Goes through `from_pretrained` with every weight on the meta device."""
    request = Request(skeleton := Skeleton.of(reader), reader)
    placement = place_entries(reader, skeleton)
    with without_progress_bars():
        model, destinations = load_floats(request, placement, Devices(_META), is_read=False)
        if adapter := adapter_beside(reader.folder):
            install_packed_layers(model, skeleton, placement.layers, destinations, False)
            apply_adapter(model, adapter, is_read=False)


def _keywords() -> list[str]:
    named = inspect.signature(from_pretrained).parameters
    return [*named, *hub.KEYWORDS, *_FOR_TRANSFORMERS, *_WITHOUT_EFFECT]


def _overrides_in(keywords: dict[str, Any]) -> dict[str, Any]:
    if keywords.get("quantization_config") is not None:
        raise ValueError(
            "quantization_config is given, and this function reads the checkpoint's own. To pack a "
            "float model as it loads, give a NarrowConfig to transformers' from_pretrained"
        )
    return {name: value for name, value in keywords.items() if name not in _WITHOUT_EFFECT}


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()


def _as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    named = vars(torch).get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if named not in WIDE_DTYPES:
        raise wrong_dtype("the model", dtype, WIDE_DTYPES)
    return named


def _check_activations(reader: Reader, placement: Placement) -> None:
    sources = [source for layer in placement.layers.values() for source in layer]
    for source in sources:
        source.check_activations()
    if not any(source.weights[0].scheme.activations for source in sources):
        raise CheckpointError(
            f"activations is True, but {reader.config.file} quantises no layer's input"
        )


def _warn_of_changes(request: Request, placement: Placement) -> None:
    kind = type(request.skeleton.model).__name__
    if dropped := request.dropped:
        warnings.warn(
            f"this {kind} has no place for {len(dropped)} of the checkpoint's tensors, which are "
            f"left out. One is {dropped[0]}",
            stacklevel=3,
        )
    if request.new:
        warnings.warn(
            f"the checkpoint has no values for this {kind}'s {', '.join(sorted(request.new))}, "
            "which are newly initialised and need training",
            stacklevel=3,
        )
    if reasons := placement.dequantized:
        warnings.warn(
            f"{len(reasons)} weights cannot stay packed, and are dequantised. One is {reasons[0]}",
            stacklevel=3,
        )
    if histories := placement.histories:
        warnings.warn(
            f"{len(histories)} amax histories are not loaded, since only a model under a delayed "
            f"recipe holds them. One is {histories[0]}",
            stacklevel=3,
        )
