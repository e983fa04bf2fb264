"""Operands and calls in other libraries' layouts, made without our codecs or layouts."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import E4M3, FP32, ints
from torch.nn.functional import ScalingType, SwizzleType

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
SWIZZLED, UNSWIZZLED = SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE
POISON = 0xFF
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


class Kind(NamedTuple):
    scaling_type: ScalingType
    rows: int | None  # that share a scale, where None is all of them
    columns: int | None
    dtype: torch.dtype = E4M3
    scale_dtype: torch.dtype = torch.float32


KINDS = {
    "tensor": Kind(ScalingType.TensorWise, None, None),
    "row": Kind(ScalingType.RowWise, 1, None),
    "1x128": Kind(ScalingType.BlockWise1x128, 1, 128),
    "128x128": Kind(ScalingType.BlockWise128x128, 128, 128),
    "mxfp8": Kind(ScalingType.BlockWise1x32, 1, 32, E4M3, E8M0),
    "mxfp4": Kind(ScalingType.BlockWise1x32, 1, 32, FP4, E8M0),
    "nvfp4": Kind(ScalingType.BlockWise1x16, 1, 16, FP4, E4M3),
}


class Matrix(NamedTuple):
    """K is last, and the scales are linear."""

    kind: Kind
    data: torch.Tensor
    scale: torch.Tensor
    values: torch.Tensor


def up(size, multiple):
    return -(-size // multiple) * multiple


def matrix(name, rows, length, dtype=None):
    """Small numbers under power-of-two scales, whose products are exact in any order."""
    kind = KINDS[name]
    if kind.dtype == FP4:
        codes = torch.randint(16, (rows, length), dtype=torch.uint8)
        data, elements = (codes[:, ::2] + 16 * codes[:, 1::2]).view(FP4), E2M1_VALUES[codes.long()]
    else:
        elements = torch.randint(-3, 4, (rows, length)).double()
        data = elements.to(dtype or kind.dtype)
    tall, wide = kind.rows or max(rows, 1), kind.columns or max(length, 1)
    grid = (up(rows, tall) // tall if kind.rows else 1, up(length, wide) // wide or 1)
    scale = 2.0 ** torch.randint(-1, 3, grid)
    spread = scale[torch.arange(rows) // tall][:, torch.arange(length) // wide]
    if kind.columns and not length:
        scale = scale[:, :0]
    return Matrix(kind, data, scale.to(kind.scale_dtype), elements * spread)


def swizzled(scale, padding=POISON):
    """Tile by tile: each is 32 lines, and line i holds rows i, i + 32, i + 64 and i + 96."""
    rows, columns = scale.shape
    padded = torch.full((up(rows, 128), up(columns, 4)), padding, dtype=torch.uint8)
    padded[:rows, :columns] = scale.view(torch.uint8)
    corners = itertools.product(range(0, rows, 128), range(0, columns, 4))
    tiles = [torch.cat(padded[r : r + 128, c : c + 4].split(32), 1).flatten() for r, c in corners]
    return torch.cat([torch.empty(0, dtype=torch.uint8), *tiles]).view(scale.dtype)


def joined(join, tensors, dim=0):
    """`torch.cat` or `torch.stack`, for dtypes that they may not take."""
    if tensors[0].element_size() > 1:
        return join(tensors, dim)
    return join([each.view(torch.uint8) for each in tensors], dim).view(tensors[0].dtype)


def poison(like, *shape):
    return torch.full(shape, POISON, dtype=torch.uint8).view(like.dtype)


def ends_of(sizes):
    return torch.tensor(sizes, dtype=torch.int32).cumsum(0, dtype=torch.int32)


def to(device, value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), value)


def by_column(scale):
    return scale.T.contiguous().T


def v1(a, b):
    def scale(x):
        if x.scale.element_size() == 1:
            return swizzled(x.scale)
        return by_column(x.scale) if x.kind.scaling_type == ScalingType.BlockWise1x128 else x.scale

    scale_b = scale(b).T if b.scale.dtype == FP32 else scale(b)
    return {"input": a.data, "mat2": b.data.T, "scale_a": scale(a), "scale_b": scale_b}


def v2(a, b):
    arguments = {"mat_a": a.data, "mat_b": b.data.T}
    for letter, x in (("a", a), ("b", b)):
        scale, steps = x.scale, x.scale.shape[1]
        if scale.element_size() == 1:
            scale, arguments[f"swizzle_{letter}"] = swizzled(scale), SWIZZLED
        elif x.kind.rows == 128:
            scale = F.pad(scale, (0, up(steps, 4) - steps), value=torch.nan).T
        elif x.kind.columns == 128:
            scale = by_column(scale)
        elif letter == "b":
            scale = scale.reshape(1, -1)
        arguments |= {f"scale_{letter}": scale, f"scale_recipe_{letter}": x.kind.scaling_type}
    return arguments


def operands(kinds, m=130, n=272, k=672):
    a, b = matrix(kinds[0], m, k), matrix(kinds[1], n, k)
    return a, b, a.values @ b.values.T


FORMS = ["2x3", "2x2", "3x2", "3x3"]
SIZES = {"2x3": [3, 0, 130, 5], "2x2": [32, 0, 160, 128], "3x2": [3, 0, 130, 5], "3x3": [0] * 4}


class Case(NamedTuple):
    form: str
    a: list
    b: list
    sizes: list
    spare: int

    def operand(self, letter, swizzle=True):
        """Data with K last, and scales. Whatever is spare or padding holds NaN."""
        parts = getattr(self, letter)
        datas, scales = [part.data for part in parts], [part.scale for part in parts]
        swizzle = swizzle and scales[0].element_size() == 1
        if swizzle or parts[0].kind.columns is None:
            scales = [swizzled(scale) if swizzle else scale.flatten() for scale in scales]
        if self.form[0 if letter == "a" else 2] == "3":
            return joined(torch.stack, datas), joined(torch.stack, scales)
        axis, (rows, columns) = int(self.form == "2x2"), parts[0].scale.shape
        extra = list(datas[0].shape)
        extra[axis] = self.spare // 2 if axis and parts[0].kind.dtype != E4M3 else self.spare
        data = joined(torch.cat, [*datas, poison(datas[0], *extra)], axis)
        if swizzle:
            shape = (up(rows, 128), -1) if axis else (-1, up(columns, 4))
            return data, joined(torch.cat, scales).view(shape)
        if parts[0].kind.rows and self.spare and not axis:
            scales.append(torch.full((self.spare,), torch.nan))
        return data, joined(torch.cat, scales, axis if scales[0].ndim == 2 else 0)

    def v1(self, swizzle=True):
        (a, scale_a), (b, scale_b) = self.operand("a", swizzle), self.operand("b", swizzle)
        offs = None if self.form == "3x3" else ends_of(self.sizes)
        return {"input": a, "mat2": b.mT, "scale_a": scale_a, "scale_b": scale_b, "offs": offs}

    def v2(self, swizzle=True):
        arguments = self.v1(swizzle)
        arguments |= {"mat_a": arguments.pop("input"), "mat_b": arguments.pop("mat2")}
        for letter, part in (("a", self.a[0]), ("b", self.b[0])):
            in_tiles = swizzle and part.scale.element_size() == 1
            arguments[f"scale_recipe_{letter}"] = part.kind.scaling_type
            arguments[f"swizzle_{letter}"] = SWIZZLED if in_tiles else UNSWIZZLED
        return arguments

    def expected(self, epilogue=lambda group, product: product):
        pairs = enumerate(zip(self.a, self.b, strict=True))
        parts = [epilogue(group, a.values @ b.values.T) for group, (a, b) in pairs]
        if self.form == "2x3":
            return F.pad(torch.cat(parts), (0, 0, 0, self.spare))
        if self.form == "3x2":
            return F.pad(torch.cat(parts, 1), (0, self.spare))
        return torch.stack(parts)


def case(form, kinds, sizes=None, spare=0, m=130, n=48, k=160):
    sizes = SIZES[form] if sizes is None else sizes
    shapes = [
        {"2x3": (size, n, k), "2x2": (m, n, size), "3x2": (m, size, k), "3x3": (m, n, k)}[form]
        for size in sizes
    ]
    a = [matrix(kinds[0], rows, length) for rows, _, length in shapes]
    b = [matrix(kinds[1], rows, length) for _, rows, length in shapes]
    return Case(form, a, b, sizes, spare)


EXPERT_SIZES = [3, 0, 130, 5]
ALPHA = torch.tensor([0.5, 4, 0.25, 2])


def offsets_of(sizes, with_total=False):
    edges = [ends_of([0, *sizes]), ends_of([0, *[up(size, 128) for size in sizes]])]
    names = ("expert_offsets", "blockscale_offsets")
    return {
        name: each if with_total else each[:-1] for name, each in zip(names, edges, strict=True)
    }


def experts(sizes=EXPERT_SIZES, spare=0, with_total=False, n=48, k=160):
    each = case("2x3", ("nvfp4", "nvfp4"), sizes, spare, n=n, k=k)
    (a, a_scale), (b, b_scale) = each.operand("a"), each.operand("b")
    arguments = {
        "a": a,
        "b": b.mT,
        "a_scale": a_scale,
        "b_scale": b_scale.view(len(sizes), up(n, 128), -1),
        "alpha": ALPHA,
        "problem_sizes": ints(*[(size, n, k) for size in sizes]),
        **offsets_of(sizes, with_total),
    }
    return arguments, each.expected(lambda group, product: product * ALPHA[group])


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert torch.equal(actual.view(torch.uint8).cpu(), expected.view(torch.uint8).cpu())
