"""`Operator`: one of our functions, as torch.compile, torch.export and autograd see it."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from narrowgemm.errors import NO_JIT_TRACE, UnsupportedError, has_memory, require_memory
from narrowgemm.operands.scaled_tensor import Operand, tensors_of
from narrowgemm.operands.stored_bits import PLAIN_TYPES
from narrowgemm.ops import autograd
from narrowgemm.ops.flattening import flatten, tensors_by_name, tensors_in, unflatten
from narrowgemm.torch_internals import (
    VMAP_DISPATCH_KEYS,
    has_storage,
    in_forward_mode_ad,
    is_traced,
    is_tracked_by_func_grad,
    is_zero_tensor,
)


class Operator:
    """Registers narrowgemm::<name>, and calls it: directly, unless torch's dispatcher must see it.

    Args:
        run: computes the results from plain tensors.
        allocate: returns what `run` would, unfilled, for tracers.
        derivative: the backward pass. Without one, asking for a gradient raises.
        shortcut: a faster `run` that checks its tensors' memory itself, or else returns None.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Sequence[Operand]],
        allocate: Callable[..., Sequence[Operand]],
        derivative: autograd.Derivative | None = None,
        shortcut: Callable[..., Sequence[Operand] | None] = lambda *arguments: None,
    ) -> None:
        self._run, self._derivative = run, derivative

        def kernel(spec: str, tensors: Any, floats: Any, ints: Any) -> list[Tensor]:
            arguments = unflatten(spec, tensors, floats, ints)
            if (results := shortcut(*arguments)) is None:
                self._require_memory(arguments, tensors)
                results = run(*arguments)
            return _as_tensors(results)

        def fake_kernel(spec: str, tensors: Any, floats: Any, ints: Any) -> list[Tensor]:
            return _as_tensors(allocate(*unflatten(spec, tensors, floats, ints)))

        # Exported programs store the name and this schema. Its `recipe` is the spec of `flatten`.
        library = autograd.LIBRARY
        library.define(
            f"{name}(str recipe, Tensor[] tensors, float[] floats, SymInt[] ints) -> Tensor[]"
        )
        library.impl(name, kernel, "CompositeExplicitAutograd")
        for key in VMAP_DISPATCH_KEYS:
            library.impl(name, _refuse_vmap, key)
        torch.library.register_fake(f"narrowgemm::{name}", fake_kernel, lib=library)
        autograd.register(name, derivative)
        self._registered = getattr(torch.ops.narrowgemm, name)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        """Skips torch's dispatcher where nothing needs to see the operator.

        A `ScaledTensor` among the results comes back as its tensors.
        """
        if is_traced() or not are_plain(tensors := tensors_in(arguments)):
            return self.dispatch(*arguments)
        self._require_memory(arguments, tensors)
        if not wants_gradient(tensors):
            return _as_tensors(self._run(*arguments))
        spec, tensors, floats, ints = flatten(*arguments)
        state = autograd.backward_state(self._derivative, spec, tensors, floats, ints)
        return autograd.record(state, tensors, lambda: _as_tensors(self._run(*arguments)))

    def dispatch(self, *arguments: Any) -> Sequence[Tensor]:
        """Always goes through torch's dispatcher."""
        spec, tensors, floats, ints = flatten(*arguments)
        # torch would drop these tangents without a word.
        if any(has_tangent(tensor) for tensor in tensors):
            raise UnsupportedError(
                "an input has a tangent, and there is no gradient in forward mode"
            )
        if not torch.compiler.is_dynamo_compiling():
            if torch.jit.is_tracing():
                raise UnsupportedError(NO_JIT_TRACE)
            if torch.is_grad_enabled() and any(map(is_tracked_by_func_grad, tensors)):
                raise UnsupportedError(
                    "torch.func.grad, vjp and jacrev cannot differentiate narrowgemm's products; "
                    "use torch.autograd.grad or backward()"
                )
        return self._registered(spec, tensors, floats, ints)

    def _require_memory(self, arguments: Sequence[Any], tensors: Iterable[Tensor]) -> None:
        """Storage can be freed after tracing, or between a forward pass and its backward pass."""
        if not all(map(has_memory, tensors)):
            for parameter, value in inspect.signature(self._run).bind(*arguments).arguments.items():
                for name, tensor in tensors_by_name(parameter, value):
                    require_memory(name, tensor)


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether each tensor's values are just its memory. The dispatcher must see any other kind."""
    for tensor in tensors:
        if (
            type(tensor) not in PLAIN_TYPES
            or not has_storage(tensor)
            or tensor.is_meta
            or tensor.is_nested
            or tensor.is_neg()
            or is_zero_tensor(tensor)
        ):
            return False
    return True


def wants_gradient(values: Iterable[object]) -> bool:
    """Whether autograd would record an operation on these. It ignores all but tensors."""
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def has_tangent(tensor: Tensor) -> bool:
    return in_forward_mode_ad() and forward_ad.unpack_dual(tensor).tangent is not None


def _as_tensors(results: Sequence[Operand]) -> list[Tensor]:
    tensors = []
    for result in results:
        if isinstance(result, Tensor):
            tensors.append(result)
        else:
            # An operator's results may not alias its arguments, as a given global scale would.
            data, scale, *rest = tensors_of(result)
            copies = [part.clone(memory_format=torch.contiguous_format) for part in rest]
            tensors += [data, scale, *copies]
    return tensors


def _refuse_vmap(*arguments: object) -> NoReturn:
    raise UnsupportedError(
        "torch.vmap cannot map narrowgemm's operators, nor can what is built on it, such as "
        "is_grads_batched and vectorize=True. Pass the batch as a leading axis, or loop over it"
    )
