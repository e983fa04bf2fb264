"""`from_pretrained`.

transformers builds the model and loads its float tensors, so names, ties, buffers and dtypes are
as ever. For each packed weight it is given a stand-in that takes no memory, and the layer is then
replaced.
"""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.folders import Location
from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.reader import Entry, Reader
from narrowgemm.errors import wrong_dtype, wrong_type
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.integrations.transformers.assembly import (
    Source,
    check_shape,
    packed_module,
    sources_of,
)
from narrowgemm.integrations.transformers.configs import generation_config
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.nn.recipes.history import is_history
from narrowgemm.nn.save_guard import guard_saving
from narrowgemm.nn.walking import replace
from narrowgemm.operands.scaled_tensor import ScaledTensor


@dataclass(frozen=True)
class _Unread:
    """Reads when it is indexed, as a slice of a safetensors file does."""

    entry: Entry

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.entry.read()
        return (tensor.dequantize() if isinstance(tensor, ScaledTensor) else tensor)[index]


def from_pretrained(
    path: Location,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    *,
    activations: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> PreTrainedModel:
    """The transformers model of a checkpoint, whose quantised weights stay packed.

    Args:
        path: a folder, or a name on the Hugging Face hub.
        dtype: of activations and float weights. By default the config's, or else bf16.
        device: the CPU by default.
        activations: also quantises each layer's input, as the checkpoint's config declares.
        revision: of a hub name: a branch, tag or commit.
        attn_implementation: as in transformers.

    Raises:
        CheckpointError: naming the file and the tensor at fault.
    """
    if dtype not in (None, "auto", *WIDE_DTYPES):
        raise wrong_dtype("the model", dtype, WIDE_DTYPES)
    if not isinstance(activations, bool):
        raise wrong_type("activations", activations, "a bool: the checkpoint names the format")
    place = torch.device("cpu" if device is None else device)
    reader = Reader(path, revision)
    reader.check_global_scales()
    skeleton, generation = Skeleton.of(reader), generation_config(reader.folder)
    if dtype not in WIDE_DTYPES:
        dtype = skeleton.config.dtype if skeleton.config.dtype in WIDE_DTYPES else torch.bfloat16
    sources, floats = _sort_entries(reader, skeleton)
    if activations:
        _check_activations(reader, [each for layer in sources.values() for each in layer])
    model = _load_floats(reader, skeleton, floats, list(sources), dtype, attn_implementation)
    replacements = []
    for name, layer_sources in sources.items():
        module = model.get_submodule(name)
        packed = packed_module(module, skeleton.layers[name], layer_sources, place, activations)
        replacements.append((module, packed))
    replace(model, replacements)
    guard_saving(model)
    if generation is not None:
        model.generation_config = generation
    model.name_or_path = model.config.name_or_path = str(path)
    return model.to(place)


def _sort_entries(
    reader: Reader, skeleton: Skeleton
) -> tuple[dict[str, list[Source]], dict[str, Entry]]:
    """The sources of each layer that stays packed, and all that transformers is to load."""
    found: dict[str, dict[Place, PackedWeight]] = defaultdict(dict)
    floats, unpacked, histories = {}, [], []
    for name, entry in reader.entries.items():
        if is_history(name):
            histories.append(entry)
            continue
        if isinstance(entry, PackedWeight) and (place := skeleton.place(name)):
            if place in found[place.module]:
                raise CheckpointError(f"{entry} and {found[place.module][place]} are one weight")
            found[place.module][place] = entry
            continue
        floats[name] = entry
        own, rearranged = skeleton.own_name(name)
        if own in skeleton.state and isinstance(entry, PackedWeight):
            unpacked.append(f"{entry}: {skeleton.why_unpackable(name)}")
            if len(entry.shape) > 2:  # of which nothing says whether the model wants K last
                raise CheckpointError(f"there is no running {unpacked[-1]}")
        if own in skeleton.state and not rearranged:
            check_shape(entry, skeleton.state[own].shape)
    sources = {name: sources_of(name, skeleton.layers[name], each) for name, each in found.items()}
    for name, entry in floats.items():
        if not name.endswith("bias") and (place := skeleton.place(name)) and place.module in found:
            raise CheckpointError(f"nothing consumed {entry}: its layer's weights are packed")
    if unpacked:
        warnings.warn(
            f"{len(unpacked)} weights cannot stay packed, and are decoded. One is {unpacked[0]}",
            stacklevel=3,
        )
    if histories:
        warnings.warn(
            f"{len(histories)} amax histories are not loaded, since only a model under a delayed "
            f"recipe holds them. One is {histories[0]}",
            stacklevel=3,
        )
    return sources, floats


def _check_activations(reader: Reader, sources: list[Source]) -> None:
    for source in sources:
        source.check_activations()
    if not any(source.weights[0].scheme.activations for source in sources):
        raise CheckpointError(
            f"activations is True, but {reader.config.file} quantises no layer's input"
        )


def _load_floats(
    reader: Reader,
    skeleton: Skeleton,
    floats: dict[str, Entry],
    packed: list[str],
    dtype: torch.dtype,
    attn_implementation: str | None,
) -> PreTrainedModel:
    state: dict[str, Any] = {name: _Unread(entry) for name, entry in floats.items()}
    for name in packed:
        for matrix in skeleton.layers[name].matrices:
            stand_in = torch.zeros((), dtype=dtype, device="cpu").expand(matrix.weight.shape)
            state[f"{name}.{matrix.name}"] = stand_in
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    model_class: Any = type(skeleton.model)
    model, outcome = model_class.from_pretrained(
        None,
        config=skeleton.config,
        state_dict=state,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are reported below
        **options,
    )
    entries = {skeleton.own_name(name)[0]: entry for name, entry in floats.items()}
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
    return model
