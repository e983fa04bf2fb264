"""Finds each quantised weight among a checkpoint's tensors, and checks that its parts fit."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from narrowgemm.checkpoint.faults import UNKNOWN_LAYOUT, CheckpointError, brief
from narrowgemm.checkpoint.packed import PackedWeight, Prescaled
from narrowgemm.checkpoint.schemes import Method, Scheme
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.conventions import DOWN, EXPERTS, GATE_UP, STORED_STACKS
from narrowgemm.formats.elements import WIDE_DTYPES
from narrowgemm.formats.format import SCALE_DTYPES, block_sides, element_of
from narrowgemm.formats.layouts import padded_grid
from narrowgemm.operands.scaled_tensor import linear_scale_shape

_Shape = tuple[int, ...]
_PARTS = ("data", "scale", "global_scale", "input_scale", "pre_scale", "unused")
# llm-compressor can store a stack as if it were a module, whose weight it then is.
_STACK_MODULES = tuple(f".{EXPERTS}.{stack}" for stack in STORED_STACKS)
# Qwen stores a large table in shards of rows, which share the table's scales for a whole tensor.
_SHARD = re.compile(r"(.+)\.shard_\d+")
_SHARED_BY_SHARDS = (".weight_scale", ".weight_scale_2")


def gather_weights(method: Method, tensors: dict[str, Stored]) -> dict[str, PackedWeight]:
    """Takes every quantised weight's parts out of `tensors`, and puts back any `Prescaled`."""
    found = _find_codes(method, tensors)
    _lend_to_shards([layer for layer, _ in found], tensors)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    shapes |= {layer + own[0].weight: shapes[layer + own[0].data] for layer, own in found}
    packed: dict[str, PackedWeight] = {}
    for layer, schemes in found:
        name = layer + schemes[0].weight
        if not schemes[0].data_in_blocks and _has_n_last(name, shapes):
            schemes = [replace(each, transposed=True) for each in schemes]
        weight = _best_fit(layer, schemes, tensors)
        if len(weight.shape) == 3 and layer.endswith(_STACK_MODULES):
            name = layer
        taken = {part: tensors.pop(key) for part, key in _stored(layer, weight.scheme, tensors)}
        if factors := taken.get("pre_scale"):
            _check(factors, WIDE_DTYPES, [weight.shape[-1:]], weight.scheme, weight.shape)
            tensors[name] = Prescaled.of(weight, factors)
        elif name in packed:
            raise CheckpointError(f"{weight} and {packed[name]} are one weight")
        else:
            packed[name] = weight
    _check_k_last(packed)
    return packed


def _find_codes(method: Method, tensors: Mapping[str, Stored]) -> list[tuple[str, list[Scheme]]]:
    """For each tensor of codes: its layer, and those variants of its scheme that name it."""
    by_suffix: dict[str, dict[Scheme | None, list[Scheme]]] = {}
    for scheme in method.schemes:
        for variant in dict.fromkeys(method.variants_of(scheme)):
            by_suffix.setdefault(variant.data, {}).setdefault(scheme, []).append(variant)
    found = []
    # Codes take one byte. Wider weights are floats.
    for name in (name for name, tensor in tensors.items() if tensor.dtype.itemsize == 1):
        for suffix in filter(name.endswith, by_suffix):
            layer = name.removesuffix(suffix)
            if schemes := by_suffix[suffix].get(method.choose(layer)):
                found.append((layer, schemes))
                break
    return found


def _lend_to_shards(layers: Sequence[str], tensors: dict[str, Stored]) -> None:
    """Lists a table's scales under each of its shards instead."""
    lent = {
        shard[0] + suffix: shard[1] + suffix
        for shard in filter(None, map(_SHARD.fullmatch, layers))
        for suffix in _SHARED_BY_SHARDS
        if shard[0] + suffix not in tensors and shard[1] + suffix in tensors
    }
    shared = {name: tensors.pop(name) for name in set(lent.values())}
    tensors.update({own: shared[name] for own, name in lent.items()})


def _has_n_last(name: str, shapes: Mapping[str, _Shape]) -> bool:
    """Whether it is a stack of experts that is stored as [E, K, N], as in Llama 4 and gpt-oss.

    No config says so, and one model is published both ways. But the shapes of two gated stacks
    do: [E, 2I, H] and [E, H, I], or else [E, H, 2I] and [E, I, H]. Packing may make K shorter.
    """
    module, _, last = name.rpartition(".")
    first, down = (shapes.get(f"{module}.{each}", ()) for each in (GATE_UP, DOWN))
    if last not in (GATE_UP, DOWN) or (len(first), len(down)) != (3, 3):
        return False
    return first[1] <= down[2] and first[2] > down[1]


def _check_k_last(packed: Mapping[str, PackedWeight]) -> None:
    """Stacks with N last, whose codes are paired along N, seem to have K last until compared."""
    for name, first in packed.items():
        module, _, last = name.rpartition(".")
        down = packed.get(f"{module}.{DOWN}") if last == GATE_UP else None
        if down and first.shape[1:] == (down.shape[-1], 2 * down.shape[-2]):
            raise CheckpointError(
                f"{first} is quantised in blocks along N, and a product needs them along K. "
                f"{UNKNOWN_LAYOUT}"
            )


