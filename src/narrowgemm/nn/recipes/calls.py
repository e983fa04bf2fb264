"""A layer's three products, each on operands that are quantised along the axis that it sums over.

    y = x @ w.T          over K
    dx = dy @ w          over N
    dw = dy.T @ x        over the tokens

A `Call` describes the layer: x is its `a`, and the master weight its `b`. Here each product
quantises its own operands, as groups need. dense.py shares that work between a dense layer's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.enums import ScaleType
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.formats.rules import as_rule
from narrowgemm.nn.recipes.recipe import Recipe, formats_of
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import Epilogue
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble
from narrowgemm.ops.quantization import draw_seed
from narrowgemm.passes.quantize import quantize
from narrowgemm.passes.route import take_rows
from narrowgemm.passes.transposing import (
    pad_groups,
    quantize_transposed,
    quantize_transposed_groups,
)

# The weight's gradient sums over tokens, so they are its K, which is padded to whole chunks.
# The fastest kernels need K to be a multiple of 64. FP8 accumulators are promoted to fp32 every 128
# of K, which is the only point at which a row or tensor scale can change to the next group's.
_LEAST_CHUNK, _PROMOTED_CHUNK = 64, 128


class Amaxes(NamedTuple):
    """The amaxes that set tensor scales, by matrix or group. With None, the quantiser measures."""

    input: Tensor | None = None
    weight: Tensor | None = None
    gradient: Tensor | None = None


def forward_call(recipe: Recipe, layer: Call, amaxes: Amaxes) -> Call:
    (x, weight), (input_format, weight_format, _) = tensors_of(layer), formats_of(recipe)
    b = quantize_weight(weight, weight_format, amaxes.weight)
    scales_are_by_row = block_sides(input_format)[0] == 1 and input_format.scale != "e4m3"
    if layer.gather is not None and scales_are_by_row:
        # Quantise each token once, and not once for each expert that it goes to.
        a, gather = _quantize_rows(x, input_format), layer.gather
    else:
        rows = take_rows(x, layer.gather)
        a, gather = _quantize_rows(rows, input_format, layer.groups, amaxes.input), None
    return layer._replace(a=a, b=b, gather=gather, precision=recipe.precision)


def input_gradient_call(recipe: Recipe, layer: Call, dy: Tensor, amaxes: Amaxes) -> Call:
    (x, weight), (_, weight_format, gradient_format) = tensors_of(layer), formats_of(recipe)
    seed = gradient_seed(recipe, dy)
    a = _quantize_rows(dy, gradient_format, layer.groups, amaxes.gradient, seed)
    b = quantize_weight(weight.mT, weight_format, amaxes.weight)
    return Call(a, b, groups=layer.groups, out_dtype=x.dtype, precision=recipe.precision)


def weight_gradient_call(recipe: Recipe, layer: Call, dy: Tensor, amaxes: Amaxes) -> Call:
    (x, weight), (input_format, _, gradient_format) = tensors_of(layer), formats_of(recipe)
    rotates, seed = recipe.hadamard, gradient_seed(recipe, dy)
    call = Call(dy, x, out_dtype=weight.dtype, precision=recipe.precision)
    assert layer.groups is not None
    padding = pad_groups(layer.groups, dy.shape[-2], token_chunk(recipe))
    a, a_scales = quantize_transposed_groups(
        dy.flatten(0, -2),
        gradient_format,
        padding,
        rotates=rotates,
        amax=amaxes.gradient,
        seed=seed,
    )
    if layer.gather is not None:
        rows = layer.gather[padding.rows].masked_fill_(padding.rows < 0, -1)
        padding = padding._replace(rows=rows)
    b, b_scales = quantize_transposed_groups(
        x.flatten(0, -2), input_format, padding, rotates=rotates, amax=amaxes.input
    )
    scales = [each for each in (a_scales, b_scales) if each is not None]
    alpha = math.prod(scales[1:], start=scales[0]) if scales else 1.0
    return call._replace(a=a, b=b, groups=padding.groups, epilogue=Epilogue(alpha))


def tensors_of(layer: Call) -> tuple[Tensor, Tensor]:
    assert isinstance(layer.a, Tensor) and isinstance(layer.b, Tensor)
    return layer.a, layer.b


def token_chunk(recipe: Recipe) -> int:
    """The multiple to which the weight's gradient pads the tokens."""
    input_format, _, gradient_format = formats_of(recipe)
    blocks = [block_sides(each)[1] or _PROMOTED_CHUNK for each in (input_format, gradient_format)]
    return max(_LEAST_CHUNK, *blocks)


def gradient_seed(recipe: Recipe, dy: Tensor) -> Tensor | None:
    return draw_seed(None, dy.device) if recipe.stochastic_gradients else None


def without_tiles(weight: ScaledTensor) -> ScaledTensor:
    """The same values, with a tile's one-byte scale repeated for each row, as kernels take it."""
    format, (rows, columns) = weight.format, block_sides(weight.format)
    if rows <= 1 or format.scale == ScaleType.fp32:
        return weight
    scale = weight.scale.view(torch.uint8).repeat_interleave(rows, -2)[..., : weight.shape[-2], :]
    by_row = Format(format.element, columns, format.scale)
    scale = scale.contiguous().view(weight.scale.dtype)
    return assemble(weight.data, scale, by_row, weight.global_scale, "linear", weight._padding)


def _quantize_rows(
    x: Tensor,
    format: Format,
    groups: Groups | None = None,
    amax: Tensor | None = None,
    seed: Tensor | None = None,
) -> ScaledTensor:
    return quantize(x, format, as_rule(None, format), seed=seed, groups=groups, amax=amax)


def quantize_weight(weight: Tensor, format: Format, amax: Tensor | None) -> ScaledTensor:
    """A transposed weight goes to the transposing quantiser, which reads it in memory order."""
    if weight.numel() and weight.stride(-1) != 1:
        return without_tiles(quantize_transposed(weight.mT, format, amax=amax))
    return without_tiles(_quantize_rows(weight, format, amax=amax))
