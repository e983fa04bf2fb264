"""Runs trials, and goes on after any failure.

A faulty GPU kernel can hang or lose the CUDA context, so trials may run in child processes.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import auto
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

import torch

from narrowgemm.enums import Choice

# A process takes as long to start as a few compilations do.
_TRIALS_PER_PROCESS = 9
_PATIENCE_SECONDS = 120


class AnyTrial(Protocol):
    """It is hashable and can be pickled, and its `str` describes it."""

    @property
    def subject(self) -> str:
        """The kernel or function that it tries."""

    def fault(self, device: torch.device) -> str | None:
        """What is wrong with the result, if anything."""


class TrialStatus(Choice):
    right = auto()
    wrong = auto()
    failed = auto()  # there was no result


class TrialResult(NamedTuple):
    trial: AnyTrial
    status: TrialStatus
    message: str = ""


def run_trials(
    trials: Sequence[AnyTrial],
    device: torch.device,
    processes: int,
    tell: Callable[[TrialResult], None],
) -> None:
    """Calls `tell` with each outcome: from other threads, unless `processes` is 0."""
    if not processes:
        for trial in trials:
            tell(_attempt(trial, device))
        return

    ended = threading.Event()

    def run_share(share: Sequence[AnyTrial]) -> None:
        while share and not ended.is_set():
            for outcome in _in_a_process(share, device):
                tell(outcome)
                share = share[1:]

    # Dealt out in turn, so that a kernel that is slow to compile is spread over all the shares.
    count = min(processes, -(-len(trials) // _TRIALS_PER_PROCESS))
    with ThreadPoolExecutor(processes) as threads:
        try:
            list(threads.map(run_share, [trials[first::count] for first in range(count)]))
        finally:
            ended.set()  # an interruption kills the processes, and none must take their place


def _attempt(trial: AnyTrial, device: torch.device) -> TrialResult:
    try:
        fault = trial.fault(device)
    except Exception as error:
        return TrialResult(trial, TrialStatus.failed, f"{type(error).__name__}: {error}")
    return (
        TrialResult(trial, TrialStatus.wrong, fault)
        if fault
        else TrialResult(trial, TrialStatus.right)
    )


def _in_a_process(trials: Sequence[AnyTrial], device: torch.device) -> Iterator[TrialResult]:
    """Yields outcomes until a trial hangs, kills the process or loses its CUDA context."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(trials, device, sender), daemon=True)
    child.start()
    sender.close()
    try:
        for trial in trials:
            if not receiver.poll(_PATIENCE_SECONDS):
                yield TrialResult(
                    trial, TrialStatus.failed, f"It had not ended after {_PATIENCE_SECONDS} s."
                )
                return
            try:
                outcome, usable = receiver.recv()
            except EOFError:
                child.join()
                yield TrialResult(
                    trial, TrialStatus.failed, f"Its process died, with status {child.exitcode}."
                )
                return
            yield outcome
            if not usable:
                return
    finally:
        child.kill()
        child.join()
        receiver.close()


def _serve(trials: Sequence[AnyTrial], device: torch.device, sender: Connection) -> None:
    os.dup2(2, 1)  # what a trapping kernel prints must stay out of the report
    torch.set_num_threads(2)
    for trial in trials:
        outcome = _attempt(trial, device)
        sender.send((outcome, _is_usable(device)))


def _is_usable(device: torch.device) -> bool:
    """After a trap or a stray address, every later call in a CUDA context fails."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
