"""The host's side of product.c."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.enums import Layout
from narrowgemm.formats.codec import code_values, scale_values
from narrowgemm.formats.elements import ELEMENTS, Element, ceil_div
from narrowgemm.formats.format import NVFP4, block_sides
from narrowgemm.kernels.addresses import LinearLaunch, addresses_of_parts
from narrowgemm.kernels.cpu.compiler import load
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.problem import OperandSpec, Problem, View
from narrowgemm.torch_internals import extension_path

# `Weights` of weights.h, then the rest of `Product` of product.c, or the fixed part of `Linear`.
_PRODUCT, _LINEAR = [struct.Struct(f"=2Q4qQq3Q{rest}") for rest in ("3Q2q4q", "12q")]
_PLAIN_DTYPES = (torch.bfloat16, torch.float32)
_LINEAR_TOKENS = 32  # beyond which its conversions, on one thread, cost more than they save
_STRIP_TOKENS, _RUN = 16, 32
_WHOLE_AXIS_SHIFT = 62
_AVX2_OPTIONS = ("-mavx2", "-mfma", "-mf16c")


class Part(NamedTuple):
    """Rows [start, end) of the tokens and of the sums meet one matrix of the weights."""

    matrix: int
    start: int
    end: int


# Takes contiguous fp32 tokens, the weights, the sums, the parts, and the span of K.
Product = Callable[[Tensor, Operand, Tensor, Iterable[Part], range], None]


class _Kernel:
    """A build for the weights, or the stack, that `spec` describes, global scale included."""

    def __init__(self, name: str, spec: OperandSpec, avx2: bool) -> None:
        self._function = getattr(load(_options(spec, avx2)), f"narrowgemm_{name}")
        self._function.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
        self._parallel_for = _parallel_for()
        self._tables = _tables(spec.element, spec.format and spec.format.scale)
        self._strides = (*_row_strides(spec.data), *_row_strides(spec.scale or spec.data))
        global_stride = spec.global_scale.row_stride if spec.global_scale else 0
        self._rest = (global_stride, *[table.data_ptr() for table in self._tables])

    def pack(self, layout: struct.Struct, weights: Sequence[int], *rest: int) -> bytes:
        data, scales, global_scale = weights
        return layout.pack(data, scales, *self._strides, global_scale, *self._rest, *rest)

    def run(self, argument: bytes) -> None:
        if self._function(argument, self._parallel_for):
            raise RuntimeError("the product ran out of memory, or torch's thread pool failed")


def prepare(spec: OperandSpec, avx2: bool) -> Product:
    kernel, views = _Kernel("product", spec, avx2), (spec.data, spec.scale, spec.global_scale)
    matrix_bytes = [view.matrix_stride * view.dtype.itemsize if view else 0 for view in views]

    def multiply(
        tokens: Tensor, weights: Operand, sums: Tensor, parts: Iterable[Part], depth: range
    ) -> None:
        m, n = sums.shape
        room = ceil_div(m, _STRIP_TOKENS) * _STRIP_TOKENS * (len(depth) + 2 * _RUN)
        packed, token_stride, sum_stride = tokens.new_empty(room), tokens.stride(0), sums.stride(0)
        bases = list(zip(addresses_of_parts(weights), matrix_bytes, strict=True))
        first_token, scratch, first_sum = tokens.data_ptr(), packed.data_ptr(), sums.data_ptr()
        for matrix, start, end in parts:
            argument = kernel.pack(
                _PRODUCT,
                [base + matrix * step for base, step in bases],
                first_token + 4 * start * token_stride,
                *(scratch, first_sum + 4 * start * sum_stride, token_stride, sum_stride),
                *(end - start, n, depth.start, depth.stop),
            )
            kernel.run(argument)

    return multiply


def is_linear(problem: Problem) -> bool:
    """Whether `prepare_linear` serves it."""
    views = (problem.a.data, problem.bias or problem.a.data, problem.out.data)
    is_one_matrix = problem.layout == Layout.dense and problem.matrices == 1
    return (
        is_one_matrix
        and problem.m <= _LINEAR_TOKENS
        and problem._replace(bias=None).has_plain_epilogue
        and all(view.dtype in _PLAIN_DTYPES for view in views)
    )


def prepare_linear(problem: Problem, avx2: bool) -> LinearLaunch:
    """The whole call in C, from its addresses alone."""
    kernel, sizes = _Kernel("linear", problem.b, avx2), (problem.m, problem.n, problem.k)
    tokens, bias, out = [
        (view.dtype.itemsize, *_row_strides(view))
        for view in (problem.a.data, problem.bias or problem.a.data, problem.out.data)
    ]
    fixed = kernel.pack(_LINEAR, (0, 0, 0), *tokens, *bias, *out, *sizes)
    optional = problem.b.scale, problem.b.global_scale, problem.bias
    or_null = "".join("Q" if view else "8x" for view in optional)
    pack = struct.Struct(f"={len(fixed)}s2Q{or_null}Q").pack
    return LinearLaunch(lambda *addresses: kernel.run(pack(fixed, *addresses)))


def _row_strides(view: View) -> tuple[int, int]:
    return view.row_stride * view.dtype.itemsize, view.column_stride * view.dtype.itemsize


def _options(spec: OperandSpec, avx2: bool) -> tuple[str, ...]:
    element = spec.element
    bits = element.bits if element else 8 * spec.data.dtype.itemsize
    sides = block_sides(spec.format) if spec.format else (0, 0)
    row_shift, column_shift = [
        side.bit_length() - 1 if side else _WHOLE_AXIS_SHIFT for side in sides
    ]
    # The top exponent of e5m2fnuz holds numbers, which the way through fp16 would lose.
    shuffles = element is not None and bits != 6 and element.name != "e5m2fnuz"
    adjacent = all(view.column_stride == 1 for view in (spec.data, spec.scale) if view)
    macros: dict[str, object] = {
        "BITS": bits,
        "IS_BF16": int(spec.data.dtype == torch.bfloat16),
        "SCALE_BYTES": spec.scale.dtype.itemsize if spec.scale else 0,
        "SCALE_IS_BF16": int(spec.scale is not None and spec.scale.dtype == torch.bfloat16),
        "SCALE_IS_E8M0": int(spec.format is not None and spec.format.scale == "e8m0"),
        "HAS_GLOBAL_SCALE": int(spec.global_scale is not None),
        "ROW_SHIFT": row_shift,
        "COLUMN_SHIFT": column_shift,
        "SWIZZLED": int(spec.swizzled),
        "IS_NVFP4": int(spec.format == NVFP4),
        "ADJACENT": int(adjacent),
        "USE_AVX2": int(avx2 and shuffles and adjacent),
    }
    if element and macros["USE_AVX2"]:
        macros |= {"MANTISSA_BITS": element.mantissa_bits, "BIAS": element.bias}
        macros["SPECIALS"] = f"SPECIALS_{element.specials}"
    return (
        *(f"-D{name}={value}" for name, value in macros.items()),
        *(_AVX2_OPTIONS if avx2 else ()),
    )


@functools.cache
def _tables(element: Element | None, scale_type: str | None) -> tuple[Tensor, Tensor, Tensor]:
    """The last three fields of `Weights`."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    scales = (
        scale_values(codes, scale_type)
        if scale_type in ("e8m0", "e4m3")
        else codes.float().fill_(1)
    )
    scaled = (scales[:, None] * code_values(codes[:16], ELEMENTS["e2m1"])).view(torch.int32)
    fp4_tables = torch.cat([scaled >> 16, scaled >> 24], 1).to(torch.uint8)
    return code_values(codes, element or ELEMENTS["e2m1"]), scales, fp4_tables


@functools.cache
def _parallel_for() -> int | None:
    """From torch's stable ABI. Our own OpenMP could disagree with torch about the threads."""
    # torch_cpu defines it. Elsewhere a look-up also searches the libraries that one is linked to,
    # but Windows needs that very library, which it finds by name since torch has loaded it.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else extension_path())
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value
