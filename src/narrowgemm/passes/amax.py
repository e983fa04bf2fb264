"""Largest magnitudes, in fp32. NaN counts as the largest of all."""

import math

import torch
from torch import Tensor

from narrowgemm.operands.groups import Groups, group_of_rows


def amax_of_rows(x: Tensor) -> Tensor:
    """The amax of each row: [..., 1]."""
    if x.device.type == "cpu":  # where torch's norm is not vectorised
        return torch.maximum(x.amax(-1, keepdim=True).abs(), x.amin(-1, keepdim=True).abs()).float()
    amax: Tensor = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True, dtype=torch.float32)
    return amax


def amax_by_owner(amax: Tensor, owners: Tensor, count: int) -> Tensor:
    """Reduces [R, C] to [count, C], where row r goes to `owners[r]`. An empty one gives zero."""
    bits = amax.view(torch.int32) & 0x7FFFFFFF  # as integers, NaN compares largest
    index = owners.reshape(-1, 1).expand(bits.shape)
    largest = bits.new_zeros((count, bits.shape[1])).scatter_reduce_(0, index, bits, "amax")
    return largest.view(torch.float32)


def amax_of_matrices(x: Tensor, groups: Groups | None = None) -> Tensor:
    """One for each matrix of a stack, or for each group of rows."""
    count = math.prod(x.shape[:-2]) if groups is None else len(groups)
    if x.numel() == 0:
        return x.new_zeros(count, dtype=torch.float32)
    if groups is None:
        return amax_of_rows(x).view(count, -1).amax(1)
    owners = group_of_rows(groups, x.shape[-2])
    return amax_by_owner(amax_of_rows(x).view(-1, 1), owners, count + 1)[:count, 0]


def amax_in_force(own: Tensor, delayed: Tensor | None) -> Tensor:
    """The amax that sets a scale: one from earlier steps, or the tensor's own while that is zero.

    A tensor whose amax is not finite also keeps its own. An old scale would saturate its Inf, and
    hide the overflow from a loss scaler.
    """
    if delayed is None:
        return own
    return torch.where((own < torch.inf) & (delayed > 0), delayed, own)
