"""`patch_torch`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from narrowgemm import torch_internals
from narrowgemm.compat import functional, v1, v2

_REPLACEMENTS = (
    (torch, torch_internals.SCALED_MM, v1.scaled_mm),
    (torch, torch_internals.SCALED_GROUPED_MM, v1.scaled_grouped_mm),
    (F, "scaled_mm", functional.scaled_mm),
    (F, "scaled_grouped_mm", functional.scaled_grouped_mm),
    # F's own functions look these up at each call, which catches those imported by name earlier.
    (torch, torch_internals.SCALED_MM_V2, v2.scaled_mm_v2),
    (torch, torch_internals.SCALED_GROUPED_MM_V2, v2.scaled_grouped_mm_v2),
)

# What each open patch found. The last to close restores the first one's, whichever thread it is on.
_found: list[list[Any]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def patch_torch() -> Iterator[None]:
    """Puts our scaled products in the place of torch's, for the whole process, until exit.

    It replaces `torch._scaled_mm`, `torch._scaled_grouped_mm`, and `scaled_mm` and
    `scaled_grouped_mm` in `torch.nn.functional`. It nests, and also serves as a decorator.

    Example:
        >>> a = torch.ones(2, 32).to(torch.float8_e4m3fn)
        >>> b = torch.ones(8, 32).to(torch.float8_e4m3fn).T
        >>> half = torch.tensor(0.5)
        >>> with ng.compat.patch_torch():
        ...     torch._scaled_mm(a, b, half, half, out_dtype=torch.float32)[0, 0]
        tensor(8.)
    """
    with _lock:
        # Otherwise they would find ours first, and keep them after the patch has ended.
        torch_internals.let_compilers_look_up_torch()
        _found.append([getattr(owner, name) for owner, name, _ in _REPLACEMENTS])
        for owner, name, ours in _REPLACEMENTS:
            setattr(owner, name, ours)
    try:
        yield
    finally:
        with _lock:
            for (owner, name, _), found in zip(_REPLACEMENTS, _found.pop(), strict=True):
                setattr(owner, name, found)
