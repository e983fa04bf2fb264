"""Small models whose inputs are correlated, as real ones' are, and what rounding costs them."""

import copy

import torch

import narrowgemm as ng


def correlated(rows, size, seed=0):
    """Every call with one `size` draws from the same distribution."""
    fixed = torch.Generator().manual_seed(size)
    mixing = torch.randn(size, size, generator=fixed) * torch.logspace(0, -2, size)[:, None]
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(seed)) @ mixing / 3


def packed_copy(model, *formats, **options):
    model = copy.deepcopy(model)
    return model, ng.quantize_model(model, *formats, **options)


@torch.no_grad()
def loss(model, reference, x):
    """Half the squared error of a row of output."""
    return (model(x).float() - reference(x).float()).square().sum(-1).mean().item() / 2


@torch.no_grad()
def divergence(model, reference, ids):
    own, wanted = [
        each(input_ids=ids).logits.float().log_softmax(-1) for each in (model, reference)
    ]
    return (wanted.exp() * (wanted - own)).sum(-1).mean().item()


def same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(
        torch.equal(
            first[name].flatten().view(torch.uint8), second[name].flatten().view(torch.uint8)
        )
        for name in first
    )
