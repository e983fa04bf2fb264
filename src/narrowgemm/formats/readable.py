"""`require_memory` for the plain PyTorch code that torch.compile traces.

A storage can be freed after tracing, so the check must be an operator in the graph. A compiler
keeps no order but that of data. So the operator returns a zero, on which each read then depends.

An exported program stays plain PyTorch, so that it opens without narrowgemm. It reads each tensor
through `checked_view`, and the error is torch's.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm.errors import require_memory
from narrowgemm.torch_internals import is_exporting

_LIBRARY = torch.library.Library("narrowgemm", "FRAGMENT")
_LIBRARY.define("require_memory(str names, Tensor[] tensors) -> Tensor")


def readable(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The tensors, to be read in place of the given ones, which an error calls by their keys."""
    zero = zero_once_checked(tensors)
    if zero is not None:
        return [_after(zero, each) for each in tensors.values()]
    return [checked_view(each) if is_exporting() else each for each in tensors.values()]


def checked_view(tensor: Tensor) -> Tensor:
    """torch compares a view with its storage wherever it works out new strides, and only there."""
    return tensor.unsqueeze(0).squeeze(0)


def check_if_exporting(*tensors: Tensor) -> None:
    """An exported program has no guards. It runs its steps in order, even those that are unused."""
    if is_exporting():
        for tensor in tensors:
            checked_view(tensor)


def zero_once_checked(tensors: Mapping[str, Tensor]) -> Tensor | None:
    """A scalar in a compiled graph. Otherwise None, and the check is of the tensors as they are."""
    # A subclass such as DTensor has no such operator.
    are_plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors.values())
    if is_dynamo_compiling() and are_plain and not is_exporting():
        detached = [each.detach() for each in tensors.values()]
        zero: Tensor = torch.ops.narrowgemm.require_memory(" ".join(tensors), detached)
        return zero
    for name, tensor in tensors.items():
        require_memory(name, tensor)
    return None


def _after(zero: Tensor, tensor: Tensor) -> Tensor:
    """Subtracting zero keeps the sign of a zero, which adding it would not."""
    if tensor.element_size() > 1:
        return tensor - zero
    return (tensor.view(torch.uint8) - zero).view(tensor.dtype)  # narrow floats have no arithmetic


def _check(names: str, tensors: list[Tensor]) -> Tensor:
    for name, tensor in zip(names.split(), tensors, strict=True):
        require_memory(name, tensor)
    return _zero(names, tensors)


def _zero(names: str, tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_zeros((), dtype=torch.uint8)


_LIBRARY.impl("require_memory", _check, "CompositeExplicitAutograd")
torch.library.register_fake("narrowgemm::require_memory", _zero, lib=_LIBRARY)
