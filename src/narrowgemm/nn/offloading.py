"""Modules under accelerate's hooks, which wrap `forward` and may keep the weights elsewhere.

An offloaded module holds meta tensors. Its hook, or that of a module around it, fetches the real
ones by name for each call.
"""

import contextlib
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module


def runs_its_own_forward(module: Module) -> bool:
    """False if the instance's `forward` was replaced by anything but accelerate's wrapper."""
    forward = module._old_forward if "_hf_hook" in vars(module) else module.forward
    return getattr(forward, "__func__", None) is type(module).forward


def follow_class(module: Module) -> None:
    """Makes a module whose class has changed run the new class's `forward`."""
    if "_hf_hook" not in vars(module):
        vars(module).pop("forward", None)  # removing a hook leaves the old one on the instance
        return
    vars(module)["_old_forward"] = MethodType(type(module).forward, module)


class Deferred(NamedTuple):
    """Stands in for a hook, on a module whose float weights are still in their checkpoint.

    Attributes:
        weights_map: reads a tensor, to the device on which the module runs.
        receive: takes the packed module as soon as it is built, and may move it to disk.
    """

    weights_map: Mapping[str, Tensor]
    receive: Callable[[Module], None]


_deferred: dict[Module, Deferred] = {}


@contextlib.contextmanager
def deferring(modules: Mapping[Module, Deferred]) -> Iterator[None]:
    """Within the block, `offloads` lists these modules. They cannot be called."""
    _deferred.update(modules)
    try:
        yield
    finally:
        for module in modules:
            del _deferred[module]


class Offload(NamedTuple):
    """The hook that keeps a module's tensors, under names that start with `prefix`."""

    hook: Any
    hooked: Module
    prefix: str

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self.hook.weights_map[self.prefix + name]
        return tensor

    def receive(self, packed: Module) -> None:
        """`packed` will replace the module. accelerate's hooks get it later, in `hand_over`."""
        if isinstance(self.hook, Deferred):
            self.hook.receive(packed)


def offloads(model: Module) -> dict[Module, Offload]:
    """For each module whose tensors a hook keeps."""
    found = {}
    for hooked in model.modules():
        if hooked in _deferred:
            found[hooked] = Offload(_deferred[hooked], hooked, "")
        outer = vars(hooked).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):  # a `SequentialHook` holds several
            if getattr(hook, "offload", False):
                inside = hooked.named_modules() if hook.place_submodules else [("", hooked)]
                for name, module in inside:
                    found[module] = Offload(hook, hooked, f"{name}." if name else "")
    return found


def hand_over(modules: Iterable[Module], offloads: Mapping[Module, Offload]) -> None:
    """Gives their hooks the tensors that these modules now hold, to keep in the CPU's memory."""
    held: dict[tuple[Any, Module], dict[str, Tensor]] = defaultdict(dict)
    for module in filter(offloads.__contains__, modules):
        hook, hooked, prefix = offloads[module]
        if isinstance(hook, Deferred):
            continue
        # What is still on the meta device, such as an embedding's own norm, the hook already has.
        fresh = {name: each for name, each in _tensors(module) if not each.is_meta}
        held[hook, hooked] |= {prefix + name: each.detach().cpu() for name, each in fresh.items()}
        hook.place_submodules |= any(True for _ in module.children())
    for (hook, hooked), tensors in held.items():
        hook.weights_map = ChainMap(tensors, hook.weights_map)
        # Removing a hook restores tensors to these devices. `init_hook` would now record "meta".
        devices = {
            name: each for name, each in hook.original_devices.items() if name not in tensors
        }
        hook.init_hook(hooked)
        hook.original_devices = {
            name: devices.get(name, device) for name, device in hook.original_devices.items()
        }


def _tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


@contextlib.contextmanager
def onloaded(offloads: Mapping[Module, Offload], floats_only: bool = False) -> Iterator[None]:
    """Within the block, these modules hold their values, on the CPU.

    `floats_only` leaves a packed layer's codes and block scales, which are most of its bytes.
    """
    restore = []
    try:
        for module, offload in offloads.items():
            for held in (module._parameters, module._buffers):
                for name, tensor in held.items():
                    if tensor is None or tensor.is_cpu:
                        continue
                    is_bulk = held is module._parameters and not tensor.is_floating_point()
                    if not (floats_only and is_bulk):
                        restore.append((held, name, tensor))
                        # A hook leaves buffers on the device where the module runs.
                        value = offload.read(name) if tensor.is_meta else tensor
                        held[name] = value.cpu()  # type: ignore[assignment]
        yield
    finally:
        for held, name, tensor in restore:
            held[name] = tensor  # type: ignore[assignment]
