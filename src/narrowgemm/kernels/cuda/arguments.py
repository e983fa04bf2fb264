"""A problem as the product kernels see it: constants to compile in, and arguments to pass."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm.enums import GroupKind, Scaling
from narrowgemm.formats.elements import E4M3
from narrowgemm.formats.format import block_sides
from narrowgemm.kernels.addresses import number_of, tensor_getter, total_of, views_of
from narrowgemm.kernels.cuda import routes
from narrowgemm.kernels.cuda.compiler import Constant, config_header, literal
from narrowgemm.kernels.cuda.routes import Route
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import NO_EPILOGUE, Gated
from narrowgemm.problem import ALIGNMENT, OperandSpec, Problem, View

# `Arguments` of arguments.cuh: each view's address and strides, then the numbers.
_VIEWS, _VIEW, _CALL_NUMBERS, _SIZES = 18, struct.Struct("<Q3q"), "ffi", struct.Struct("<3f5i4x")
ARGUMENT_BYTES = _VIEWS * _VIEW.size + struct.calcsize(_CALL_NUMBERS) + _SIZES.size
_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "int32",
    torch.int64: "int64",
}


def ptx_type(problem: Problem) -> str:
    """Of the decoded route."""
    return "f16" if routes.token_view(problem, Route.decoded).dtype == torch.float16 else "bf16"


def config_for(
    problems: Sequence[Problem], route: Route, macros: dict[str, Constant], **tile: Constant
) -> tuple[str, str]:
    problem, groups = problems[0], problems[0].groups
    token_boost, weight_boost = routes.boosts(problem, route)
    math_type = routes.token_view(problem, route).dtype
    constants: dict[str, Constant] = {
        "ARGUMENT_BYTES": ARGUMENT_BYTES,
        "A": _encoding(problem.a),
        "B": _encoding(problem.b),
        "OUT": _encoding(problem.out),
        "ROUTE": f"Route::{route}",
        "MATH_TYPE": f"Type::{_TYPES.get(math_type, 'narrow')}",
        "PLANES": routes.planes_of(problem),
        "BOOST": token_boost + weight_boost,
        "WEIGHT_BOOST": weight_boost,
        "LAYOUT": f"Layout::{problem.layout}",
        "EDGES": f"Edges::{groups.kind if groups else 'none'}",
        "EDGE_TYPE": _type(groups.values if groups else None),
        "TOTAL_TYPE": _type(groups.total if groups else None),
        "GATHER_TYPE": _type(problem.gather),
        "SCALE_ALIGNMENT": min(map(scale_alignment, problems)),
        "WHOLE_PIECES": all(map(_has_whole_pieces, problems)),
        "HAS_ALPHAS": problem.alpha is not None,
        "HAS_BETAS": problem.beta is not None,
        "BIAS_TYPE": _type(problem.bias),
        "C_TYPE": _type(problem.c),
        "ACTIVATION": f"Activation::{problem.activation or 'none'}",
        "GATING": f"Gating::{problem.gate.layout if problem.gate else 'none'}",
        **tile,
    }
    return config_header(constants, macros)


class Arguments:
    """Packs a call. All that lies between the addresses of its tensors is packed once."""

    def __init__(self, problem: Problem, route: Route, padding: int = 0) -> None:
        tokens = routes.token_view(problem, route)
        # Rebased tokens are followed by their scales, in one allocation.
        count, rows = routes.token_matrices(problem), problem.a_rows
        self._scales_at = count * rows * tokens.row_stride if route is Route.rebased else 0
        scales = View(torch.float32, rows * (count > 1), 1, 1, 4)
        runs: list[bytes] = []
        for view in (tokens, scales, *views_of(problem)):
            if view is None:
                runs[-1] += bytes(_VIEW.size)
            else:
                runs.append(_VIEW.pack(0, *byte_strides(view))[8:])
        gate = problem.gate or Gated()
        limit = math.inf if gate.limit is None else gate.limit
        sizes = (problem.matrices, problem.m, problem.n, problem.k, problem.a_rows)
        self._sizes = _SIZES.pack(gate.alpha, limit, gate.up_offset, *sizes)
        layout = "".join(f"Q{len(run)}s" for run in runs)
        self._pack = struct.Struct(f"<{layout}{_CALL_NUMBERS}{_SIZES.size}s{padding}x").pack
        self._fields: list[object] = [field for run in runs for field in (0, run)]
        self._fields += [NO_EPILOGUE.alpha, NO_EPILOGUE.beta, 0, self._sizes]
        self._has_total = problem.groups is not None and problem.groups.kind == GroupKind.starts
        self._problem, self._tensors = problem, tensor_getter(problem)

    def pack(self, call: Call, tokens: Tensor) -> bytes:
        fields, address, epilogue = self._fields.copy(), tokens.data_ptr(), call.epilogue
        fields[0], fields[2], place = address, address + self._scales_at, 4
        for tensor in self._tensors(call):
            fields[place] = tensor.data_ptr()
            place += 2
        if epilogue is not NO_EPILOGUE:
            fields[-4:-2] = number_of(epilogue.alpha), number_of(epilogue.beta)
        if self._has_total:
            fields[-2] = total_of(call, self._problem)
        return self._pack(*fields)


def byte_strides(view: View) -> tuple[int, int, int]:
    size = view.dtype.itemsize
    return view.matrix_stride * size, view.row_stride * size, view.column_stride * size


def scale_alignment(problem: Problem) -> int:
    """Of both ends of every row of b's one-byte scales. Swizzled ones are padded."""
    b = problem.b
    if b.format is None or b.scale is None or b.scaling != Scaling.folded:
        return ALIGNMENT
    return math.gcd(b.scale.alignment, 0 if b.swizzled else problem.k // block_sides(b.format)[1])


def _has_whole_pieces(problem: Problem) -> bool:
    return problem.out.data.alignment == ALIGNMENT and problem.n % (16 if problem.gate else 8) == 0


def _type(view: View | None) -> str:
    return f"Type::{_TYPES[view.dtype] if view else 'none'}"


def _encoding(spec: OperandSpec) -> str:
    """`Encoding` of types.cuh."""
    element, format = spec.element or E4M3, spec.format
    bits = (element.bits, element.mantissa_bits, element.bias, element.nan_code)
    fields: list[Constant] = [
        "Type::narrow" if spec.element else _type(spec.data),
        _braced(*bits, element.specials != "fnuz", f"{element.max}f"),
        f"Type::{format.scale}" if format and format.scale != "fp32" else _type(spec.scale),
        f"Scaling::{spec.scaling}",
        *(block_sides(format) if format else (0, 0)),
        spec.swizzled,
        spec.global_scale is not None,
        spec.global_per_row,
        spec.least_lift,
    ]
    return f"Encoding{_braced(*fields)}"


def _braced(*values: Constant) -> str:
    return "{" + ", ".join(map(literal, values)) + "}"
