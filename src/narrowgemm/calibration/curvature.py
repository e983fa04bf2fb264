"""How an error in a matrix changes the model's output.

With inputs x, and gradients g of the matrix's output as `outputs.py` draws them, an error E costs
the sum over tokens of (g^T E x)^2 / 2. That is close to trace(G E H E^T) / 2, where H is the sum
of |g|^2 x x^T, and G is the sum of g g^T, scaled to a trace of 1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# Above this many rows, as in an output head, G would take too much memory.
_MOST_ROWS = 16384
# Only the upper panels of a symmetric product are computed.
_PANEL = 512


@dataclass
class Curvature:
    """H and G of one matrix. Only their upper triangles are filled, and G may be left out.

    Attributes:
        tokens: those whose gradient is not zero.
        input_amax: None until the matrix has had an input.
    """

    with_outputs: bool = True
    inputs: Tensor | None = None
    outputs: Tensor | None = None
    tokens: int = 0
    input_amax: float | None = None

    def add(self, x: Tensor, gradient: Tensor | None) -> None:
        """[tokens, K] and [tokens, N]."""
        if not x.numel():
            return
        self.input_amax = max(self.input_amax or 0.0, float(torch.stack(x.aminmax()).abs().max()))
        if gradient is None:
            return
        norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        self.tokens += int(norms.count_nonzero())
        self.inputs = _add_gram(self.inputs, x * norms)
        if self.with_outputs and gradient.shape[1] <= _MOST_ROWS:
            # A token with next to no input causes no error, however large its gradient. One with a
            # huge input, such as an attention sink, already dominates H, and counts only once here.
            sizes = torch.linalg.vector_norm(x, dim=1, keepdim=True)
            shares = (sizes / sizes.mean()).nan_to_num_(0.0).clamp_(max=1.0)
            self.outputs = _add_gram(self.outputs, gradient * shares.to(gradient.dtype))

    @property
    def is_finite(self) -> bool:
        sums = [each for each in (self.inputs, self.outputs) if each is not None]
        return all(each.trace().isfinite() for each in sums)


def _add_gram(total: Tensor | None, rows: Tensor) -> Tensor:
    size = rows.shape[1]
    total = rows.new_zeros(size, size, dtype=torch.float32) if total is None else total
    panels = max(1, round(size / _PANEL))
    for index in range(panels):
        first, last = size * index // panels, size * (index + 1) // panels
        total[first:last, first:] += rows[:, first:last].T @ rows[:, first:]
    return total


class Routed:
    """What a layer of experts was called with, which is far smaller than an H for each expert."""

    def __init__(self) -> None:
        self._calls: list[tuple[Tensor, ...]] = []

    def add(self, arguments: list[Tensor], gradient: Tensor | None, experts: int) -> None:
        """Without ids and shares, each expert has equally many rows. Rows of zeros are idle."""
        x, *routing = [each.flatten(0, -2) for each in arguments]
        gradient = torch.zeros_like(x) if gradient is None else gradient.reshape(x.shape)
        if routing:
            self._calls.append((x, *routing, gradient))
            return
        rows = x.any(1).nonzero()[:, 0]
        ids = rows[:, None] // (len(x) // experts)
        self._calls.append((x[rows], ids, torch.ones_like(ids), gradient[rows]))

    def curvatures(
        self,
        gate_up: Tensor,
        bias: Tensor | None,
        down: Tensor,
        activation: Callable[[Tensor], Tensor],
    ) -> Iterator[tuple[Curvature, Curvature]]:
        """For each expert in turn. An expert sees too few tokens to estimate G from."""
        if self._calls:
            self._calls = [tuple(map(torch.cat, zip(*self._calls, strict=True)))]
        for expert in range(len(gate_up)):
            first, second = Curvature(with_outputs=False), Curvature(with_outputs=False)
            for x, ids, shares, gradient in self._calls:
                tokens, slots = (ids == expert).nonzero(as_tuple=True)
                rows = x[tokens]
                outer = gradient[tokens].to(x.dtype) * shares[tokens, slots, None].to(x.dtype)
                hidden = rows @ gate_up[expert].to(x).T
                hidden = hidden if bias is None else hidden + bias[expert].to(x)
                inner = activation(hidden.requires_grad_())
                first.add(rows, torch.autograd.grad(inner, hidden, outer @ down[expert].to(x))[0])
                second.add(inner.detach(), outer)
            yield first, second
