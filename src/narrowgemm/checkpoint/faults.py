"""The error for a checkpoint that cannot be read, or written."""

import reprlib
from collections.abc import Sequence

_MOST_LISTED = 20
# Ends the message for a checkpoint that may be sound, and that we cannot read.
UNKNOWN_LAYOUT = "This layout is unknown to narrowgemm"


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written as asked. The message names the file and tensor.

    Example:
        >>> try:
        ...     ng.checkpoint.load(".")
        ... except ng.checkpoint.CheckpointError as error:
        ...     print(str(error).endswith("config.json is missing"))
        True
    """


def brief(value: object) -> str:
    """A short, printable `repr` of a value from a file, which may be huge or hold escape codes."""
    spelling = reprlib.Repr()
    spelling.maxstring = 200
    return spelling.repr(value)


def raise_any(faults: Sequence[str]) -> None:
    """Raises one error that lists the faults, if any, so that they can all be fixed at once."""
    if faults:
        more = len(faults) - _MOST_LISTED
        raise CheckpointError(
            "\n".join([*faults[:_MOST_LISTED], *[f"and {more} more"] * (more > 0)])
        )
