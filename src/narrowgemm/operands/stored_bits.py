"""Keeps a moving average of a model from changing a packed module's integer tensors.

Those integers are codes, or the bits of floats. `AveragedModel` and its hand-written kin compute
`decay * p + (1 - decay) * q` in floats and copy that back. The copy truncates, so the codes of a
frozen weight would drift downwards. So these tensors, and what `detach()` gives of them, get a
`copy_` that takes no floats.

The methods are set on each tensor. A subclass would add a lookup of `__torch_function__` to every
call of a method, which slows a small product by a tenth, and torch.compile takes none for a buffer.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

# An average of equal numbers comes out within a few roundings of them.
_ROUNDINGS = 4
_METHODS = ("copy_", "detach", "__deepcopy__", "__getstate__")


class StoredParameter(Parameter):
    """A Parameter that also guards `p.data.copy_(...)`. It is pickled as a plain Parameter.

    `data` is a property, so only a subclass can intercept it, and a subclass slows every call. A
    moving average starts as a deep copy of its model, so only deep copies get this class.
    """

    @property
    def data(self) -> Tensor:
        return _with_methods(super().data, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


# Types whose values are just their memory, unlike a DTensor or a tracer's stand-in.
PLAIN_TYPES = (Tensor, Parameter, StoredParameter)


def protect(tensor: Tensor) -> None:
    """In place, so that whatever is tied to it stays tied."""
    if type(tensor) in PLAIN_TYPES:
        _with_methods(tensor, None)


def unprotect(tensor: Tensor) -> None:
    """`torch.utils.swap_tensors` refuses a tensor that its own methods refer to."""
    for name in _METHODS:
        vars(tensor).pop(name, None)


def _with_methods(tensor: Tensor, source: Tensor | None) -> Tensor:
    """`source` has the same memory, and stands in once `tensor` has gone, as in `p.data.copy_`."""
    if torch.compiler.is_compiling():
        return tensor
    reference = weakref.ref(tensor)  # a cycle would keep its memory until the next collection

    def own() -> Any:
        return source if (alive := reference()) is None else alive

    def copy_(other: Any, non_blocking: bool = False) -> Tensor:
        return _copy(own(), other, non_blocking)

    vars(tensor).update(
        copy_=copy_,
        detach=lambda: _with_methods(Tensor.detach(own()), own()),
        # Copies and pickles leave these methods behind.
        __deepcopy__=lambda memo: _deep_copy(own()),
        __getstate__=dict,
    )
    return tensor


def _deep_copy(tensor: Tensor) -> Tensor:
    copy = tensor.clone()
    return StoredParameter(copy, requires_grad=False) if isinstance(tensor, Parameter) else copy


def _copy(bits: Tensor, other: Any, non_blocking: bool) -> Tensor:
    """`bits.copy_(other)`, for an integer tensor of a packed module.

    Floats that equal `bits` within rounding, as an average of equal weights does, are ignored. Any
    other floats raise.
    """
    if bits.is_floating_point() or not (isinstance(other, Tensor) and other.is_floating_point()):
        return Tensor.copy_(bits, other, non_blocking)
    tolerance = _ROUNDINGS * torch.finfo(other.dtype).eps
    if not (bits.is_meta or torch.allclose(other, bits.to(other), rtol=tolerance, atol=0)):
        raise RuntimeError(
            "floats cannot be copied into a packed weight's codes or scales, which are bit "
            "patterns: their average is not the average of two weights. Average only the "
            "floating-point tensors of a model, and copy the others"
        )
    return bits
