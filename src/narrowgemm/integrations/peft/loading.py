"""Applies an adapter to a transformers model that has just been loaded."""

from typing import Any

from torch.nn import Module, ModuleList, Parameter

from narrowgemm.checkpoint.adapter_base import require_base
from narrowgemm.checkpoint.adapters import Adapter
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.integrations.peft import internals
from narrowgemm.integrations.peft.reading import (
    PLAIN_STARTS,
    Matched,
    blaming,
    config_of,
    inject,
    new_vocabulary,
    with_whole_weights,
)
from narrowgemm.nn.offloading import offloads
from narrowgemm.nn.originals import packed_matrices
from narrowgemm.nn.unpacking import unpack


def load_adapter(model: Any, adapter: Adapter, is_read: bool = True) -> None:
    """Applies all of it, or raises. For a model without values, it only checks that they fit."""
    config = config_of(adapter)
    require_base(model, adapter.file)
    if offloads(model) and not _is_plain_lora(config):
        raise CheckpointError(
            f"{adapter.config.file} is no plain LoRA, and reads the weights of layers that the "
            "device_map offloads. Give the model more memory, or merge the adapter"
        )
    with blaming(adapter.file):
        _make_room(model, adapter)
    matched = inject(model, config, adapter)
    if is_read:
        _fill(model, matched)
    model.eval().requires_grad_(False)


def _is_plain_lora(config: Any) -> bool:
    is_lora = config.peft_type == "LORA"
    return (
        is_lora and config.init_lora_weights in PLAIN_STARTS and not internals.variants_in(config)
    )


def _make_room(model: Any, adapter: Adapter) -> None:
    """For weights that the adapter holds whole, such as embeddings with added tokens."""
    modules, vocabulary = list(with_whole_weights(adapter, model)), new_vocabulary(adapter, model)
    if not modules:
        return
    head = model.get_output_embeddings()
    is_tied = head is not None and getattr(model.config, "tie_word_embeddings", False)
    pair = [model.get_input_embeddings(), head] if is_tied else []
    pair = pair if set(pair) & set(modules) else []
    was_offloaded = not offloads(model).keys().isdisjoint(pair)
    _stop_offloading(model, modules + pair)
    unpack(ModuleList(modules + pair), requires_grad=False)
    if was_offloaded:  # each hook has fetched a Parameter of its own
        head.weight = pair[0].weight
    if vocabulary is not None:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)


def _fill(model: Module, matched: Matched) -> None:
    """New tensors take the place of the model's, which may share memory or be on meta."""
    held, offloaded = model.state_dict(keep_vars=True), offloads(model)
    devices = {each: each.device for each in held.values()}
    for module, offload in offloaded.items():
        devices |= dict.fromkeys(module.parameters(), offload.hook.execution_device)
    # A hook would put the base model's values back, and PEFT would compute with a meta tensor.
    needed = [model.get_submodule(key.rpartition(".")[0]) for key in matched.replacing]
    for wrapper in internals.wrappers(model):
        if (layer := wrapper.get_base_layer()) in offloaded:
            devices |= dict.fromkeys(wrapper.parameters(), offloaded[layer].hook.execution_device)
        if internals.reads_weight(wrapper) and not packed_matrices(layer):
            needed.append(layer)
    _stop_offloading(model, needed)
    placed = {}  # by the old tensor, so that tied ones stay tied
    for key, value in (matched.added | matched.replacing).items():
        old = held[key]
        value = value.to(devices[old], value.dtype if key in matched.added else old.dtype)
        placed[old] = Parameter(value, False) if isinstance(old, Parameter) else value
    state = {key: placed[old] for key, old in held.items() if old in placed}
    model.load_state_dict(state, strict=False, assign=True)


def _stop_offloading(model: Module, modules: list[Module]) -> None:
    offloaded = offloads(model)
    for hook, hooked, _ in (offloaded[module] for module in modules if module in offloaded):
        if hook.offload:
            hook.pre_forward(hooked)
            hook.offload = False
