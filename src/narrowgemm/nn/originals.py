"""What a converted module used to be, which adapters and `dequantize_model` need to know."""

from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from narrowgemm.conventions import DOWN, FIRST_STACKS, UP
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.fused import describe_experts, holds_experts
from narrowgemm.nn.own_steps import HOOK_ATTRIBUTES, is_gated
from narrowgemm.nn.weighted import Weighted

# A plain attribute is outside `state_dict` and untouched by `.to()`, and is copied and pickled.
ORIGINAL = "narrowgemm_original"


@dataclass(frozen=True)
class Original:
    """A float module without its tensors. Pickled models hold this class.

    Attributes:
        parameters: their names, in the module's order, which PEFT's keys depend on.
        transposed: whether its weights have N last.
    """

    kind: type[Module]
    parameters: tuple[str, ...]
    transposed: bool
    children: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, module: Module) -> "Original":
        transposed = is_conv1d(module)
        if holds_experts(module):
            transposed = describe_experts(module).down.transposed
        ignored = {*vars(Module()), *HOOK_ATTRIBUTES}
        attributes = {name: each for name, each in vars(module).items() if name not in ignored}
        names, children = tuple(module._parameters), dict(module._modules)
        return cls(type(module), names, transposed, children, attributes)


def remember(module: Module) -> None:
    """Call it before the module changes its class. One of our own already knows, if it ever can."""
    if not type(module).__module__.startswith("narrowgemm."):
        vars(module)[ORIGINAL] = Original.of(module)


def original_of(module: Module) -> Original | None:
    """None for a module that was built packed, or that an earlier release pickled."""
    return vars(module).get(ORIGINAL)


def is_conv1d(module: Module) -> bool:
    """GPT-2's Linear, whose weight is [K, N]."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_transposed(module: Module) -> bool:
    """Whether a packed module's weights had N last. It keeps the float module's attributes."""
    if (original := original_of(module)) is not None:
        return original.transposed
    return bool(vars(module).get("is_transposed")) or "nf" in vars(module)


def packed_matrices(module: Module) -> dict[str, Weighted]:
    """The layer that holds each packed weight, under the float module's name for that weight."""
    if isinstance(module, Weighted):
        return {} if module.format is None else {"weight": module}
    if not isinstance(module, Experts):
        return {}
    first = FIRST_STACKS[0] if is_gated(module.activation) else UP
    if (original := original_of(module)) is None:
        return {first: module.gate_up, DOWN: module.down}
    stacks = [name for name in original.parameters if name in (*FIRST_STACKS, DOWN)]
    return {name: module.down if name == DOWN else module.gate_up for name in stacks}


def biases_of(module: Module) -> dict[str, Any]:
    """Those of a packed module, under the float module's names."""
    return {
        "bias" if name == "weight" else f"{name}_bias": layer.bias
        for name, layer in packed_matrices(module).items()
        if layer.bias is not None
    }


def packed_modules(model: Module) -> dict[str, Module]:
    """Each that stands for one float module, by name. So the layers inside experts are left out."""
    modules = dict(model.named_modules())
    inside = {
        layer for each in modules.values() if isinstance(each, Experts) for layer in each._layers()
    }
    return {
        name: each for name, each in modules.items() if packed_matrices(each) and each not in inside
    }
