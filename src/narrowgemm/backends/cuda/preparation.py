"""What an operand goes through before a kernel can read it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda import prepermute, split_fp16
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.family import Tile, TokenOrder
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.tokens import TokenPass, token_matrices, token_pass
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble
from narrowgemm.passes.rebase import rebase
from narrowgemm.passes.widen import widen
from narrowgemm.problem import ALIGNMENT, Problem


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
    splits = token_pass(problem, tile.main_loop(problem)) is TokenPass.split_fp16
    permutes = tile.token_order is TokenOrder.prepermuted
    return [split_fp16.variant(target.arch)] * splits + [prepermute.VARIANT] * permutes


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
        case TokenPass.split_fp16:
            rows = token_matrices(problem) * problem.a_rows
            split = split_fp16.prepare(rows, problem.k, target.arch, device)
            is_aligned = problem.a.data.alignment == ALIGNMENT
            return lambda a: split(a.contiguous() if is_aligned else _copied(a))
        case _:
            assert_never(which)


def _copied(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
