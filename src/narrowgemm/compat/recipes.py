"""Which of torch's scaling recipes an operand follows: guessed in v1 calls, declared in v2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from narrowgemm.errors import require_tensor, wrong_dtype, wrong_type
from narrowgemm.formats.elements import FLOAT8_ELEMENTS, ceil_div
from narrowgemm.formats.format import MXFP4, NVFP4, Block, Format, element_of

FP4 = torch.float4_e2m1fn_x2
DATA_DTYPES = (*FLOAT8_ELEMENTS, FP4)


class Recipe(NamedTuple):
    name: str
    scale_dtype: torch.dtype
    formats: dict[torch.dtype, Format]


def _fp8_formats(block: Block, scale: str) -> dict[torch.dtype, Format]:
    return {dtype: Format(each.name, block, scale) for dtype, each in FLOAT8_ELEMENTS.items()}


# In the order of ScalingType's values.
RECIPES = (
    TENSOR := Recipe("TensorWise", torch.float32, _fp8_formats("tensor", "fp32")),
    ROW := Recipe("RowWise", torch.float32, _fp8_formats("row", "fp32")),
    NV := Recipe("BlockWise1x16", torch.float8_e4m3fn, {FP4: NVFP4}),
    MX := Recipe("BlockWise1x32", torch.float8_e8m0fnu, {**_fp8_formats(32, "e8m0"), FP4: MXFP4}),
    STRIP := Recipe("BlockWise1x128", torch.float32, _fp8_formats(128, "fp32")),
    TILE := Recipe("BlockWise128x128", torch.float32, _fp8_formats((128, 128), "fp32")),
)


class Side(NamedTuple):
    """One operand, with K last in `data`, and in scales for 128 of K. Other scales are as given."""

    name: str
    scale_name: str
    data: Tensor
    format: Format
    scale: Tensor
    swizzled: bool = False
    global_scale: Tensor | None = None


def shape_of(side: Side) -> tuple[int, ...]:
    """In elements, where torch counts the bytes of FP4."""
    return (*side.data.shape[:-1], side.data.shape[-1] * element_of(side.format).pack_codes)


def has_shape(tensor: Tensor, *shapes: tuple[int, ...]) -> bool:
    return any(tuple(tensor.shape) == shape for shape in shapes)


def guessed(name: str, letter: str, matrix: Tensor, scale: Tensor, grouped: bool) -> Side:
    """Tries recipes in torch's order. Where a shape fits two, both give the same values."""
    scale_name, data = f"scale_{letter}", _k_last(name, letter, matrix, grouped)
    require_tensor(scale_name, scale, (torch.float32, MX.scale_dtype, NV.scale_dtype))
    if scale.dtype != torch.float32:
        recipe = MX if scale.dtype == MX.scale_dtype else NV
        side = _side(name, scale_name, data, recipe, scale)
        if scale.dtype == NV.scale_dtype or grouped or torch.version.hip is None:
            return side._replace(swizzled=True)
        return _as_rocm_reads(side)
    if scale.numel() == 1 or grouped:
        return _side(name, scale_name, data, TENSOR if scale.numel() == 1 else ROW, scale)
    rows, steps = data.shape[0], ceil_div(data.shape[1], 128)
    grids = [(rows, 1), (rows, steps), (ceil_div(rows, 128), steps)]
    shapes = grids if letter == "a" else [(columns, height) for height, columns in grids]
    for recipe, shape in zip((ROW, STRIP, TILE), shapes, strict=True):
        if has_shape(scale, shape):
            side = _side(name, scale_name, data, recipe, scale if letter == "a" else scale.mT)
            return _oriented(side)
    raise ValueError(
        f"{scale_name} has shape {tuple(scale.shape)}; expected one element, {shapes[0]} for row "
        f"scales, {shapes[1]} for 1x128 blocks or {shapes[2]} for 128x128 blocks"
    )


