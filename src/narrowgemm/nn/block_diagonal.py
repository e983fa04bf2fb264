"""A packed layer whose weight is several matrices, one below the other, each with its own input."""

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.conventions import BLOCK_DIAGONAL_LINEARS
from narrowgemm.formats.format import block_sides
from narrowgemm.nn.linear import Linear
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble, linear_scale


def is_block_diagonal(module: Module) -> bool:
    return type(module).__name__ in BLOCK_DIAGONAL_LINEARS and getattr(module, "bias", 0) is None


class BlockDiagonalLinear(Linear):
    """As DeepSeek-V4 projects each group of its heads. Pickled models hold this class."""

    def forward(self, input: Tensor) -> Tensor:
        """[..., G, K] to [..., G, N / G]."""
        count, holder = input.shape[-2], self._holder
        weight, height = holder.operand(self), self.out_features // count
        assert isinstance(weight, ScaledTensor)
        if height % max(block_sides(weight.format)[0], 1):  # a tile spans two of the matrices
            return super().forward(input).unflatten(-1, (count, height)).diagonal(0, -3, -2).mT
        rows = input.movedim(-2, 0).reshape(-1, self.in_features)
        sizes = torch.full((count,), len(rows) // count, dtype=torch.int32, device=rows.device)
        y = holder.grouped(self, _as_stack(weight, count), None, rows, Groups.from_sizes(sizes))
        return y.view(count, *input.shape[:-2], height).movedim(0, -2)


def _as_stack(weight: ScaledTensor, count: int) -> ScaledTensor:
    scale, whole = linear_scale(weight), weight.global_scale
    is_shared = weight.format.block == "tensor"
    scale = scale.expand(count, 1, 1).contiguous() if is_shared else scale.unflatten(0, (count, -1))
    if whole is not None and whole.ndim:
        whole = whole.view(count, -1)
    data = weight.data.unflatten(0, (count, -1))
    return assemble(data, scale, weight.format, whole, "linear", weight._padding)
