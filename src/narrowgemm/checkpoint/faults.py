"""The error for a checkpoint that cannot be read, or written."""

import reprlib
from collections.abc import Sequence

_MOST_LISTED = 20


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written as asked. The message names the file and tensor."""


def brief(value: object) -> str:
    """A value from a file, which may be of any size and hold any character."""
    spelling = reprlib.Repr()
    spelling.maxstring = 200
    return spelling.repr(value)


def raise_any(faults: Sequence[str]) -> None:
    """Tells of them together, so that they can be mended together."""
    if faults:
        more = len(faults) - _MOST_LISTED
        raise CheckpointError(
            "\n".join([*faults[:_MOST_LISTED], *[f"and {more} more"] * (more > 0)])
        )
