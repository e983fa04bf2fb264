"""Backpropagation through a model, with one block's weights and activations in memory at a time.

The model's own `forward` runs each batch, so nothing is assumed of how its blocks are joined.
Meanwhile each block's inputs go to a file, and the graph is cut around it. The blocks are then run
again, last first, and each takes all the batches before the next one starts.
"""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import Module

from narrowgemm.calibration.holding import wrapped
from narrowgemm.torch_internals import pytree


def probed(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of the tensor, and a leaf without memory whose `grad` will be that copy's gradient."""
    probe = tensor.new_zeros(()).expand(tensor.shape).requires_grad_()
    return tensor + probe, probe


@dataclass
class BlockCall:
    """One call of a block. Its dicts go by the index among the flattened arguments or results."""

    block: Module
    arguments: list[Any]  # with None for those in the file
    structure: Any
    span: tuple[int, int]  # in the file
    edges: dict[int, GradientEdge]  # where each argument's gradient goes
    probes: dict[int, Tensor] = field(default_factory=dict)


class Tape:
    """The calls of a model's blocks, for each batch. `file` is an empty one, for their inputs."""

    def __init__(self, blocks: Iterable[Module], file: IO[bytes]) -> None:
        self._blocks, self._file, self._is_inside = list(blocks), file, False
        self._batches: list[list[BlockCall]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Run one batch within it, and then backpropagate from its output, retaining the graph."""
        self._batches.append([])
        with wrapped(self._blocks, self._record):
            yield

    def rounds(self) -> list[list[BlockCall]]:
        """The calls in an order for `replay`. Those of one round are of one block."""
        rounds, stacks = [], [list(calls) for calls in self._batches]
        while stacks := [calls for calls in stacks if calls]:
            block, taken = max(stacks, key=len)[-1].block, []
            for calls in stacks:
                while calls and calls[-1].block is block:
                    taken.append(calls.pop())
            rounds.append(taken)
        return rounds

    def replay(self, call: BlockCall) -> None:
        """Runs the block forwards and backwards, and passes its inputs' gradients on."""
        self._file.seek(call.span[0])
        inputs = torch.load(io.BytesIO(self._file.read(call.span[1])), weights_only=True)
        arguments = list(call.arguments)
        for index, tensor in inputs.items():
            # A block may change its input in place, which a leaf does not allow.
            arguments[index] = tensor.requires_grad_(index in call.edges).clone()
        args, kwargs = pytree.tree_unflatten(arguments, call.structure)
        results = pytree.tree_leaves(call.block.forward(*args, **kwargs))
        _backward(
            (results[index], probe.grad)
            for index, probe in call.probes.items()
            if results[index].requires_grad
        )
        _backward(((edge, inputs[index].grad) for index, edge in call.edges.items()), retain=True)
        for probe in call.probes.values():
            probe.grad = None

    def gradients(self) -> list[Tensor | None]:
        """Those that wait for a block. With them, another process can take up the same replay."""
        return [probe.grad for probe in self._probes()]

    def restore(self, gradients: list[Tensor | None]) -> None:
        for probe, gradient in zip(self._probes(), gradients, strict=True):
            probe.grad = None if gradient is None else gradient.to(probe.device)

    def _probes(self) -> Iterator[Tensor]:
        return (each for calls in self._batches for call in calls for each in call.probes.values())

    def _record(
        self, block: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        call = self._stored(block, *pytree.tree_flatten((args, kwargs)))
        self._is_inside = True
        try:
            with torch.no_grad():
                results, structure = pytree.tree_flatten(forward(*args, **kwargs))
        finally:
            self._is_inside = False
        for index, result in enumerate(results):
            if isinstance(result, Tensor) and result.is_floating_point():
                results[index], call.probes[index] = probed(result.detach())
        self._batches[-1].append(call)
        return pytree.tree_unflatten(results, structure)

    def _stored(self, block: Module, arguments: list[Any], structure: Any) -> BlockCall:
        """Masks and positions stay in memory, since all blocks share them."""
        tensors = {i: each for i, each in enumerate(arguments) if isinstance(each, Tensor)}
        edges = {i: get_gradient_edge(each) for i, each in tensors.items() if each.requires_grad}
        stored = {i: tensors[i].detach().clone() for i in (*list(tensors)[:1], *edges)}
        buffer = io.BytesIO()
        torch.save(stored, buffer)
        span = self._file.seek(0, io.SEEK_END), self._file.write(buffer.getbuffer())
        kept = [None if i in stored else each for i, each in enumerate(arguments)]
        return BlockCall(block, kept, structure, span, edges)


def _backward(pairs: Iterable[tuple[Any, Tensor | None]], retain: bool = False) -> None:
    if found := [pair for pair in pairs if pair[1] is not None]:
        torch.autograd.backward(*zip(*found, strict=True), retain_graph=retain)  # type: ignore[misc]
