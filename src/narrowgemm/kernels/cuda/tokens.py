"""What a main loop reads as its tokens: `a` itself, or the result of a pass over it."""

from enum import StrEnum
from typing import assert_never

import torch

from narrowgemm.enums import Layout
from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.cuda.main_loops import (
    PROMOTION_K,
    MainLoop,
    has_relative_scales,
    is_fp16_times_mx,
)
from narrowgemm.problem import ALIGNMENT, Problem, View


class TokenPass(StrEnum):
    """What `a` goes through first. Each value ends the sentence "a pass that ...", in `explain`."""

    copy = "copies the tokens into aligned rows"
    widen = "dequantises the tokens to bf16"
    split_fp16 = "splits each fp16 token into two rows of bf16"
    rebase = "rebases the tokens to E4M3"
    round = "rounds the tokens to E4M3 by row"


def token_pass(problem: Problem, main_loop: MainLoop) -> TokenPass | None:
    """None where the kernel reads `a` as it is."""
    match main_loop:
        case MainLoop.rebased:
            return TokenPass.rebase
        case MainLoop.dequantized:
            if problem.a.element is not None:
                return TokenPass.widen
            if rows_per_token(problem) == 2:
                return TokenPass.split_fp16
        case MainLoop.rounded | MainLoop.stored:
            if problem.a.element is None:
                return TokenPass.round
        case _:
            assert_never(main_loop)
    return None if has_readable_tokens(problem) else TokenPass.copy


def has_readable_tokens(problem: Problem) -> bool:
    data = problem.a.data
    stride_fits = data.row_stride < 2**31  # a gather multiplies by it in 32 bits
    return data.has_aligned_rows(problem.a_rows, problem.k) and stride_fits


def has_interleaved_tokens(main_loop: MainLoop) -> bool:
    """As INTERLEAVED_TOKENS, in config.cuh."""
    return main_loop in (MainLoop.rebased, MainLoop.rounded)


def rows_per_token(problem: Problem) -> int:
    """For MX weights that only bf16 can hold, split_fp16.cu makes two rows of each fp16 token."""
    return 2 if is_fp16_times_mx(problem) and not has_relative_scales(problem) else 1


def expected_rows(problem: Problem) -> int:
    """The rows of tokens that one matrix of weights is expected to meet."""
    return problem.expected_m * rows_per_token(problem)


def token_matrices(problem: Problem) -> int:
    """How many matrices `a` has. M-grouped and K-grouped products divide a single one."""
    return problem.matrices if problem.layout in (Layout.dense, Layout.masked) else 1


def token_rows(problem: Problem) -> int:
    return problem.a_rows * rows_per_token(problem)


def token_row_length(problem: Problem, main_loop: MainLoop) -> int:
    """K, or for interleaved tokens the whole number of K steps that they are padded to."""
    is_padded = has_interleaved_tokens(main_loop)
    return ceil_div(problem.k, PROMOTION_K) * PROMOTION_K if is_padded else problem.k


def token_view(problem: Problem, main_loop: MainLoop) -> View:
    """The tokens after their pass, which always writes contiguous rows."""
    match which := token_pass(problem, main_loop):
        case None:
            return problem.a.data
        case TokenPass.copy:
            dtype = problem.a.data.dtype
        case TokenPass.widen | TokenPass.split_fp16:
            dtype = torch.bfloat16
        case TokenPass.rebase | TokenPass.round:
            dtype = torch.uint8
        case _:
            assert_never(which)
    length = token_row_length(problem, main_loop)
    matrix_stride = token_rows(problem) * length if token_matrices(problem) > 1 else 0
    return View(dtype, matrix_stride, row_stride=length, column_stride=1, alignment=ALIGNMENT)
