"""Calibrates the layers that are to be packed, and then serves as their `Rounding`."""

import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm import conventions
from narrowgemm.calibration.holding import Lender, Streamed
from narrowgemm.calibration.run import calibrate, key_of
from narrowgemm.calibration.scales import input_scale_for, takes_input_scale
from narrowgemm.calibration.settings import CalibrationSettings
from narrowgemm.calibration.store import Store
from narrowgemm.calibration.targets import FEWEST_TOKENS, TargetLayer, Weight
from narrowgemm.formats.format import Format
from narrowgemm.nn.budget import WIDER_FORMAT, Budget, Packings
from narrowgemm.nn.fused import activate
from narrowgemm.nn.offloading import offloads
from narrowgemm.nn.options import Options, Packing
from narrowgemm.nn.rounding import Rounded, Site, to_nearest
from narrowgemm.nn.siblings import amax_of, merged, sibling_groups
from narrowgemm.nn.walking import Layer
from narrowgemm.operands.joining import stack

_EXPERT_NUMBER = re.compile(rf"(?<=\b{conventions.EXPERTS}\.)\d+\.")


class Calibration:
    """The layers of `packings` may be those of a skeleton of `model`. They go by their names.

    Attributes:
        packings: after `run`, with the formats that a budget of bits chose.
        kl: after `run`, what each layer is estimated to add to the KL divergence, the most first.
        uncalibrated: after `run`, why each layer or expert that is rounded to nearest is so.
    """

    def __init__(
        self, model: Module, packings: Packings, options: Options, settings: CalibrationSettings
    ) -> None:
        self._model, self._options, self._settings = model, options, settings
        order = {name: i for i, (name, _) in enumerate(model.named_modules(remove_duplicate=False))}
        self.packings = dict(sorted(packings.items(), key=lambda item: order[item[0].names[0]]))
        self.kl: dict[str, float] = {}
        self.uncalibrated: dict[str, str] = {}
        # Of layers that have one weight, the first is calibrated, and stands for them all.
        self._ties = self._find_ties()
        self._leaders = {
            name: first
            for first, tied in self._ties.items()
            for each in tied
            for name in each.names
        }
        self._fused = self._find_fused()
        self._budget = None
        if settings.bits is not None:
            groups = [[each for one in group for each in self._ties[one]] for group in self._fused]
            name = settings.names.bits
            self._budget = Budget(settings.bits, name, options.format, self.packings, groups)

    def run(
        self,
        source: str | Iterable[Any],
        store: Store,
        streamed: Mapping[Module, Streamed] | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`source` is "generated", or batches. See `Lender` for the last two arguments."""
        modules = [self._module(layer) for tied in self._ties.values() for layer in tied]
        streamed = _offloaded(self._model) if streamed is None else streamed
        lender = Lender(self._model, modules, streamed, device)
        amaxes = self._shared_amaxes(lender)
        targets = [self._target(layer, amaxes.get(layer)) for layer in self._ties]
        batches = self._settings.tokens if isinstance(source, str) else source
        findings = calibrate(lender, targets, batches, self._settings.seed, store)
        self._findings = {layer: findings[layer.names[0]] for layer in self._ties}
        self._indices = {layer: index for index, layer in enumerate(self._ties)}
        # The command asks for one expert at a time, of two stacks by turns.
        self._read = functools.lru_cache(maxsize=2)(store.read_matrices)
        self._input_amaxes = self._shared_input_amaxes()
        for layer in self._budget.spend(self._gain_of) if self._budget else ():
            self.packings[layer] = tuple(map(self._widened, self.packings[layer]))
        self._report()

    def __call__(
        self, site: Site, values: Tensor, packing: Packing, global_scale: float | None
    ) -> Rounded:
        if (layer := self._leaders.get(site.module)) is None:
            return to_nearest(site, values, packing, global_scale)
        key = key_of(self._indices[layer], site.matrix, packing.format)
        matrices = self._read(key, packing.format, values.shape[-2:])
        weight = stack(matrices) if values.ndim > 2 else matrices[site.expert or 0]
        input_scale = _input_scale(self._input_amaxes[layer, site.matrix], values, packing)
        return Rounded(weight.to(values.device), input_scale)

    def dynamic_inputs(self) -> Iterator[tuple[Module, Format | None]]:
        """After `run`, each layer that has no static input scale, since it had no input."""
        for layer, packings in self.packings.items():
            leader = self._leaders.get(layer.names[0])
            if leader is None or self._input_amaxes[leader, 0] is None:
                yield from ((self._module(layer), each.activations) for each in packings)

    def _module(self, layer: Layer) -> Module:
        return self._model.get_submodule(layer.names[0])

    def _widened(self, packing: Packing) -> Packing:
        """A layer whose inputs stay in float, such as a task's head, keeps them so."""
        wider = self._options.packing(WIDER_FORMAT)
        return wider if packing.activations else wider._replace(activations=None)

    def _find_ties(self) -> dict[Layer, list[Layer]]:
        by_weight = defaultdict(list)
        for layer, packings in self.packings.items():
            matrix = layer.matrices[0]
            by_weight[id(matrix.weight), matrix.transposed, packings].append(layer)
        ties = {}
        for tied in by_weight.values():
            if reason := next(filter(None, map(_exemption, tied)), None):
                self.uncalibrated |= {layer.names[0]: reason for layer in tied}
            else:
                ties[tied[0]] = tied
        return ties

    def _find_fused(self) -> list[list[Layer]]:
        """Layers that a server runs as one product. Each other layer is a group of its own."""
        sizes = {name: each.in_features for name, each in self._leaders.items() if each.is_dense}
        groups = sibling_groups(sizes, self._model)
        fused = [[self._leaders[name] for name in group] for group in groups]
        return merged([*([layer] for layer in self._ties), *fused])

    def _shared_amaxes(self, lender: Lender) -> dict[Layer, float]:
        """For the layers that share a global scale. It reads and checks every weight."""
        shared: dict[Layer, float] = {}
        for group in self._fused:
            amaxes = {layer: self._checked_amax(layer, lender) for layer in group}
            scaled = [each for each in group if self.packings[each][0].format.scale == "e4m3"]
            if self._options.share_scales and len(scaled) > 1:
                shared |= dict.fromkeys(scaled, max(amaxes[each] for each in scaled))
        return shared

    def _checked_amax(self, layer: Layer, lender: Lender) -> float:
        with lender.originals(self._module(layer)) as parameters:
            amaxes = {each.name: float(amax_of(parameters[each.name])) for each in layer.matrices}
        for name in (name for name, amax in amaxes.items() if not math.isfinite(amax)):
            where = f"{layer.names[0]}.{name}".lstrip(".")
            skip = self._options.arguments.skip
            raise ValueError(f"{where} holds NaN or Inf; expected finite values, or it in {skip}")
        return max(amaxes.values())

    def _target(self, layer: Layer, shared_amax: float | None) -> TargetLayer:
        may_widen = self._budget is not None and layer in self._budget.candidates
        wider = [self._options.packing(WIDER_FORMAT)] * may_widen
        weights = tuple(
            Weight(
                matrix.name,
                matrix.transposed,
                {each.format: each.scale_rule for each in (packing, *wider)},
                shared_amax,
            )
            for matrix, packing in zip(layer.matrices, self.packings[layer], strict=True)
        )
        modules = tuple(map(self._module, self._ties[layer]))
        return TargetLayer(layer.names[0], modules, weights, _activation(layer))

    def _shared_input_amaxes(self) -> dict[tuple[Layer, int], float | None]:
        """Fused layers have one input. Experts share the largest, which suits one that saw none."""
        kin = defaultdict(list)
        for layer in self._ties:
            kin[_EXPERT_NUMBER.sub("", layer.names[0])].append(layer)
        shared: dict[tuple[Layer, int], float | None] = {}
        for group in merged([*self._fused, *kin.values()]):
            for index in range(len(group[0].matrices)):
                found = [self._findings[layer][index].input_amax for layer in group]
                amax = max((each for each in found if each is not None), default=None)
                shared |= {(layer, index): amax for layer in group}
        return shared

    def _kl_of(self, layer: Layer, instead: Format | None = None) -> float:
        pairs = zip(self._findings[layer], self.packings[layer], strict=True)
        return sum(finding.kl[str(instead or packing.format)] for finding, packing in pairs)

    def _gain_of(self, layer: Layer) -> float:
        return self._kl_of(layer) - self._kl_of(layer, WIDER_FORMAT) if layer in self._ties else 0.0

    def _report(self) -> None:
        kl = {}
        for layer, findings in self._findings.items():
            name, tokens = layer.names[0], findings[0].tokens
            if max(tokens) >= FEWEST_TOKENS:
                kl[name] = self._kl_of(layer)
            for expert, count in enumerate(tokens):
                if count < FEWEST_TOKENS:
                    where = name if layer.is_dense else f"{name}.{expert}".lstrip(".")
                    seen = f"fewer than {FEWEST_TOKENS} tokens" if count else "no token"
                    self.uncalibrated[where] = f"it saw {seen}"
        self.kl = dict(sorted(kl.items(), key=lambda item: -item[1]))


def shapes_of_calibration(
    site: Site, values: Tensor, packing: Packing, global_scale: float | None
) -> Rounded:
    """The `Rounding` for a model on the meta device, which leaves room for static input scales."""
    weight = to_nearest(site, values, packing, global_scale).weight
    return Rounded(weight, _input_scale(1.0, values, packing))


def _input_scale(amax: float | None, values: Tensor, packing: Packing) -> Tensor | None:
    if amax is None or packing.activations is None or not takes_input_scale(packing.activations):
        return None
    amaxes = torch.full(values.shape[:-2], amax, dtype=torch.float32, device="cpu")
    return input_scale_for(packing.activations, amaxes).to(values.device)


def _exemption(layer: Layer) -> str | None:
    """Why a layer is not calibrated, whatever the batches."""
    if layer.is_table:
        return "it is an embedding, or is tied to one"
    if layer.names[0].rpartition(".")[2] in conventions.OUTPUT_HEADS:
        return "it is the output head, whose gradients are too large to keep"
    return "it is empty" if layer.matrices[0].weight.numel() == 0 else None


def _activation(layer: Layer) -> Callable[[Tensor], Tensor] | None:
    if layer.experts is None:
        return None
    return functools.partial(activate, activation=layer.experts.activation)


def _offloaded(model: Module) -> dict[Module, Streamed]:
    """The modules whose parameters are kept elsewhere."""

    def streamed(module: Module, read: Callable[[str], Tensor]) -> Streamed:
        names = [name for name, each in module.named_parameters(recurse=False) if each.is_meta]
        return lambda: contextlib.nullcontext({name: read(name) for name in names})

    return {module: streamed(module, each.read) for module, each in offloads(model).items()}