def _stored(layer: str, scheme: Scheme, tensors: Mapping[str, Stored]) -> list[tuple[str, str]]:
    """Each part of the scheme that the layer has, and that tensor's name."""
    names = ((part, layer + suffix) for part in _PARTS if (suffix := getattr(scheme, part)))
    return [(part, name) for part, name in names if name in tensors]


def _best_fit(layer: str, schemes: Sequence[Scheme], tensors: Mapping[str, Stored]) -> PackedWeight:
    """If no scheme fits, the error is that of the one which comes nearest."""

    def nearness(scheme: Scheme) -> tuple[bool, int]:
        has_dtype = tensors[layer + scheme.data].dtype in _code_dtypes(scheme)
        return has_dtype, len(_stored(layer, scheme, tensors))

    faults = []
    for scheme in sorted(schemes, key=nearness, reverse=True):
        try:
            return _fitted(layer, scheme, tensors)
        except CheckpointError as fault:
            faults.append(fault)
    raise CheckpointError(f"{faults[0]}. {UNKNOWN_LAYOUT}")


def _fitted(layer: str, scheme: Scheme, tensors: Mapping[str, Stored]) -> PackedWeight:
    data = tensors[layer + scheme.data]
    shape = _logical_shape(data, scheme)
    for part in filter(None, (scheme.scale, scheme.global_scale)):
        if layer + part not in tensors:
            raise CheckpointError(
                f"{data} holds {scheme.format} codes, whose {brief(layer + part)} is missing"
            )
    scale = tensors[layer + scheme.scale]
    _check(scale, _scale_dtypes(scheme), _scale_shapes(scheme, shape), scheme, shape)
    whole = [
        tensors.get(layer + part) if part else None
        for part in (scheme.global_scale, scheme.input_scale)
    ]
    stack = shape[:-2]
    shapes = [stack, (), (1,), (*stack, 1), (*stack, 1, 1)]
    if stack and layer.endswith(GATE_UP):  # llm-compressor keeps one for gate and one for up
        shapes.append((*stack, 2))
    for each in filter(None, whole):
        _check(each, WIDE_DTYPES, shapes, scheme, shape)
    return PackedWeight(scheme, shape, data, scale, *whole)


def _code_dtypes(scheme: Scheme) -> list[torch.dtype]:
    element = element_of(scheme.format)
    return [element.dtype] if element.dtype and element.bits == 8 else [torch.uint8, torch.int8]


def _logical_shape(data: Stored, scheme: Scheme) -> _Shape:
    element, shape, dtypes = element_of(scheme.format), data.shape, _code_dtypes(scheme)
    if data.dtype not in dtypes:
        raise CheckpointError(
            f"{data} has dtype {data.dtype}; expected {dtypes[0]}, "
            f"as the config says {scheme.format}"
        )
    if scheme.transposed:
        shape = _swapped(shape)
    if scheme.data_in_blocks:
        whole = len(shape) > 2 and shape[-1] == element.row_bytes(block_sides(scheme.format)[1])
        shape = (*shape[:-2], shape[-2] * shape[-1]) if whole else ()
    if len(shape) < 2 or not all(shape) or shape[-1] % element.pack_bytes:
        raise CheckpointError(f"{data} has shape {data.shape}, which no {scheme.format} weight has")
    return (*shape[:-1], shape[-1] * 8 // element.bits)


def _scale_dtypes(scheme: Scheme) -> tuple[torch.dtype, ...]:
    format = scheme.stored_format
    if format.scale == "fp32" and format.block != "tensor":
        is_in_blocks = not isinstance(format.block, str)
        # Powers of two, which DeepSeek calls "ue8m0".
        return (*SCALE_DTYPES["fp32"], torch.float8_e8m0fnu, *[torch.uint8] * is_in_blocks)
    return SCALE_DTYPES[format.scale]


def _scale_shapes(scheme: Scheme, shape: _Shape) -> list[_Shape]:
    format = scheme.stored_format
    *stack, rows, columns = grid = linear_scale_shape(format, shape)
    if scheme.swizzled:
        tall, wide = padded_grid(rows, columns)
        return [(*stack, tall // 4, wide * 4)]
    if format.block == "tensor":
        return [grid, grid[:-1], grid[:-2], (), (1,)]
    stored = _swapped(grid) if scheme.transposed and not scheme.row_scales_as_column else grid
    if format.block == "row":
        return [stored, grid[:-1]]
    # ModelOpt keeps an axis of one for each side of a tile.
    return [stored, *[(*stack, rows, 1, columns, 1)] * (not scheme.transposed)]


def _swapped(shape: _Shape) -> _Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _check(
    part: Stored,
    dtypes: Collection[torch.dtype],
    shapes: list[_Shape],
    scheme: Scheme,
    shape: _Shape,
) -> None:
    if part.shape in shapes and part.dtype in dtypes:
        return
    weight = f"for a weight of shape {shape} in {scheme.stored_format}"
    if part.shape not in shapes:
        raise CheckpointError(f"{part} has shape {part.shape}; expected {shapes[0]} {weight}")
    listed = " or ".join(map(str, dtypes))
    raise CheckpointError(f"{part} has dtype {part.dtype}; expected {listed} {weight}")
