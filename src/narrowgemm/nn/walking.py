"""Finds the layers of a model that we can take over, and accounts for every other matrix."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, Parameter

from narrowgemm.conventions import OUTPUT_HEADS, PLAIN_LINEARS
from narrowgemm.errors import wrong_type
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.nn.fused import (
    FusedExperts,
    Matrix,
    UnknownExperts,
    describe_experts,
    holds_experts,
)
from narrowgemm.nn.names import as_patterns, gathered, matches, require_match
from narrowgemm.nn.offloading import follow_class, runs_its_own_forward
from narrowgemm.nn.originals import is_conv1d, remember
from narrowgemm.nn.peft_support import follow_conversions
from narrowgemm.nn.recipes import RecipeProduct
from narrowgemm.nn.weighted import Weighted

ADAPTERS = {"lora_[AB]": "it is a LoRA adapter"}
_ALWAYS_LEFT = {OUTPUT_HEADS[0]: "it is the output head"} | ADAPTERS
# A subclass of `torch.nn.Linear` may define these, and still compute the same.
_HARMLESS_METHODS = ("__init__", "__repr__", "extra_repr", "reset_parameters")
_CONTENTS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


@dataclass(frozen=True, repr=False)
class Report:
    """What became of each module that holds a matrix, by name. The root's name is empty.

    Attributes:
        converted: what each now is.
        left: why each is unchanged.
        kl: after calibration, what each layer's rounding is estimated to add to the KL divergence
            from the float model, the most first.
        uncalibrated: after calibration, why each layer or expert that was rounded to nearest was.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(8, 32), torch.nn.Linear(32, 32))
        >>> ng.quantize_model(model).left
        {'0': 'it is an embedding'}
    """

    converted: dict[str, str]
    left: dict[str, str]
    kl: dict[str, float] | None = None
    uncalibrated: dict[str, str] | None = None

    def __repr__(self) -> str:
        lines = []
        sections = [("converted", self.converted), ("left", self.left)]
        if self.uncalibrated:
            sections.append(("uncalibrated", self.uncalibrated))
        for title, entries in sections:
            lines.append(f"{title} {len(entries)}")
            for label, text, _ in gathered(entries):
                lines.append(f"  {label or '(the model itself)'}: {text}")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Layer:
    """A Linear, GPT-2's Conv1D, an Embedding or fused experts. If used twice, it has two names."""

    names: tuple[str, ...]
    module: Module
    matrices: tuple[Matrix, ...]
    experts: FusedExperts | None

    @property
    def is_dense(self) -> bool:
        return self.matrices[0].weight.ndim == 2

    @property
    def is_table(self) -> bool:
        return isinstance(self.module, torch.nn.Embedding)

    @property
    def in_features(self) -> int:
        return self.matrices[0].k_last()[0].shape[-1]


# The layer that a module under a recipe holds, given the module's names.
Trained = Callable[[tuple[str, ...], Module], Layer | str]


def find_layers(model: Module, skip: str | Iterable[str]) -> tuple[list[Layer], dict[str, str]]:
    """The layers to convert, and the reason for leaving each other module that holds a matrix.

    A name in `skip` is any run of the dotted parts of a module's name, with shell wildcards. It
    covers what is inside that module. One that matches nothing is an error.
    """
    patterns = as_patterns("skip", skip)
    check_skip("skip", patterns, modules_of(model))
    return walk(model, {each: f"skip names {each!r}" for each in patterns} | _ALWAYS_LEFT)


def modules_of(model: Module) -> dict[str, Module]:
    """By name. One that is used twice is there twice."""
    if not isinstance(model, Module):
        raise wrong_type("model", model, "a torch.nn.Module")
    return dict(model.named_modules(remove_duplicate=False))


def walk(
    model: Module, reasons: Mapping[str, str], trained: Trained | None = None
) -> tuple[list[Layer], dict[str, str]]:
    """As `find_layers`. `reasons` has the patterns of the modules to leave, each with its reason.

    `trained` is given for packing. Without it, embeddings and modules under a recipe are left.
    """
    modules = modules_of(model)
    names_of = defaultdict(list)
    for name, module in modules.items():
        names_of[id(module)].append(name)
    layers: list[Layer] = []
    left: dict[str, str] = {}
    for names in names_of.values():
        module = modules[names[0]]
        if not _holds_matrix(module):
            continue
        parents = [modules[name.rpartition(".")[0]] for name in names if name]
        named = [why for pattern, why in reasons.items() if matches(pattern, names)]
        found = named[0] if named else _examine(tuple(names), module, parents, trained)
        if isinstance(found, Layer):
            layers.append(found)
        else:
            left |= dict.fromkeys(names, found)
    return layers, left


