"""Which of torch's scaling types an operand has: guessed in v1 calls, and declared in v2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from narrowgemm.errors import require_tensor, wrong_dtype, wrong_type
from narrowgemm.formats.elements import FLOAT8_ELEMENTS, ceil_div
from narrowgemm.formats.format import MXFP4, NVFP4, Block, Format, element_of

FP4 = torch.float4_e2m1fn_x2
DATA_DTYPES = (*FLOAT8_ELEMENTS, FP4)


class ScalingTypeInfo(NamedTuple):
    """A member of torch's `ScalingType`, and the format that it means for each dtype of data."""

    name: str
    scale_dtype: torch.dtype
    formats: dict[torch.dtype, Format]


def _fp8_formats(block: Block, scale: str) -> dict[torch.dtype, Format]:
    return {dtype: Format(each.name, block, scale) for dtype, each in FLOAT8_ELEMENTS.items()}


# In the order of ScalingType's values.
SCALING_TYPES = (
    TENSOR := ScalingTypeInfo("TensorWise", torch.float32, _fp8_formats("tensor", "fp32")),
    ROW := ScalingTypeInfo("RowWise", torch.float32, _fp8_formats("row", "fp32")),
    NV := ScalingTypeInfo("BlockWise1x16", torch.float8_e4m3fn, {FP4: NVFP4}),
    MX := ScalingTypeInfo(
        "BlockWise1x32", torch.float8_e8m0fnu, {**_fp8_formats(32, "e8m0"), FP4: MXFP4}
    ),
    BLOCK_1X128 := ScalingTypeInfo("BlockWise1x128", torch.float32, _fp8_formats(128, "fp32")),
    BLOCK_128X128 := ScalingTypeInfo(
        "BlockWise128x128", torch.float32, _fp8_formats((128, 128), "fp32")
    ),
)


class TorchOperand(NamedTuple):
    """One operand as torch's products take it, with its arguments' names for error messages.

    `data` has been transposed to put K last, and so have 1x128 and 128x128 scales. Other scales
    are as the caller gave them.
    """

    name: str
    scale_name: str
    data: Tensor
    format: Format
    scale: Tensor
    swizzled: bool = False
    global_scale: Tensor | None = None


def shape_of(operand: TorchOperand) -> tuple[int, ...]:
    """In elements, where torch counts the bytes of FP4."""
    return (
        *operand.data.shape[:-1],
        operand.data.shape[-1] * element_of(operand.format).pack_codes,
    )


def has_shape(tensor: Tensor, *shapes: tuple[int, ...]) -> bool:
    return any(tuple(tensor.shape) == shape for shape in shapes)


def guessed(name: str, letter: str, matrix: Tensor, scale: Tensor, grouped: bool) -> TorchOperand:
    """Tries scaling types in torch's order. Where a shape fits two, both give the same values."""
    scale_name, data = f"scale_{letter}", _k_last(name, letter, matrix, grouped)
    require_tensor(scale_name, scale, (torch.float32, MX.scale_dtype, NV.scale_dtype))
    if scale.dtype != torch.float32:
        scaling_type = MX if scale.dtype == MX.scale_dtype else NV
        operand = _operand(name, scale_name, data, scaling_type, scale)
        if scale.dtype == NV.scale_dtype or grouped or torch.version.hip is None:
            return operand._replace(swizzled=True)
        return _as_rocm_reads(operand)
    if scale.numel() == 1 or grouped:
        return _operand(name, scale_name, data, TENSOR if scale.numel() == 1 else ROW, scale)
    rows, k_blocks = data.shape[0], ceil_div(data.shape[1], 128)
    grids = [(rows, 1), (rows, k_blocks), (ceil_div(rows, 128), k_blocks)]
    shapes = grids if letter == "a" else [(columns, height) for height, columns in grids]
    for scaling_type, shape in zip((ROW, BLOCK_1X128, BLOCK_128X128), shapes, strict=True):
        if has_shape(scale, shape):
            operand = _operand(
                name, scale_name, data, scaling_type, scale if letter == "a" else scale.mT
            )
            return _oriented(operand)
    raise ValueError(
        f"{scale_name} has shape {tuple(scale.shape)}; expected one element, {shapes[0]} for row "
        f"scales, {shapes[1]} for 1x128 blocks or {shapes[2]} for 128x128 blocks"
    )


