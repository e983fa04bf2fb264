"""The host's side of product.c. "Tokens" are the rows of `a`, and "weights" are `b`."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.enums import Layout, ScaleType
from narrowgemm.formats.codec import code_values, scale_values
from narrowgemm.formats.elements import ELEMENTS, Element, ceil_div
from narrowgemm.formats.format import NVFP4, block_sides
from narrowgemm.kernels.addresses import AddressLaunch, addresses_of_parts
from narrowgemm.kernels.cpu.compiler import load
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.problem import OperandSpec, Problem, View
from narrowgemm.torch_internals import extension_path

_PLAIN_DTYPES = (torch.bfloat16, torch.float32)
# linear.h converts its input and result on one thread. Above this M, torch's threads are faster.
_LINEAR_MAX_M = 32
_STRIP_TOKENS, _RUN = 16, 32  # as in the C source
_WHOLE_AXIS_SHIFT = 62  # the logarithm of a block's side, where it spans an axis
_FAILURE = "the product ran out of memory, or torch's thread pool failed"
_AVX2_OPTIONS = ("-mavx2", "-mfma", "-mf16c")
_INVARIANT_OPTIONS = ("-DBATCH_INVARIANT", "-ffp-contract=off")


def _fields(kind: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, kind) for name in names.split())


class _Weights(ctypes.Structure):
    """As in weights.h."""

    _fields_ = (
        *_fields(c_void_p, "data scales"),
        *_fields(c_int64, "row_stride column_stride scale_row_stride scale_column_stride"),
        ("global_scales", c_void_p),
        ("global_scale_stride", c_int64),
        *_fields(c_void_p, "code_values scale_values fp4_tables"),
    )


class _ProductArguments(ctypes.Structure):
    """As in product.c."""

    _fields_ = (
        ("weights", _Weights),
        *_fields(c_void_p, "tokens packed out"),
        *_fields(c_int64, "token_stride out_stride m n k_begin k_end"),
    )


class _PlainLayout(ctypes.Structure):
    """As in linear.h."""

    _fields_ = _fields(c_int64, "bytes row_stride column_stride")


class _LinearLayout(ctypes.Structure):
    """As in linear.h."""

    _fields_ = (
        ("weights", _Weights),
        *_fields(_PlainLayout, "tokens bias out"),
        *_fields(c_int64, "m n k"),
    )


class GroupRows(NamedTuple):
    """Rows [start, end) of the tokens are multiplied by this matrix of the weights."""

    matrix: int
    start: int
    end: int


# Takes contiguous fp32 tokens, the weights, the fp32 result, the groups, and the part of K to sum.
Multiply = Callable[[Tensor, Operand, Tensor, Iterable[GroupRows], range], None]


class _EntryPoint:
    """A function of the library, built for a problem's weights."""

    def __init__(self, name: str, problem: Problem, avx2: bool) -> None:
        spec = problem.b
        library = load(compiler_options(spec, avx2, problem.batch_invariant))
        # It takes a pointer to its arguments and `parallel_for`, and returns 0 if all went well.
        # Declaring that in `argtypes` would only slow each call.
        self.function = getattr(library, f"narrowgemm_{name}")
        self.parallel_for = c_void_p(_parallel_for())
        # Held here, since `weights` has only their addresses.
        self._tables = tables = _tables(spec.element, spec.format and spec.format.scale)
        data, scale = _layout(spec.data), _layout(spec.scale or spec.data)
        # Each call adds the addresses of the data and the scales.
        self.weights = _Weights(
            row_stride=data.row_stride,
            column_stride=data.column_stride,
            scale_row_stride=scale.row_stride,
            scale_column_stride=scale.column_stride,
            global_scale_stride=spec.global_scale.row_stride if spec.global_scale else 0,
            **{name: table.data_ptr() for name, table in tables.items()},
        )


def prepare(problem: Problem, avx2: bool) -> Multiply:
    kernel, spec = _EntryPoint("product", problem, avx2), problem.b
    data_step, scale_step, global_step = [
        view.matrix_stride * view.dtype.itemsize if view else 0
        for view in (spec.data, spec.scale, spec.global_scale)
    ]

    def multiply(
        tokens: Tensor, weights: Operand, out: Tensor, groups: Iterable[GroupRows], k_range: range
    ) -> None:
        m, n = out.shape
        room = ceil_div(m, _STRIP_TOKENS) * _STRIP_TOKENS * (len(k_range) + 2 * _RUN)
        packed, token_stride, out_stride = tokens.new_empty(room), tokens.stride(0), out.stride(0)
        data, scales, global_scales = addresses_of_parts(weights)
        first_token, first_out = tokens.data_ptr(), out.data_ptr()
        arguments = _ProductArguments(kernel.weights)  # a copy, since threads share the kernel
        arguments.packed, arguments.n = packed.data_ptr(), n
        arguments.token_stride, arguments.out_stride = token_stride, out_stride
        arguments.k_begin, arguments.k_end = k_range.start, k_range.stop
        own = arguments.weights
        for matrix, start, end in groups:
            own.data = data + matrix * data_step
            own.scales = scales + matrix * scale_step
            own.global_scales = global_scales + matrix * global_step
            arguments.tokens = first_token + 4 * start * token_stride
            arguments.out = first_out + 4 * start * out_stride
            arguments.m = end - start
            if kernel.function(ctypes.byref(arguments), kernel.parallel_for):
                raise RuntimeError(_FAILURE)

    return multiply


