"""Backpropagation a block at a time gives the gradients that the whole graph would."""

import io

import torch
from torch.nn import Linear, Module, ModuleList

from narrowgemm.calibration.holding import blocks_of
from narrowgemm.calibration.replay import Tape


class Block(Module):
    def __init__(self):
        super().__init__()
        self.linear = Linear(8, 8)

    def forward(self, x, *, memory, scale):
        x *= scale  # in place
        return self.linear(x * memory).tanh(), {"aside": self.linear(x), "count": 3}


class Tangled(Module):
    """It has a layer that feeds every block, a block that runs twice, and paths around blocks."""

    def __init__(self):
        super().__init__()
        self.first, self.last = Linear(8, 8), Linear(8, 8)
        self.blocks = ModuleList([Block(), Block()])

    def forward(self, x):
        memory = self.first(x).relu_()
        for block in [*self.blocks, self.blocks[0]][: len(x)]:
            y, more = block(x + 1, memory=memory, scale=0.5)
            x = x + y * more["aside"]
        return self.last(x) + memory


def test_replay_gives_the_gradients_of_the_whole_graph():
    model, batches = Tangled(), [torch.randn(rows, 8) for rows in (3, 1, 2)]
    sum(model(x).square().sum() for x in batches).backward()
    expected = [each.grad for each in model.parameters()]
    model.zero_grad()
    layers = [each for each in model.modules() if isinstance(each, Linear)]
    assert blocks_of(model, layers) == list(model.blocks)
    tape = Tape([*model.blocks, *layers], io.BytesIO())
    for x in batches:
        with tape.recording():
            model(x).square().sum().backward(retain_graph=True)
    assert all(each.grad is None for each in model.parameters())
    for calls in tape.rounds():
        for call in calls:
            tape.replay(call)
    torch.testing.assert_close([each.grad for each in model.parameters()], expected)
    assert not any(each is not None for each in tape.gradients())
