"""How a model is to be packed. `quantize_model` and the command take the same `Options`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from narrowgemm.errors import require_bool, require_one_of
from narrowgemm.formats.format import NAMED_FORMATS, NVFP4, Format, as_format
from narrowgemm.formats.rules import as_rule, model_rule, rules_for
from narrowgemm.nn.names import as_patterns
from narrowgemm.nn.optional_parts import Part

# In a mix, the name that stands for every layer that no other name covers.
OTHER_LAYERS = "*"
INCLUDABLE = tuple(dict.fromkeys(part.word for part in Part if part.word))
Weights = Format | str | Mapping[str, Format | str]

# The inputs that servers have a kernel for, with weights of each format. NVFP4's would need
# calibration, so it has no row.
_USUAL_INPUTS = {
    "mxfp4": "mxfp8",
    "mxfp6_e2m3": "mxfp8",
    "mxfp8": "mxfp8",
    "fp8_tensor": "fp8_tensor",
    "fp8_row": "fp8_row",
    "fp8_1x128": "fp8_1x128",
    "fp8_128x128": "fp8_1x128",
}


class Packing(NamedTuple):
    """How one matrix, or one stack of experts' matrices, is packed.

    Attributes:
        is_named: a name of the mix gave it its format, so a budget of bits may not change that.
    """

    format: Format
    activations: Format | None = None
    scale_rule: str | None = None
    is_named: bool = False


class ArgumentNames(NamedTuple):
    """What messages call the options."""

    weights: str = "weights"
    activations: str = "activations"
    skip: str = "skip"
    include: str = "include"


KEYWORDS = ArgumentNames()


@dataclass(frozen=True)
class Options:
    """`Options.of` makes one from a user's arguments, and checks them.

    Attributes:
        format: that of the layers that `named` does not cover.
        named: patterns, as in `skip`, each with its format. Of two, the later wins.
        include: words of `INCLUDABLE`, for parts to pack that are left by default.
    """

    format: Format = NVFP4
    named: tuple[tuple[str, Format], ...] = ()
    activations: Format | None = None
    skip: tuple[str, ...] = ()
    scale_rule: str | None = None
    share_scales: bool = True
    include: tuple[str, ...] = ()
    arguments: ArgumentNames = KEYWORDS

    @classmethod
    def of(
        cls,
        weights: Weights = NVFP4,
        activations: Format | str | None = None,
        *,
        skip: str | Iterable[str] = (),
        include: str | Iterable[str] = (),
        scale_rule: str | None = None,
        share_scales: bool = True,
        arguments: ArgumentNames = KEYWORDS,
    ) -> Self:
        """The arguments are those of `quantize_model`."""
        given = weights if isinstance(weights, Mapping) else {OTHER_LAYERS: weights}
        if "" in as_patterns(arguments.weights, given):
            raise ValueError(f"a name in {arguments.weights} is empty; expected a layer's, or '*'")
        named = {name: as_format(format, arguments.weights) for name, format in given.items()}
        require_bool("share_scales", share_scales)
        for word in (include := as_patterns(arguments.include, include)):
            require_one_of(arguments.include, word, INCLUDABLE)
        options = cls(
            named.pop(OTHER_LAYERS, NVFP4),
            tuple(named.items()),
            None if activations is None else as_format(activations, arguments.activations),
            as_patterns(arguments.skip, skip),
            scale_rule,
            share_scales,
            include,
            arguments,
        )
        if not any(scale_rule in list(rules_for(format)) for format in options.formats):
            as_rule(scale_rule, options.format)  # which raises, unless it is None
        return options

    @property
    def formats(self) -> list[Format]:
        """Every format of weights that is asked for."""
        return list(dict.fromkeys([self.format, *(format for _, format in self.named)]))

    def packing(self, format: Format, parts: Iterable[Part] = ()) -> Packing:
        """For a layer in `format`, which is or is inside `parts`.

        In a mix, a scale rule serves the formats that have it. Heads, routers and embeddings are
        packed to save memory, and keep their inputs as they are.
        """
        rule = self.scale_rule if self.scale_rule in list(rules_for(format)) else model_rule(format)
        is_weight_only = any(part != Part.tower for part in parts)
        return Packing(format, None if is_weight_only else self._activations_for(format), rule)

    def reasons_to_leave(self, parts: Iterable[Part]) -> list[str]:
        return [part.reason for part in parts if part.word not in self.include]

    def _activations_for(self, format: Format) -> Format | None:
        """No server pairs NVFP4 with another format, so the other formats of a mix avoid that."""
        inputs = self.activations
        if inputs is None or format == self.format or (format == NVFP4) == (inputs == NVFP4):
            return inputs
        return NAMED_FORMATS.get(_USUAL_INPUTS.get(str(format), ""))
