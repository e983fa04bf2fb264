"""`save_pretrained`."""

import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from narrowgemm.checkpoint import experts
from narrowgemm.checkpoint.contents import Loader
from narrowgemm.checkpoint.experts import Member
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.folders import GENERATION_CONFIG, Location
from narrowgemm.checkpoint.kv_cache import converted_cache
from narrowgemm.checkpoint.loaders import as_loader
from narrowgemm.checkpoint.reader import layer_order
from narrowgemm.checkpoint.writer import SHARD_BYTES, writing
from narrowgemm.errors import require_bool, wrong_type
from narrowgemm.formats.format import Format
from narrowgemm.integrations.loadable import check_loadable
from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.carried import Carried, Inputs
from narrowgemm.integrations.transformers.origin import carried_for, copy_side_weights
from narrowgemm.integrations.transformers.skeleton import Place, Skeleton
from narrowgemm.integrations.transformers.skeleton_view import SkeletonView
from narrowgemm.nn.embedding import Embedding
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.marks import OWN_INPUTS, OWN_SCALE
from narrowgemm.nn.offloading import Offload, offloads, onloaded
from narrowgemm.nn.recipes.history import is_history
from narrowgemm.nn.weighted import packed_holder
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor

Dense = Linear | Embedding
Packed = Mapping[str, Dense | Experts]


class _Entry(NamedTuple):
    """A tensor to write. It is read only then, since splitting an expert may copy it."""

    read: Callable[[], Operand]
    activations: Format | None = None
    input_scale: Tensor | None = None
    layer: Module | None = None  # the packed one that holds it, whose codes may be offloaded


def save_pretrained(
    model: PreTrainedModel,
    folder: Location,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    share_scales: bool = True,
    loader: str | None = None,
    activations: bool = True,
) -> None:
    """Writes a model in the compressed-tensors layout. Nothing appears until all is written.

    transformers, vLLM and SGLang each read the folder rightly, or else raise on it.

    Args:
        overwrite: replaces a checkpoint that is already in the folder.
        shard_bytes: the most that a shard holds, unless one weight alone is larger.
        share_scales: False allows layers that servers fuse to have different NVFP4 global scales.
            Layers that `quantize_model` packed with `share_scales=False` always may.
        loader: "narrowgemm", "transformers", "vllm" or "sglang". Raises unless that one would open
            the folder.
        activations: False writes a weight-only checkpoint, without inputs' formats and scales.

    Raises:
        CheckpointError: for a layer that the layout cannot hold, or a folder that would not load.
        FileExistsError: if the folder holds a model, and `overwrite` is False.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
        >>> report = ng.quantize_model(model, "nvfp4")
        >>> ng.save_pretrained(model, "tiny", loader="vllm")
    """
    if not isinstance(model, PreTrainedModel):
        raise wrong_type("model", model, "a transformers model")
    require_bool("activations", activations)
    write_model(model, folder, overwrite, shard_bytes, share_scales, as_loader(loader), activations)


def write_model(
    model: PreTrainedModel,
    folder: Location,
    overwrite: bool,
    shard_bytes: int,
    share_scales: bool,
    wanted: Loader | None,
    activations: bool = True,
) -> None:
    skeleton = Skeleton(type(model), model.config, wanted)
    packed = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Experts) or (isinstance(module, Dense) and module.format)
    }
    offloaded = offloads(model)
    with (
        onloaded(offloaded, floats_only=True),
        writing(folder, _config_of(model), overwrite, shard_bytes) as writer,
    ):
        carried = carried_for(model, skeleton)
        entries, own_scales = _float_entries(model, skeleton, packed), set()
        for module_name, module in _without_followers(packed, skeleton, offloaded).items():
            for name, entry in _packed_entries(module_name, module, skeleton, carried):
                entries[name] = entry._replace(layer=module)
                if OWN_SCALE in vars(module):
                    own_scales.add(name.removesuffix(".weight"))
        if carried is not None:
            entries = _unused_entries(carried) | entries
            copy_side_weights(carried, writer.stage)
        ordered = sorted(entries, key=layer_order)
        for layer, names in itertools.groupby(ordered, lambda name: entries[name].layer):
            with onloaded(_within(offloaded, layer)):
                for name in names:
                    entry = entries[name]
                    inputs = (entry.activations, entry.input_scale) if activations else ()
                    writer.add(name, entry.read(), *inputs)
        if carried is not None:
            writer.add_cache(
                converted_cache(carried.method, carried.cache_scheme, carried.cache_scales, entries)
            )
        if model.can_generate():
            model.generation_config.to_json_file(writer.stage / GENERATION_CONFIG)
        if model.is_remote_code():
            config: Any = writer.contents.config  # which gets the code's `auto_map`
            internals.custom_object_save(model, writer.stage, config)
        writer.close_shards()
        writer.finish(SkeletonView(skeleton), wanted, own_scales if share_scales else None)
        check_loadable(writer.stage)


