"""torch's dense and grouped scaled products, once their scaling types are known."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm.compat import scales
from narrowgemm.compat.scaling_types import FP4, TorchOperand, has_shape, shape_of
from narrowgemm.enums import GroupAxis
from narrowgemm.errors import require_bool, require_tensor, wrong_dtype, wrong_type
from narrowgemm.formats.codec import saturating_cast
from narrowgemm.formats.elements import FLOAT8_ELEMENTS, PLAIN_DTYPES, WIDE_DTYPES
from narrowgemm.formats.readable import check_if_exporting
from narrowgemm.operands.call import check_wide
from narrowgemm.operands.epilogue import Epilogue
from narrowgemm.operands.groups import Groups, check_indices, spans
from narrowgemm.ops.products import gemm, grouped_gemm


def dense(
    a: TorchOperand,
    b: TorchOperand,
    dtype: torch.dtype,
    bias: Tensor | None,
    scale_result: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    check_operands(a, b, bias=bias, scale_result=scale_result, out=out)
    shape = (a.data.shape[0], b.data.shape[0])
    if bias is not None:
        bias = bias.flatten() if bias.numel() == shape[1] else bias
        check_wide("bias", bias, shape[1:])
    factors, bias = _result_scaling(scale_result, bias, dtype)
    left, right = scales.whole(a), scales.whole(b)
    if out is not None and out.numel() == 0 and not has_shape(out, shape):
        out.resize_(shape)
    return gemm(left, right, bias=bias, epilogue=_times(factors), out_dtype=dtype, out=out)


def grouped(
    a: TorchOperand,
    b: TorchOperand,
    offs: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None,
    scale_result: Tensor | None = None,
) -> Tensor:
    check_operands(a, b, offs=offs, bias=bias, scale_result=scale_result)
    count, columns = _group_count(a, b, offs), b.data.shape[-2]
    divides_columns = (a.data.ndim, b.data.ndim) == (3, 2)
    if bias is not None:
        check_wide("bias", bias, (columns,), *([] if divides_columns else [(count, columns)]))
    factors, bias = _result_scaling(scale_result, bias, dtype)
    if offs is None:
        left, right = scales.whole(a), scales.whole(b)
        return gemm(left, right, bias=bias, epilogue=_times(factors), out_dtype=dtype)
    if a.data.ndim == b.data.ndim:
        return _along_k(a, b, Groups.from_ends(offs, GroupAxis.k.value), factors, bias, dtype)
    if divides_columns:
        return _along_n(a, b, Groups.from_ends(offs), factors, bias, dtype)
    groups = Groups.from_ends(offs)
    rows = scales.along_m(a, groups)
    epilogue = _times([*factors, *rows.by_group])
    return grouped_gemm(
        rows.operand, scales.whole(b), groups, bias=bias, epilogue=epilogue, out_dtype=dtype
    )


def result_dtype(
    argument: str, given: torch.dtype | None, default: torch.dtype, out: Tensor | None = None
) -> torch.dtype:
    if given is None and out is not None:
        require_tensor("out", out, PLAIN_DTYPES)
        return out.dtype
    if given is None and default == FP4:
        raise TypeError(
            f"{argument} is None, which means the first operand's dtype, {FP4}; expected one "
            "that can hold a result, such as torch.bfloat16"
        )
    if given is not None and given not in PLAIN_DTYPES:
        raise wrong_dtype(argument, given, PLAIN_DTYPES)
    return default if given is None else given


def check_operands(a: TorchOperand, b: TorchOperand, **others: Tensor | None) -> None:
    """The two agree on K, and every tensor is on one device, with all its memory."""
    if shape_of(a)[-1] != shape_of(b)[-1]:
        raise ValueError(
            f"{a.name} has shape {tuple(a.data.shape)} and {b.name} has shape "
            f"{tuple(b.data.mT.shape)}, so K is {shape_of(a)[-1]} and {shape_of(b)[-1]}; "
            "expected [..., M, K] and [..., K, N], with K halved for FP4"
        )
    for name, tensor in others.items():
        if tensor is not None:
            require_tensor(name, tensor)
    named, device = [(b.name, b.data), *others.items()], a.data.device
    for operand in (a, b):
        named += [(operand.scale_name, operand.scale), (operand.scale_name, operand.global_scale)]
    for name, tensor in named:
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; expected {device}, like {a.name}")
    check_if_exporting(a.data, *(tensor for _, tensor in named if tensor is not None))


def check_options(
    a: TorchOperand, b: TorchOperand, use_fast_accum: bool, contraction_dim: Sequence[int] = ()
) -> None:
    """Checks two options that change no result: every kernel here promotes its FP8 accumulator."""
    require_bool("use_fast_accum", use_fast_accum)
    if not isinstance(contraction_dim, list | tuple):
        raise wrong_type("contraction_dim", contraction_dim, "a list or a tuple")
    if not contraction_dim:
        return
    usual = [(left, right) for left in (-1, a.data.ndim - 1) for right in (-2, b.data.ndim - 2)]
    if tuple(contraction_dim) not in usual:
        raise ValueError(
            f"contraction_dim is {contraction_dim}; expected () or (-1, -2), so transpose the "
            "operands instead"
        )


def _group_count(a: TorchOperand, b: TorchOperand, offs: Tensor | None) -> int:
    stacks = [operand for operand in (a, b) if operand.data.ndim == 3]
    if offs is None and len(stacks) < 2:
        raise ValueError("offs is None; expected each group's end, since an operand is 2-D")
    if offs is not None and len(stacks) == 2:
        raise ValueError("offs is given; expected None, since both operands are 3-D")
    if offs is not None:
        check_indices("offs", offs)
    source, count = (a.name, a.data.shape[0]) if offs is None else ("offs", offs.shape[0])
    for operand in stacks:
        if operand.data.shape[0] != count:
            raise ValueError(
                f"{operand.name} has {operand.data.shape[0]} matrices; "
                f"expected {count}, like {source}"
            )
    return count


def _result_scaling(
    scale_result: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor | None]:
    """As in cuBLAS, `scale_result` multiplies an FP8 result, bias included, and no other."""
    if scale_result is None:
        return [], bias
    require_tensor("scale_result", scale_result, WIDE_DTYPES)
    factor = scales.one_or_each("scale_result", scale_result, ()).float()
    if dtype not in FLOAT8_ELEMENTS:
        return [], bias
    return [factor], None if bias is None else bias.float() * factor


def _times(factors: list[Tensor], c: Tensor | None = None) -> Epilogue | None:
    if not factors and c is None:
        return None
    alpha: Tensor | float = factors[0] if factors else 1.0
    for factor in factors[1:]:
        alpha = alpha * factor
    return Epilogue(alpha=alpha, beta=0.0 if c is None else 1.0, c=c)


def _along_n(
    a: TorchOperand,
    b: TorchOperand,
    groups: Groups,
    factors: list[Tensor],
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Groups along N: the transpose of an M-grouped product."""
    rows = scales.along_m(b, groups)
    c = None if bias is None else bias[:, None].expand(-1, a.data.shape[1])
    epilogue = _times([*factors, *rows.by_group], c)
    result = grouped_gemm(rows.operand, scales.whole(a), groups, epilogue=epilogue, out_dtype=dtype)
    return result.mT.contiguous()


def _along_k(
    a: TorchOperand,
    b: TorchOperand,
    groups: Groups,
    factors: list[Tensor],
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    starts, ends = spans(groups, shape_of(a)[-1])
    left, right = [scales.along_k(operand, starts, ends, groups) for operand in (a, b)]
    # An empty group had no amax to take its scales from, so they may be anything.
    is_live = starts < ends
    own = [torch.where(is_live, scale, 0.0) for scale in (*left.by_group, *right.by_group)]
    operands, epilogue = (left.operand, right.operand, groups), _times([*factors, *own])
    if left.by_group_and_row is None and right.by_group_and_row is None:
        return grouped_gemm(*operands, bias=bias, epilogue=epilogue, out_dtype=dtype)
    unscaled = grouped_gemm(*operands, epilogue=epilogue, out_dtype=torch.float32)
    for scale, axis in ((left.by_group_and_row, 2), (right.by_group_and_row, 1)):
        if scale is not None:
            unscaled *= torch.where(is_live[:, None], scale, 0.0).unsqueeze(axis)
    if bias is not None:
        unscaled += bias.unsqueeze(-2)
    return saturating_cast(unscaled, dtype)
