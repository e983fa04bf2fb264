"""`cat` and `stack`: joining operands without requantising them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm.enums import ScaleLayout
from narrowgemm.errors import wrong_type
from narrowgemm.formats.codec import scale_values, unit_scale
from narrowgemm.formats.format import block_sides, element_of
from narrowgemm.operands.scaled_tensor import (
    ScaledTensor,
    assemble,
    broadcastable,
    linear_scale,
    mark_rows_decided_scale,
    require_parts,
    with_readable_parts,
)


def cat(operands: Sequence[ScaledTensor], dim: int = 0) -> ScaledTensor:
    """Joins operands of one format along an axis, at whole blocks.

    No value changes. Operands joined along their rows keep their own global scales, so the result
    has one per row; a scale for the whole tensor is folded into that. Along K, the operands must
    agree on every scale that spans a row.

    Example:
        >>> gate, up = (ng.quantize(torch.randn(8, 64), "nvfp4") for _ in range(2))
        >>> both = ng.cat([gate, up])
        >>> both.shape, torch.equal(both[8:].dequantize(), up.dequantize())
        (torch.Size([16, 64]), True)
    """
    first = _check_alike(operands)
    if not -first.ndim <= dim < first.ndim:
        raise ValueError(f"dim is {dim}; expected one from {-first.ndim} to {first.ndim - 1}")
    axis = dim % first.ndim - first.ndim  # from the end, where data and scales line up
    _check_shapes(operands, except_axis=axis)
    if len(operands) == 1:
        return first
    are_marked = any(operand._rows_decided_scale for operand in operands)
    operands = _readable(operands)
    block = 1 if axis < -2 else block_sides(first.format)[axis]
    _check_seams(
        operands, axis, block or (element_of(first.format).pack_codes if axis == -1 else 1)
    )
    if axis == -2 and not block:
        operands = [_scale_moved_to_global(operand) for operand in operands]
    data = torch.cat([operand.data.view(torch.uint8) for operand in operands], axis)
    scales = [_scale_bits(operand) for operand in operands]
    scale = torch.cat(scales, axis) if block else _shared("scale", scales, axis)
    global_scale = _joined_global_scale(operands, axis)
    padding = -sum(operand.shape[-1] for operand in operands) if axis == -1 else -first.shape[-1]
    padding %= element_of(first.format).pack_codes
    joined = assemble(data, scale, first.format, global_scale, ScaleLayout.linear.value, padding)
    if are_marked:
        mark_rows_decided_scale(joined)
    return joined.with_scale_layout(first.scale_layout)


def stack(operands: Sequence[ScaledTensor], dim: int = 0) -> ScaledTensor:
    """Stacks operands of one format and shape on a new leading axis, global scales and all.

    Example:
        >>> experts = [ng.quantize(torch.randn(8, 64), "nvfp4") for _ in range(3)]
        >>> ng.stack(experts).shape
        torch.Size([3, 8, 64])
    """
    first = _check_alike(operands)
    _check_shapes(operands, except_axis=None)
    axis = dim + first.ndim + 1 if dim < 0 else dim
    if not 0 <= axis <= max(first.ndim - 2, 0):
        raise ValueError(
            f"dim is {dim}; expected a leading axis, from 0 to {max(first.ndim - 2, 0)}"
        )
    return cat([_with_unit_axis(operand, axis) for operand in _readable(operands)], axis)


def _readable(operands: Sequence[ScaledTensor]) -> list[ScaledTensor]:
    return [with_readable_parts(f"operands[{i}]", each) for i, each in enumerate(operands)]


def _check_alike(operands: Sequence[ScaledTensor]) -> ScaledTensor:
    if not isinstance(operands, list | tuple):
        raise wrong_type("operands", operands, "a list of ScaledTensors")
    if not operands:
        raise ValueError("operands is empty; expected at least one ScaledTensor")
    first = operands[0]
    for i, operand in enumerate(operands):
        if not isinstance(operand, ScaledTensor):
            raise wrong_type(f"operands[{i}]", operand, "a ScaledTensor")
        require_parts(f"operands[{i}]", operand)
        if (operand.format, operand.device) != (first.format, first.device):
            raise ValueError(
                f"operands[{i}] is {operand.format} on {operand.device}; "
                f"expected {first.format} on {first.device}, like operands[0]"
            )
    return first


def _check_shapes(operands: Sequence[ScaledTensor], except_axis: int | None) -> None:
    expected = operands[0].shape
    kept = [axis for axis in range(-len(expected), 0) if axis != except_axis]
    for i, operand in enumerate(operands):
        shape = operand.shape
        if len(shape) != len(expected) or any(shape[axis] != expected[axis] for axis in kept):
            raise ValueError(
                f"operands[{i}] has shape {tuple(shape)}; "
                f"expected one that fits operands[0], of shape {tuple(expected)}"
            )


def _check_seams(operands: Sequence[ScaledTensor], axis: int, block: int) -> None:
    for i, operand in enumerate(operands[:-1]):
        if operand.shape[axis] % block:
            raise ValueError(
                f"operands[{i}] has {operand.shape[axis]} along the joined axis, which ends inside "
                f"a block of {operand.format}; expected a multiple of {block}"
            )


def _scale_bits(operand: ScaledTensor) -> Tensor:
    scale = linear_scale(operand)
    return scale.float() if operand.format.scale == "fp32" else scale.view(torch.uint8)


def _same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _shared(name: str, tensors: Sequence[Tensor], axis: int) -> Tensor:
    if axis == -1 and not all(_same(tensors[0], other) for other in tensors[1:]):
        raise ValueError(
            f"operands differ in {name}; joining along K needs one {name} for each row"
        )
    return tensors[0]


def _global_scale(operand: ScaledTensor, ndim: int) -> Tensor:
    """The global scale, expanded over the first `ndim` axes."""
    given = operand.global_scale
    if given is None:
        given = torch.ones((), dtype=torch.float32, device=operand.device)
    return broadcastable(given, ndim).expand(operand.shape[:ndim])


def _joined_global_scale(operands: Sequence[ScaledTensor], axis: int) -> Tensor | None:
    given = [operand.global_scale for operand in operands if operand.global_scale is not None]
    if not given:
        return None
    ndim = operands[0].ndim
    if axis == -1:
        axes = max(scale.ndim for scale in given)
        return _shared("global_scale", [_global_scale(operand, axes) for operand in operands], axis)
    by_row = axis == -2 or any(scale.ndim == ndim - 1 for scale in given)
    axes = ndim - 1 if by_row else ndim - 2
    return torch.cat([_global_scale(operand, axes) for operand in operands], ndim + axis)


def _scale_moved_to_global(operand: ScaledTensor) -> ScaledTensor:
    scale = scale_values(linear_scale(operand), operand.format.scale)
    by_row = _global_scale(operand, operand.ndim - 1) * scale[..., 0]
    return assemble(
        operand.data,
        unit_scale(operand.format.scale, scale),
        operand.format,
        by_row,
        ScaleLayout.linear.value,
        operand._padding,
    )


def _with_unit_axis(operand: ScaledTensor, axis: int) -> ScaledTensor:
    scale, global_scale = linear_scale(operand), operand.global_scale
    if operand.ndim > 1:
        scale = scale.unsqueeze(axis)
    if global_scale is not None and global_scale.ndim:
        global_scale = global_scale.unsqueeze(axis)
    data = operand.data.unsqueeze(axis)
    wider = assemble(
        data, scale, operand.format, global_scale, ScaleLayout.linear.value, operand._padding
    )
    if operand._rows_decided_scale:
        mark_rows_decided_scale(wider)
    return wider.with_scale_layout(operand.scale_layout)
