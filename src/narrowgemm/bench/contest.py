"""Times one of our products beside torch's and the peers'. A peer that fails stops nothing."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm.bench import timing
from narrowgemm.bench.checks import grouped_truth
from narrowgemm.bench.peers.base import Peer, RefusalError
from narrowgemm.bench.rows import PeerResult
from narrowgemm.bench.setup import Setup
from narrowgemm.bench.stacks import values_of
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.passes.relative_error import RelativeError


class Times(NamedTuple):
    ours: float
    plain: float
    peers: dict[str, PeerResult]
    default: float | None = None


class _Attempt(NamedTuple):
    """One mode of a peer. It has a sampler only if its result was right."""

    status: str
    note: str = ""
    error: float | None = None
    sampler: timing.Sampler | None = None


class Rival:
    """A peer, with its own form of each copy of the weights."""

    def __init__(self, setup: Setup, peer: Peer, weights: Sequence[ScaledTensor]) -> None:
        self._setup, self.peer, self._weights = setup, peer, weights

    @functools.cached_property
    def _prepared(self) -> list[Any]:
        return [self.peer.prepare(each) for each in self._weights]

    @functools.cached_property
    def _other_values(self) -> Tensor | None:
        """As a stack, if the peer runs on other weights than ours."""
        weights = self.peer.stand_in(self._weights[0])
        if weights is self._weights[0]:
            return None
        return values_of(weights) if weights.ndim == 3 else weights.dequantize(torch.float32)[None]

    def attempts(self, a: Operand, sizes: Sequence[Tensor], truth: Tensor) -> dict[str, _Attempt]:
        modes = self.peer.grouped_modes if sizes else ("dense",)
        return {mode: self._attempt(a, sizes, truth, mode) for mode in modes}

    def _attempt(self, a: Operand, sizes: Sequence[Tensor], truth: Tensor, mode: str) -> _Attempt:
        peer = self.peer
        if peer.absence:
            return _Attempt("missing", peer.absence)
        if not peer.takes(*self._weights[0].shape[-2:]):
            sides = f"N to be a multiple of {peer.n_multiple}, and K of {peer.k_multiple}"
            return _Attempt("refused", f"needs {sides}")
        if (values := self._other_values) is not None:
            truth = grouped_truth(a, values, sizes[0] if sizes else torch.tensor([len(a)]))
        try:
            routings: Sequence[Tensor | None] = [*sizes] if sizes else [None]
            entered = [peer.enter(self._prepared, a, each, mode) for each in routings]
            calls = timing.in_turn([each.calls for each in entered])
            error = RelativeError()
            error.add(calls[0]()[entered[0].rows], truth)
            if not error.value <= peer.tolerance:
                allowed = f"{peer.tolerance:.2e} is allowed"
                return _Attempt("wrong", f"is off by {error.value:.2e}, where {allowed}")
            sampler = timing.device_sampler(calls, a.device, self._setup.calls_per_graph)
            return _Attempt("timed", "", error.value, sampler)
        except RefusalError as refusal:
            return _Attempt("refused", str(refusal))
        except Exception as failure:
            return _Attempt("failed", f"raised {type(failure).__name__}: {failure}")


class Contest:
    """Times products with one set of weights. `weights` holds the copies that a loop rotates."""

    def __init__(self, setup: Setup, weights: Sequence[ScaledTensor]) -> None:
        self._setup = setup
        self._rivals = [
            Rival(setup, peer, weights) for peer in setup.peers if weights[0].format in peer.formats
        ]

    def run(
        self,
        ours: timing.Contender,
        plain: timing.Contender,
        a: Operand,
        truth: Tensor,
        sizes: Sequence[Tensor] = (),
        default: timing.Contender | None = None,
    ) -> Times:
        """`truth` is the product of `a` and the first copy, under the first of any `sizes`.

        Each of those counts every expert's rows, and calls rotate through them as through the
        copies. `default` is our own product without the option that `ours` has.
        """
        device, least_calls = self._setup.device, self._setup.calls_per_graph
        attempts = {rival.peer.name: rival.attempts(a, sizes, truth) for rival in self._rivals}
        own = [ours, plain] if default is None else [ours, plain, default]
        samplers = [timing.device_sampler(each, device, least_calls) for each in own] + [
            attempt.sampler
            for modes in attempts.values()
            for attempt in modes.values()
            if attempt.sampler
        ]
        medians = self._setup.medians(samplers)
        times = dict(zip(samplers, medians, strict=True))
        peers = {name: _result(modes, times) for name, modes in attempts.items()}
        return Times(
            times[samplers[0]], times[samplers[1]], peers, None if default is None else medians[2]
        )


def _result(attempts: dict[str, _Attempt], times: dict[timing.Sampler, float]) -> PeerResult:
    """A peer's time is that of its fastest mode with a right result."""
    timed = {mode: times[each.sampler] for mode, each in attempts.items() if each.sampler}
    notes = {mode: each.note for mode, each in attempts.items() if each.note}
    if not timed:
        first = next(iter(attempts.values()))
        return PeerResult(first.status, "; ".join(dict.fromkeys(notes.values())))
    best = min(timed, key=timed.__getitem__)
    note = "; ".join(f"in its {mode} mode {note}" for mode, note in notes.items())
    return PeerResult("timed", note, timed[best], attempts[best].error, best, timed)
