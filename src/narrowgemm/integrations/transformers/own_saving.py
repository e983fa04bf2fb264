"""A packed model's own `save_pretrained`, which `Trainer` and `push_to_hub` call."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from narrowgemm.checkpoint.adapter_base import record_base
from narrowgemm.checkpoint.contents import Loader
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.checkpoint.folders import ADAPTER_CONFIG, Location
from narrowgemm.checkpoint.staging import resolve_output
from narrowgemm.checkpoint.writer import SHARD_BYTES
from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.saving import write_model
from narrowgemm.nn.pretrained import packed_layers

_FOR_THE_HUB = ("commit_message", "create_pr", "max_shard_size", "private", "token")


def save(
    method: Callable[..., Any], model: PreTrainedModel, *arguments: Any, **options: Any
) -> Any:
    """`method` is transformers' own, whose arguments these are."""
    has_adapter = _has_adapter(model)
    if not has_adapter and _builds_its_packed_layers(model):
        return method(model, *arguments, **options)
    bound = inspect.signature(method).bind(model, *arguments, **options).arguments
    given = bound | bound.pop("kwargs", {})
    folder, state = given["save_directory"], given.get("state_dict")
    saves_here = model.should_save_on_this_rank(given.get("is_main_process", True))
    if has_adapter:
        # transformers would upload the adapter before it holds the record of its base.
        method(**given | {"push_to_hub": False})
        if saves_here:
            record_base(model, folder)
    else:
        for name in ("variant", "distributed_checkpoint"):
            if given.get(name):
                raise ValueError(
                    f"{name} is given, and a packed model has one layout; expected none"
                )
        if saves_here:
            _write(_holding(model, state), folder, given.get("max_shard_size", SHARD_BYTES))
    if saves_here and given.get("push_to_hub"):
        name = given.get("repo_id") or Path(os.path.abspath(folder)).name
        for_the_hub = {key: given[key] for key in _FOR_THE_HUB if key in given}
        _holding(model, state).push_to_hub(name, **for_the_hub)
    return None


def _write(model: PreTrainedModel, folder: Location, max_shard_size: int | str) -> None:
    if (adapter := resolve_output(folder) / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{adapter} exists, and loaders would apply that adapter to the model that is saved "
            "beside it; choose another folder, or move the adapter away"
        )
    # Training must not stop at its first checkpoint because a server could not open that. The
    # folder is marked so that such a server refuses it.
    write_model(
        model,
        folder,
        overwrite=True,
        shard_bytes=internals.convert_file_size_to_int(max_shard_size),
        share_scales=False,
        wanted=Loader.narrowgemm,
    )


def _has_adapter(model: PreTrainedModel) -> bool:
    """With an adapter of its own, transformers writes only that."""
    try:
        model.active_adapters()
    except ValueError:  # also where PEFT is not installed
        return False
    return True


def _builds_its_packed_layers(model: PreTrainedModel) -> bool:
    """A class of the user's own may do so, and then loads them again from its `state_dict`."""
    kind = internals.class_of(model)
    if kind.__module__.startswith("transformers."):
        return False
    with torch.device("meta"):
        built = packed_layers(kind(copy.deepcopy(model.config))).keys()
    added = packed_layers(model).keys() - built
    if built and added:
        raise CheckpointError(
            f"{kind.__name__} builds packed layers itself, and others were packed later, such as "
            f"{min(added)}. No loader would open both: have the class build those too"
        )
    return not added


def _holding(model: PreTrainedModel, state: Mapping[str, Tensor] | None) -> Any:
    """A model of the same structure around these tensors, such as those that FSDP has gathered."""
    if state is None:
        return model
    unused, missing = set(state), []
    ties = internals.tied_weights(model)
    no_hooks = {name: each for name, each in vars(Module()).items() if name.endswith("hooks")}

    def rebuilt(module: Module, prefix: str) -> Module:
        twin = object.__new__(internals.class_of(module))
        vars(twin).update(vars(module) | no_hooks)
        for kind in ("_parameters", "_buffers"):
            tensors = vars(twin)[kind] = dict(vars(module)[kind])
            for name, tensor in tensors.items():
                key = prefix + name if prefix + name in state else ties.get(prefix + name, "")
                if key in state:
                    tensors[name] = state[key]
                    unused.discard(key)
                elif tensor is not None and name not in module._non_persistent_buffers_set:
                    missing.append(prefix + name)
        vars(twin)["_modules"] = {
            name: None if child is None else rebuilt(child, f"{prefix}{name}.")
            for name, child in module._modules.items()
        }
        return twin

    twin = rebuilt(model, "")
    raise_any(
        [f"state_dict lacks the model's {brief(name)}" for name in missing]
        + [f"state_dict has {brief(name)}, which the model lacks" for name in sorted(unused)]
    )
    return twin
