"""Keeps an average of a model's tensors from changing a packed module's integers.

Those integers are codes, or the bits of floats. A moving average computes
`decay * p + (1 - decay) * q` in floats and turns that back into integers. That truncates, so the
codes of a frozen weight would drift downwards. Once it is integers again, nothing can tell such an
average from a new weight, so `Bits` follows it from the start.
"""

import functools
import re
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.multiprocessing.reductions import reduce_tensor
from torch.nn import Parameter

from narrowgemm.torch_internals import (
    is_dynamo_imported,
    is_exporting,
    is_operator,
    is_traced,
    mark_as_parameter,
    pytree,
    without_subclass_torch_function,
)

NO_AVERAGE = (
    "a packed weight's codes and scales are bit patterns, so their sum or average is not that of "
    "two weights. Average only the floating-point tensors of a model, and copy the others"
)
# An average of equal numbers comes out within a few roundings of them.
_ROUNDINGS = 4
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _functions(*patterns: str) -> tuple[Any, ...]:
    """Those of torch and of `Tensor` with such names. torch.compile cannot read a name."""
    is_wanted = re.compile("|".join(patterns)).fullmatch
    found = [
        getattr(each, name) for each in (Tensor, torch) for name in dir(each) if is_wanted(name)
    ]
    return tuple(filter(callable, found))


# Whatever is computed from `Bits` is `Bits`. These are exceptions: their results are no weights.
_GIVE_PLAIN = _functions(
    r"new(_.*)?|.*_like",  # factories
    r"bitwise_.*|__[ir]?(and|or|xor|lshift|rshift|mod|invert)__|remainder",  # the fields of a code
    r"exp2|__rpow__",  # the value of an E8M0 scale
    r"arg.*|(count_)?nonzero|searchsorted|bucketize|bincount|histc",  # indices and counts
)
# The other operands of these are only indices, exponents or examples.
_READ_ONLY_FIRST = _functions(r"to|.*_as|__getitem__|index_select|gather|take|pow|ldexp")
# These give tensors that exist already, and that may be anyone's.
_GETTERS = torch.overrides.get_default_nowrap_functions()


