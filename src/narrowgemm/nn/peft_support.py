"""Tells the PEFT integration of packed layers, once PEFT is imported. This never imports it."""

import functools
import sys
from types import ModuleType

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook


@functools.cache
def support_peft() -> None:
    """Is called whenever a packed layer is made or unpickled."""
    if _integration() is None:
        # PEFT may be imported later. Its wrappers take the model as a submodule before they
        # adapt it, so this hook runs in time.
        register_module_module_registration_hook(_on_new_submodule)


def follow_conversions(model: Module) -> None:
    """Call it after layers have changed their class, since PEFT's wrappers may be around them."""
    if (integration := _integration()) is not None:
        integration.follow_conversions(model)


def _on_new_submodule(parent: Module, name: str, submodule: Module) -> None:
    if not torch.compiler.is_compiling():
        _integration()


def _integration() -> ModuleType | None:
    """None until PEFT has been imported to its end."""
    if not hasattr(sys.modules.get("peft"), "PeftModel"):
        return None
    from narrowgemm.integrations.peft import extensions

    extensions.extend_peft()
    return extensions
