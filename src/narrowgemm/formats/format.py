"""`Format`: an element type, the block of elements that shares a scale, and the scale's type."""

import functools
from dataclasses import dataclass, field

import torch

from narrowgemm.enums import ScaleType
from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.formats.elements import ELEMENTS, WIDE_DTYPES, Element, as_element, ceil_div

Block = int | tuple[int, int] | str

# The dtypes in which each type of scale may arrive. We write the first.
SCALE_DTYPES: dict[str, tuple[torch.dtype, ...]] = {
    ScaleType.e8m0.value: (torch.uint8, torch.float8_e8m0fnu),
    ScaleType.e4m3.value: (torch.uint8, torch.float8_e4m3fn),
    ScaleType.fp32.value: WIDE_DTYPES[::-1],
}
_BLOCK_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_BLOCK_COLUMNS = (16, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class Format:
    """How a matrix is stored: value = element x (scale x global scale).

    Args:
        element: e2m1, e2m3, e3m2, e4m3, e5m2, e4m3fnuz or e5m2fnuz.
        block: what shares a scale: a length along K, a (rows, columns) tile, "row" or "tensor".
            Lengths are powers of two from 16 to 512, and rows from 1 to 256.
        scale: e8m0, e4m3 or fp32.

    Example:
        >>> print(ng.Format("e2m1", 16, "e4m3"))
        nvfp4
        >>> tiles = ng.Format("e4m3", (64, 64), "fp32")
        >>> ng.quantize(torch.randn(128, 256), tiles).scale.shape
        torch.Size([2, 4])
    """

    element: str
    block: Block
    scale: str
    # All three as text. torch.compile would make an int `block` symbolic, but leaves text constant.
    _spelling: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.scale, str):
            raise wrong_type("scale", self.scale, "a name such as 'e8m0'")
        require_one_of("scale", self.scale.lower(), SCALE_DTYPES)
        object.__setattr__(self, "element", as_element(self.element).name)
        object.__setattr__(self, "block", _checked_block(self.block))
        object.__setattr__(self, "scale", self.scale.lower())
        block = "x".join(map(str, self.block)) if isinstance(self.block, tuple) else self.block
        object.__setattr__(self, "_spelling", f"{self.element}:{block}:{self.scale}")

    def __str__(self) -> str:
        names = [name for name, known in NAMED_FORMATS.items() if known == self]
        return names[0] if names else self._spelling


@functools.cache
def from_spelling(spelling: str) -> Format:
    element, block, scale = spelling.split(":")
    rows, _, columns = block.rpartition("x")
    return Format(element, (int(rows or 1), int(columns)) if columns.isdigit() else block, scale)


def _checked_block(block: Block) -> Block:
    if isinstance(block, str):
        require_one_of("block", block.lower(), ("row", "tensor"))
        return block.lower()
    sides = tuple(block) if isinstance(block, tuple | list) else (1, block)
    if len(sides) != 2 or not all(isinstance(side, int) for side in sides):
        raise TypeError(
            f"block is {block!r}; expected a length, (rows, columns), 'row' or 'tensor'"
        )
    rows, columns = sides
    require_one_of("block's row count", rows, _BLOCK_ROWS)
    require_one_of("block's length along K", columns, _BLOCK_COLUMNS)
    return columns if rows == 1 else (rows, columns)


NAMED_FORMATS = {
    "nvfp4": Format("e2m1", 16, "e4m3"),
    "mxfp4": Format("e2m1", 32, "e8m0"),
    "mxfp6_e2m3": Format("e2m3", 32, "e8m0"),
    "mxfp6_e3m2": Format("e3m2", 32, "e8m0"),
    "mxfp8": Format("e4m3", 32, "e8m0"),
    "mxfp8_e5m2": Format("e5m2", 32, "e8m0"),
    "fp8_tensor": Format("e4m3", "tensor", "fp32"),
    "fp8_row": Format("e4m3", "row", "fp32"),
    "fp8_1x128": Format("e4m3", 128, "fp32"),
    "fp8_128x128": Format("e4m3", (128, 128), "fp32"),
}
# Other names for those formats, and for the recipes that are named after them.
ALIASES = {"fp8": "fp8_row"}
NVFP4, MXFP4 = NAMED_FORMATS["nvfp4"], NAMED_FORMATS["mxfp4"]


def as_format(format: Format | str, argument: str = "format") -> Format:
    if isinstance(format, Format):
        return format
    if not isinstance(format, str):
        raise wrong_type(argument, format, "a Format or a name such as 'nvfp4'")
    require_one_of(argument, name := full_name(format), NAMED_FORMATS)
    return NAMED_FORMATS[name]


def full_name(name: str) -> str:
    """A format's or a recipe's name, as its table spells it."""
    return ALIASES.get(name.lower(), name.lower())


def element_of(format: Format) -> Element:
    return ELEMENTS[format.element]


def block_sides(format: Format) -> tuple[int, int]:
    """The block's rows and columns, where 0 stands for the whole axis."""
    if isinstance(format.block, str):
        return (1, 0) if format.block == "row" else (0, 0)
    return (1, format.block) if isinstance(format.block, int) else format.block


def scale_grid(format: Format, rows: int, columns: int) -> tuple[int, int]:
    """The shape of one matrix's linear scales."""
    block_rows, block_columns = block_sides(format)
    return (
        ceil_div(rows, block_rows) if block_rows else 1,
        ceil_div(columns, block_columns) if block_columns else 1,
    )
