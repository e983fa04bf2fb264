"""NVFP4 experts as nvFuser and SGLang hold them: offsets are starts, and scales are by group."""

import torch
from torch import Tensor

from narrowgemm.compat import group_scales, products, scales
from narrowgemm.compat.scaling_types import FP4, TorchOperand, has_shape
from narrowgemm.enums import ScaleLayout
from narrowgemm.errors import require_tensor
from narrowgemm.formats.elements import WIDE_DTYPES, ceil_div
from narrowgemm.formats.format import NVFP4
from narrowgemm.formats.layouts import padded_grid
from narrowgemm.formats.readable import check_if_exporting
from narrowgemm.formats.rules import FLOAT_MAX
from narrowgemm.operands.call import check_wide
from narrowgemm.operands.epilogue import Epilogue, check_scale_number
from narrowgemm.operands.groups import Groups, check_indices, spans
from narrowgemm.ops.products import grouped_gemm
from narrowgemm.ops.quantization import quantize
from narrowgemm.torch_internals import is_traced


def nvfp4_grouped_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    alpha: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """alpha[e] * (a[rows of e] @ b[e]), as [M, N]. Rows of no expert are zero.

    Data and scales come in torch's narrow dtypes or as `uint8`. No value is read on the host.

    Args:
        a: [M, K / 2], each expert's rows following the last one's.
        b: [E, K / 2, N], the transposed view of [E, N, K / 2].
        a_scale: at least [sum of pad128(m), pad4(K / 16)], each expert's swizzled apart.
        b_scale: [E, pad128(N), pad4(K / 16)], likewise.
        alpha: [E], or one for all: 1 / (a's encode scale x b's).
        problem_sizes: [E, 3], holding (m, N, K). Only m is used.
        expert_offsets: each expert's first row of `a`: E of them, or E + 1.
        blockscale_offsets: each expert's first row of `a_scale`: E of them, or E + 1.

    Example:
        >>> starts, scale_starts = torch.tensor([0, 1]), torch.tensor([0, 128])
        >>> a, a_scale = ng.compat.nvfp4_quantize(torch.full((3, 64), 6.0), 1.0, starts)
        >>> b, b_scale = ng.compat.nvfp4_quantize(torch.full((2, 8, 64), 6.0), 1.0)
        >>> sizes, alpha = torch.tensor([[1, 8, 64], [2, 8, 64]]), torch.tensor([1.0, 0.5])
        >>> ng.compat.nvfp4_grouped_mm(
        ...     a, b.mT, a_scale, b_scale, alpha, sizes, starts, scale_starts, torch.float32
        ... )[:, 0]
        tensor([2304., 1152., 1152.])
    """
    left, right = _operand("a", a, a_scale, 2), _operand("b", b, b_scale, 3)
    count, rows = b.shape[0], a.shape[0]
    require_tensor("alpha", alpha, WIDE_DTYPES)
    check_indices("problem_sizes", problem_sizes, 2)
    if not has_shape(problem_sizes, (count, 3)):
        raise ValueError(
            f"problem_sizes has shape {tuple(problem_sizes.shape)}; expected ({count}, 3), "
            "an (m, N, K) for each matrix of b"
        )
    first_rows = _offsets("expert_offsets", expert_offsets, count, a.device)
    origins = _offsets("blockscale_offsets", blockscale_offsets, count, a.device).long()
    products.check_operands(left, right, alpha=alpha, problem_sizes=problem_sizes)
    dtype = products.result_dtype("out_dtype", out_dtype, torch.bfloat16)

    sizes = problem_sizes[:, 0].long().clamp(0, rows)
    groups = Groups.from_starts(first_rows, first_rows[-1] + sizes[-1] if count else 0)
    starts, limits = spans(groups, rows)
    # Rows between one expert's end and the next one's start get scales of zero.
    live = group_scales.RowSpans(starts, torch.minimum(starts + sizes, limits), origins)
    tokens, weights = scales.with_row_groups(left, live), scales.whole(right)
    epilogue = Epilogue(alpha=scales.one_or_each("alpha", alpha, (count,)))
    return grouped_gemm(tokens, weights, groups, epilogue=epilogue, out_dtype=dtype)


