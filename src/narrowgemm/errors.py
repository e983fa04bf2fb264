"""The exceptions that are this library's own, and the wording of the common ones."""

from collections.abc import Collection


class UnsupportedError(RuntimeError):
    """The call is well formed, but the backend or kernel that was asked for cannot serve it."""


class CompileError(RuntimeError):
    """A compiler refused one of our kernels. The message holds its log."""


def require_one_of(argument: str, value: object, choices: Collection[object]) -> None:
    for choice in choices:
        if value == choice:
            return
    listed = ", ".join(repr(choice) for choice in choices)
    raise ValueError(f"{argument} is {value!r}; expected one of {listed}")


def wrong_type(argument: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{argument} is a {type(value).__name__}; expected {expected}")


def wrong_dtype(argument: str, dtype: object, choices: Collection[object]) -> TypeError:
    listed = ", ".join(str(choice) for choice in choices)
    return TypeError(f"{argument} has dtype {dtype}; expected one of {listed}")