def _float_entries(model: PreTrainedModel, skeleton: Skeleton, packed: Packed) -> dict[str, _Entry]:
    """All but the packed weights, under the names that this architecture's checkpoints use."""
    state = model.state_dict()
    for name, module in packed.items():
        if name not in skeleton.layers:
            raise CheckpointError(
                f"{name!r} cannot be saved: a {type(model).__name__} has no such layer. "
                "Adapters are saved by PEFT, apart from the model"
            )
        # A subclass of torch's Embedding may hold more than its table, and experts a norm.
        for key in module.state_dict():
            if not (isinstance(module, Embedding | Experts) and f"{name}.{key}" in skeleton.state):
                del state[f"{name}.{key}"]
        for matrix, layer in zip(skeleton.layers[name].matrices, _layers_of(module), strict=True):
            if layer.bias is not None:
                state[f"{name}.{matrix.bias_name}"] = layer.bias
    for follower, leader in internals.tied_weights(model).items():
        if {follower, leader} <= state.keys() and _is_same(state[follower], state[leader]):
            del state[follower]
    for key, tensor in state.items():
        if key not in skeleton.state and not is_history(key):
            fault = f"{key!r} cannot be saved: a {type(model).__name__} has no such tensor"
            if getattr(model, "is_quantized", False):
                fault += ". Load a quantised folder with narrowgemm.from_pretrained instead"
            raise CheckpointError(fault)
        if tensor.is_meta:
            raise CheckpointError(f"{key!r} cannot be saved: it is on the meta device")
    # Where some parts of a stored matrix are packed, the others cannot be joined into it again.
    apart = {
        name: state.pop(name)
        for parts in skeleton.split_weights()
        if not parts <= state.keys()
        for name in parts & state.keys()
    }
    stored = internals.revert_weight_conversion(skeleton.model, state) | apart
    return {name: _Entry(tensor.detach) for name, tensor in stored.items()}


def _is_same(first: Tensor, second: Tensor) -> bool:
    """By value, since tied weights that are offloaded, or on two devices, share no memory."""
    if first.is_meta or second.is_meta or first.dtype != second.dtype:
        return False
    is_shared = first.device == second.device and first.is_set_to(second)
    return is_shared or torch.equal(first, second.to(first.device))


def _within(offloaded: Mapping[Module, Offload], *layers: Module | None) -> dict[Module, Offload]:
    modules = [each for layer in layers if layer is not None for each in layer.modules()]
    return {each: offloaded[each] for each in modules if each in offloaded}


def _without_followers(
    packed: Packed, skeleton: Skeleton, offloaded: Mapping[Module, Offload]
) -> Packed:
    """A tied weight is stored once, as in the blocks that Zamba shares among its layers."""
    ties = internals.tied_weights(skeleton.model)

    def follows(name: str, layer: Dense | Experts) -> bool:
        leader = packed.get(ties.get(f"{name}.weight", "").removesuffix(".weight"))
        if not (isinstance(layer, Dense) and isinstance(leader, Dense)):
            return False
        has_same_inputs = layer.activations == leader.activations and layer.input_scale is None
        with onloaded(_within(offloaded, layer, leader)):
            ours, theirs = packed_holder(layer).parts(layer), packed_holder(leader).parts(leader)
        is_alike = layer.format == leader.format and has_same_inputs
        return is_alike and all(
            a is b or (a is not None and b is not None and _is_same(a, b))
            for a, b in zip(ours, theirs, strict=True)
        )

    return {name: layer for name, layer in packed.items() if not follows(name, layer)}


def _layers_of(module: Dense | Experts) -> tuple[Dense | GroupedLinear, ...]:
    return (module,) if isinstance(module, Dense) else (module.gate_up, module.down)


def _packed_entries(
    name: str, module: Dense | Experts, skeleton: Skeleton, carried: Carried | None
) -> Iterator[tuple[str, _Entry]]:
    """Under their stored names."""
    declared = carried.inputs if carried and OWN_INPUTS not in vars(module) else {}
    if isinstance(module, Dense):
        own = declared.get(f"{name}.weight") if isinstance(module, Linear) else None
        inputs = _inputs(module.activations, module.input_scale, own)
        if name not in skeleton.halves:
            yield skeleton.stored_name(Place(name, 0)), _Entry(lambda: module.packed, *inputs)
        for projection, half in skeleton.halves.get(name, {}).items():
            yield half, _Entry(functools.partial(_half, module, projection), *inputs)
        return
    for index, stack in enumerate(experts.stacks_for(module.activation)):
        layer = _layers_of(module)[index]
        for expert in range(module.num_experts):
            scale = layer.input_scale
            scale = scale[expert] if scale is not None and scale.ndim else scale
            for projection in stack.projections:
                member = Member(name, expert, projection)
                inputs = _inputs(layer.activations, scale, declared.get(member.name))
                read = functools.partial(_projection, layer, stack, member)
                yield skeleton.stored_name(Place(name, index, member)), _Entry(read, *inputs)


def _half(layer: Dense, projection: str) -> ScaledTensor:
    return experts.split(layer.packed, experts.GATE_AND_UP)[projection]


def _projection(layer: Dense | GroupedLinear, stack: experts.Stack, member: Member) -> ScaledTensor:
    return experts.split(layer.packed[member.expert], stack)[member.projection]


def _inputs(
    activations: Format | None, scale: Tensor | None, declared: Inputs | None
) -> tuple[Format | None, Tensor | None]:
    """A layer that was loaded weight-only keeps the inputs that its checkpoint declared."""
    if activations is not None or declared is None:
        return activations, scale
    return declared.format, declared.scale


def _unused_entries(carried: Carried) -> dict[str, _Entry]:
    return {
        name: _Entry(
            functools.partial(carried.unused.__getitem__, name),
            *_inputs(None, None, carried.inputs.get(name)),
        )
        for name in carried.unused
    }


def _config_of(model: PreTrainedModel) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    # Several model types may share a class, whose own type is the one that transformers writes.
    return json.loads(config.to_json_string()) | {"model_type": model.config.model_type}
