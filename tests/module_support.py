"""One small packed module of each kind, and how to call it."""

import pytest
import torch
from support import ints

import narrowgemm as ng

STATIC = {"activations": "nvfp4", "input_scale": 0.01}


def experts(**options):
    layers = [ng.nn.GroupedLinear(2, 64, rows, **options) for rows in (128, 64)]
    return ng.nn.Experts(*layers)


MODULES = {
    "nvfp4": lambda: ng.nn.Linear(64, 64),
    "fp8_row": lambda: ng.nn.Linear(64, 64, weights="fp8_row"),
    "input scale": lambda: ng.nn.Linear(64, 64, **STATIC),
    "grouped": lambda: ng.nn.GroupedLinear(2, 64, 64, **STATIC),
    "experts": experts,
    "experts with input scales": lambda: experts(**STATIC),
}
each_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)


def inputs_for(module):
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    if isinstance(module, ng.nn.Experts):
        return x, torch.tensor([[0], [1], [1]]), torch.ones(3, 1)
    return (
        (x, ng.Groups.from_sizes(ints(1, 2))) if isinstance(module, ng.nn.GroupedLinear) else (x,)
    )


def run(module):
    return module(*inputs_for(module))


def stored_tensors(module):
    return [t for t in (*module.parameters(), *module.buffers()) if not t.is_floating_point()]


def tensors_of(module):
    return [*module.parameters(), *module.buffers()]
