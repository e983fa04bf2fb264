"""Which of a model's layers are packed. `quantize_model` and the command both ask here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.nn import Module

from narrowgemm import conventions
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.nn.fused import FusedExperts, Matrix
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.mixing import Candidate, covering_names, require_effect
from narrowgemm.nn.names import matches
from narrowgemm.nn.optional_parts import Part, is_pretrained, optional_parts, parts_around
from narrowgemm.nn.options import Options, Packing
from narrowgemm.nn.own_steps import is_gated
from narrowgemm.nn.training import TrainingConv1D, TrainingExperts
from narrowgemm.nn.walking import ADAPTERS, Layer, check_skip, modules_of, walk

# A layer, and the index of one of its matrices.
_Key = tuple[Layer, int]


class Selection(NamedTuple):
    packings: dict[Layer, tuple[Packing, ...]]  # the layers to pack, with one for each matrix
    left: dict[str, str]  # why each other module that holds a matrix is not packed
    optional: list[Layer]  # those of `left` that would run packed, such as heads and routers

    @property
    def layers(self) -> list[Layer]:
        return list(self.packings)


def select_layers(
    model: Module, options: Options | None = None, stored_names: Mapping[str, str] | None = None
) -> Selection:
    """Divides a model's layers into those to pack and those to leave. It reads no weight.

    Given `options`, it also leaves a transformers model's layers that could not be saved.

    Args:
        stored_names: what a checkpoint calls the model's tensors. The options may use either name.
    """
    is_for_saving, options, stored = options is not None, options or Options(), stored_names or {}
    skipped = {each: f"{options.arguments.skip} names {each!r}" for each in options.skip}
    found, left = walk(model, skipped | ADAPTERS, _trained_layer)
    all_parts = optional_parts(model)
    parts = {layer: parts_around(layer.names, all_parts) for layer in found}
    candidates = _candidates(parts, options, stored)
    known = [*modules_of(model), *stored.values(), *_names(candidates.values())]
    check_skip(options.arguments.skip, options.skip, known)
    _leave(left, _excluded(model, candidates, skipped))
    candidates = {key: each for key, each in candidates.items() if key[0].names[0] not in left}
    named = covering_names(candidates, options)
    packings, optional = _choose(candidates, named, parts, options)
    if is_for_saving and any(map(_is_of_transformers, model.modules())):
        optional |= _unsaveable(packings)
    _leave(left, optional)
    _leave(left, _tied_to_others(model, [layer for layer in packings if layer not in optional]))
    packings = {layer: each for layer, each in packings.items() if layer.names[0] not in left}
    if options.named:
        packed = {key: each for key, each in candidates.items() if key[0] in packings}
        winners = {name: named.get(key) for key in packed for name in _names([packed[key]])}
        require_effect(options, winners, left)
    return Selection(packings, left, list(optional))


def _leave(left: dict[str, str], reasons: Mapping[Layer, str]) -> None:
    left |= {name: reason for layer, reason in reasons.items() for name in layer.names}


def _excluded(
    model: Module, candidates: Mapping[_Key, Candidate], skipped: Mapping[str, str]
) -> dict[Layer, str]:
    """Skipping any part of a block's experts leaves them all, since they run together."""
    reasons = {}
    for (layer, _), candidate in candidates.items():
        if is_rewritten(model, layer.names[0]):
            reasons[layer] = "the model rewrites its weight in place"
        for pattern, reason in skipped.items():
            # A bare number means a module, as in a `Sequential`, and not one expert of each block.
            if matches(pattern, layer.names if pattern.isdigit() else _names([candidate])):
                reasons[layer] = reason
    return reasons


def _choose(
    candidates: Mapping[_Key, Candidate],
    named: Mapping[_Key, str],
    parts: Mapping[Layer, list[Part]],
    options: Options,
) -> tuple[dict[Layer, tuple[Packing, ...]], dict[Layer, str]]:
    """The layers to pack, and the reasons for those that nothing asks for.

    Tied layers stay tied: asking for one asks for all, in its format, unless they have their own.
    """
    formats, tied = dict(options.named), defaultdict(list)
    for layer, index in candidates:
        tied[id(layer.matrices[index].weight)].append((layer, index))
    packings: dict[Layer, tuple[Packing, ...]] = {}
    optional = {}
    for (layer, index), candidate in candidates.items():
        group = tied[id(layer.matrices[index].weight)]
        names = [named[key] for key in [(layer, index), *group] if key in named]
        is_included = any(parts[key[0]] and not candidates[key].reasons for key in group)
        if candidate.reasons and not (names or is_included or _has_name(layer, named)):
            optional[layer] = candidate.reasons[0]
            continue
        around = [part for other, _ in group for part in parts[other]]
        packing = options.packing(formats[names[0]] if names else options.format, around)
        packings[layer] = (*packings.get(layer, ()), packing._replace(is_named=bool(names)))
    return packings, optional


