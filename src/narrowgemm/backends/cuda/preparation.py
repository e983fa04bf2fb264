"""What an operand goes through before a kernel can read it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda import prepermute, quantize_rows, split_fp16
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.family import Tile, TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.tokens import (
    TokenPass,
    has_interleaved_tokens,
    has_readable_tokens,
    token_matrices,
    token_pass,
    token_row_length,
)
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble
from narrowgemm.passes.rebase import rebase
from narrowgemm.passes.widen import widen
from narrowgemm.problem import ALIGNMENT, Problem, View
from narrowgemm.torch_internals import allocator


def with_padded_scales(call: Call) -> Call:
    """Copies b's scales if their storage ends inside a 4-byte word, which a kernel reads whole."""
    b = call.b
    assert isinstance(b, ScaledTensor)
    size = b.scale.untyped_storage().nbytes()
    if size % 4 == 0:
        return call
    scale = b.scale.view(torch.uint8) if b.scale.itemsize == 1 else b.scale
    padded = F.pad(scale.as_strided((size // scale.itemsize,), (1,), 0), (0, 4))
    scale = padded.as_strided(scale.shape, scale.stride(), scale.storage_offset())
    return call._replace(b=assemble(b.data, scale, b.format, b.global_scale, b.scale_layout, 0))


def prepare_tokens(
    problem: Problem, tile: Tile, target: Target, device: torch.device
) -> Callable[[Any], Tensor]:
    """Returns a function from `a` to the tokens that the kernel reads.

    Weights never take a pass. Tokens may, since they are usually far fewer.
    """
    convert = _prepare_pass(problem, tile.main_loop(problem), target, device)
    if tile.token_order is not TokenOrder.prepermuted:
        return convert
    permute = prepermute.prepare(problem, device)
    return lambda a: permute(convert(a))


def pass_variants(problem: Problem, tile: Tile, target: Target) -> list[Variant]:
    """The CUDA kernels that `prepare_tokens` loads."""
    which = token_pass(problem, tile.main_loop(problem))
    return (
        [split_fp16.variant(target.arch)] * (which is TokenPass.split_fp16)
        + [quantize_rows.variant(target.arch)] * (which is TokenPass.round)
        + [prepermute.VARIANT] * (tile.token_order is TokenOrder.prepermuted)
    )


def _prepare_pass(
    problem: Problem, main_loop: MainLoop, target: Target, device: torch.device
) -> Callable[[Any], Tensor]:
    match which := token_pass(problem, main_loop):
        case None:
            return operator.attrgetter("data") if problem.a.format else lambda a: a
        case TokenPass.copy:
            return lambda a: _copied(a.data if problem.a.format else a)
        case TokenPass.widen:
            return functools.partial(widen, dtype=torch.bfloat16, boost=problem.a.least_exact_scale)
        case TokenPass.rebase:
            return rebase
        case TokenPass.round:
            return _prepare_rounding(problem, main_loop, target, device)
        case TokenPass.split_fp16:
            rows = token_matrices(problem) * problem.a_rows
            split = split_fp16.prepare(rows, problem.k, target.arch, device)
            is_aligned = problem.a.data.alignment == ALIGNMENT
            return lambda a: split(a.contiguous() if is_aligned else _copied(a))
        case _:
            assert_never(which)


def _prepare_rounding(
    problem: Problem, main_loop: MainLoop, target: Target, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Its result is laid out as `rebase`'s: the rows of E4M3, and then their fp32 scales."""
    matrices, rows, k = shape = token_matrices(problem), problem.a_rows, problem.k
    source, is_readable = problem.a.data, has_readable_tokens(problem)
    if not is_readable:
        source = View(source.dtype, rows * k, k, 1, ALIGNMENT)
    scaling, interleaves = quantize_rows.RowScaling.power_of_two, has_interleaved_tokens(main_loop)
    launch = quantize_rows.prepare(source, shape, scaling, interleaves, target.arch, device)
    code_bytes = matrices * rows * token_row_length(problem, main_loop)
    allocate = allocator((code_bytes + 4 * matrices * rows,), torch.uint8, device)

    def round_tokens(a: Tensor) -> Tensor:
        values, flat = a if is_readable else _copied(a), allocate()
        launch(values.data_ptr(), flat.data_ptr(), flat.data_ptr() + code_bytes)
        return flat

    return round_tokens


def _copied(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
