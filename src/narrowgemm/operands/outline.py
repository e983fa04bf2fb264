"""Takes a call apart, into its tensors and all else that its checks and its plan depend on."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.groups import Groups
from narrowgemm.operands.scaled_tensor import ScaledTensor

# The fields of a `Call`, not yet checked. A plain tuple is several times cheaper to make.
Fields = tuple[Any, ...]


def take_apart(fields: Fields) -> tuple[Hashable, list[Tensor]]:
    """The outline says which tensors there are, and the arguments' shapes. `out` comes last."""
    a, b, groups, gather, bias, epilogue, out_dtype, out, precision, backend = fields
    outline: list[object] = [out_dtype, precision, backend]
    tensors: list[Tensor] = []
    values: Fields = (a, b, groups, gather, bias, out)
    if epilogue is not NO_EPILOGUE:
        alpha, beta = epilogue.alpha, epilogue.beta
        values = (alpha, beta, epilogue.c, epilogue.out_global_scale, *values)
        outline += (
            isinstance(alpha, (float, int)) and alpha == 1,
            isinstance(beta, (float, int)) and beta == 0,
            epilogue.activation,
            epilogue.out_format,
            epilogue.out_scale_layout,
        )
    for value in values:
        if value is None:
            outline.append(None)
        elif isinstance(value, ScaledTensor):
            data, extra = value.data, value.global_scale
            tensors += (data, value.scale) if extra is None else (data, value.scale, extra)
            format = value.format._spelling
            outline.append((data.shape, format, value.scale_layout, value._padding, extra is None))
        elif isinstance(value, Tensor):
            tensors.append(value)
            outline.append(value.shape)
        elif isinstance(value, Groups):
            total = value.total
            has_tensor = total is not None and isinstance(total, Tensor)
            tensors += (value.values, total) if has_tensor else (value.values,)  # type: ignore[arg-type]
            outline.append((value.kind, value.axis, has_tensor or type(total)))
        else:
            outline.append(type(value))
    return tuple(outline), tensors
