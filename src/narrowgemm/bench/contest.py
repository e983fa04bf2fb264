"""Times one of our products beside torch's and the peers'. A peer that fails stops nothing."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from narrowgemm.bench import timing
from narrowgemm.bench.peers.base import Peer, RefusalError
from narrowgemm.bench.rows import PeerResult
from narrowgemm.bench.setup import Setup
from narrowgemm.operands.scaled_tensor import Operand, ScaledTensor
from narrowgemm.passes.relative_error import RelativeError

# Norm-wise. It is looser than our own bound, since some peers add split-K partials in 16 bits.
_PEER_TOLERANCE = 2.0**-6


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

    def __init__(self, peer: Peer, weights: Sequence[ScaledTensor]) -> None:
        self.peer, self._weights = peer, weights

    @functools.cached_property
    def _prepared(self) -> list[Any]:
        return [self.peer.prepare(each) for each in self._weights]

    def attempts(self, a: Operand, sizes: Tensor | None, truth: Tensor) -> dict[str, _Attempt]:
        modes = ("dense",) if sizes is None else self.peer.grouped_modes
        return {mode: self._attempt(a, sizes, truth, mode) for mode in modes}

    def _attempt(self, a: Operand, sizes: Tensor | None, truth: Tensor, mode: str) -> _Attempt:
        peer, (n, k) = self.peer, self._weights[0].shape[-2:]
        if peer.absence:
            return _Attempt("missing", peer.absence)
        if n % peer.n_multiple or k % peer.k_multiple:
            sides = f"N to be a multiple of {peer.n_multiple}, and K of {peer.k_multiple}"
            return _Attempt("refused", f"needs {sides}")
        try:
            calls, rows = peer.enter(self._prepared, a, sizes, mode)
            error = RelativeError()
            error.add(calls[0]()[rows], truth)
            if not error.value <= _PEER_TOLERANCE:
                allowed = f"{_PEER_TOLERANCE:.2e} is allowed"
                return _Attempt("wrong", f"is off by {error.value:.2e}, where {allowed}")
            return _Attempt("timed", "", error.value, timing.device_sampler(calls, a.device))
        except RefusalError as refusal:
            return _Attempt("refused", str(refusal))
        except Exception as failure:
            return _Attempt("failed", f"raised {type(failure).__name__}: {failure}")


class Contest:
    """Times products with one set of weights. `weights` holds the copies that a loop rotates."""

    def __init__(self, setup: Setup, weights: Sequence[ScaledTensor]) -> None:
        self._setup = setup
        self._rivals = [
            Rival(peer, weights) for peer in setup.peers if weights[0].format in peer.formats
        ]

    def run(
        self,
        ours: timing.Contender,
        plain: timing.Contender,
        a: Operand,
        truth: Tensor,
        sizes: Tensor | None = None,
        default: timing.Contender | None = None,
    ) -> Times:
        """`truth` is the product of `a` and the first copy; `sizes` counts each expert's rows.

        `default` is our own product without the option that `ours` has.
        """
        device = self._setup.device
        attempts = {rival.peer.name: rival.attempts(a, sizes, truth) for rival in self._rivals}
        own = [ours, plain] if default is None else [ours, plain, default]
        samplers = [timing.device_sampler(each, device) for each in own] + [
            attempt.sampler
            for modes in attempts.values()
            for attempt in modes.values()
            if attempt.sampler
        ]
        medians = timing.medians(samplers, device, self._setup.seconds, self._setup.settle_seconds)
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
