"""The tensors in which compressed-tensors stores a packed weight, and what it cannot hold."""

import torch
from torch import Tensor

from narrowgemm.checkpoint import compressed
from narrowgemm.checkpoint.faults import CheckpointError
from narrowgemm.checkpoint.packed import bad_codes
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.formats.format import NAMED_FORMATS, NVFP4, Format, element_of
from narrowgemm.nn.selection import shape_refusal
from narrowgemm.operands.scaled_tensor import ScaledTensor, linear_scale

HELD_FORMATS = [name for name, format in NAMED_FORMATS.items() if compressed.holds(format)]


def format_refusal(format: Format) -> str | None:
    if compressed.holds(format):
        return None
    return f"compressed-tensors has no layout for {format}; it holds {', '.join(HELD_FORMATS)}"


def activations_refusal(format: Format) -> str | None:
    if compressed.holds(format) and not isinstance(format.block, tuple):
        return None
    return f"compressed-tensors cannot describe activations in {format}"


def weight_parts(weight: ScaledTensor, scheme: Scheme) -> dict[str, Tensor]:
    format = weight.format
    if refusal := format_refusal(format) or shape_refusal(format, weight.shape):
        raise CheckpointError(refusal)
    if fault := bad_codes(weight.data, element_of(format)):
        raise CheckpointError(f"it is {fault}")
    data = weight.data.view(torch.float8_e4m3fn if format.element == "e4m3" else torch.uint8)
    scale, given = linear_scale(weight), weight.global_scale
    global_scale = _one_value(torch.ones(1) if given is None else given).to(scale.device)
    if format == NVFP4:
        assert scheme.global_scale is not None
        parts = {
            scheme.scale: scale.view(torch.float8_e4m3fn),
            scheme.global_scale: _divisor(global_scale),
        }
    elif format.scale == "fp32":
        scale = scale if given is None else scale.float() * global_scale
        parts = {scheme.scale: _one_value(scale) if format.block == "tensor" else scale}
    elif global_scale == 1:
        parts = {scheme.scale: scale.view(torch.uint8)}
    else:
        raise CheckpointError(f"it has a global scale, which compressed-tensors' {format} lacks")
    return {scheme.data: data} | parts


def input_parts(scheme: Scheme, input_scale: Tensor | None) -> dict[str, Tensor]:
    format = scheme.activations
    if format is None:
        return {}
    if refusal := activations_refusal(format):
        raise CheckpointError(f"{refusal}. To save the weights alone, pass activations=False")
    if scheme.input_scale is None or input_scale is None:
        return {}
    if format != NVFP4 and format.block != "tensor":
        raise CheckpointError(f"compressed-tensors has no fixed scale for activations in {format}")
    scale = _one_value(input_scale)
    return {scheme.input_scale: _divisor(scale) if format == NVFP4 else scale}


def _one_value(scale: Tensor) -> Tensor:
    values = scale.flatten()
    if not (values.isfinite() & (values > 0)).all():
        raise CheckpointError("its global scale is not finite and above zero")
    if (values != values[0]).any():
        raise CheckpointError("its rows differ in global scale; compressed-tensors holds only one")
    return values[:1]


def _divisor(multiplier: Tensor) -> Tensor:
    """In binary floating point 1 / (1 / (1 / x)) is 1 / x, so a reciprocal comes back exactly.

    That covers the global scales that `quantize` finds, and those read from this layout. Any
    other may come back one unit in the last place away.
    """
    multiplier = multiplier.float().cpu()
    # A weight that is nearly zero gets 1 / fp32's largest as its global scale. The reciprocal of
    # that rounds to Inf, so it is clamped.
    largest = torch.tensor(torch.finfo(torch.float32).max, dtype=torch.float32, device="cpu")
    if multiplier < largest.reciprocal():
        raise CheckpointError(f"its global scale, {multiplier.item()}, has no reciprocal in fp32")
    return multiplier.reciprocal().minimum(largest)
