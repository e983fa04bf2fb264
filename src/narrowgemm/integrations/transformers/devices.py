"""Puts each packed layer where a `device_map` says, as soon as it is made.

transformers and accelerate place the float tensors, and give each offloaded module a hook that
fetches its tensors for each call. A packed layer takes over its float module's hook.
"""

import ctypes
import os
import platform
import shutil
import tempfile
import uuid
import weakref
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedModel

from narrowgemm.checkpoint.folders import Location
from narrowgemm.checkpoint.shards import Stored, tensors_in
from narrowgemm.integrations.transformers.internals import tied_weights
from narrowgemm.nn.names import enclosing
from narrowgemm.nn.offloading import offloads

DISK = "disk"
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
DeviceMap = str | int | torch.device | Mapping[str, str | int | torch.device]


class OffloadFolder:
    """One model's own folder inside `offload_folder`, which goes when nothing refers to it.

    Files are named after tensors, so two models in one folder would run each other's weights.
    """

    def __init__(self, parent: Location | None) -> None:
        self._parent, self._path = parent, ""

    @property
    def path(self) -> str:
        if self._parent is None:
            raise self.absence()
        if not self._path:
            parent = Path(self._parent).expanduser().absolute()
            parent.mkdir(parents=True, exist_ok=True)
            self._path = tempfile.mkdtemp(prefix="narrowgemm-", dir=parent)
            weakref.finalize(self, _remove, self._path, os.getpid())
        return self._path

    @staticmethod
    def absence() -> ValueError:
        return ValueError(
            "the device_map puts layers on disk, and offload_folder is None; expected a folder "
            "for them, or more room in max_memory"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked process, such as a DataLoader's worker
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class Devices:
    """Where a caller wants a model: on one `device`, or else as `device_map` says."""

    device: torch.device | None
    device_map: DeviceMap | None = None
    max_memory: dict[int | str, int | str] | None = None
    offload_folder: Location | None = None

    @classmethod
    def of(
        cls,
        device: torch.device | str | int | None,
        device_map: DeviceMap | None,
        max_memory: dict[int | str, int | str] | None,
        offload_folder: Location | None,
    ) -> Self:
        if device_map is None:
            if max_memory is not None:
                raise ValueError("max_memory needs a device_map, such as 'auto', and none is given")
            return cls(torch.device("cpu" if device is None else device))
        if device is not None:
            raise ValueError("device and device_map each say where the model goes; give one")
        # accelerate edits both in place.
        device_map = dict(device_map) if isinstance(device_map, Mapping) else device_map
        return cls(None, device_map, max_memory and dict(max_memory), offload_folder)


class _OnDisk(Mapping[str, Tensor]):
    """Writes tensors to a file, and reads one whenever it is asked for."""

    def __init__(self, tensors: dict[str, Tensor], folder: OffloadFolder) -> None:
        file = Path(folder.path, f"{uuid.uuid4().hex}.safetensors")
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
        self._folder = folder
        self._stored: dict[str, Stored] = tensors_in(file)
        # glibc would keep about half of the memory that earlier layers have freed, in pieces that
        # it cannot use again, and the process would outgrow `max_memory`.
        if _HAS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)

    def __getitem__(self, name: str) -> Tensor:
        return self._stored[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class Destination:
    """Where one layer runs, and where its tensors stay between calls.

    From construction until `resume`, nothing in the module is offloaded, so its bias is at hand, as
    is a norm inside it. After that the module's own hook serves all that is inside.
    """

    def __init__(
        self,
        module: Module,
        device: torch.device,
        hooks: Mapping[Module, Any],
        disk: OffloadFolder | None,
    ) -> None:
        """`hooks` has the modules that are offloaded, to `disk` or else to the CPU's memory."""
        self.device, self._module, self._hook, self._disk = device, module, hooks.get(module), disk
        self._kept: ChainMap[str, Tensor] = ChainMap()
        for each in filter(hooks.__contains__, module.modules()):
            hooks[each].offload = False
            for name, tensor in each.named_parameters(recurse=False):
                value = hooks[each].weights_map[name].to(device, tensor.dtype)
                each._parameters[name] = Parameter(value, tensor.requires_grad)
            for name, buffer in each.named_buffers(recurse=False):
                if buffer.is_meta:  # under `offload_buffers`
                    each._buffers[name] = hooks[each].weights_map[name].to(device)

    def receive(self, packed: Module) -> None:
        """`packed` will replace the float module. If it is offloaded, it is left without values."""
        packed.to(self.device)
        if self._hook is not None:
            self._offload(packed)

    def resume(self) -> None:
        """Follows the replacement of the module."""
        if (hook := self._hook) is None:
            return
        self._offload(self._module)  # whatever of its own the module has kept
        hook.weights_map, hook.offload, hook.place_submodules = self._kept, True, True
        hook.init_hook(self._module)
        # Removing the hook restores tensors to these devices, except those that are on disk.
        home = torch.device("meta" if self._disk else "cpu")
        hook.original_devices = dict.fromkeys(dict(self._module.named_parameters()), home)

    def _offload(self, module: Module) -> None:
        """Buffers, which are a few scalars, stay where the layer runs."""
        self._kept.update((name, each.detach().cpu()) for name, each in module.named_buffers())
        held = {name: each for name, each in module.named_parameters() if not each.is_meta}
        values = {name: each.detach().cpu() for name, each in held.items()}
        kept: Any = _OnDisk(values, self._disk) if self._disk and values else values
        self._kept.maps.append(kept)
        for name, tensor in held.items():
            owner, _, last = name.rpartition(".")
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            module.get_submodule(owner)._parameters[last] = Parameter(empty, tensor.requires_grad)


def destinations(
    model: PreTrainedModel, loaded_on: Mapping[str, torch.device], folder: OffloadFolder | None
) -> dict[str, Destination]:
    """For the named modules of a model that transformers has just loaded.

    Args:
        loaded_on: the device to which transformers would have loaded each module's weight.
        folder: by default, one inside the `offload_folder` that transformers was given.
    """
    hooks = {module: offload.hook for module, offload in offloads(model).items()}
    if hooks:
        # Each hook has a view of one mapping, which accelerate made for the whole model.
        store = next(iter(hooks.values())).weights_map.dataset
        folder = folder or OffloadFolder(store.save_folder)
        _complete_store(model, store, hooks)
        vars(store)["narrowgemm_folder"] = folder  # float tensors may be in it too
    by_module: dict[Module, Destination] = {}
    for name, device in loaded_on.items():
        if (module := model.get_submodule(name)) not in by_module:
            hook = hooks.get(module)
            runs_on = device if hook is None else torch.device(hook.execution_device)
            is_on_disk = hook is not None and enclosing(name, vars(model)["hf_device_map"]) == DISK
            by_module[module] = Destination(module, runs_on, hooks, folder if is_on_disk else None)
    return {name: by_module[model.get_submodule(name)] for name in loaded_on}


def _complete_store(model: PreTrainedModel, store: Any, offloaded: Container[Module]) -> None:
    """Adds tied weights. transformers stores only what it read, and a call would fail on them."""
    ties, state = tied_weights(model), model.state_dict()
    partners: dict[str, list[str]] = {}
    for follower, leader in ties.items():
        partners.setdefault(leader, [leader]).append(follower)
    for name, _ in model.named_parameters(remove_duplicate=False):
        is_offloaded = model.get_submodule(name.rpartition(".")[0]) in offloaded
        if not is_offloaded or name in store.state_dict or name in store.index:
            continue
        group = partners.get(ties.get(name, name), [])
        held = {each: state[each] for each in group if not state[each].is_meta} | store.state_dict
        if found := next((each for each in group if each in held), None):
            store.state_dict[name] = held[found]
        elif found := next((each for each in group if each in store.index), None):
            store.index[name] = store.index[found]
        else:
            raise ValueError(
                f"the device_map puts {name} on disk, and it is new, so it could not be trained "
                "there. Give its module a device, or leave more room in max_memory"
            )
