"""`from_pretrained`.

transformers builds the model and loads its float tensors, so names, ties, buffers and dtypes are
its own. For each packed weight it is given a placeholder that takes no memory, and that layer is
then replaced by a packed one.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, logging

from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.folders import Location
from narrowgemm.checkpoint.reader import Entry, Reader
from narrowgemm.errors import wrong_dtype, wrong_type
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.integrations.transformers.adapters import apply_adapter, has_adapter
from narrowgemm.integrations.transformers.assembly import install_packed_layers
from narrowgemm.integrations.transformers.carried import carry
from narrowgemm.integrations.transformers.configs import generation_config
from narrowgemm.integrations.transformers.internals import NeverRead
from narrowgemm.integrations.transformers.placement import Placement, place_entries
from narrowgemm.integrations.transformers.skeleton import Skeleton
from narrowgemm.operands.scaled_tensor import ScaledTensor

_META = torch.device("meta")


@dataclass(frozen=True)
class _Unread:
    """Reads its entry when it is indexed, as a slice of a safetensors file does."""

    entry: Entry

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.entry.read()
        return (tensor.dequantize() if isinstance(tensor, ScaledTensor) else tensor)[index]


def from_pretrained(
    path: Location,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    *,
    activations: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> PreTrainedModel:
    """Loads a checkpoint as a transformers model, whose quantised weights stay packed.

    Args:
        path: a folder, or a name on the Hugging Face hub.
        dtype: of activations and float weights, or its name, such as "bfloat16". By default it is
            the config's, or else bf16.
        device: the CPU by default.
        activations: also quantises each layer's input, as the checkpoint's config declares.
        revision: of a hub name: a branch, tag or commit.
        attn_implementation: as in transformers.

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
    wanted = _as_dtype(dtype)
    if not isinstance(activations, bool):
        raise wrong_type("activations", activations, "a bool: the checkpoint names the format")
    place = torch.device("cpu" if device is None else device)
    reader = Reader(path, revision)
    reader.check_scales()
    skeleton = Skeleton.of(reader)
    placement = place_entries(reader, skeleton)
    if activations:
        _check_activations(reader, placement)
    _warn_of_changes(placement)
    is_adapted = has_adapter(reader.folder)
    model = _float_model(reader, skeleton, placement, wanted, attn_implementation)
    install_packed_layers(model, skeleton, placement.layers, place, activations)
    carry(model, reader, placement.unused, placement.layers)
    model.name_or_path = model.config.name_or_path = str(path)
    model.to(place)
    if is_adapted:
        apply_adapter(model, reader.folder)
    reader.check_unchanged()
    return model


def rehearse(reader: Reader) -> None:
    """Goes through `from_pretrained` with every weight on the meta device."""
    skeleton = Skeleton.of(reader)
    placement = place_entries(reader, skeleton)
    with _without_progress_bars():
        model = _float_model(reader, skeleton, placement, is_read=False)
        if has_adapter(reader.folder):
            install_packed_layers(model, skeleton, placement.layers, _META, activations=False)
            apply_adapter(model, reader.folder)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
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


def _warn_of_changes(placement: Placement) -> None:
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


def _float_model(
    reader: Reader,
    skeleton: Skeleton,
    placement: Placement,
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    is_read: bool = True,
) -> PreTrainedModel:
    """The model as transformers loads it, with a placeholder for each weight that stays packed."""
    if dtype is None:
        dtype = skeleton.config.dtype if skeleton.config.dtype in WIDE_DTYPES else torch.bfloat16
    generation = generation_config(reader) if skeleton.model.can_generate() else None
    state: dict[str, Any] = {
        name: _Unread(entry) if is_read else NeverRead(entry.shape)
        for name, entry in placement.floats.items()
    }
    # NaN equals nothing, so transformers never ties a weight to it for having the same values.
    nan = torch.full((), torch.nan, dtype=dtype, device="cpu")
    for name in placement.layers:
        for matrix in skeleton.layers[name].matrices:
            shape = tuple(matrix.weight.shape)
            state[f"{name}.{matrix.name}"] = nan.expand(shape) if is_read else NeverRead(shape)
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    model_class: Any = type(skeleton.model)
    try:
        model, outcome = model_class.from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below
            use_kernels=False,  # the hub's kernels read float weights, on the device of loading
            **options,
        )
    except RuntimeError as error:  # as when float experts of unequal shapes cannot be stacked
        reader.check_unchanged()
        raise CheckpointError(f"transformers cannot load {reader.folder}: {error}") from error
    entries = {skeleton.own_name(name)[0]: entry for name, entry in placement.floats.items()}
    raise_any(
        [
            f"nothing consumed {entries.get(name, brief(name))}: {type(model).__name__} lacks it"
            for name in sorted(outcome["unexpected_keys"])
        ]
        + [
            f"{reader.folder} has no tensor for the model's {brief(name)}"
            for name in sorted(outcome["missing_keys"])
        ]
        + [
            f"{entries.get(name, brief(name))} and the tensors joined to it have shape "
            f"{tuple(found)}; the config's model needs {tuple(needed)}"
            for name, found, needed in sorted(outcome["mismatched_keys"])
        ]
    )
    if generation is not None:
        model.generation_config = generation
    return model
