"""The exceptions that are this library's own, and the wording of the common ones."""

import difflib
from collections.abc import Collection

import torch


class UnsupportedError(RuntimeError):
    """The call is well formed, but the backend or kernel that was asked for cannot serve it."""


class CompileError(RuntimeError):
    """A compiler refused one of our kernels. The message holds its log."""


class WrongResultError(Exception):
    """A kernel broke the precision contract."""


def require_one_of(
    argument: str, value: object, choices: Collection[object], expected: str | None = None
) -> None:
    """`expected` describes the choices, where they are too many to list."""
    for choice in choices:
        if value == choice:
            return
    expected = expected or "one of " + ", ".join(repr(choice) for choice in choices)
    raise ValueError(f"{argument} is {value!r}; expected {expected}{_suggestion(value, choices)}")


def _suggestion(value: object, choices: Collection[object]) -> str:
    """The names that are spelt much like `value`, or else those that contain it."""
    if not isinstance(value, str) or not value:
        return ""
    typed, names = value.lower(), [choice for choice in choices if isinstance(choice, str)]
    near = difflib.get_close_matches(typed, names) or [name for name in names if typed in name]
    return f". Did you mean {' or '.join(map(repr, near))}?" if near else ""


def require_tensor(
    argument: str, value: object, dtypes: Collection[torch.dtype] = (), expected: str = "a tensor"
) -> torch.Tensor:
    """One that sizes and strides describe, of one of `dtypes` if any are given."""
    if not isinstance(value, torch.Tensor):
        raise wrong_type(argument, value, expected)
    if value.is_nested or value.layout != torch.strided:
        fault = "is nested" if value.is_nested else f"has layout {value.layout}"
        raise TypeError(f"{argument} {fault}; expected a dense, strided tensor")
    if dtypes and value.dtype not in dtypes:
        raise wrong_dtype(argument, value.dtype, dtypes)
    return value


def wrong_type(argument: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{argument} is a {type(value).__name__}; expected {expected}")


def wrong_dtype(argument: str, dtype: object, choices: Collection[object]) -> TypeError:
    listed = ", ".join(str(choice) for choice in choices)
    return TypeError(f"{argument} has dtype {dtype}; expected one of {listed}")
