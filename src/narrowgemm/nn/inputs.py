"""A packed layer's input: autocast, its quantiser, and the products that take it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm.errors import require_tensor, wrong_type
from narrowgemm.formats.format import Format, element_of
from narrowgemm.formats.readable import check_if_exporting
from narrowgemm.nn.settings import DEFAULT_SETTINGS, Settings
from narrowgemm.operands.call import Call, check_groups, check_wide, new_call
from narrowgemm.operands.epilogue import NO_EPILOGUE, Epilogue, check_scale_number
from narrowgemm.operands.groups import INDEX_DTYPES, Groups, check_indices
from narrowgemm.operands.invariance import require_own_scales, shared_scale_error
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble, broadcastable
from narrowgemm.ops.products import gemm, grouped_gemm, straight_through
from narrowgemm.ops.quantization import quantize
from narrowgemm.passes.quantize import global_scale_for
from narrowgemm.torch_internals import may_autocast, unsafe_view


def autocast(x: Tensor) -> Tensor:
    """The input in the dtype that `F.linear` would compute in."""
    if may_autocast() and isinstance(x, Tensor) and x.is_floating_point():
        require_tensor("input", x)
        if (dtype := autocast_dtype(x)) != x.dtype:
            check_if_exporting(x)
            return x.to(dtype)
    return x


def autocast_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else x.dtype


def check_routed(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """The arguments of experts that reshape and index them before any product can check them."""
    check_wide("hidden_states", x)
    require_tensor("top_k_index", ids, INDEX_DTYPES)
    check_wide("top_k_weights", weights)
    check_if_exporting(x)


def shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    """A result with the leading axes of `x`.

    Autograd must not see it as a view: if the caller then changed it in place, FSDP would lose the
    backward hook that it puts on a module's output.
    """
    shape = (*x.shape[:-1], rows.shape[-1])
    return unsafe_view(rows, shape) if rows.requires_grad else rows.view(shape)


def checked_input_scale(
    scale: Tensor | float, format: Format | None, weight: ScaledTensor
) -> Tensor:
    """The scale as a tensor on the weight's device: a scalar, or one for each of its matrices."""
    stack, device = tuple(weight.shape[:-2]), weight.device
    if format is None or not (format.scale == "e4m3" or _has_one_scale(format)):
        raise ValueError(
            f"input_scale is given, and activations is {format}; expected a format with a scale "
            "for the whole input, such as 'nvfp4' or 'fp8_tensor'"
        )
    if not isinstance(scale, Tensor | int | float):
        raise wrong_type("input_scale", scale, "a number or a tensor")
    check_scale_number("input_scale", scale)
    if not isinstance(scale, Tensor):
        return torch.full((), scale, dtype=torch.float32, device=device)
    if scale.shape != stack and scale.numel() != 1:
        each = f", or one for each group, {stack}" if stack else ""
        raise ValueError(f"input_scale has shape {tuple(scale.shape)}; expected a scalar{each}")
    return scale.to(device).reshape(stack if scale.shape == stack else ())


def require_invariant_input(format: Format | None, has_input_scale: bool) -> None:
    """Raises if a layer's quantiser would make one token's codes depend on another."""
    if format is None:
        return
    remedy = "a calibrated input_scale"
    if not _has_one_scale(format):
        require_own_scales("activations", format, remedy, has_input_scale)
    elif not has_input_scale:
        raise shared_scale_error("activations", format, remedy)


def quantize_input(
    x: Tensor, format: Format, scale: Tensor | None, groups: Groups | None = None
) -> ScaledTensor:
    """A calibrated `scale` replaces the one from the amax. Values beyond its range saturate."""
    if scale is None or not _has_one_scale(format):
        return quantize(x, format, global_scale=scale, groups=groups)
    check_if_exporting(x)
    by_row = global_scale_for("input_scale", scale, x.shape, x.device, groups)
    assert by_row is not None
    divisor = broadcastable(by_row, x.ndim) if by_row.ndim else by_row
    element = element_of(format)
    scaled = (x.detach().float() / divisor).clamp(-element.max, element.max)
    codes = scaled.to(element.dtype).view(torch.uint8)
    if by_row.shape == x.shape[:-2]:
        return assemble(codes, by_row, format, None, "linear", 0)
    return assemble(codes, by_row.new_ones(x.shape[:-2]), format, by_row, "linear", 0)


def linear_product(
    x: Tensor,
    format: Format | None,
    scale: Tensor | None,
    weight: ScaledTensor,
    bias: Tensor | None,
    settings: Settings = DEFAULT_SETTINGS,
) -> Tensor:
    """A packed `Linear`'s product. With a `format`, `x` is quantised to it, under any `scale`."""
    if format is None:
        precision, batch_invariant = settings
        return gemm(x, weight, bias=bias, precision=precision, batch_invariant=batch_invariant)
    require_tensor("input", x)
    if x.ndim == 2:
        return _quantized_product(x, format, scale, weight, bias, settings)
    # As one matrix, so that a scale for the whole input does not depend on the batch's shape.
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    return shaped_like(x, _quantized_product(rows, format, scale, weight, bias, settings))


def grouped_product(
    x: Tensor,
    format: Format | None,
    scale: Tensor | None,
    weight: ScaledTensor,
    bias: Tensor | None,
    groups: Groups,
    gather: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    settings: Settings = DEFAULT_SETTINGS,
) -> Tensor:
    """A packed `GroupedLinear`'s product, in which each group has its own input scale."""
    if format is None:
        y: Any = grouped_gemm(
            x,
            weight,
            groups,
            gather=gather,
            bias=bias,
            epilogue=epilogue,
            precision=settings.precision,
            batch_invariant=settings.batch_invariant,
        )
        return y
    require_tensor("input", x)
    check_groups(groups)
    rows = x if gather is None else _gathered(x, gather)
    return _quantized_product(rows, format, scale, weight, bias, settings, groups, epilogue)


def _quantized_product(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    weight: ScaledTensor,
    bias: Tensor | None,
    settings: Settings,
    groups: Groups | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """The gradient passes straight through the quantiser."""
    precision, batch_invariant = settings
    if batch_invariant:
        require_invariant_input(format, scale is not None)
    a = quantize_input(x, format, scale, groups)
    call = (Call if is_dynamo_compiling() else new_call)(
        a,
        weight,
        groups=groups,
        bias=bias,
        epilogue=epilogue,
        out_dtype=x.dtype,
        precision=precision,
        batch_invariant=batch_invariant,
    )
    return straight_through(x, call)


def _gathered(x: Tensor, gather: Tensor) -> Tensor:
    """Rows are quantised after they are gathered, since each takes the scale of its group."""
    check_indices("gather", gather)
    check_if_exporting(x, gather)
    count = x.shape[0]
    outside = (gather < 0) | (gather >= count)
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[gather.masked_fill(outside, count)]


def _has_one_scale(format: Format) -> bool:
    return (format.block, format.scale, element_of(format).bits) == ("tensor", "fp32", 8)
