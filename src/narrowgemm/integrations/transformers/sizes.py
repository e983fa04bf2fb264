"""Refuses a config whose sizes would exhaust memory or time, before anything so large is built.

No key is known by name, since every architecture has its own. Nor does a number's size condemn it:
a `rope_theta` of 10^9 is harmless, where as many layers or labels are not. So the config and the
model are first built on trial, with large numbers capped, and what grows with them is measured.
"""

import contextlib
import copy
import math
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel

from narrowgemm.checkpoint.faults import CheckpointError, brief
from narrowgemm.checkpoint.reader import Reader

# A loop of this many steps ends within seconds, so smaller numbers need no cap.
_LARGE = 2**20
_CAP = 2**13
# A model may have more than its checkpoint holds, as weights are tied or split. Within these bounds
# it is built, and the error, if any, names the tensor that is missing or of another shape.
_SLACK, _SPARE_PARAMETERS, _SPARE_VALUES = 4, 1000, 2**28
# What a model may allocate for tensors that are not stored, such as tables of positions.
_SPARE_BYTES = 2**31


class _TooManyParameters(BaseException):
    """No `except Exception` in a model's constructor can swallow it."""


def check_counts(
    reader: Reader,
    entries: dict[str, Any],
    make_config: Callable[[dict[str, Any]], PreTrainedConfig],
    model_class: type[PreTrainedModel],
) -> None:
    """Raises if a number in `entries` counts far more things than the checkpoint holds."""
    most = _SLACK * len(reader.entries) + _SPARE_PARAMETERS
    values = sum(math.prod(entry.shape) for entry in reader.entries.values())

    def build(trial: dict[str, Any]) -> PreTrainedModel:
        config = make_config(copy.deepcopy(trial))
        with _limiting_parameters(most), torch.device("meta"):
            return model_class(config)

    try:
        if _large_numbers(entries):
            stored = max(_length(value) for _, value in _values(entries))
            if _makes_longer_list(lambda: make_config(_capped(entries)), max(stored, _CAP // 2)):
                raise _refusal(reader, "makes a list of that length")
            with contextlib.suppress(Exception):  # the cap may be what the model objects to
                build(_capped(entries))
        model = build(entries)
    except _TooManyParameters:
        effect = f"gives the model over {most:,} parameters, for {len(reader.entries):,} tensors"
        raise _refusal(reader, effect) from None
    # ALBERT runs one layer this many times, so nothing that is built grows with it.
    if _is_large(getattr(model.config, "num_hidden_layers", None)):
        raise _refusal(reader, "is the model's depth")
    needed = sum(each.numel() for each in model.parameters())
    if needed > _SLACK * values + _SPARE_VALUES:
        raise _refusal(reader, f"gives the model {needed:,} weights, where {values:,} are stored")


def check_bytes(reader: Reader, unstored: dict[str, torch.Tensor]) -> None:
    """Raises if the meta tensors that loading must allocate and fill itself are too large."""
    if sum(each.nbytes for each in unstored.values()) > max(_SPARE_BYTES, reader.nbytes):
        name = max(unstored, key=lambda name: unstored[name].nbytes)
        raise _refusal(
            reader,
            f"gives the model's {brief(name)}, which is not stored, "
            f"the shape {tuple(unstored[name].shape)}",
        )


def _refusal(reader: Reader, effect: str) -> CheckpointError:
    large = _large_numbers(reader.config.entries)
    listed = ", ".join(f"{brief(key)} is {brief(value)}" for key, value in large)
    return CheckpointError(
        f"{reader.config.file} has an absurd size, which {effect}" + f": {listed}" * bool(large)
    )


@contextlib.contextmanager
def _limiting_parameters(most: int) -> Iterator[None]:
    thread, count = threading.get_ident(), 0

    def count_one(module: Module, name: str, parameter: object) -> None:
        nonlocal count
        if threading.get_ident() == thread and (count := count + 1) > most:
            raise _TooManyParameters

    with register_module_parameter_registration_hook(count_one):
        yield


def _makes_longer_list(make_config: Callable[[], PreTrainedConfig], limit: int) -> bool:
    """Whether building a config makes a list or dict over `limit`, if only to drop or reject it.

    A profile hook sees what each function returns, and what a config holds by then. It is set in a
    thread of its own, which leaves the caller's profiler alone.
    """
    longest = 0

    def watch(frame: FrameType, event: str, result: object) -> None:
        nonlocal longest
        if event == "return" and frame.f_globals.get("__name__", "").startswith("transformers."):
            owner = frame.f_locals.get("self")
            held = vars(owner).values() if PreTrainedConfig in type(owner).__mro__ else ()
            longest = max(longest, _length(result), *map(_length, held))
            if longest > limit:
                sys.setprofile(None)

    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(watch,)) as pool:
        pool.submit(make_config)  # the real build reports any error
    return longest > limit


def _length(value: object) -> int:
    return len(value) if isinstance(value, dict | list | tuple) else 0


def _values(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every value at any depth, with its dotted key."""
    yield key, value
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _values(each, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _values(each, key)


def _is_large(value: Any) -> bool:
    return isinstance(value, int) and value > _LARGE


def _large_numbers(entries: dict[str, Any]) -> list[tuple[str, int]]:
    return [(key, value) for key, value in _values(entries) if _is_large(value)][:10]


def _capped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _capped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_capped(each) for each in value]
    return _CAP if _is_large(value) else value
