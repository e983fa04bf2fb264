"""A user's arguments for calibration, checked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.nn import Module

from narrowgemm.calibration.generation import can_write_text
from narrowgemm.errors import wrong_type

GENERATED = "generated"
DEFAULT_TOKENS = 32768
_TOKENS, _SEEDS = range(4, 2**24 + 1), range(2**63)


class Names(NamedTuple):
    """What messages call the arguments."""

    calibration: str = "calibration"
    tokens: str = "calibration_tokens"
    seed: str = "seed"
    bits: str = "bits"


_KEYWORDS = Names()


@dataclass(frozen=True)
class CalibrationSettings:
    tokens: int = DEFAULT_TOKENS
    seed: int = 0
    bits: float | None = None
    names: Names = _KEYWORDS

    def __post_init__(self) -> None:
        integers = [(self.names.tokens, self.tokens, _TOKENS), (self.names.seed, self.seed, _SEEDS)]
        for name, value, allowed in integers:
            if type(value) is not int:
                raise wrong_type(name, value, "an integer")
            if value not in allowed:
                raise ValueError(f"{name} is {value}; expected {allowed[0]} to {allowed[-1]}")
        if isinstance(self.bits, bool) or not isinstance(self.bits, int | float | None):
            raise wrong_type(self.names.bits, self.bits, "a number, such as 5.0")
        if self.bits is not None and not math.isfinite(self.bits):
            raise ValueError(f"{self.names.bits} is {self.bits}; expected a number, such as 5.0")

    def require_unused(self) -> None:
        """Without calibration, raises for a setting that would have no effect. A seed may stand."""
        if self.bits is not None or self.tokens != DEFAULT_TOKENS:
            name = self.names.tokens if self.bits is None else self.names.bits
            raise ValueError(f"{name} needs {self.names.calibration}, which is not given")


def checked_source(calibration: Any, model: Module, settings: CalibrationSettings) -> Any:
    """`quantize_model`'s `calibration`."""
    expected = f"{GENERATED!r}, or an iterable of the model's batches"
    if calibration is None:
        settings.require_unused()
    elif not isinstance(calibration, Iterable) and not hasattr(calibration, "__getitem__"):
        raise wrong_type("calibration", calibration, expected)
    elif not isinstance(calibration, str):
        if settings.tokens != DEFAULT_TOKENS:
            raise ValueError(f"calibration_tokens is for {GENERATED!r}; batches are all used")
    elif calibration != GENERATED:
        raise ValueError(f"calibration is {calibration!r}; expected {expected}")
    elif not can_write_text(model):
        raise ValueError(
            f"calibration is {GENERATED!r}, and a {type(model).__name__} is no causal language "
            "model of transformers; expected an iterable of its batches"
        )
    return calibration