def declared(
    letter: str, matrix: Tensor, scale: Any, scaling_types: Any, swizzle: Any, grouped: bool
) -> TorchOperand:
    """`scale`, `scaling_types` and `swizzle` are each a value, or a list for two levels."""
    name, scale_name = f"mat_{letter}", f"scale_{letter}"
    data, scales = _k_last(name, letter, matrix, grouped), _listed(scale)
    levels = _values(f"scale_recipe_{letter}", scaling_types, ScalingType, len(SCALING_TYPES))
    if not levels or levels[1:] not in ([], [0]):
        raise ValueError(
            f"scale_recipe_{letter} is {[SCALING_TYPES[level].name for level in levels]}; "
            "expected one scaling type, or one followed by TensorWise for a global scale"
        )
    if len(scales) != len(levels):
        raise ValueError(
            f"{scale_name} holds {len(scales)} tensors; expected {len(levels)}, one for each of "
            f"scale_recipe_{letter}"
        )
    scaling_type = SCALING_TYPES[levels[0]]
    operand = _operand(name, scale_name, data, scaling_type, scales[0])
    if len(scales) == 2:
        require_tensor(f"{scale_name}[1]", scales[1], (torch.float32,))
        operand = operand._replace(global_scale=scales[1])

    swizzles = _values(f"swizzle_{letter}", swizzle, SwizzleType, 2)
    in_bytes = operand.format.scale != "fp32"
    if any(swizzles[1:] if in_bytes else swizzles):
        raise ValueError(f"swizzle_{letter} swizzles an fp32 scale; expected NO_SWIZZLE for it")
    if in_bytes and not swizzles and operand.scale.ndim != data.ndim:
        raise ValueError(
            f"swizzle_{letter} is not given, and {scale_name} has shape "
            f"{tuple(operand.scale.shape)}, as swizzled scales may; expected SWIZZLE_32_4_4 or "
            "NO_SWIZZLE"
        )
    if operand.format.block == (128, 128):
        return _oriented(_without_padding(operand))
    return operand._replace(swizzled=any(swizzles))


def _k_last(name: str, letter: str, matrix: Tensor, grouped: bool) -> Tensor:
    require_tensor(name, matrix, DATA_DTYPES)
    if matrix.ndim not in ((2, 3) if grouped else (2,)):
        expected = "a matrix or a stack of them" if grouped else "a matrix"
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}; expected {expected}")
    return matrix if letter == "a" else matrix.mT


def _operand(
    name: str, scale_name: str, data: Tensor, scaling_type: ScalingTypeInfo, scale: Tensor
) -> TorchOperand:
    require_tensor(f"{scale_name}, for {scaling_type.name},", scale, (scaling_type.scale_dtype,))
    if data.dtype not in scaling_type.formats:
        raise wrong_dtype(
            f"{name}, for {scaling_type.name} scales,", data.dtype, scaling_type.formats
        )
    return TorchOperand(name, scale_name, data, scaling_type.formats[data.dtype], scale)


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


def _as_rocm_reads(operand: TorchOperand) -> TorchOperand:
    """On ROCm, torch's v1 call asks for rows padded to 128, and reads them unswizzled."""
    rows, length = shape_of(operand)
    padded = (ceil_div(rows, 128) * 128, ceil_div(length, 32))
    if operand.scale.numel() == padded[0] * padded[1] and operand.scale.is_contiguous():
        return operand._replace(scale=operand.scale.view(padded)[:rows])
    return operand


def _without_padding(operand: TorchOperand) -> TorchOperand:
    """v2 holds 128x128 scales with K first, padded to a multiple of four."""
    *leading, rows, length = shape_of(operand)
    k_blocks = ceil_div(length, 128)
    shape = (*leading, ceil_div(k_blocks, 4) * 4, ceil_div(rows, 128))
    if not has_shape(operand.scale, shape):
        raise ValueError(
            f"{operand.scale_name} has shape {tuple(operand.scale.shape)}; expected {shape} for "
            f"BlockWise128x128: the {k_blocks} blocks of K, padded to a multiple of 4, come first"
        )
    return operand._replace(scale=operand.scale[..., :k_blocks, :].mT)


def _oriented(operand: TorchOperand) -> TorchOperand:
    """Refuses a square grid of 128x128 scales whose strides show that it is transposed."""
    *_, rows, k_blocks = operand.scale.shape
    is_square = operand.format.block == (128, 128) and rows > 1 and k_blocks > 1
    if (
        is_square
        and rows in (k_blocks, ceil_div(k_blocks, 4) * 4)
        and operand.scale.stride(-1) != 1
    ):
        raise ValueError(
            f"{operand.scale_name} has stride {operand.scale.stride(-1)} along K, and its shape "
            "would also fit its transpose; expected stride 1 along K, as torch does"
        )
    return operand
