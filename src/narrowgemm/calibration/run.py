"""The steps of calibration: write text, run the batches, and round the blocks, last first."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from rich.progress import Progress
from torch.nn.attention import SDPBackend, sdpa_kernel

from narrowgemm.calibration import generation
from narrowgemm.calibration.batches import arguments_for, batches_of, each_batch
from narrowgemm.calibration.holding import Lender
from narrowgemm.calibration.observing import Observer, checking_inputs
from narrowgemm.calibration.outputs import backpropagate
from narrowgemm.calibration.replay import Tape
from narrowgemm.calibration.store import Store
from narrowgemm.calibration.targets import Finding, TargetLayer
from narrowgemm.formats.format import Format
from narrowgemm.progress import progress_bar

_TEXT, _STATE = "text", "state"
ROUNDING = "Rounding blocks"


def key_of(target: int, weight: int, format: Format) -> str:
    """Under which a store holds a weight's matrices. Both numbers are indices."""
    return f"{target}-{weight}-{format}".replace(":", "-")


def calibrate(
    lender: Lender,
    targets: Sequence[TargetLayer],
    source: int | Iterable[Any],
    seed: int,
    store: Store,
) -> dict[str, list[Finding]]:
    """Leaves the rounded weights in `store`, and the model as it was.

    Args:
        source: batches, or the number of tokens that the model is to write.

    Returns:
        For each target's name, a finding for each of its weights.
    """
    with _repeatable(lender.device), lender.running(), progress_bar() as progress:
        run = _Run(lender, targets, seed, store, progress)
        if len(run.findings) < len(targets):
            modules = [module for target in targets for module in target.modules]
            with tempfile.TemporaryFile(dir=store.folder) as file:
                tape = Tape([*lender.blocks, *modules], file)
                batches = (
                    run.write_text(source) if isinstance(source, int) else list(each_batch(source))
                )
                run.round_blocks(tape, run.record(tape, batches))
    return {name: [Finding(*each) for each in found] for name, found in run.findings.items()}


class _Run:
    def __init__(
        self,
        lender: Lender,
        targets: Sequence[TargetLayer],
        seed: int,
        store: Store,
        progress: Progress,
    ) -> None:
        self._lender, self._targets, self._seed, self._store = lender, targets, seed, store
        self._progress, self._task = progress, progress.add_task("")
        self._observer = Observer(targets, lender)
        self._indices = {target: index for index, target in enumerate(targets)}
        state: Any = store.read(_STATE) if store.has(_STATE) else (0, None, {})
        self._rounds_done, self._gradients, self.findings = state

    def write_text(self, tokens: int) -> list[Any]:
        model = self._lender.model
        if not self._store.has(_TEXT):
            self._begin("Writing calibration text", generation.steps_for(model, tokens))
            with self._checking("as it writes calibration text"):
                text = generation.generate(
                    model, tokens, self._seed, self._lender.device, self._advance
                )
            self._store.write(_TEXT, text)
        return batches_of(self._store.read(_TEXT).tolist(), self._lender.device)

    def record(self, tape: Tape, batches: list[Any]) -> int:
        """Returns the number of rows in all the outputs."""
        if not batches:
            raise ValueError("calibration has no batch; expected at least one")
        model, generator, rows = self._lender.model, torch.Generator().manual_seed(self._seed), 0
        self._begin("Running the model", len(batches))
        for number, batch in enumerate(batches):
            args, kwargs = arguments_for(model, batch, self._lender.device)
            with self._checking(f"in batch {number} of calibration"), tape.recording():
                rows += backpropagate(
                    model(*args, **kwargs), kwargs.get("attention_mask"), generator
                )
            self._advance()
        if not rows:
            raise ValueError(
                "the model's output has no row with a gradient, which calibration needs to tell "
                "what an error costs; expected batches with tokens, and an output in floating point"
            )
        return rows

    def round_blocks(self, tape: Tape, rows: int) -> None:
        rounds, observer = tape.rounds(), self._observer
        inside = [observer.targets_in(calls[0].block) for calls in rounds]
        last_round = {target: number for number, found in enumerate(inside) for target in found}
        if self._gradients is not None:
            tape.restore(self._gradients)
            self._gradients = None
        self._begin(ROUNDING, len(rounds), self._rounds_done)
        for number in range(self._rounds_done, len(rounds)):
            with self._lender.holding(block := rounds[number][0].block):
                for call in rounds[number]:
                    with observer.watching(block):
                        tape.replay(call)
            self._finish([each for each in inside[number] if last_round[each] == number], rows)
            if self._store.is_resumable and observer.is_empty:
                self._store.write(_STATE, (number + 1, tape.gradients(), self.findings))
            self._advance()
        for target in self._targets:
            if target.name not in self.findings:
                self._finish([target], rows)

    def _finish(self, targets: list[TargetLayer], rows: int) -> None:
        results, sightings = self._observer.finish(targets)
        for target in targets:
            self.findings[target.name] = []
            for index, weight in enumerate(target.weights):
                losses = {}
                for format in weight.formats:
                    matrices, each_loss = zip(*results[target, index, format], strict=True)
                    key = key_of(self._indices[target], index, format)
                    self._store.write_matrices(key, matrices)
                    losses[str(format)] = sum(each_loss) / rows
                tokens, amaxes = zip(*sightings[target, index], strict=True)
                amax = max((each for each in amaxes if each is not None), default=None)
                self.findings[target.name].append((list(tokens), amax, losses))

    @contextlib.contextmanager
    def _checking(self, when: str) -> Iterator[None]:
        try:
            with checking_inputs(self._targets):
                yield
        except FloatingPointError as error:
            raise ValueError(f"{error}, {when}") from None

    def _begin(self, description: str, total: int, done: int = 0) -> None:
        self._progress.update(
            self._task, description=description, total=total, completed=done, refresh=True
        )

    def _advance(self) -> None:
        self._progress.update(self._task, advance=1, refresh=True)


@contextlib.contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Sets aside the caller's modes, and chooses kernels that add in a fixed order."""
    settings: Any = torch.utils.deterministic
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True, warn_only=True)
        undo.callback(
            setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory
        )
        settings.fill_uninitialized_memory = False
        if device.type != "cpu":
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))  # the others' gradients use atomics
            undo.enter_context(warnings.catch_warnings())
            # These vary only across streams, on a single vector, or on fractions. None occurs here.
            warnings.filterwarnings("ignore", ".*(CuBLAS|cumsum|histc).*")
        yield
