"""What an operand goes through before a kernel can read it."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.hardware.target import Target
from narrowgemm.kernels.cuda import prepermute, routes, split_fp16
from narrowgemm.kernels.cuda.family import Tile
from narrowgemm.kernels.cuda.routes import Route
from narrowgemm.operands.call import Call
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble
from narrowgemm.passes.rebase import rebase
from narrowgemm.passes.widen import widen
from narrowgemm.problem import ALIGNMENT, Problem


def with_whole_words(call: Call) -> Call:
    """Grows a storage of scales that ends inside a word."""
    b = call.b
    assert isinstance(b, ScaledTensor)
    size = b.scale.untyped_storage().nbytes()
    if size % 4 == 0:
        return call
    scale = b.scale.view(torch.uint8)
    grown = F.pad(scale.as_strided((size,), (1,), 0), (0, -size % 4))
    scale = grown.as_strided(scale.shape, scale.stride(), scale.storage_offset())
    return call._replace(b=assemble(b.data, scale, b.format, b.global_scale, b.scale_layout, 0))


def stager(
    problem: Problem, tile: Tile, target: Target, device: torch.device
) -> Callable[[Any], Tensor]:
    stage = _readable(problem, tile.route(problem), target, device)
    if not tile.prepermuted:
        return stage
    permute = prepermute.prepare(problem, device)
    return lambda a: permute(stage(a))


def _readable(
    problem: Problem, route: Route, target: Target, device: torch.device
) -> Callable[[Any], Tensor]:
    """Tokens are small beside weights, so those that the kernel cannot read take a pass first."""
    if routes.reads_a_itself(problem, route):
        return operator.attrgetter("data") if problem.a.format else lambda a: a
    if route is Route.rebased:
        return rebase
    if route is Route.decoded and problem.a.element:
        return functools.partial(widen, dtype=torch.bfloat16, boost=problem.a.least_exact_scale)
    if routes.planes_of(problem) == 1:
        return lambda a: _copied(a.data if problem.a.format else a)
    rows = routes.token_matrices(problem) * problem.a_rows
    split = split_fp16.prepare(rows, problem.k, target.arch, device)
    aligned = problem.a.data.alignment == ALIGNMENT
    return lambda a: split(a.contiguous() if aligned else _copied(a))


def _copied(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