def _has_name(layer: Layer, named: Mapping[_Key, str]) -> bool:
    return any((layer, index) in named for index in range(len(layer.matrices)))


def _candidates(
    parts: Mapping[Layer, list[Part]], options: Options, stored: Mapping[str, str]
) -> dict[_Key, Candidate]:
    return {
        (layer, index): Candidate(
            [
                [*names, *(stored[name] for name in names if name in stored)]
                for names in _part_names(layer, index)
            ],
            options.reasons_to_leave(parts[layer]),
        )
        for layer in parts
        for index in range(len(layer.matrices))
    }


def _part_names(layer: Layer, index: int) -> Iterator[list[str]]:
    """A stack's parts are named as checkpoints name them, and as the stack is."""
    matrix = layer.matrices[index]
    whole = [f"{name}.{matrix.name}".lstrip(".") for name in layer.names]
    if layer.experts is None:
        yield whole
        return
    firsts = (
        [conventions.GATE, conventions.UP]
        if is_gated(layer.experts.activation)
        else [conventions.UP]
    )
    for expert in range(len(matrix.weight)):
        for projection in [conventions.DOWN] if index else firsts:
            own = [f"{name}.{expert}.{projection}.weight".lstrip(".") for name in layer.names]
            yield own + whole


def _names(candidates: Iterable[Candidate]) -> Iterator[str]:
    return (name for each in candidates for part in each.parts for name in part)


def _is_of_transformers(module: Module) -> bool:
    """Also true of one block of a model, which may be packed by itself and saved with the rest."""
    packages = ("transformers.models.", "transformers_modules.")
    return is_pretrained(module) or type(module).__module__.startswith(packages)


def _unsaveable(packings: Mapping[Layer, tuple[Packing, ...]]) -> dict[Layer, str]:
    """Empty if that is true of every layer, since such a model can still run packed."""
    refused = {
        layer: refusal
        for layer, chosen in packings.items()
        for matrix, packing in zip(layer.matrices, chosen, strict=True)
        if (refusal := shape_refusal(packing.format, matrix.k_last()[0].shape[-2:]))
    }
    return refused if len(refused) < len(packings) else {}


def is_rewritten(model: Module, name: str) -> bool:
    parent, _, leaf = name.rpartition(".")
    return conventions.REWRITTEN_CHILDREN.get(type(model.get_submodule(parent)).__name__) == leaf


def shape_refusal(format: Format, shape: Sequence[int]) -> str | None:
    """Why a checkpoint cannot hold a weight of this shape, with K last, if it cannot."""
    if len(shape) != 2 or not all(shape):
        return (
            f"its shape is {tuple(shape)}, and compressed-tensors packs only matrices with values"
        )
    block, in_features = block_sides(format)[1], shape[1]
    if format.scale == "fp32" or not block or in_features % block == 0:
        return None
    return f"K is {in_features}, and compressed-tensors needs a multiple of {block} for {format}"


def _trained_layer(names: tuple[str, ...], module: Any) -> Layer | str:
    """The master weights of a module that trains under a recipe."""
    kind = type(module)
    if kind is TrainingExperts:
        gate_up, down = [
            Matrix(name, getattr(module, name), getattr(module, f"{name}_bias"), module._transposed)
            for name in (module._first_name, conventions.DOWN)
        ]
        return Layer(names, module, (gate_up, down), FusedExperts(gate_up, down, module.activation))
    if kind not in (Linear, GroupedLinear, TrainingConv1D):
        return f"{kind.__name__} may compute more than its recipe's product"
    matrix = Matrix("weight", module.weight, module.bias, kind is TrainingConv1D)
    return Layer(names, module, (matrix,), None)


def _tied_to_others(model: Module, layers: list[Layer]) -> dict[Layer, str]:
    """Packing one side of a tie would untie it, and take more memory."""
    holders = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders[id(parameter)].append(name)
    packed = {name for layer in layers for name in layer.names}
    tied = {}
    for layer in layers:
        names = [name for matrix in layer.matrices for name in holders[id(matrix.weight)]]
        if outside := [name for name in names if name.rpartition(".")[0] not in packed]:
            tied[layer] = f"its weight is tied to {outside[0]}"
    return tied
