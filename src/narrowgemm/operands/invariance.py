"""What `batch_invariant=True` refuses: scales that several tokens decide together."""

from narrowgemm.enums import ScaleType
from narrowgemm.formats.format import Format, block_sides


def require_own_scales(
    argument: str, format: Format, static_scale: str | None = None, has_static_scale: bool = False
) -> None:
    """Raises if quantising tokens to `format` would make one token's codes depend on another.

    Args:
        argument: what the caller named the format.
        static_scale: how the caller can give a calibrated global scale, if there is a way.
        has_static_scale: whether it has.
    """
    rows = block_sides(format)[0]
    if rows > 1:
        cause, remedy = f"each of its blocks spans {rows} tokens", None
    elif rows == 0:
        cause, remedy = "its one scale is taken over the whole batch", None
    elif format.scale == ScaleType.e4m3 and not has_static_scale:
        cause, remedy = "its global scale is taken over the whole batch", static_scale
    else:
        return
    raise ValueError(shared_scale_message(argument, format, cause, remedy))


def shared_scale_message(argument: str, format: Format, cause: str, static: str | None) -> str:
    calibrated = "" if static is None else f"{static}, or "
    return (
        f"{argument} is {format}, which cannot be batch-invariant, since {cause}; expected "
        f"{calibrated}a format whose scales stay within a token, such as 'mxfp8', 'fp8_1x128' or "
        "'fp8_row'"
    )
