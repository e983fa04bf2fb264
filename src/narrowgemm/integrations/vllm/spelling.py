"""Which layouts go through vLLM's loaders as they are stored, and what the others are turned into.

The usual layouts are those that vLLM's models know. Any other, including one that `checkpoint`
learns later, is read by `checkpoint` itself and passed on in ModelOpt's spelling.
"""

import math
from dataclasses import replace
from enum import StrEnum, auto

import torch
from torch import Tensor

from narrowgemm.checkpoint.packed import PackedWeight
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.formats.format import SCALE_DTYPES
from narrowgemm.operands.scaled_tensor import linear_scale_shape


class TensorRole(StrEnum):
    """What a tensor holds. The first four are fields of both `Scheme` and `PackedWeight`."""

    data = auto()
    scale = auto()
    global_scale = auto()
    input_scale = auto()
    bias = auto()


_USUAL_SUFFIXES = {
    TensorRole.data: (".weight", ".weight_packed"),
    TensorRole.scale: (".weight_scale", ".weight_scale_inv"),
    TensorRole.global_scale: (".weight_scale_2", ".weight_global_scale", None),
    TensorRole.input_scale: (".input_scale", ".input_global_scale", None),
}


def is_usual(weight: PackedWeight) -> bool:
    scheme, format = weight.scheme, weight.scheme.format
    if scheme.data_in_blocks:  # gpt-oss's stacks, which its model in vLLM renames and shards
        return True
    suffixes = {role.value: getattr(scheme, role) for role in _USUAL_SUFFIXES}
    simplest = Scheme(format, activations=scheme.activations, divides=scheme.divides, **suffixes)
    grid, scale = linear_scale_shape(format, weight.shape), weight.scale
    return (
        replace(scheme, pre_scale=None, unused=None) == simplest
        and all(getattr(scheme, role) in usual for role, usual in _USUAL_SUFFIXES.items())
        and len(weight.shape) == 2
        and weight.data.dtype != torch.int8
        and scale.dtype in SCALE_DTYPES[format.scale]
        and (math.prod(scale.shape) == math.prod(grid))
        and (scale.shape == grid or isinstance(format.block, str))
    )


def served_scheme(weight: PackedWeight, is_respelt: bool) -> Scheme:
    """How the parameters name the parts that the weight has, and what their scales mean."""
    scheme = weight.scheme
    if is_respelt or scheme.data_in_blocks:
        first = {role.value: usual[0] for role, usual in _USUAL_SUFFIXES.items()}
        scheme = replace(Scheme(scheme.format, activations=scheme.activations), **first)  # type: ignore[arg-type]
    return replace(
        scheme,
        global_scale=scheme.global_scale if weight.global_scale else None,
        input_scale=scheme.input_scale if weight.input_scale else None,
    )


def suffixes_of(scheme: Scheme) -> dict[TensorRole, str]:
    return {role: suffix for role in _USUAL_SUFFIXES if (suffix := getattr(scheme, role))}


def respelt(weight: PackedWeight) -> dict[TensorRole, Tensor]:
    """Reads the parts of one matrix. Codes are moved at most, and nothing is rounded."""
    matrix = weight.read()
    parts = {
        TensorRole.data: matrix.data,
        TensorRole.scale: matrix.scale,
        TensorRole.global_scale: matrix.global_scale,
        TensorRole.input_scale: weight.read_input_scale(),
    }
    return {role: part for role, part in parts.items() if part is not None}
