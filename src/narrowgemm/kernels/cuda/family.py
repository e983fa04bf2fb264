"""What every family of product kernels provides, and how any of them is launched."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import auto
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgemm.enums import Choice, GroupKind
from narrowgemm.formats.elements import ceil_div
from narrowgemm.kernels.addresses import AddressLaunch, upload_table
from narrowgemm.kernels.cuda.compiler import Variant
from narrowgemm.kernels.cuda.driver import Geometry, Launcher
from narrowgemm.kernels.cuda.main_loops import MainLoop
from narrowgemm.kernels.cuda.tokens import rows_per_token, token_pass
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem
from narrowgemm.torch_internals import allocator

# Returns a kernel's parameter, given a call and its tokens after their passes.
Packer = Callable[[Call, Tensor], bytes]
# The same, given the addresses of an `AddressLaunch`, whose tokens take no pass.
AddressPacker = Callable[[Sequence[int]], bytes]


class TokenOrder(Choice):
    """How the tokens are ordered along K when the tensor cores read them. As in config.cuh."""

    natural = auto()
    permuted_in_place = auto()  # by two producer warps, in shared memory
    prepermuted = auto()  # by an earlier launch, of prepermute.cu


class Scratch(NamedTuple):
    """Uninitialised global memory that a launch needs."""

    nbytes: int
    put_into: Callable[[bytes, int], bytes]  # gives a packed parameter the memory's address


class Tile(ABC):
    """A kernel family's tile shape and schedule: all that a tile chooser decides."""

    token_order = TokenOrder.natural

    @abstractmethod
    def main_loop(self, problem: Problem) -> MainLoop: ...

    @abstractmethod
    def variant(self, problems: Sequence[Problem], arch: str, is_list: bool) -> Variant:
        """One build for all of `problems`, which differ only in sizes, strides and alignment."""

    @abstractmethod
    def geometry(self, problem: Problem) -> Geometry: ...

    @abstractmethod
    def packer(self, problem: Problem, device: int) -> Packer: ...

    @abstractmethod
    def address_packer(self, problem: Problem, device: int) -> AddressPacker: ...

    def scratch(self, problem: Problem) -> Scratch | None:
        """A list of products gets none, so the kernel must also run without."""
        return None


def tile_count(problem: Problem, block_m: int, block_n: int) -> int:
    """For an M-grouped product, whose groups' sizes stay on the GPU, this is an upper bound."""
    return problem.m_tiles(block_m // rows_per_token(problem)) * ceil_div(problem.n, block_n)


def prepare(
    tile: Tile, problem: Problem, arch: str, device: torch.device
) -> Callable[[Call, Tensor], None]:
    launch, pack = _launcher(tile, problem, arch, device), tile.packer(problem, device.index)
    return lambda call, tokens: launch(pack(call, tokens))


def _launcher(
    tile: Tile, problem: Problem, arch: str, device: torch.device
) -> Callable[[bytes], None]:
    """Takes a packed parameter, and gives it scratch memory if the tile needs some."""
    variant = tile.variant([problem], arch, is_list=False)
    launch = Launcher(variant, tile.geometry(problem), device.index)
    return with_scratch(launch, tile.scratch(problem), device)


def with_scratch(
    launch: Callable[[bytes], None], scratch: Scratch | None, device: torch.device
) -> Callable[[bytes], None]:
    """Each launch gets its own from torch's allocator, so streams and CUDA graphs share none."""
    if scratch is None:
        return launch
    allocate, put_into = allocator((scratch.nbytes,), torch.uint8, device), scratch.put_into

    def launch_with_scratch(parameter: bytes) -> None:
        memory = allocate()  # held until the launch is in the stream
        launch(put_into(parameter, memory.data_ptr()))

    return launch_with_scratch


def needs_only_addresses(tile: Tile, problem: Problem) -> bool:
    """Whether its tokens take no pass, and its calls bring no number, such as alpha or a total."""
    return (
        problem._replace(bias=None).has_plain_epilogue
        and problem.beta is None
        and (problem.groups is None or problem.groups.kind != GroupKind.starts)
        and token_pass(problem, tile.main_loop(problem)) is None
        and tile.token_order is not TokenOrder.prepermuted
    )


def prepare_by_address(
    tile: Tile, problem: Problem, arch: str, device: torch.device
) -> AddressLaunch:
    """Launches without a `Call`, which saves the host a microsecond or two."""
    launch = _launcher(tile, problem, arch, device)
    pack = tile.address_packer(problem, device.index)
    return AddressLaunch(lambda addresses: launch(pack(addresses)), takes_any_alignment=False)


def prepare_list(
    tile: Tile, problems: Sequence[Problem], arch: str, device: torch.device
) -> Callable[[Sequence[Call], Sequence[Tensor]], None]:
    """One launch, in which each row of the grid reads its own arguments from a table."""
    widest = max((tile.geometry(problem) for problem in problems), key=lambda each: each.grid)
    geometry = widest._replace(grid=(widest.grid[0], len(problems)), dependent_launch=False)
    launch = Launcher(tile.variant(problems, arch, is_list=True), geometry, device.index)
    packers = [tile.packer(problem, device.index) for problem in problems]

    def run(calls: Sequence[Call], tokens: Sequence[Tensor]) -> None:
        entries = [pack(call, a) for pack, call, a in zip(packers, calls, tokens, strict=True)]
        table = upload_table(entries, device)
        launch(struct.pack("<Q", table.data_ptr()))

    return run
