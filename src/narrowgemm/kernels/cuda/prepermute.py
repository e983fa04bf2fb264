"""The host's side of prepermute.cu."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.cuda import routes
from narrowgemm.kernels.cuda.compiler import Variant, config_header
from narrowgemm.kernels.cuda.driver import Geometry, Launcher
from narrowgemm.kernels.cuda.routes import Route
from narrowgemm.problem import Problem, View

VARIANT = Variant("prepermute", "sm_90a", (config_header({}, {}),))
MOST_MATRICES = 65535  # the rows of a grid
_THREADS, _CHUNK, _STAGE_K = 128, 8, 256


def result_view(problem: Problem) -> View:
    source, depth = routes.token_view(problem, Route.decoded), _STAGE_K * _stages(problem)
    matrix_stride = routes.token_rows(problem) * depth if source.matrix_stride else 0
    return source._replace(matrix_stride=matrix_stride, row_stride=depth)


def prepare(problem: Problem, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function from tokens, as `routes.token_view` describes them, to `result_view`."""
    source, rows = routes.token_view(problem, Route.decoded), routes.token_rows(problem)
    shape = (problem.matrices if source.matrix_stride else 1, rows, result_view(problem).row_stride)
    grid = (ceil_div(rows * _stages(problem) * 8, _THREADS), shape[0])
    launch = Launcher(VARIANT, Geometry(grid, _THREADS, overlaps=True), device.index)
    strides = (source.matrix_stride // _CHUNK, source.row_stride // _CHUNK)
    sizes = struct.pack("<2q2i", *strides, rows, problem.k // _CHUNK)

    def permute(tokens: Tensor) -> Tensor:
        result = tokens.new_empty(shape)
        launch(struct.pack("<QQ", tokens.data_ptr(), result.data_ptr()) + sizes)
        return result

    return permute


def _stages(problem: Problem) -> int:
    return ceil_div(problem.k, _STAGE_K)
