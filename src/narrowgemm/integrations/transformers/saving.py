"""`save_pretrained`."""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.experts import Member
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import Location
from narrowgemm.checkpoint.writer import SHARD_BYTES, writing
from narrowgemm.errors import wrong_type
from narrowgemm.formats.format import Format
from narrowgemm.integrations.transformers.configs import GENERATION_CONFIG
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.linear import Linear
from narrowgemm.nn.recipes.history import is_history
from narrowgemm.operands.scaled_tensor import ScaledTensor

Packed = Mapping[str, Linear | Experts]


class _Weight(NamedTuple):
    place: Place
    matrix: ScaledTensor
    activations: Format | None
    input_scale: Tensor | None


def save_pretrained(
    model: PreTrainedModel,
    folder: Location,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a model in the compressed-tensors layout. Nothing appears until all is written.

    Args:
        overwrite: replaces a checkpoint that is already in the folder.
        shard_bytes: the most that a shard holds, unless one weight alone is larger.

    Raises:
        CheckpointError: for a layer that the layout cannot hold.
    """
    if not isinstance(model, PreTrainedModel):
        raise wrong_type("model", model, "a transformers model")
    skeleton = Skeleton(type(model), model.config)
    packed = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Experts) or (isinstance(module, Linear) and module.format)
    }
    floats = _float_state(model, skeleton, packed)
    customary = _customary_names(skeleton, packed)
    with writing(folder, _config_of(model), overwrite, shard_bytes) as writer:
        for name, tensor in revert_weight_conversion(skeleton.model, floats).items():
            writer.add(name, tensor)
        for module_name, module in packed.items():
            for place, matrix, activations, input_scale in _weights_of(module_name, module):
                name = customary.get(place) or _own_name(skeleton, place)
                writer.add(name, matrix, activations, input_scale)
        writer.unquantized |= skeleton.layers.keys() - packed.keys()
        if model.can_generate():
            model.generation_config.to_json_file(writer.stage / GENERATION_CONFIG)


def _float_state(model: PreTrainedModel, skeleton: Skeleton, packed: Packed) -> dict[str, Tensor]:
    """All but the packed weights, under the names that the model had before it was packed."""
    state = model.state_dict()
    for name, module in packed.items():
        if name not in skeleton.layers:
            raise CheckpointError(
                f"{name!r} cannot be saved: a {type(model).__name__} has no such layer. "
                "Adapters are saved by PEFT, apart from the model"
            )
        for key in module.state_dict():
            del state[f"{name}.{key}"]
        biases = {"bias": module.bias} if isinstance(module, Linear) else {}
        if isinstance(module, Experts):
            pairs = zip(skeleton.layers[name].matrices, (module.gate_up, module.down), strict=True)
            biases = {f"{matrix.name}_bias": layer.bias for matrix, layer in pairs}  # type: ignore[misc]
        state |= {f"{name}.{key}": bias for key, bias in biases.items() if bias is not None}
    for follower, leader in model.all_tied_weights_keys.items():
        if {follower, leader} <= state.keys() and state[follower].is_set_to(state[leader]):
            del state[follower]
    if strangers := [key for key in state if key not in skeleton.state and not is_history(key)]:
        raise CheckpointError(
            f"{strangers[0]!r} cannot be saved: a {type(model).__name__} has no such tensor"
        )
    return state


def _weights_of(name: str, module: Linear | Experts) -> Iterator[_Weight]:
    if isinstance(module, Linear):
        yield _Weight(Place(name, 0), module.packed, module.activations, module.input_scale)
        return
    stacks = experts.stacks_for(module.activation)
    for index, layer in enumerate((module.gate_up, module.down)):
        for expert in range(module.num_experts):
            scale = layer.input_scale
            scale = scale[expert] if scale is not None and scale.ndim else scale
            for projection, matrix in experts.split(layer.packed[expert], stacks[index]).items():
                place = Place(name, index, Member(name, expert, projection))
                yield _Weight(place, matrix, layer.activations, scale)


def _customary_names(skeleton: Skeleton, packed: Packed) -> dict[Place, str]:
    """The names that this architecture's checkpoints use, which other loaders look for."""
    weights = {
        f"{name}.{matrix.name}": matrix.weight
        for name in packed
        for matrix in skeleton.layers[name].matrices
    }
    names = revert_weight_conversion(skeleton.model, weights)
    return {place: name for name in names if (place := skeleton.place(name))}


def _own_name(skeleton: Skeleton, place: Place) -> str:
    name = place.member.name if place.member else f"{place.module}.weight"
    if skeleton.place(name) != place:
        raise CheckpointError(f"{name!r} cannot be saved: {skeleton.why_unpackable(name)}")
    return name


def _config_of(model: PreTrainedModel) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    return json.loads(config.to_json_string())