def is_linear(problem: Problem) -> bool:
    """Whether `prepare_linear` serves it."""
    views = (problem.a.data, problem.bias or problem.a.data, problem.out.data)
    is_one_matrix = problem.layout == Layout.dense and problem.matrices == 1
    return (
        is_one_matrix
        and problem.m <= _LINEAR_MAX_M
        and problem._replace(bias=None).has_plain_epilogue
        and all(view.dtype in _PLAIN_DTYPES for view in views)
    )


def prepare_linear(problem: Problem, avx2: bool) -> AddressLaunch:
    """The whole call in C, from its addresses alone."""
    kernel = _EntryPoint("linear", problem, avx2)
    layout = bytes(
        _LinearLayout(
            weights=kernel.weights,
            tokens=_layout(problem.a.data),
            bias=_layout(problem.bias or problem.a.data),
            out=_layout(problem.out.data),
            m=problem.m,
            n=problem.n,
            k=problem.k,
        )
    )
    # In C, `LinearArguments` is the layout above followed by these addresses, each null where the
    # problem lacks the tensor. One `pack` fills them in several times faster than ctypes would.
    views = {
        "tokens": problem.a.data,
        "data": problem.b.data,
        "scales": problem.b.scale,
        "global_scales": problem.b.global_scale,
        "bias": problem.bias,
        "out": problem.out.data,
    }
    addresses_or_nulls = "".join("Q" if view else "8x" for view in views.values())
    pack = struct.Struct(f"={addresses_or_nulls}").pack

    def at(addresses: Sequence[int]) -> None:
        if kernel.function(layout + pack(*addresses), kernel.parallel_for):
            raise RuntimeError(_FAILURE)

    return AddressLaunch(at)


def _layout(view: View) -> _PlainLayout:
    size = view.dtype.itemsize
    return _PlainLayout(
        bytes=size, row_stride=view.row_stride * size, column_stride=view.column_stride * size
    )


def compiler_options(
    spec: OperandSpec, avx2: bool, batch_invariant: bool = False
) -> tuple[str, ...]:
    """Mostly the macros that weights.h lists."""
    element = spec.element
    bits = element.bits if element else 8 * spec.data.dtype.itemsize
    sides = block_sides(spec.format) if spec.format else (0, 0)
    row_shift, column_shift = [
        side.bit_length() - 1 if side else _WHOLE_AXIS_SHIFT for side in sides
    ]
    # AVX2 decodes FP8 through fp16, where the top exponent of e5m2fnuz would read as Inf or NaN.
    has_avx2_decoder = element is not None and bits != 6 and element.name != "e5m2fnuz"
    adjacent = all(view.column_stride == 1 for view in (spec.data, spec.scale) if view)
    macros: dict[str, object] = {
        "BITS": bits,
        "IS_BF16": int(spec.data.dtype == torch.bfloat16),
        "SCALE_BYTES": spec.scale.dtype.itemsize if spec.scale else 0,
        "SCALE_IS_BF16": int(spec.scale is not None and spec.scale.dtype == torch.bfloat16),
        "SCALE_IS_E8M0": int(spec.format is not None and spec.format.scale == ScaleType.e8m0),
        "HAS_GLOBAL_SCALE": int(spec.global_scale is not None),
        "ROW_SHIFT": row_shift,
        "COLUMN_SHIFT": column_shift,
        "SWIZZLED": int(spec.swizzled),
        "IS_NVFP4": int(spec.format == NVFP4),
        "ADJACENT": int(adjacent),
        "USE_AVX2": int(avx2 and has_avx2_decoder and adjacent),
    }
    if element and macros["USE_AVX2"]:
        macros |= {"MANTISSA_BITS": element.mantissa_bits, "BIAS": element.bias}
        macros["SPECIALS"] = f"SPECIALS_{element.specials}"
    return (
        *(f"-D{name}={value}" for name, value in macros.items()),
        *(_AVX2_OPTIONS if avx2 else ()),
        *(_INVARIANT_OPTIONS if batch_invariant else ()),
    )


@functools.cache
def _tables(element: Element | None, scale_type: str | None) -> dict[str, Tensor]:
    """The look-up tables of `Weights`, by field."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    if scale_type is None or scale_type == ScaleType.fp32:  # which have no codes to look up
        scales = codes.float().fill_(1)
    else:
        scales = scale_values(codes, scale_type)
    scaled = (scales[:, None] * code_values(codes[:16], ELEMENTS["e2m1"])).view(torch.int32)
    return {
        "code_values": code_values(codes, element or ELEMENTS["e2m1"]),
        "scale_values": scales,
        "fp4_tables": torch.cat([scaled >> 16, scaled >> 24], 1).to(torch.uint8),
    }


@functools.cache
def _parallel_for() -> int | None:
    """The address of `parallel_for` in torch's stable ABI.

    With an OpenMP of our own, we could disagree with torch about the number of threads.
    """
    # torch_cpu defines it. Outside Windows, a look-up in torch's extension also searches the
    # libraries that it is linked to. Windows needs the defining library itself, and finds it by
    # name since torch has loaded it.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else extension_path())
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value
