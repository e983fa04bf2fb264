"""Tensor and expert parallelism, on torch.distributed."""

from narrowgemm.parallel.expert_style import ExpertParallel
from narrowgemm.parallel.experts import moe
from narrowgemm.parallel.styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel", "moe"]