class Bits(Tensor):
    """An integer tensor of a packed module, or whatever has been computed from its values.

    Floats and int64 of this class cannot be cast back to integers, and two integers of it cannot be
    added. A view as another dtype gives a plain tensor. So do comparisons, checksums, the functions
    in `_GIVE_PLAIN`, and unpickling.

    Attributes:
        alias: a plain tensor over the same memory, which follows this one when it moves. Products
            read it, since `__torch_function__` takes microseconds. Compiled graphs read it too,
            since they fail on their first run if an input is of such a subclass.
    """

    alias: Tensor

    # These two move the tensor, so its alias must follow even if `__torch_function__` is off.

    @property
    def data(self) -> Tensor:
        if is_dynamo_compiling():  # where torch's own would be a plain tensor
            return self
        with without_subclass_torch_function():
            return protect(super().data)

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        protect(self)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return protect(super().set_(*args, **kwargs))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():
            # Importing Dynamo takes seconds, and until then nothing can be compiled.
            run = _run_uncompiled() if is_dynamo_imported() else _run
            with without_subclass_torch_function():
                return run(func, args, kwargs)
        with without_subclass_torch_function():
            if is_exporting():  # a program holds the module's own tensors, and never averages them
                return func(*args, **kwargs)
            return _trace(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain_twin(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return protect(_plain_twin(self, copies=True))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_twin(self).__reduce_ex__(protocol)


class StoredBits(Bits):
    """`Bits` whose values are just their memory."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, **attributes: Any) -> Any:
        """Makes a Parameter. accelerate calls the class of a Parameter to replace it."""
        return protect(Parameter(unprotected(data), requires_grad))


# torch shares a GPU's tensor with another process only if its exact class is registered.
ForkingPickler.register(StoredBits, lambda bits: reduce_tensor(_plain_twin(bits)))

# Types whose values are just their memory, unlike a DTensor or a tracer's stand-in.
PLAIN_TYPES = (Tensor, Parameter, StoredBits)


def protect(tensor: Tensor) -> Tensor:
    """In place, so that whatever is tied to it stays tied."""
    if type(tensor) is Parameter:
        mark_as_parameter(tensor)
    if type(tensor) in PLAIN_TYPES:
        tensor.__class__ = StoredBits
        vars(tensor)["alias"] = unprotected(tensor)
    elif isinstance(tensor, Bits):
        vars(tensor).pop("alias", None)  # a sharded one makes it again when it is needed
    # Importing DTensor is slow, and until then there can be none.
    elif type(tensor) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None):
        from narrowgemm.operands.sharded_bits import ShardedBits

        tensor.__class__ = ShardedBits
    return tensor


def unprotected(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, but never `Bits`."""
    with without_subclass_torch_function():
        return tensor.detach()


def for_reading(tensor: Any) -> Any:
    """What to compute with at once. Most tracers know a module's tensor only as that object."""
    if type(tensor) is not StoredBits:
        return tensor
    is_compiled = is_dynamo_compiling() and not is_exporting()
    return tensor.alias if is_compiled or not is_traced() else tensor


def _plain_twin(bits: Bits, copies: bool = False) -> Tensor:
    plain = unprotected(bits).clone() if copies else unprotected(bits)
    return Parameter(plain, requires_grad=False) if isinstance(bits, Parameter) else plain


@functools.cache
def _run_uncompiled() -> Callable[..., Any]:
    """Where compiled code falls back to eager, torch.compile tries each function that it calls."""
    return torch.compiler.disable(_run)


def _run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.__name__.strip("_")
    if name.startswith("foreach_"):
        return _run_on_lists(func, args, kwargs)
    first = args[0] if args else kwargs.get("input")
    if name in ("copy", "setitem"):
        value: Any = args[2] if name == "setitem" else (*args, kwargs.get("other"))[1]
        if _is_lossy(value, args[0]) and _bits_among([first, value]):
            _require_unchanged(args[0] if name == "copy" else args[0][args[1]], value)
            return first if name == "copy" else None
    if name == "add":
        terms = _sources(func, args, kwargs)
        if len(terms) > 1 and not any(each.is_floating_point() for each in terms):
            raise RuntimeError(NO_AVERAGE)
    result = func(*args, **kwargs)
    if result is first and isinstance(first, Bits):
        protect(first)  # its alias needs the new shape, after such a step as `resize_`
    elif name == "setitem":
        _follow(first, _bits_among([value]))
    elif isinstance(result, Tensor) and func not in _GETTERS:
        _follow(result, _sources(func, args, kwargs))
    elif isinstance(result, tuple) and not isinstance(result, torch.Size):
        sources = _sources(func, args, kwargs)
        # `sort` and its kin also give indices, and `broadcast_tensors` its other operands.
        for each in filter(_may_be_weight, result):
            if not any(each is operand for operand in args):
                _follow(each, [bits for bits in sources if bits.dtype == each.dtype])
    return result


def _trace(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A graph cannot follow an average. Raising makes torch.compile run that step eagerly."""
    if any(each.is_floating_point() for each in _bits_among([*args, *kwargs.values()])):
        raise RuntimeError(NO_AVERAGE)
    plain = pytree.tree_map_only(StoredBits, lambda bits: bits.alias, (args, kwargs))
    result = func(*plain[0], **plain[1])
    is_write = result is None and len(args) > 1
    gives_weight = is_write or any(map(_may_be_weight, pytree.tree_leaves(result)))
    if gives_weight and _sources(func, args, kwargs):
        raise RuntimeError(NO_AVERAGE)
    return result


def _run_on_lists(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A `_foreach` function, whose lists also hold a model's ordinary tensors."""
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    if func.__name__ == "_foreach_copy_":
        for pair in zip(*lists, strict=True):
            _run(Tensor.copy_, pair, {"non_blocking": kwargs.get("non_blocking", False)})
        return lists[0]
    results = func(*args, **kwargs)
    for result, *operands in zip(results or lists[0], *lists, strict=True):
        _follow(result, _bits_among(operands))
    return results


def _bits_among(operands: list[Any]) -> list[Tensor]:
    lists = (each if isinstance(each, list | tuple) else [each] for each in operands)
    return [each for items in lists for each in items if isinstance(each, Bits)]


def _sources(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The `Bits` whose values the result is computed from, unless it can be no weight."""
    operands = [*args, *[kwargs[key] for key in kwargs if key != "out"]]
    is_decoded = func is Tensor.view and any(isinstance(each, torch.dtype) for each in operands)
    is_checksum = func in (Tensor.sum, torch.sum) and len(operands) == 1 + ("dtype" in kwargs)
    # Operators are kernels, or the steps of an exported program, and decode what they read.
    if is_decoded or is_checksum or is_operator(func) or func in _GIVE_PLAIN:
        return []
    return _bits_among(operands[:1] if args and func in _READ_ONLY_FIRST else operands)


def _may_be_weight(value: object) -> TypeGuard[Tensor]:
    """What has a gradient is an activation, and its alias would lose that gradient."""
    return isinstance(value, Tensor) and value.dtype != torch.bool and not value.requires_grad


def _follow(result: object, sources: list[Tensor]) -> None:
    if sources and _may_be_weight(result):
        if any(_is_lossy(each, result) for each in sources):
            raise RuntimeError(NO_AVERAGE)
        if not isinstance(result, Bits | Parameter):
            protect(result)


def _is_lossy(value: object, target: Tensor) -> bool:
    """Whether `value` may be an average, which `target`'s integers would truncate.

    An average in integers is in int64, which is the dtype of their sum.
    """
    if not isinstance(value, Tensor) or value.dtype == target.dtype:
        return False
    is_sum = isinstance(value, Bits) and value.dtype == torch.int64
    return target.dtype in _INTEGERS and (is_sum or value.is_floating_point())


def _require_unchanged(bits: Tensor, average: Tensor) -> None:
    """An average of equal weights is that weight, so writing it back has nothing to do."""
    tolerance = _ROUNDINGS * torch.finfo(average.dtype).eps if average.is_floating_point() else 0
    exact = bits.to(average)
    # This is `allclose`, which DTensors lack.
    if not (bits.is_meta or ((average - exact).abs() <= tolerance * exact.abs()).all()):
        raise RuntimeError(NO_AVERAGE)
