"""Matches an adapter's files to a transformers model, with every fault in them as an error.

transformers' own `load_adapter` only logs a tensor that it cannot place, and cannot place DoRA's.
"""

import functools
import warnings
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from narrowgemm.checkpoint.adapters import Adapter
from narrowgemm.checkpoint.faults import CheckpointError, brief, raise_any
from narrowgemm.integrations.peft import internals
from narrowgemm.integrations.transformers import configs

_PREFIX = "base_model.model."
# The others, such as PiSSA and LoftQ, also change the base model's weights as the adapter loads.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class Matched(NamedTuple):
    """An adapter's tensors, by their keys in the adapted model. Tied ones are under each key.

    Attributes:
        added: for the Parameters that PEFT has added. They are in fp32, as PEFT loads them.
        replacing: for those of the base model that were trained in full.
    """

    added: dict[str, Tensor]
    replacing: dict[str, Tensor]


blaming = functools.partial(configs.blaming, library="PEFT", missing="it lacks")


def config_of(adapter: Adapter) -> Any:
    with blaming(adapter.config.file):
        config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = True
    return config


def with_whole_weights(adapter: Adapter, model: Module) -> dict[Module, tuple[int, ...]]:
    """The modules whose weight the adapter holds in full, each with the shape of that."""
    modules, found = dict(model.named_modules()), {}
    for key, tensor in adapter.tensors.items():
        name, _, last = internals.unwrapped(key).removeprefix(_PREFIX).rpartition(".")
        if last == "weight" and name in modules:
            found[modules[name]] = tensor.shape
    return found


def new_vocabulary(adapter: Adapter, model: Any) -> int | None:
    """The rows of the adapter's own embeddings, if training added tokens or removed some."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return None
    shapes = with_whole_weights(adapter, model)
    if not isinstance(table, torch.nn.Embedding) or table not in shapes:
        return None
    if shapes[table][1:] != (table.embedding_dim,) or shapes[table][0] == table.num_embeddings:
        return None
    head = model.get_output_embeddings()
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    if head is not None and head not in shapes and not is_tied:
        raise CheckpointError(
            f"{adapter.file} has embeddings for {shapes[table][0]} tokens, but no head to match"
        )
    return shapes[table][0]


def inject(model: Any, config: Any, adapter: Adapter) -> Matched:
    """Adds the adapter's layers to `model`, and returns the values that they are to get."""
    own_names = set(model.state_dict())
    with blaming(adapter.config.file), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # its advice is for those who train
        model.add_adapter(config, internals.ADAPTER)
    state, held = _renamed(model, adapter), model.state_dict(keep_vars=True)
    faults = [f"nothing consumed the adapter's {brief(key)}" for key in state if key not in held]
    given = {id(held[key]): value for key, value in state.items() if key in held}
    matched = Matched({}, {})
    for key, tensor in held.items():
        is_added = internals.unwrapped(key) not in own_names
        if (value := state.get(key, given.get(id(tensor)))) is None:
            if is_added and isinstance(tensor, Parameter):
                faults.append(f"the adapter has no tensor for {brief(key)}")
        elif value.shape != tensor.shape:
            shapes = f"has shape {tuple(value.shape)}; the model needs {tuple(tensor.shape)}"
            faults.append(f"the adapter's {brief(key)} {shapes}")
        elif value.itemsize > 1 and not value.isfinite().all():
            faults.append(f"the adapter's {brief(key)} holds NaN or Inf")
        elif is_added and not internals.is_trained_copy(key):
            matched.added[key] = value.float() if value.is_floating_point() else value
        else:
            matched.replacing[key] = value
    task = adapter.config.get("task_type", str, "CAUSAL_LM")
    if faults and task != "CAUSAL_LM":
        faults.insert(0, f"it is for {brief(task)}, which a {type(model).__name__} may not do")
    raise_any([f"{adapter.file}: {fault}" for fault in faults])
    return matched


def _renamed(model: Module, adapter: Adapter) -> dict[str, Tensor]:
    """The tensors as PEFT hands them to the model, after joining an older adapter's experts."""
    state: dict[str, Tensor] = {}

    def take(module: Module, given: dict[str, Tensor], *rest: Any) -> None:
        state.update(given)
        given.clear()

    stored = {
        key.removeprefix(_PREFIX): tensor.read()
        for key, tensor in adapter.tensors.items()
        if internals.repeated_key(key) not in adapter.tensors
    }
    with model.register_load_state_dict_pre_hook(take), blaming(adapter.file):
        peft.set_peft_model_state_dict(model, stored)
    return state
