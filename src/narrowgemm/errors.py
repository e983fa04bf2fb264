"""The exceptions that are this library's own, and the wording of the common ones."""

import difflib
from collections.abc import Collection

import torch
from torch.compiler import is_dynamo_compiling

from narrowgemm.torch_internals import (
    guard_graph_input,
    has_storage,
    is_exporting,
    is_jit_tracing,
    is_zero_tensor,
)

NO_JIT_TRACE = (
    "torch.jit.trace cannot record narrowgemm's operations, since TorchScript cannot view bytes as "
    "another dtype; use torch.export or torch.compile"
)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


class UnsupportedError(RuntimeError):
    """The call is well formed, but the backend or kernel that was asked for cannot serve it.

    It is also raised for a gradient that does not exist, and for a tracer that is not supported.

    Example:
        >>> try:
        ...     ng.gemm(torch.ones(1, 32), torch.ones(8, 32), backend="cuda")
        ... except ng.UnsupportedError:
        ...     print("the cuda backend takes no CPU tensors")
        the cuda backend takes no CPU tensors
    """


class CompileError(RuntimeError):
    """A compiler refused one of our kernels. The message holds its log.

    Example:
        >>> x, weight = torch.ones(1, 32), ng.quantize(torch.ones(8, 32), "mxfp4")
        >>> try:
        ...     y = ng.gemm(x, weight)
        ... except ng.CompileError:
        ...     y = ng.gemm(x, weight, backend="eager")  # plain PyTorch, which compiles nothing
    """


class WrongResultError(Exception):
    """A kernel broke the precision contract, or a model gave NaN."""


def require_one_of(
    argument: str, value: object, choices: Collection[object], expected: str | None = None
) -> None:
    """`expected` describes the choices, where they are too many to list."""
    for choice in choices:
        if value == choice:
            return
    expected = expected or "one of " + ", ".join(repr(choice) for choice in choices)
    raise ValueError(f"{argument} is {value!r}; expected {expected}{_suggestion(value, choices)}")


def unknown_keyword(name: str, taker: str, known: Collection[str]) -> TypeError:
    return TypeError(f"{name!r} is no keyword of {taker}{_suggestion(name, known)}")


def _suggestion(value: object, choices: Collection[object]) -> str:
    """The names that are spelt much like `value`, or else those that contain it."""
    if not isinstance(value, str) or not value:
        return ""
    typed, names = value.lower(), [choice for choice in choices if isinstance(choice, str)]
    near = difflib.get_close_matches(typed, names) or [name for name in names if typed in name]
    return f". Did you mean {' or '.join(map(repr, near))}?" if near else ""


def require_bool(argument: str, value: object) -> None:
    if not isinstance(value, bool):
        raise wrong_type(argument, value, "a bool")


def require_tensor(
    argument: str, value: object, dtypes: Collection[torch.dtype] = (), expected: str = "a tensor"
) -> torch.Tensor:
    """A strided tensor whose memory is all there, of one of `dtypes` if any are given."""
    if not isinstance(value, torch.Tensor):
        raise wrong_type(argument, value, expected)
    if value.is_nested or value.layout != torch.strided:
        fault = "is nested" if value.is_nested else f"has layout {value.layout}"
        raise TypeError(f"{argument} {fault}; expected a dense, strided tensor")
    if dtypes and value.dtype not in dtypes:
        raise wrong_dtype(argument, value.dtype, dtypes)
    require_memory(argument, value)
    return value


def require_memory(argument: str, tensor: torch.Tensor) -> None:
    """Raises where reading a strided tensor would leave its storage.

    A tensor keeps its shape when its storage is freed or shrunk, and neither our kernels nor most
    of torch's would notice. Under torch.compile the check becomes a guard, so it precedes every
    read. Other tracers' tensors pass: our operators check the real ones as they run.
    """
    if is_dynamo_compiling():
        if not is_exporting():
            guard_graph_input(argument, tensor, has_memory, require_memory)
        return
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        return
    if is_jit_tracing():  # under which sizes are not numbers
        raise UnsupportedError(NO_JIT_TRACE)
    if not has_storage(tensor) or has_memory(tensor):
        return
    if is_zero_tensor(tensor):
        raise ValueError(
            f"{argument} is one of autograd's zero tensors, whose storage has no memory; "
            "expected an ordinary tensor, such as its clone()"
        )
    needed = tensor.storage_offset() * tensor.element_size() + bytes_spanned(tensor)
    is_operand = argument.partition(".")[0] in ("a", "b")
    roles = ". In a layer or in moe, a is the input and b the weight" if is_operand else ""
    raise ValueError(
        f"{argument} has a storage of {tensor.untyped_storage().nbytes()} bytes; expected at least "
        f"{needed}, for shape {tuple(tensor.shape)}. Its storage was freed or shrunk, as FSDP does "
        f"to the parameters of a module that is not running{roles}"
    )


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether every element of a real, strided tensor lies inside its storage."""
    needed = tensor.nbytes if tensor.is_contiguous() else bytes_spanned(tensor)
    if offset := tensor.storage_offset():
        needed = needed and needed + int(offset) * tensor.element_size()
    return tensor.untyped_storage().nbytes() >= needed and not is_zero_tensor(tensor)


def bytes_spanned(tensor: torch.Tensor) -> int:
    """From the start of a tensor's first element to the end of its last."""
    last = 0
    for size, stride in zip(tensor.shape, tensor.stride()):  # noqa: B905, since strict is slower
        if not size:
            return 0
        last += (size - 1) * stride
    return (last + 1) * tensor.element_size()


def wrong_type(argument: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{argument} is a {type(value).__name__}; expected {expected}")


def wrong_dtype(argument: str, dtype: object, choices: Collection[object]) -> TypeError:
    listed = ", ".join(str(choice) for choice in choices)
    return TypeError(f"{argument} has dtype {dtype}; expected one of {listed}")
