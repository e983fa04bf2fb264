"""What `batch_invariant=True` refuses: scales that several tokens decide together."""

from narrowgemm.enums import ScaleType
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.operands.scaled_tensor import ScaledTensor, mark_rows_decided_scale


def shared_scale(format: Format, has_global_scale: bool = False) -> str | None:
    """Which scale `quantize` takes from several rows at once, as a clause for a message.

    Args:
        has_global_scale: whether `quantize` is given one.
    """
    rows = block_sides(format)[0]
    if rows > 1:
        return f"each of its blocks spans {rows} tokens"
    if rows == 0:
        return "its one scale is taken over the whole batch"
    if format.scale == ScaleType.e4m3 and not has_global_scale:
        return "its global scale is taken over the whole batch"
    return None


def with_origin_of_scale(result: ScaledTensor, has_global_scale: bool) -> ScaledTensor:
    """Marks what has just been quantised, since its parts do not show where a scale came from."""
    is_shared = shared_scale(result.format, has_global_scale)
    return mark_rows_decided_scale(result) if is_shared else result


def require_own_scales(
    argument: str, format: Format, static_scale: str | None = None, has_static_scale: bool = False
) -> None:
    """Raises if quantising tokens to `format` would make one token's codes depend on another.

    Args:
        argument: what the caller named the format.
        static_scale: how the caller can give a calibrated global scale, if there is a way.
        has_static_scale: whether it has.
    """
    if shared_scale(format, has_static_scale):
        would_help = shared_scale(format, has_global_scale=True) is None
        raise shared_scale_error(argument, format, static_scale if would_help else None)


def require_tokens_quantized_apart(a: object) -> None:
    """For a product's `a`, or a list of them."""
    for each in a if isinstance(a, (list, tuple)) else [a]:
        if isinstance(each, ScaledTensor) and each._rows_decided_scale:
            require_own_scales("a", each.format, "a calibrated global_scale in quantize")


def shared_scale_error(argument: str, format: Format, static_scale: str | None) -> ValueError:
    calibrated = "" if static_scale is None else f"{static_scale}, or "
    return ValueError(
        f"{argument} is {format}, which cannot be batch-invariant, since {shared_scale(format)}; "
        f"expected {calibrated}a format whose scales stay within a token, such as 'mxfp8', "
        "'fp8_1x128' or 'fp8_row'"
    )