def nvfp4_quantize(
    x: Tensor,
    encode_scale: Tensor | float,
    expert_offsets: Tensor | None = None,
    blockscale_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Data and swizzled scales, for `nvfp4_grouped_mm` or `scaled_mm`.

    Args:
        x: [M, K], or a stack [E, N, K]: bf16, fp16 or fp32, with an even K.
        encode_scale: what `x` is multiplied by, usually 6 x 448 / amax: the inverse of a global
            scale. One number, or one for each matrix or expert.
        expert_offsets: each expert's first row. The last expert ends at M, or at the extra
            offset where E encode scales come with E + 1 offsets.
        blockscale_offsets: each expert's first row of scales. By default, the sum of pad128(m).

    Returns:
        `float4_e2m1fn_x2` data [..., K / 2], and `float8_e4m3fn` scales [..., pad128(rows),
        pad4(K / 16)]. With offsets the scales have the sum of pad128(m) rows. That sum is read
        only in eager calls on a CPU; elsewhere, rows of zeros follow, up to the most it could be.

    Example:
        >>> x = torch.randn(3, 64)
        >>> data, scale = ng.compat.nvfp4_quantize(x, 6 * 448 / x.abs().max())
        >>> data.shape, scale.shape
        (torch.Size([3, 32]), torch.Size([128, 4]))
    """
    check_wide("x", x)
    if x.ndim not in ((2, 3) if expert_offsets is None else (2,)) or x.shape[-1] % 2:
        expected = "[M, K] or [E, N, K]" if expert_offsets is None else "[M, K] with offsets"
        raise ValueError(f"x has shape {tuple(x.shape)}; expected {expected}, and an even K")
    global_scale = _inverse(encode_scale, x.device)
    if expert_offsets is not None:
        data, scale = _quantize_experts(x, global_scale, expert_offsets, blockscale_offsets)
    elif blockscale_offsets is not None:
        raise ValueError("blockscale_offsets is given; expected expert_offsets too")
    else:
        global_scale = scales.one_or_each("encode_scale", global_scale, tuple(x.shape[:-2]))
        packed = quantize(
            x, NVFP4, global_scale=global_scale, scale_layout=ScaleLayout.swizzled.value
        )
        grid = padded_grid(x.shape[-2], ceil_div(x.shape[-1], 16))
        data, scale = packed.data, packed.scale.view(*x.shape[:-2], *grid)
    return data.view(FP4), scale.view(torch.float8_e4m3fn)


def _quantize_experts(
    x: Tensor, global_scale: Tensor, expert_offsets: Tensor, blockscale_offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_indices("expert_offsets", expert_offsets)
    rows, count = x.shape[0], expert_offsets.shape[0]
    has_total = global_scale.numel() > 1 and global_scale.shape[0] == count - 1
    count = count - 1 if has_total else count
    first_rows = _offsets("expert_offsets", expert_offsets, count, x.device)
    groups = Groups.from_starts(first_rows, expert_offsets[-1] if has_total else rows)
    live = group_scales.end_to_end(*spans(groups, rows))
    if blockscale_offsets is not None:
        origins = _offsets("blockscale_offsets", blockscale_offsets, count, x.device)
        live = live._replace(origins=origins.long())
    global_scale = scales.one_or_each("encode_scale", global_scale, (count,))
    packed = quantize(x, NVFP4, global_scale=global_scale, groups=groups)
    if x.device.type == "cpu" and count and not is_traced():
        last_rows = live.origins + group_scales.padded_rows(live.starts, live.ends)
        height = max(int(last_rows.max()), 0)
    else:
        height = (rows + 127 * count) // 128 * 128
    return packed.data, group_scales.write_row_groups(packed.scale, live, height)


def _operand(name: str, matrix: Tensor, scale: Tensor, ndim: int) -> TorchOperand:
    require_tensor(name, matrix, (FP4, torch.uint8))
    require_tensor(f"{name}_scale", scale, (torch.float8_e4m3fn, torch.uint8))
    if matrix.ndim != ndim:
        expected = "[M, K / 2]" if ndim == 2 else "[E, K / 2, N]"
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}; expected {expected}")
    if ndim == 3 and matrix.shape[1] == matrix.shape[2] > 1 and matrix.stride(1) != 1:
        raise ValueError(
            f"{name} has strides {matrix.stride()}, and its shape would also fit [E, N, K / 2]; "
            "expected the transposed view of that, with stride 1 along K"
        )
    return TorchOperand(
        name, f"{name}_scale", matrix if ndim == 2 else matrix.mT, NVFP4, scale, True
    )


def _offsets(argument: str, offsets: Tensor, count: int, device: torch.device) -> Tensor:
    """nvFuser gives the starts, and SGLang the total too."""
    check_indices(argument, offsets)
    if offsets.shape[0] not in (count, count + 1):
        raise ValueError(
            f"{argument} has {offsets.shape[0]} entries; expected {count} or {count + 1}, "
            f"for {count} experts"
        )
    if offsets.device != device:
        raise ValueError(f"{argument} is on {offsets.device}; expected {device}, like the data")
    check_if_exporting(offsets)
    return offsets[:count]


def _inverse(encode_scale: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(encode_scale, int | float):
        check_scale_number("encode_scale", encode_scale)
        encode_scale = torch.full((), encode_scale, dtype=torch.float32, device=device)
    require_tensor("encode_scale", encode_scale, WIDE_DTYPES, "a number or a tensor")
    if encode_scale.device != device:
        raise ValueError(f"encode_scale is on {encode_scale.device}; expected {device}, like x")
    check_if_exporting(encode_scale)
    # In float64, since the fp32 division that Inductor emits for GPUs is not correctly rounded.
    return encode_scale.detach().double().reciprocal().float().clamp(max=FLOAT_MAX)
