"""`gemm`, `grouped_gemm` and `explain`."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from narrowgemm.dispatch import Plan
from narrowgemm.errors import wrong_type
from narrowgemm.hardware.target import Target
from narrowgemm.operands.call import (
    Call,
    as_epilogue,
    calls_of_lists,
    check,
    check_list,
    new_call,
)
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.invariance import require_tokens_quantized_apart
from narrowgemm.operands.scaled_tensor import Operand
from narrowgemm.ops import execution, planning
from narrowgemm.ops.operator import has_tangent, wants_gradient
from narrowgemm.ops.product_operator import recorder, through_operator
from narrowgemm.torch_internals import is_traced


class _KernelOptions(TypedDict, total=False):
    precision: str
    backend: str | None
    batch_invariant: bool


# Only an epilogue's `out_format` makes a result a ScaledTensor, and it excludes `out_dtype`.
# The overloads tell a type checker so.
@overload
def gemm(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    epilogue: None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[_KernelOptions],
) -> Tensor: ...
@overload
def gemm(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    epilogue: Epilogue | None,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
    **options: Unpack[_KernelOptions],
) -> Tensor: ...
@overload
def gemm(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    epilogue: Epilogue | None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[_KernelOptions],
) -> Operand: ...
def gemm(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    precision: str = "high",
    backend: str | None = None,
    batch_invariant: bool = False,
) -> Operand:
    """a @ b.T, with K last in both, as in `F.linear`. Any two formats may meet.

    Args:
        a: [..., K], or [L, M, K] for a batch. A `ScaledTensor`, or a plain bf16, fp16, fp32 or
            float8 tensor.
        b: [N, K], or [L, N, K] for a batch. Likewise.
        bias: [N], or [L, N] for a batch.
        epilogue: alpha, beta, c, an activation, or a format for the result.
        out_dtype: by default a plain operand's 16- or 32-bit dtype, else bf16. FP8 saturates.
        out: is overwritten and returned. It may share memory only with `c`.
        precision: "exact", "high", "fast", or "fp8", which may round 16-bit tokens and the weights
            to E4M3 where that is faster.
        backend: forces a backend, or one kernel by the name that `explain` gives it.
        batch_invariant: gives each row of `a` the same bits, whatever other rows share the call.

    Returns:
        A tensor, or a `ScaledTensor` if the epilogue has an `out_format`.

    Raises:
        UnsupportedError: `backend` cannot serve this call.
        ValueError: `batch_invariant` is asked for with a scale that the whole batch decides.

    Example:
        >>> weight = ng.quantize(torch.ones(8, 64), "mxfp4")
        >>> y = ng.gemm(torch.ones(2, 64, dtype=torch.bfloat16), weight)
        >>> y.shape, y.dtype, y[0, 0].item()
        (torch.Size([2, 8]), torch.bfloat16, 64.0)
    """
    if batch_invariant:
        require_tokens_quantized_apart(a)
    traced = is_traced()
    call = (Call if traced else new_call)(
        a=a,
        b=b,
        bias=bias,
        epilogue=NO_EPILOGUE if epilogue is None else as_epilogue(epilogue),
        out_dtype=out_dtype,
        out=out,
        precision=precision,
        backend=backend,
        batch_invariant=batch_invariant,
    )
    result = None if traced else execution.run_directly(call, None, recorder)
    return through_operator([call])[0] if result is None else result


@overload
def grouped_gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    epilogue: None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[_KernelOptions],
) -> Tensor: ...
@overload
def grouped_gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    epilogue: Epilogue | None,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
    **options: Unpack[_KernelOptions],
) -> Tensor: ...
@overload
def grouped_gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    epilogue: Epilogue | None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[_KernelOptions],
) -> Operand: ...
@overload
def grouped_gemm(
    a: Sequence[Operand],
    b: Sequence[Operand],
    groups: None = None,
    *,
    bias: Sequence[Tensor] | None = None,
    epilogue: None = None,
    out_dtype: torch.dtype | None = None,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[_KernelOptions],
) -> list[Tensor]: ...
@overload
def grouped_gemm(
    a: Sequence[Operand],
    b: Sequence[Operand],
    groups: None = None,
    *,
    bias: Sequence[Tensor] | None = None,
    epilogue: Epilogue | None,
    out_dtype: torch.dtype,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[_KernelOptions],
) -> list[Tensor]: ...
@overload
def grouped_gemm(
    a: Sequence[Operand],
    b: Sequence[Operand],
    groups: None = None,
    *,
    bias: Sequence[Tensor] | None = None,
    epilogue: Epilogue | None,
    out_dtype: torch.dtype | None = None,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[_KernelOptions],
) -> Sequence[Operand]: ...
def grouped_gemm(
    a: Operand | Sequence[Operand],
    b: Operand | Sequence[Operand],
    groups: Groups | None = None,
    *,
    gather: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    precision: str = "high",
    backend: str | None = None,
    batch_invariant: bool = False,
) -> Operand | Sequence[Operand]:
    """A product for each group, as in `gemm`. Rows in no group are zero.

    | layout | groups | a | b | result |
    |---|---|---|---|---|
    | M-grouped | sizes, ends or starts | [M, K] | [E, N, K] | [M, N] |
    | masked | `Groups.masked` | [E, M, K] | [E, N, K] | [E, M, N] |
    | K-grouped | with `axis="k"` | [M, K] | [N, K] | [E, M, N] |
    | lists | None | list of [M, K] | list of [N, K] | list of [M, N] |

    Args:
        gather: for each row of the result, its row of `a`. An index outside `a` picks zeros.
        bias: [N] or [E, N]. With lists, `bias`, `out` and the epilogue's `c` are lists too.

    Example:
        >>> experts = ng.quantize(torch.stack([torch.ones(8, 32), -torch.ones(8, 32)]), "mxfp8")
        >>> groups = ng.Groups.from_sizes(torch.tensor([2, 1]))
        >>> ng.grouped_gemm(torch.ones(4, 32), experts, groups)[:, 0]
        tensor([ 32.,  32., -32.,   0.])
    """
    if batch_invariant:
        require_tokens_quantized_apart(a)
    traced = is_traced()
    make_call: Callable[..., Call] = Call if traced else new_call
    call = make_call(
        a=a,
        b=b,
        groups=groups,
        gather=gather,
        bias=bias,
        epilogue=NO_EPILOGUE if epilogue is None else as_epilogue(epilogue),
        out_dtype=out_dtype,
        out=out,
        precision=precision,
        backend=backend,
        batch_invariant=batch_invariant,
    )
    if isinstance(a, (list, tuple)):
        return _list_of_products(calls_of_lists(call))
    if groups is None:
        raise ValueError("groups is None; expected Groups, or lists of operands for a and b")
    result = None if traced else execution.run_directly(call, None, recorder)
    return through_operator([call])[0] if result is None else result


def explain(
    a: Operand | Sequence[Operand],
    b: Operand | Sequence[Operand],
    groups: Groups | None = None,
    *,
    target: Target | None = None,
    gather: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    precision: str = "high",
    backend: str | None = None,
    batch_invariant: bool = False,
) -> Plan:
    """Which kernel `gemm` or `grouped_gemm` would run, and why each of the others would not.

    It takes meta tensors, and needs no GPU.

    Args:
        target: by default the operands' device; for meta tensors, this machine's GPU, or its CPU.

    Example:
        >>> weight = ng.quantize(torch.empty(4096, 4096, device="meta"), "nvfp4")
        >>> x = torch.empty(1, 4096, dtype=torch.bfloat16, device="meta")
        >>> ng.explain(x, weight, target=ng.Target("sm_90")).backend
        'cuda'
    """
    if batch_invariant:
        require_tokens_quantized_apart(a)
    call = new_call(
        a=a,
        b=b,
        groups=groups,
        gather=gather,
        bias=bias,
        epilogue=as_epilogue(epilogue),
        out_dtype=out_dtype,
        out=out,
        precision=precision,
        backend=backend,
        batch_invariant=batch_invariant,
    )
    calls = calls_of_lists(call) if isinstance(a, list | tuple) else [call]
    if not calls:
        raise ValueError("a is an empty list; expected at least one operand to plan for")
    results = check_list(calls) if isinstance(a, list | tuple) else [check(call)]
    if target is None:
        here = "cuda" if calls[0].a.device.type == "meta" and torch.cuda.is_available() else "cpu"
        target = Target.of(here if calls[0].a.device.type == "meta" else calls[0].a.device)
    elif not isinstance(target, Target):
        raise wrong_type("target", target, "a Target, such as Target('sm_90')")
    return planning.explain_calls(calls, results, target)


def straight_through(source: Tensor | None, call: Call) -> Any:
    """A product whose `a` is `source` quantised. The gradient of `a` goes to `source`.

    Returns:
        A `ScaledTensor` if the call has an `out_format`, and otherwise a tensor.
    """
    if source is not None and not (wants_gradient([source]) or has_tangent(source)):
        source = None
    result = None if is_traced() else execution.run_directly(call, source, recorder)
    return through_operator([call], source=source)[0] if result is None else result


def _list_of_products(calls: list[Call]) -> list[Operand]:
    if not calls:
        return []
    results = None if is_traced() else execution.run_list_directly(calls)
    return through_operator(calls, is_list=True) if results is None else results
