"""A clear error for torch's pruning and weight norms, which need a float Parameter.

On a packed module they would fail on their own internals. They offer no hook, and read the weight
as any other caller does, so they are recognised by the frame that asks.
"""

import sys

import torch

_REPARAMETRISERS = (
    "torch.nn.utils.parametrizations",
    "torch.nn.utils.prune",
    "torch.nn.utils.weight_norm",
)


def refuse_float_tools(name: str, holder: str) -> None:
    """For the getter of attribute `name`. `holder` says what the module is, for the message."""
    if torch.compiler.is_compiling():
        return
    if (module := sys._getframe(2).f_globals.get("__name__")) in _REPARAMETRISERS:
        raise RuntimeError(
            f"{module} needs a float Parameter, and the {name} of {holder} is read-only. "
            "Apply it to the float model, make the result permanent, and quantise that"
        )
