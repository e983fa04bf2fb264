"""A float checkpoint's model, whose layers' matrices stay in their files until they are needed."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from narrowgemm.calibration.holding import Streamed
from narrowgemm.checkpoint.planning import Role
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.integrations.transformers import internals
from narrowgemm.integrations.transformers.conversions import Derived
from narrowgemm.integrations.transformers.devices import Devices
from narrowgemm.integrations.transformers.float_part import load_floats
from narrowgemm.integrations.transformers.loading import without_progress_bars
from narrowgemm.integrations.transformers.placement import place_entries
from narrowgemm.integrations.transformers.requests import Request
from narrowgemm.integrations.transformers.skeleton import Skeleton
from narrowgemm.nn.fused import Matrix
from narrowgemm.nn.options import Options

_Parts = list[tuple[Stored, Role]]
_THREADS, _PIECE_BYTES = 14, 8 << 20  # the fastest of a sweep, on a host with 16 cores


def open_streamed(
    reader: Reader,
    tensors: Mapping[str, Stored],
    roles: Mapping[str, Role],
    skeleton: Skeleton,
    device: torch.device,
) -> tuple[PreTrainedModel, dict[Module, Streamed]]:
    """It streams the layers that `roles` pack, and those that are skipped too.

    The model holds the rest on the CPU, such as its embeddings.
    """
    tied = internals.tied_weights(skeleton.model)
    tied_layers = {name.rpartition(".")[0] for pair in tied.items() for name in pair}
    layers: dict[str, dict[int, _Parts]] = defaultdict(lambda: defaultdict(list))
    placement = place_entries(reader, skeleton)
    floats = {name: entry for name, entry in placement.floats.items() if name in tensors}
    floats |= {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Derived)}
    packed = {name: role for name, role in roles.items() if role.packing}
    for name, role in (skeleton.roles(tensors, Options()) | packed).items():
        if role.packing and role.module not in tied_layers:
            layers[role.module][role.matrix].append((tensors[name], role))
            floats.pop(name, None)  # a stack that is computed from others has no entry
    placement = dataclasses.replace(placement, floats=floats, layers={name: [] for name in layers})
    with without_progress_bars():
        model = load_floats(Request(skeleton, reader), placement, Devices(torch.device("cpu")))[0]
    stacks, pool = _Stacks(device), ThreadPoolExecutor(min(_THREADS, torch.get_num_threads()))
    return model, {
        model.get_submodule(name): functools.partial(
            _read_layer, skeleton.layers[name].matrices, parts, stacks, pool
        )
        for name, parts in layers.items()
    }


class _Stacks:
    """Lends memory for stacks of experts. On a CPU, new pages would cost more than filling them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._idle: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)

    @contextlib.contextmanager
    def lent(self, shape: torch.Size, dtype: torch.dtype) -> Iterator[Tensor]:
        idle = self._idle[shape, dtype]
        stack = idle.pop() if idle else torch.empty(shape, dtype=dtype, device=self.device)
        yield stack
        if self.device.type == "cpu":
            idle.append(stack)


@contextlib.contextmanager
def _read_layer(
    matrices: tuple[Matrix, ...], parts: Mapping[int, _Parts], stacks: _Stacks, pool: Executor
) -> Iterator[dict[str, Tensor]]:
    with contextlib.ExitStack() as lent:
        parameters = {}
        copies: list[tuple[Tensor, Stored]] = []
        for index, matrix in enumerate(matrices):
            first = parts[index][0][0]
            if matrix.weight.ndim > 2:
                values = lent.enter_context(stacks.lent(matrix.weight.shape, first.dtype))
                copies += _members(values.mT if matrix.transposed else values, parts[index])
            elif stacks.device.type == "cpu":
                values = first.read()
            else:
                values = torch.empty(first.shape, dtype=first.dtype, device=stacks.device)
                copies.append((values, first))
            parameters[matrix.name] = values
        _fill(copies, pool)
        yield parameters


def _members(stack: Tensor, parts: _Parts) -> Iterator[tuple[Tensor, Stored]]:
    """Pairs of a view into `stack`, which has K last, and the stored matrix that fills it."""
    for tensor, role in parts:
        if role.member and role.stack:
            rows = role.stack.rows(role.member.projection, stack.shape[1])
            yield stack[role.member.expert, rows], tensor
            continue
        for expert, matrix in enumerate(stack):
            yield matrix.T if role.transposed else matrix, tensor.member(expert)


def _fill(copies: Iterable[tuple[Tensor, Stored]], pool: Executor) -> None:
    """Writing text reads the whole model for every token, so this has to be quick.

    Several threads read a piece each. For a GPU they read into pinned memory, which torch reuses:
    new pages would cost more than the reading.
    """

    def fill(piece: Tensor, rows: Stored) -> None:
        buffer = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=piece.is_cuda)
        piece.copy_(rows.read_into(buffer))

    pieces, sources = [], []
    for destination, source in copies:
        if type(source) is not Stored:  # the others are computed whole
            destination.copy_(source.read())
            continue
        step = max(1, _PIECE_BYTES // destination[0].nbytes)
        for first in range(0, len(destination), step):
            pieces.append(destination[first : first + step])
            sources.append(source.rows(first, len(pieces[-1])))
    list(pool.map(fill, pieces, sources))
