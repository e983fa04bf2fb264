"""`Kernel`: what dispatch asks of every way to run a product."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from narrowgemm.hardware.target import Target
from narrowgemm.operands.call import Call
from narrowgemm.problem import Problem

Launch = Callable[[Call], None]
ListLaunch = Callable[[Sequence[Call]], None]


class Compilation(NamedTuple):
    """`build(config)` compiles one kernel into the cache, from any thread and with no device."""

    build: Callable[[Any], object]
    config: Hashable


class Kernel(ABC):
    """Everything but `prepare` works from data alone, without a device or a compiler."""

    name: str
    # The largest BLOCK_N. If a scale block of an `out_format` is wider, a second pass quantises it.
    max_block_n = 0
    # Whether each tile is compiled by its first launch, as Triton's are, and not by `prepare`.
    compiles_at_launch = False

    @property
    def backend(self) -> str:
        return self.name.partition(".")[0]

    @abstractmethod
    def refusal(self, problem: Problem, target: Target) -> str | None:
        """Why it cannot serve the problem, or None if it can."""

    def invariance_refusal(self, problem: Problem, target: Target) -> str | None:
        """Why it cannot give a token the same bits in any batch. Asked only if `refusal` has none.

        A kernel that answers None promises that neither method's answer, nor `drawback`'s, nor the
        order of any sum, depends on M or on where the tokens lie, under `batch_invariant`.
        """
        return "is not batch-invariant: its library picks an order of summation for each M"

    def drawback(self, problem: Problem, target: Target) -> str | None:
        """Why a kernel later in dispatch's order should be faster, even if it needs more passes."""
        return None

    def nanoseconds(self, problem: Problem, target: Target) -> float | None:
        """Its estimated time, where it is to be ranked by that against others that give one."""
        return None

    def tile(self, problem: Problem, target: Target) -> object:
        """The tile shape that it would choose, if it has one."""
        return None

    def details(self, problem: Problem, target: Target) -> str:
        """How it would run, for `explain`."""
        return str(self.tile(problem, target) or "")

    def takes_addresses(self, problem: Problem) -> bool:
        """Whether a launch reads only its tensors' addresses, and nothing of their shapes."""
        return False

    def compilations(self, problem: Problem, target: Target) -> list[Compilation]:
        """What `prepare` would compile."""
        return []

    @abstractmethod
    def prepare(self, problem: Problem, target: Target, device: torch.device) -> Launch:
        """Returns a function that writes `out`, for any call in normal form that fits `problem`."""

    def prepare_list(
        self, problems: Sequence[Problem], target: Target, device: torch.device
    ) -> ListLaunch:
        """As `prepare`, for dense problems that differ only in sizes, strides and alignment."""
        launches = [self.prepare(problem, target, device) for problem in problems]

        def one_by_one(calls: Sequence[Call]) -> None:
            for launch, call in zip(launches, calls, strict=True):
                launch(call)

        return one_by_one


def largest(problems: Sequence[Problem]) -> Problem:
    return max(problems, key=lambda problem: problem.m * problem.n * problem.k)
