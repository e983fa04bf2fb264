"""What a checkpoint that we write will hold, and what a loader makes of that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from narrowgemm.checkpoint.experts import Member, as_member
from narrowgemm.formats.format import NVFP4, Format


class Loader(StrEnum):
    narrowgemm = "narrowgemm"
    transformers = "transformers"
    vllm = "vllm"
    sglang = "sglang"

    @property
    def label(self) -> str:
        return {Loader.vllm: "vLLM", Loader.sglang: "SGLang"}.get(self, self.value)


class Outcome(StrEnum):
    opens = "opens"
    fails = "fails"  # with an error of its own
    misreads = "misreads"  # it would run a wrong model, so the config is written to make it fail
    unchecked = "unchecked"  # as `misreads`, unless the user names this loader


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


OPENS = Verdict(Outcome.opens)


def verdict_from(misreadings: Iterator[str], failures: Iterator[str]) -> Verdict:
    """A misreading outranks a failure, which an option or a later release may get past."""
    for outcome, reasons in ((Outcome.misreads, misreadings), (Outcome.fails, failures)):
        for reason in reasons:
            return Verdict(outcome, reason)
    return OPENS


@dataclass(frozen=True)
class PackedLayer:
    """One matrix. `name` is its layer's, as the checkpoint spells it. Both scales multiply."""

    name: str
    format: Format
    shape: tuple[int, ...]
    activations: Format | None = None
    global_scale: float | None = None
    input_scale: float | None = None

    @property
    def member(self) -> Member | None:
        """Its place among a mixture's experts, if it is one of their projections."""
        member = as_member(f"{self.name}.weight")
        return member if member and "expert" in member.module else None

    @property
    def lacks_calibration(self) -> bool:
        return self.activations == NVFP4 and self.input_scale is None


@dataclass
class Contents:
    """`floats` names the layers that are not packed, and `float_tensors` all such tensors."""

    config: Mapping[str, Any]
    packed: dict[str, PackedLayer] = field(default_factory=dict)
    floats: set[str] = field(default_factory=set)
    float_tensors: set[str] = field(default_factory=set)
    cache_scheme: Mapping[str, Any] | None = None
    has_adapter: bool = False

    @property
    def experts(self) -> list[PackedLayer]:
        return [layer for layer in self.packed.values() if layer.member]

    @property
    def groups(self) -> list[list[PackedLayer]]:
        """The layers of each scheme.

        The first is the scheme of every layer that the config does not name. transformers and vLLM
        take it for the experts', so theirs comes first, or else the commonest.
        """
        alike = defaultdict(list)
        for layer in self.packed.values():
            alike[layer.format, layer.activations, layer.input_scale is None].append(layer)
        return sorted(
            alike.values(),
            key=lambda group: (-sum(bool(each.member) for each in group), -len(group)),
        )

    @property
    def model_types(self) -> set[str]:
        """The model's own, and those of its parts, such as a multimodal model's text model."""
        configs = [self.config, *(each for each in self.config.values() if isinstance(each, dict))]
        return {kind for each in configs if isinstance(kind := each.get("model_type"), str)}

    def add_float(self, name: str, axes: int) -> None:
        self.float_tensors.add(name)
        layer, _, last = name.rpartition(".")
        if (axes == 2 and last == "weight") or (axes == 3 and "expert" in layer):
            self.floats.add(layer)
