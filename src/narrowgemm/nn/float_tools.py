"""Clear errors for tools that look for a float Parameter where a packed module has none.

PEFT skips a name in `target_parameters` that matches no Parameter, and so would serve half of an
adapter. torch's pruning and weight norms would fail on their own internals. None of them offers a
hook, and they ask a module the same questions as callers that must get a true answer, such as
accelerate. So they are recognised by the frame that asks.
"""

import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

_PEFT_SEARCH = ("peft.tuners.tuners_utils", "_inject_parameters")
_PEFT_READ = ("peft.tuners.lora.layer", "get_param")
_TRANSFORMERS_LOAD = ("transformers.integrations.peft", "load_adapter")
_REPARAMETRISERS = (
    "torch.nn.utils.parametrizations",
    "torch.nn.utils.prune",
    "torch.nn.utils.weight_norm",
)


def with_float_names(named: Iterator[tuple[str, Any]], names: Sequence[str]) -> Iterator[Any]:
    """For `named_parameters`. PEFT's search also gets `names`, and reads any that it matches."""
    if torch.compiler.is_compiling() or _place(asker := sys._getframe(2)) != _PEFT_SEARCH:
        return named
    if "down_proj" in names and _asks_for_every_linear(asker):
        warnings.warn("all-linear leaves packed experts without an adapter", stacklevel=1)
        return named
    return iter([*named, *((name, None) for name in names)])


def refuse_float_tools(name: str, holder: str) -> None:
    """For the getter of attribute `name`. `holder` says what the module is, for the message."""
    if torch.compiler.is_compiling():
        return
    module, function = _place(sys._getframe(2))
    if (module, function) == _PEFT_READ:
        raise RuntimeError(adapter_refusal(f"the adapter targets the parameter {name}", holder))
    if module in _REPARAMETRISERS:
        raise RuntimeError(
            f"{module} needs a float Parameter, and the {name} of {holder} is read-only. "
            "Apply it to the float model, make the result permanent, and quantise that"
        )


def adapter_refusal(fact: str, holder: str) -> str:
    return (
        f"{fact} of {holder}, and there is no float Parameter to adapt. Leave that module "
        'unpacked, as quantize_model(model, skip="experts") does for experts; or name only Linear '
        "layers, in target_modules; or merge the adapter into the float model and quantise that"
    )


def _asks_for_every_linear(search: FrameType) -> bool:
    """PEFT spells "all-linear" out as a mixture's router and both its matrices, with these names.

    Packed experts are no Linear, so such an adapter may go without them. If it was trained with
    them, `Experts` refuses its weights as they load. transformers loads weights behind a module's
    back, so there it cannot be let through.
    """
    targets = set(search.f_locals["peft_config"].target_parameters)
    callers = {_place(frame) for frame, _ in traceback.walk_stack(search)}
    return targets == {"gate.weight", "gate_up_proj", "down_proj"} and (
        _TRANSFORMERS_LOAD not in callers
    )


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
