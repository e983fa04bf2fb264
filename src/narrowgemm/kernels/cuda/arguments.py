"""A problem as the product kernels see it: constants to compile in, and arguments to pass."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm.formats.elements import E4M3, ceil_div
from narrowgemm.formats.format import MXFP4, block_sides
from narrowgemm.kernels.addresses import addresses_of, number_of, total_of, views_of
from narrowgemm.kernels.cuda.compiler import Constant, config_header
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import Gated
from narrowgemm.problem import ALIGNMENT, Problem, View

# `Arguments` of arguments.cuh: each view's address and strides, then the numbers.
_VIEWS = 16
_LAYOUT = struct.Struct("<" + "Q16s" * _VIEWS + "ffi36s")
_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "int32",
    torch.int64: "int64",
}


def planes_of(problem: Problem) -> int:
    """fp16 tokens meet MXFP4 as two rows of bf16 each: see split_fp16.cu."""
    return 2 if problem.b.format == MXFP4 and problem.a.data.dtype == torch.float16 else 1


def math_type(problem: Problem) -> str:
    return "bf16" if planes_of(problem) == 2 else _TYPES[problem.a.data.dtype]


def ptx_type(problem: Problem) -> str:
    return {"bf16": "bf16", "fp16": "f16"}[math_type(problem)]


def tile_count(problem: Problem, columns: int, channels: int) -> int:
    return problem.row_tiles(columns // planes_of(problem)) * ceil_div(problem.n, channels)


def config_for(problems: Sequence[Problem], is_list: bool, **tile: Constant) -> tuple[str, str]:
    problem = problems[0]
    a, b, out, groups = problem.a, problem.b, problem.out, problem.groups
    assert b.format is not None and b.scale is not None
    element = out.element or E4M3
    fields = (element.bits, element.mantissa_bits, element.bias, element.nan_code)
    negative_zero = str(element.specials != "fnuz").lower()
    constants: dict[str, Constant] = {
        "ARGUMENT_BYTES": _LAYOUT.size,
        "LAYOUT": f"Layout::{problem.layout}",
        "EDGES": f"Edges::{groups.kind if groups else 'none'}",
        "EDGE_TYPE": _type(groups.values if groups else None),
        "TOTAL_TYPE": _type(groups.total if groups else None),
        "GATHER_TYPE": _type(problem.gather),
        "MATH_TYPE": f"Type::{math_type(problem)}",
        "PLANES": planes_of(problem),
        "SCALE_TYPE": f"Type::{b.format.scale}",
        "SCALE_ALIGNMENT": min(map(scale_alignment, problems)),
        "WHOLE_PIECES": all(map(_has_whole_pieces, problems)),
        "SWIZZLED": b.swizzled,
        "HAS_TOKEN_SCALE": a.global_scale is not None,
        "HAS_CHANNEL_SCALE": b.global_scale is not None,
        "SCALE_PER_CHANNEL": b.global_per_row,
        "LEAST_TOKEN_LIFT": a.least_lift,
        "LEAST_WEIGHT_LIFT": b.least_lift,
        "HAS_ALPHAS": problem.alpha is not None,
        "HAS_BETAS": problem.beta is not None,
        "BIAS_TYPE": _type(problem.bias),
        "C_TYPE": _type(problem.c),
        "ACTIVATION": f"Activation::{problem.activation or 'none'}",
        "GATING": f"Gating::{problem.gate.layout if problem.gate else 'none'}",
        "OUT_TYPE": "Type::narrow" if out.element else _type(out.data),
        "OUT_ELEMENT": f"Element{{{', '.join(map(str, fields))}, {negative_zero}, {element.max}f}}",
        "OUT_BLOCK": block_sides(out.format)[1] if out.format else 0,
        "OUT_SCALE_TYPE": f"Type::{out.format.scale if out.format else 'none'}",
        "OUT_SWIZZLED": out.swizzled,
        "HAS_OUT_SCALE": out.global_scale is not None,
        **tile,
    }
    return config_header(constants, {"IS_LIST": is_list, "MATH_NAME": f'"{ptx_type(problem)}"'})


class Arguments:
    """Packs a call. What the problem fixes is packed once."""

    def __init__(self, problem: Problem) -> None:
        gate = problem.gate or Gated()
        limit = math.inf if gate.limit is None else gate.limit
        sizes = (problem.matrices, problem.m, problem.n, problem.k, problem.a_rows)
        self._numbers = struct.pack("<3f5i", gate.alpha, limit, gate.up_offset, *sizes)
        self._problem = problem
        self._fields: list[object] = [0] * (2 * _VIEWS)
        self._fields[1::2] = [struct.pack("<qq", *byte_strides(view)) for view in views_of(problem)]

    def pack(self, call: Call, tokens: Tensor) -> bytes:
        fields, addresses = self._fields.copy(), addresses_of(call)
        addresses[0] = tokens.data_ptr()
        fields[0::2] = addresses
        return _LAYOUT.pack(
            *fields,
            number_of(call.epilogue.alpha),
            number_of(call.epilogue.beta),
            total_of(call, self._problem),
            self._numbers,
        )


def byte_strides(view: View | None) -> tuple[int, int]:
    if view is None:
        return 0, 0
    return view.matrix_stride * view.dtype.itemsize, view.row_stride * view.dtype.itemsize


def scale_alignment(problem: Problem) -> int:
    """Of both ends of every row of scales. Swizzled ones are padded."""
    b = problem.b
    assert b.format is not None and b.scale is not None
    return math.gcd(b.scale.alignment, 0 if b.swizzled else problem.k // block_sides(b.format)[1])


def _has_whole_pieces(problem: Problem) -> bool:
    return problem.out.data.alignment == ALIGNMENT and problem.n % (16 if problem.gate else 8) == 0


def _type(view: View | None) -> str:
    return f"Type::{_TYPES[view.dtype] if view else 'none'}"
