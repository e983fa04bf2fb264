"""Gathers each layer's curvature as its block is replayed, and rounds it once that is complete."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.calibration.curvature import Curvature, Routed
from narrowgemm.calibration.holding import Lender, wrapped
from narrowgemm.calibration.replay import probed
from narrowgemm.calibration.rounding import RoundedMatrix, RoundingTask, batch_size, round_all
from narrowgemm.calibration.targets import TargetLayer
from narrowgemm.formats.format import Format

# For each of a target's weights and each of its formats, the result of each matrix.
Results = dict[tuple[TargetLayer, int, Format], list[RoundedMatrix]]
# For each of a target's weights, each matrix's tokens and the amax of its input.
Sightings = dict[tuple[TargetLayer, int], list[tuple[int, float | None]]]


@contextlib.contextmanager
def checking_inputs(targets: Sequence[TargetLayer]) -> Iterator[None]:
    """Within it, the first layer that is given NaN or Inf raises."""
    names = {module: target.name for target in targets for module in target.modules}

    def check(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = next(iter([*args, *kwargs.values()])).detach()
        if x.numel() and not torch.stack(x.aminmax()).isfinite().all():
            raise FloatingPointError(
                f"the input of {names[module] or 'the model'} holds NaN or Inf"
            )
        return forward(*args, **kwargs)

    with wrapped(names, check):
        yield


class Observer:
    def __init__(self, targets: Sequence[TargetLayer], lender: Lender) -> None:
        self._lender = lender
        self._targets = {module: target for target in targets for module in target.modules}
        self._dense: dict[TargetLayer, Curvature] = defaultdict(Curvature)
        self._routed: dict[TargetLayer, Routed] = defaultdict(Routed)

    @property
    def is_empty(self) -> bool:
        return not self._dense and not self._routed

    def targets_in(self, block: Module) -> list[TargetLayer]:
        return list(dict.fromkeys(filter(None, map(self._targets.get, block.modules()))))

    @contextlib.contextmanager
    def watching(self, block: Module) -> Iterator[None]:
        """Replay one call of the block within it."""
        seen = []

        def watch(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            arguments = [each.detach().clone() for each in given]  # the model may overwrite them
            result, probe = probed(forward(*args, **kwargs))
            seen.append((module, arguments, probe))
            return result

        with wrapped([each for each in block.modules() if each in self._targets], watch):
            yield
        for module, arguments, probe in seen:
            target, gradient = self._targets[module], probe.grad
            if target.activation is not None:
                experts = len(getattr(module, target.weights[0].name))
                self._routed[target].add(arguments, gradient, experts)
            else:
                rows = None if gradient is None else gradient.reshape(-1, gradient.shape[-1])
                self._dense[target].add(arguments[0].reshape(-1, arguments[0].shape[-1]), rows)

    def finish(self, targets: Sequence[TargetLayer]) -> tuple[Results, Sightings]:
        """Rounds targets that will be called no more, and forgets their curvatures."""
        results: Results = defaultdict(list)
        sightings: Sightings = defaultdict(list)

        def round_together(matrices: list[tuple[TargetLayer, int, Tensor, Curvature]]) -> None:
            keys, tasks = [], []
            for target, index, values, curvature in matrices:
                if not curvature.is_finite:
                    raise ValueError(f"the gradient at {target.name} holds NaN or Inf")
                sightings[target, index].append((curvature.tokens, curvature.input_amax))
                for format in (weight := target.weights[index]).formats:
                    keys.append((target, index, format))
                    tasks.append(RoundingTask(values, curvature, weight, format))
            for key, result in zip(keys, round_all(tasks), strict=True):
                results[key].append(result)

        with contextlib.ExitStack() as held:
            dense = []
            for target in (each for each in targets if each.activation is None):
                parameters = held.enter_context(self._lender.originals(target.modules[0]))
                curvature = self._dense.pop(target, Curvature())
                dense.append((target, 0, target.weights[0].k_last(parameters), curvature))
            round_together(dense)
        for target in (each for each in targets if each.activation is not None):
            for matrices in self._experts(target):
                round_together(matrices)
        return results, sightings

    def _experts(
        self, target: TargetLayer
    ) -> Iterator[list[tuple[TargetLayer, int, Tensor, Curvature]]]:
        """A few experts at a time, since each has its own H."""
        assert target.activation is not None
        with self._lender.originals(target.modules[0]) as parameters:
            stacks = gate_up, down = [weight.k_last(parameters) for weight in target.weights]
            bias = parameters.get(f"{target.weights[0].name}_bias")
            routed = self._routed.pop(target, Routed())
            pairs = enumerate(routed.curvatures(gate_up, bias, down, target.activation))
            size = batch_size(gate_up.shape[1:], self._lender.device)
            while batch := list(itertools.islice(pairs, size)):
                yield [
                    (target, index, stacks[index][expert], curvature)
                    for expert, pair in batch
                    for index, curvature in enumerate(pair)
                ]