def require_layers(layers: Sequence[Layer], left: Mapping[str, str], verb: str) -> None:
    """Returning as if all were well would leave the caller with an unconverted model."""
    if not layers:
        reasons = [f"\n{label or 'the model'}: {reason}" for label, reason, _ in gathered(left)]
        raise ValueError(f"the model has no layer to {verb}{''.join(reasons)}")


def replace(model: Module, replacements: Sequence[tuple[Module, Module]]) -> None:
    """For each pair, turns the module into its replacement, in place. It cannot fail halfway.

    The module stays the same object. So it keeps its hooks, and every reference to it stays valid,
    even if it is the root.
    """
    own_state = vars(Module()).keys() - _CONTENTS
    for module, _ in replacements:
        remember(module)
    for module, replacement in replacements:
        replacement.train(module.training)
        if isinstance(module, torch.nn.Embedding):  # whose own forward may call its children
            replacement._modules = module._modules
        module.__class__ = type(replacement)
        vars(module).update({k: v for k, v in vars(replacement).items() if k not in own_state})
        follow_class(module)
    follow_conversions(model)
    replaced = {id(module) for module, _ in replacements}
    # In inference, torch's encoders take a fused path that reads weights and calls no Linear.
    kinds = (torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
    for encoder in model.modules():
        if isinstance(encoder, kinds) and not replaced.isdisjoint(map(id, encoder.modules())):
            if isinstance(encoder, torch.nn.TransformerEncoderLayer):
                encoder.activation_relu_or_gelu = 0
            else:
                encoder.use_nested_tensor = False


def check_skip(argument: str, patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if pattern not in _ALWAYS_LEFT:
            require_match(argument, pattern, names, "the name of a module of the model")


def _holds_matrix(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or any(
        torch.nn.parameter.is_lazy(weight) or weight.ndim > 1
        for weight in module.parameters(recurse=False)
    )


def _examine(
    names: tuple[str, ...], module: Module, parents: list[Module], trained: Trained | None
) -> Layer | str:
    """The module as a `Layer`, or the reason that we cannot take it over."""
    kind = type(module)
    if isinstance(module, Weighted) and module.format is not None:
        return f"it is already packed, in {module.format}"
    has_recipe = any(isinstance(child, RecipeProduct) for child in module.children())
    if has_recipe and trained is None:
        return "it already trains under a recipe"
    transposed = is_conv1d(module)
    is_table = isinstance(module, torch.nn.Embedding) and trained is not None
    is_linear = isinstance(module, torch.nn.Linear) or has_recipe or transposed
    if not (is_linear or is_table or holds_experts(module)):
        return f"{kind.__name__} is neither a Linear nor fused experts"
    if not runs_its_own_forward(module):
        return "its forward has been replaced"
    if any(isinstance(parent, torch.nn.MultiheadAttention) for parent in parents):
        return "MultiheadAttention reads its weight, and never calls it"
    for name, tensor in module.named_parameters(recurse=False):
        if type(tensor) is not Parameter:
            return f"its {name} is a {type(tensor).__name__}, not a plain Parameter"
        if tensor.dtype not in WIDE_DTYPES:
            return f"its {name} has dtype {tensor.dtype}"
    if has_recipe and trained is not None:
        if derived := [name for name in module._parameters if name.endswith(("_orig", "_g", "_v"))]:
            return f"its weight is computed from {', '.join(derived)}"
        return trained(names, module)
    if is_table:
        return _table(names, module)
    if holds_experts(module):
        try:
            experts = describe_experts(module)
        except UnknownExperts as error:
            return str(error)
        return Layer(names, module, (experts.gate_up, experts.down), experts)
    held = {name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())}
    if held - {"bias"} != {"weight"}:
        return f"it holds {', '.join(sorted(held))}, not just a weight and a bias"
    if not transposed and (methods := _own_methods(kind)):
        return f"{kind.__name__} has its own {', '.join(methods)}"
    matrix = Matrix("weight", module.weight, module.bias, transposed)  # type: ignore[arg-type]
    return Layer(names, module, (matrix,), None)


def _table(names: tuple[str, ...], module: Any) -> Layer | str:
    """A subclass may have any methods and tensors of its own, since it keeps them."""
    if module.max_norm is not None:
        return "its max_norm rewrites its rows"
    if module._parameters.get("weight") is None or hasattr(module, "bias"):
        return "its weight is computed, or it has a bias"
    return Layer(names, module, (Matrix("weight", module.weight, None, False),), None)


def _own_methods(kind: type) -> list[str]:
    return sorted(
        name
        for base in kind.__mro__
        if base not in torch.nn.Linear.__mro__ and base.__name__ not in PLAIN_LINEARS
        for name, value in vars(base).items()
        if (callable(value) or isinstance(value, property)) and name not in _HARMLESS_METHODS
    )
