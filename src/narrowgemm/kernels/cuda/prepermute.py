"""The host's side of prepermute.cu."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Geometry, Launcher
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.tokens import token_rows, token_view
from narrowgemm.problem import Problem, View

VARIANT = Variant("prepermute", "sm_90a")
MAX_MATRICES = 65535  # the limit of gridDim.y
_THREADS = 128
_CHUNK = 8  # values in 16 bytes
_BLOCK_K, _THREADS_PER_K_BLOCK = 256, 8


def result_view(problem: Problem) -> View:
    source, length = token_view(problem, MainLoop.dequantized), _BLOCK_K * _k_blocks(problem)
    matrix_stride = token_rows(problem) * length if source.matrix_stride else 0
    return source._replace(matrix_stride=matrix_stride, row_stride=length)


def prepare(problem: Problem, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function from tokens as in `token_view` to a copy as in `result_view`."""
    source, rows = token_view(problem, MainLoop.dequantized), token_rows(problem)
    matrices = problem.matrices if source.matrix_stride else 1
    shape = (matrices, rows, result_view(problem).row_stride)
    blocks = ceil_div(rows * _k_blocks(problem) * _THREADS_PER_K_BLOCK, _THREADS)
    geometry = Geometry(grid=(blocks, matrices), threads=_THREADS, dependent_launch=True)
    launch = Launcher(VARIANT, geometry, device.index)
    # The fields of PrepermuteArguments that follow its two addresses.
    matrix_stride, row_stride = source.matrix_stride // _CHUNK, source.row_stride // _CHUNK
    row_chunks = problem.k // _CHUNK
    sizes = struct.pack("<qqii", matrix_stride, row_stride, rows, row_chunks)

    def permute(tokens: Tensor) -> Tensor:
        result = tokens.new_empty(shape)
        launch(struct.pack("<QQ", tokens.data_ptr(), result.data_ptr()) + sizes)
        return result

    return permute


def _k_blocks(problem: Problem) -> int:
    return ceil_div(problem.k, _BLOCK_K)
