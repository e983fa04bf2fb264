"""Operands that show the order of a sum in its bits, and the check that no batch changes them."""

import torch
from support import BF16, FP32

import narrowgemm as ng
from narrowgemm.operands.scaled_tensor import linear_scale


def tokens(m, k, dtype=BF16):
    """Values of many sizes, so that nearly every addition rounds."""
    return (torch.randn(m, k) * 2.0 ** torch.randint(-6, 3, (m, k))).to(dtype)


def bits(result):
    """A row of integers for each token. Unlike `==`, they tell the two zeros apart."""
    if isinstance(result, ng.ScaledTensor):
        parts = result.data, linear_scale(result)
        return torch.cat([part.cpu().contiguous().view(torch.uint8) for part in parts], -1)
    assert result.float().isfinite().all()
    return result.detach().cpu().contiguous().view(torch.uint8)


def batches(m, sizes):
    """Indices among `m` tokens: other tokens, in another order, for each size."""
    return [torch.randperm(m)[:size] for size in sizes]


def differing_batches(run, m, sizes):
    """`run(indices)` gives those tokens' results. Returns the sizes that changed any token's."""
    whole = bits(run(torch.arange(m)))
    return [len(at) for at in batches(m, sizes) if not torch.equal(bits(run(at)), whole[at])]


def assert_invariant(run, m, sizes):
    assert differing_batches(run, m, sizes) == []


def mixture(kind, experts, width, inner, m, top_k=2):
    """The weights of `moe`, and a routing of `m` tokens that drops some choices."""
    gate_up, down = [
        ng.quantize(torch.randn(experts, n, k) / k**0.5, kind)
        for n, k in ((2 * inner, width), (width, inner))
    ]
    weights, ids = torch.randn(m, experts + 1, dtype=FP32).softmax(-1).topk(top_k)
    return gate_up, down, ids, weights