def declared(
    letter: str, matrix: Tensor, scale: Any, scale_recipe: Any, swizzle: Any, grouped: bool
) -> Side:
    """`scale`, `scale_recipe` and `swizzle` are each one value, or a list with one per level."""
    name, scale_name = f"mat_{letter}", f"scale_{letter}"
    data, scales = _k_last(name, letter, matrix, grouped), _listed(scale)
    levels = _values(f"scale_recipe_{letter}", scale_recipe, ScalingType, len(RECIPES))
    if not levels or levels[1:] not in ([], [0]):
        raise ValueError(
            f"scale_recipe_{letter} is {[RECIPES[level].name for level in levels]}; expected one "
            "recipe, or one followed by TensorWise for a global scale"
        )
    if len(scales) != len(levels):
        raise ValueError(
            f"{scale_name} holds {len(scales)} tensors; expected {len(levels)}, one for each of "
            f"scale_recipe_{letter}"
        )
    recipe = RECIPES[levels[0]]
    side = _side(name, scale_name, data, recipe, scales[0])
    if len(scales) == 2:
        require_tensor(f"{scale_name}[1]", scales[1], (torch.float32,))
        side = side._replace(global_scale=scales[1])

    swizzles = _values(f"swizzle_{letter}", swizzle, SwizzleType, 2)
    in_bytes = side.format.scale != "fp32"
    if any(swizzles[1:] if in_bytes else swizzles):
        raise ValueError(f"swizzle_{letter} swizzles an fp32 scale; expected NO_SWIZZLE for it")
    if in_bytes and not swizzles and side.scale.ndim != data.ndim:
        raise ValueError(
            f"swizzle_{letter} is not given, and {scale_name} has shape {tuple(side.scale.shape)}, "
            "as swizzled scales may; expected SWIZZLE_32_4_4 or NO_SWIZZLE"
        )
    if side.format.block == (128, 128):
        return _oriented(_without_padding(side))
    return side._replace(swizzled=any(swizzles))


def _k_last(name: str, letter: str, matrix: Tensor, grouped: bool) -> Tensor:
    require_tensor(name, matrix, DATA_DTYPES)
    if matrix.ndim not in ((2, 3) if grouped else (2,)):
        expected = "a matrix or a stack of them" if grouped else "a matrix"
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}; expected {expected}")
    return matrix if letter == "a" else matrix.mT


def _side(name: str, scale_name: str, data: Tensor, recipe: Recipe, scale: Tensor) -> Side:
    require_tensor(f"{scale_name}, for {recipe.name},", scale, (recipe.scale_dtype,))
    if data.dtype not in recipe.formats:
        raise wrong_dtype(f"{name}, for {recipe.name} scales,", data.dtype, recipe.formats)
    return Side(name, scale_name, data, recipe.formats[data.dtype], scale)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _values(argument: str, given: Any, kind: Any, count: int) -> list[int]:
    """Members of an enumeration, or the integers that torch's operators take for them."""
    values = []
    for member in _listed(given):
        if not isinstance(member, (kind, int)):
            raise wrong_type(argument, member, f"a {kind.__name__.lstrip('_')}")
        value = member if isinstance(member, int) else member.value
        if not 0 <= value < count:
            raise ValueError(f"{argument} is {value}; expected a value from 0 to {count - 1}")
        values.append(value)
    return values


def _as_rocm_reads(side: Side) -> Side:
    """On ROCm, torch's v1 call asks for rows padded to 128, and reads them unswizzled."""
    rows, length = shape_of(side)
    padded = (ceil_div(rows, 128) * 128, ceil_div(length, 32))
    if side.scale.numel() == padded[0] * padded[1] and side.scale.is_contiguous():
        return side._replace(scale=side.scale.view(padded)[:rows])
    return side


def _without_padding(side: Side) -> Side:
    """v2 holds 128x128 scales with K first, padded to a multiple of four."""
    *leading, rows, length = shape_of(side)
    steps = ceil_div(length, 128)
    shape = (*leading, ceil_div(steps, 4) * 4, ceil_div(rows, 128))
    if not has_shape(side.scale, shape):
        raise ValueError(
            f"{side.scale_name} has shape {tuple(side.scale.shape)}; expected {shape} for "
            f"BlockWise128x128: the {steps} blocks of K, padded to a multiple of 4, come first"
        )
    return side._replace(scale=side.scale[..., :steps, :].mT)


def _oriented(side: Side) -> Side:
    """Only its strides tell a square grid of tiles from its transpose."""
    *_, rows, steps = side.scale.shape
    is_square = side.format.block == (128, 128) and rows > 1 and steps > 1
    if is_square and rows in (steps, ceil_div(steps, 4) * 4) and side.scale.stride(-1) != 1:
        raise ValueError(
            f"{side.scale_name} has stride {side.scale.stride(-1)} along K, and its shape would "
            "also fit its transpose; expected stride 1 along K, as torch does"
        )
    return side
