"""`ProductSpec`: describes a product, and makes its arguments, with values or as meta tensors."""

import itertools
from collections.abc import Callable
from enum import auto
from typing import Any, NamedTuple, assert_never

import torch

from narrowgemm.enums import Choice
from narrowgemm.formats.format import SCALE_DTYPES, Format, element_of
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor, linear_scale_shape

Kind = Format | torch.dtype  # of an operand
OperandFactory = Callable[[Kind, tuple[int, ...]], Operand]

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}


class Arrangement(Choice):
    """Each way to call a product: the kernels' layouts, and the variations of them."""

    dense = auto()
    m_grouped = auto()
    gathered = auto()  # M-grouped, with the rows of `a` picked by index
    masked = auto()
    batched = auto()
    k_grouped = auto()
    list = auto()  # dense products of unlike sizes, in one call

    @property
    def has_one_result(self) -> bool:
        """Whether the result is a single matrix."""
        return self in (Arrangement.dense, Arrangement.m_grouped, Arrangement.gathered)


class Size(NamedTuple):
    m: int
    n: int
    k: int


class ProductSpec(NamedTuple):
    """`matrices` is the size of the batch, or the number of groups.

    `scale_layout` applies to the operands whose scales can be swizzled.
    """

    a: Kind
    b: Kind
    size: Size
    layout: Arrangement = Arrangement.dense
    matrices: int = 3
    scale_layout: str = "linear"

    def arguments(self, make: OperandFactory, device: str) -> dict[str, Any]:
        """For `gemm`, `grouped_gemm` or `explain`. `make` puts its operands on `device`."""
        (m, n, k), count = self.size, self.matrices

        def operand(kind: Kind, *shape: int) -> Operand:
            made = make(kind, shape)
            if isinstance(made, ScaledTensor) and can_swizzle(kind):
                return made.with_scale_layout(self.scale_layout)
            return made

        if self.layout == Arrangement.list:
            a = [operand(self.a, max(m - 5 * i, 1), k + 128 * i) for i in range(count)]
            return {"a": a, "b": [operand(self.b, n + 128 * i, k + 128 * i) for i in range(count)]}
        a_stack = (count,) if self.layout in (Arrangement.batched, Arrangement.masked) else ()
        b_stack = () if self.layout in (Arrangement.dense, Arrangement.k_grouped) else (count,)
        operands = {"a": operand(self.a, *a_stack, m, k), "b": operand(self.b, *b_stack, n, k)}
        return operands | self._grouping(device)

    def _grouping(self, device: str) -> dict[str, Any]:
        """Uneven groups, one of them empty, that leave the last eighth of the axis in no group.

        Each arrangement uses another constructor of `Groups`, so that all of them get tried.
        """
        extent = self.size.k if self.layout == Arrangement.k_grouped else self.size.m
        edges = [(extent - extent // 8) * i // self.matrices for i in range(self.matrices + 1)]
        if self.matrices > 2:
            edges[2] = edges[1]
        sizes = [end - start for start, end in itertools.pairwise(edges)]

        def indices(values: list[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        match self.layout:
            case Arrangement.dense | Arrangement.batched | Arrangement.list:
                return {}
            case Arrangement.m_grouped:
                return {"groups": Groups.from_sizes(indices(sizes))}
            case Arrangement.masked:
                return {"groups": Groups.masked(indices([extent, *sizes[1:]]))}
            case Arrangement.k_grouped:
                return {"groups": Groups.from_starts(indices(edges[:-1]), edges[-1], axis="k")}
            case Arrangement.gathered:
                gather = torch.randint(extent, (extent,), dtype=torch.int32, device=device)
                return {"groups": Groups.from_ends(indices(edges[1:])), "gather": gather}
            case _:
                assert_never(self.layout)


def can_swizzle(kind: Kind) -> bool:
    return isinstance(kind, Format) and isinstance(kind.block, int) and kind.scale != "fp32"


def kind_name(kind: Kind) -> str:
    return next((name for name, dtype in DTYPES.items() if dtype == kind), str(kind))


def meta_operand(kind: Kind, shape: tuple[int, ...]) -> Operand:
    """Laid out as `quantize` would leave it."""
    if isinstance(kind, torch.dtype):
        return torch.empty(shape, dtype=kind, device="meta")
    row_bytes = element_of(kind).row_bytes(shape[-1])
    data = torch.empty((*shape[:-1], row_bytes), dtype=torch.uint8, device="meta")
    scale = data.new_empty(linear_scale_shape(kind, shape), dtype=SCALE_DTYPES[kind.scale][0])
    global_scale = 1.0 if kind.scale == "e4m3" else None
    return ScaledTensor(data, scale, kind, global_scale=global_scale, shape=shape)
