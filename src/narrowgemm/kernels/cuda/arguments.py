"""Packs a call into the run-time arguments that source/arguments.cuh declares, and explains."""

import ctypes
import math
import struct
from array import array
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_uint64

import torch
from torch import Tensor

from narrowgemm.enums import GroupKind
from narrowgemm.kernels.addresses import (
    Slots,
    launch_order,
    number_of,
    tensor_getter,
    total_of,
    views_of,
)
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.tokens import TokenPass, token_matrices, token_pass, token_view
from narrowgemm.operands.call import Call
from narrowgemm.operands.epilogue import NO_EPILOGUE, Gated
from narrowgemm.problem import Problem, View


def _fields(kind: type, *names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names]


class ViewSlot(ctypes.Structure):
    """`View` of arguments.cuh."""

    _fields_ = (
        ("base", c_uint64),
        *_fields(c_int64, "matrix_stride", "row_stride", "column_stride"),
    )


class OperandSlots(ctypes.Structure):
    """`Operand` of arguments.cuh."""

    _fields_ = _fields(ViewSlot, "data", "scale", "global_scale")


class Arguments(ctypes.Structure):
    _fields_ = (
        *_fields(ViewSlot, "tokens", "token_scales"),
        *_fields(OperandSlots, "a", "b", "out"),
        *_fields(ViewSlot, "bias", "c", "alphas", "betas", "group_values", "total", "gather"),
        *_fields(c_float, "alpha", "beta"),
        *_fields(c_int, "total_number"),
        *_fields(c_float, "gate_slope", "gate_limit", "up_offset"),
        *_fields(c_int, "groups", "m", "n", "k", "a_rows"),
    )


# A call's addresses are written as 64-bit words, since going through ctypes would be slower.
_WORD = 8
_TOKENS, _TOKEN_SCALES = Arguments.tokens.offset // _WORD, Arguments.token_scales.offset // _WORD
_ALPHA, _BETA, _TOTAL = Arguments.alpha.offset, Arguments.beta.offset, Arguments.total_number.offset
_write_float, _write_int = struct.Struct("<f").pack_into, struct.Struct("<i").pack_into


class ArgumentPacker:
    """Fills in all that the problem fixes once, so that a call only adds addresses and numbers."""

    def __init__(self, problem: Problem, main_loop: MainLoop, tokens: View | None = None) -> None:
        """`tokens` is what the kernel reads, if that differs from `token_view`."""
        gate = problem.gate or Gated()
        arguments = Arguments(
            alpha=NO_EPILOGUE.alpha,
            beta=NO_EPILOGUE.beta,
            gate_slope=gate.alpha,
            gate_limit=math.inf if gate.limit is None else gate.limit,
            up_offset=gate.up_offset,
            groups=problem.matrices,
            m=problem.m,
            n=problem.n,
            k=problem.k,
            a_rows=problem.a_rows,
        )
        tokens, matrices = tokens or token_view(problem, main_loop), token_matrices(problem)
        _set_strides(arguments.tokens, tokens)
        self._token_scales_offset: int | None = None
        # These passes write the scales after the codes, in one allocation.
        if token_pass(problem, main_loop) in (TokenPass.rebase, TokenPass.round):
            self._token_scales_offset = matrices * problem.a_rows * tokens.row_stride
            scales = View(torch.float32, problem.a_rows if matrices > 1 else 0, 1, 1, alignment=4)
            _set_strides(arguments.token_scales, scales)

        words: dict[str, int] = {}
        slots = zip(Slots._fields, _tensor_slots(arguments), views_of(problem), strict=True)
        for name, slot, view in slots:
            if view is not None:
                assert slot is not None
                _set_strides(slot, view)
                words[name] = (ctypes.addressof(slot) - ctypes.addressof(arguments)) // _WORD
        self._tensors, self._words = tensor_getter(problem), list(words.values())
        in_launch_order = [(words[name], i) for i, name in enumerate(launch_order(problem))]
        self._address_words = [(_TOKENS, 0), *in_launch_order]
        self._template = array("Q", bytes(arguments))
        self._has_total = problem.groups is not None and problem.groups.kind == GroupKind.starts
        self._problem = problem

    def pack(self, call: Call, tokens: Tensor) -> bytes:
        words, epilogue = self._template[:], call.epilogue
        words[_TOKENS] = address = tokens.data_ptr()
        if self._token_scales_offset is not None:
            words[_TOKEN_SCALES] = address + self._token_scales_offset
        for word, tensor in zip(self._words, self._tensors(call)):  # noqa: B905, which is slower
            words[word] = tensor.data_ptr()
        if epilogue is not NO_EPILOGUE:
            _write_float(words, _ALPHA, number_of(epilogue.alpha))
            _write_float(words, _BETA, number_of(epilogue.beta))
        if self._has_total:
            _write_int(words, _TOTAL, total_of(call, self._problem))
        return words.tobytes()

    def pack_addresses(self, addresses: Sequence[int]) -> bytes:
        """As `pack`, from the addresses of an `AddressLaunch`."""
        words = self._template[:]
        for word, index in self._address_words:
            words[word] = addresses[index]
        return words.tobytes()


def byte_strides(view: View) -> tuple[int, int, int]:
    """Of matrices, rows and columns."""
    size = view.dtype.itemsize
    return view.matrix_stride * size, view.row_stride * size, view.column_stride * size


def _set_strides(slot: ViewSlot, view: View) -> None:
    slot.matrix_stride, slot.row_stride, slot.column_stride = byte_strides(view)


def _tensor_slots(arguments: Arguments) -> Slots[ViewSlot]:
    a, b, out = arguments.a, arguments.b, arguments.out
    return Slots(
        a_data=a.data,
        a_scale=a.scale,
        a_global_scale=a.global_scale,
        b_data=b.data,
        b_scale=b.scale,
        b_global_scale=b.global_scale,
        out_data=out.data,
        out_scale=out.scale,
        out_global_scale=out.global_scale,
        bias=arguments.bias,
        c=arguments.c,
        alpha=arguments.alphas,
        beta=arguments.betas,
        group_values=arguments.group_values,
        group_total=arguments.total,
        gather=arguments.gather,
    )
