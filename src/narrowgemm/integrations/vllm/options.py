"""The settings that a user gives in vLLM's `additional_config`.

They stand there, and not in variables of our own, because vLLM keys its cache of compiled graphs
on that config, as it does on VLLM_BATCH_INVARIANT.
"""

from typing import Any, NamedTuple

from narrowgemm.enums import PRECISIONS
from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.integrations.vllm import NAME
from narrowgemm.nn.settings import DEFAULT_SETTINGS, Settings


class ServingOptions(NamedTuple):
    """`activations` is as in `from_pretrained`."""

    settings: Settings
    activations: bool


def read_options(additional_config: Any, batch_invariant: bool) -> ServingOptions:
    where = f"--additional-config {NAME}"
    given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
    if not isinstance(given, dict):
        raise wrong_type(where, given, 'an object, such as {"precision": "fast"}')
    for key in given:
        require_one_of(f"a key of {where}", key, ("precision", "activations"))
    precision = given.get("precision", DEFAULT_SETTINGS.precision)
    require_one_of(f"{where}.precision", precision, PRECISIONS)
    activations = given.get("activations", False)
    if not isinstance(activations, bool):
        raise wrong_type(f"{where}.activations", activations, "true or false")
    return ServingOptions(Settings(precision, batch_invariant), activations)
