"""`ScaledTensor`: codes, their scales and their format, in one object."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm.enums import ScaleLayout
from narrowgemm.errors import require_memory, require_tensor, wrong_dtype, wrong_type
from narrowgemm.formats import codec, layouts
from narrowgemm.formats.dequantizing import dequantized
from narrowgemm.formats.elements import PLAIN_DTYPES, WIDE_DTYPES, ceil_div
from narrowgemm.formats.format import (
    SCALE_DTYPES,
    Format,
    as_format,
    block_sides,
    element_of,
    from_spelling,
    scale_grid,
)
from narrowgemm.formats.readable import readable
from narrowgemm.operands import indexing
from narrowgemm.operands.companions import pass_companions
from narrowgemm.operands.stored_bits import for_reading
from narrowgemm.torch_internals import pytree


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ScaledTensor:
    """A quantised tensor, in the bytes that checkpoints hold. Blocks run along the last axis.

    Nothing is copied, and values are never checked.

    Args:
        data: packed codes, as `uint8` or torch's own narrow dtype, with any strides.
        scale: [..., ceil(R / rows), ceil(K / columns)], or flat bytes when swizzled. Row and
            tensor scales may drop their unit axes.
        format: a `Format` or its name.
        global_scale: multiplies every scale. A scalar, one per matrix, or one per row.
        scale_layout: "linear" or "swizzled".
        shape: the logical shape, needed only where rows end in padding.

    Example:
        >>> codes = ng.encode(torch.full((2, 32), 1.5), "e2m1")
        >>> scale = torch.full((2, 1), 128, dtype=torch.uint8)  # 2.0 in E8M0
        >>> weight = ng.ScaledTensor(codes, scale, "mxfp4")
        >>> weight.shape, weight.dequantize()[0, 0].item()
        (torch.Size([2, 32]), 3.0)
    """

    data: Tensor
    scale: Tensor
    format: Format
    global_scale: Tensor | None
    scale_layout: str
    _padding: int  # codes at the end of each row that only fill its last bytes
    # Whether `quantize` took a scale from several rows, which `batch_invariant` then refuses. It is
    # no field, since the values do not depend on it.
    _rows_decided_scale = False

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: Format | str,
        *,
        global_scale: Tensor | float | None = None,
        scale_layout: str = "linear",
        shape: Sequence[int] | None = None,
    ) -> None:
        format, data, scale = as_format(format), for_reading(data), for_reading(scale)
        codec.check_packed("data", data, element_of(format))
        layouts.check_layout("scale_layout", scale_layout, format)
        padding = 0 if shape is None else _padding_for(shape, data, format)
        _fill(self, data, scale, format, None, scale_layout, padding)
        _check_scale(self)
        if global_scale is not None:
            checked = as_global_scale("global_scale", global_scale, self.shape, data.device)
            object.__setattr__(self, "global_scale", checked)

    @property
    def shape(self) -> torch.Size:
        """In elements, not bytes."""
        *leading, row_bytes = self.data.shape
        length = row_bytes * 8 // element_of(self.format).bits - self._padding
        return torch.Size((*leading, length))

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """Of the codes, the scales and the global scale together."""
        return sum(part.numel() * part.element_size() for part in tensors_of(self))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return (
            f"ScaledTensor({self.format}, shape={tuple(self.shape)}, "
            f"scale_layout={self.scale_layout!r}, device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, object]:
        """torch would copy a freed part as uninitialised memory."""
        require_parts("ScaledTensor", self)
        return vars(self)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, element x (scale x global_scale).

        They are computed in fp32 and then rounded to `dtype`, or in float64 if that is the `dtype`.
        """
        if dtype not in (*PLAIN_DTYPES, torch.float64):
            raise wrong_dtype("dequantize's result", dtype, (*PLAIN_DTYPES, torch.float64))
        self = with_readable_parts("ScaledTensor", self)
        global_scale = self.global_scale
        if global_scale is not None and global_scale.ndim:
            global_scale = broadcastable(global_scale, self.ndim)
        parts = self.data, linear_scale(self), global_scale
        return dequantized(*parts, self.format, self._padding, dtype)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "ScaledTensor":
        """The same values on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}; expected a device. Use dequantize({device})")
        place, parts = torch.device(device), readable(named_parts("ScaledTensor", self))
        moved = [part.to(place, non_blocking=non_blocking) for part in parts]
        return _moved(self, from_tensors(moved, context_of(self)))

    def with_scale_layout(self, scale_layout: str) -> "ScaledTensor":
        """The same codes, with the scales laid out as "linear" or "swizzled"."""
        layouts.check_layout("scale_layout", scale_layout, self.format)
        if scale_layout == self.scale_layout:
            return self
        scale = linear_scale(with_readable_parts("ScaledTensor", self)).view(torch.uint8)
        if scale_layout == ScaleLayout.swizzled:
            scale = layouts.swizzle(scale)
        else:
            scale = (scale[0] if self.ndim == 1 else scale).contiguous()
        scale = scale.view(self.scale.dtype)
        parts = self.data, scale, self.format, self.global_scale
        return _moved(self, assemble(*parts, scale_layout, self._padding))

    def narrow(self, dim: int, start: int, length: int) -> "ScaledTensor":
        """A view of part of one axis, which must not cut a block. Swizzled scales are copied."""
        if not -self.ndim <= dim < self.ndim:
            raise ValueError(f"dim is {dim}; expected one from {-self.ndim} to {self.ndim - 1}")
        dim %= self.ndim
        size = self.shape[dim]
        start = start + size if start < 0 else start
        if start < 0 or length < 0 or start + length > size:
            raise ValueError(f"start {start} and length {length} leave axis {dim}, of size {size}")
        if dim < self.ndim - 1:
            return self[(slice(None),) * dim + (slice(start, start + length),)]
        require_parts("ScaledTensor", self)
        element, block = element_of(self.format), block_sides(self.format)[1]
        indexing.check_cut(self.format, size, start, start + length, block or element.pack_codes)
        first = element.row_bytes(start)
        data = self.data[..., first : first + element.row_bytes(length)]
        is_copied = self.scale_layout == ScaleLayout.swizzled
        scale = linear_scale(with_readable_parts("ScaledTensor", self) if is_copied else self)
        if block:
            scale = scale.narrow(-1, ceil_div(start, block), ceil_div(length, block))
        return _like(self, data, scale, self.global_scale, -length % element.pack_codes)

    def __getitem__(self, index: indexing.Index | tuple[indexing.Index, ...]) -> "ScaledTensor":
        """Indexes the leading axes and the rows, without requantising."""
        indices = indexing.one_index_per_axis(index, self.ndim)
        if self.ndim == 1:
            return self
        require_parts("ScaledTensor", self)
        indexing.check_rows_keep_their_scales(self.format, indices)
        if self.scale_layout == ScaleLayout.swizzled or any(map(torch.is_tensor, indices)):
            self = with_readable_parts("ScaledTensor", self)  # otherwise it only makes views
        data = self.data.view(torch.uint8)[indices].view(self.data.dtype)
        global_scale = self.global_scale
        if global_scale is not None and global_scale.ndim:
            global_scale = global_scale[indices[: global_scale.ndim]]
        if self.scale_layout == ScaleLayout.swizzled and indexing.is_everything(indices[-1]):
            size = math.prod(layouts.padded_grid(*linear_scale_shape(self.format, self.shape)[-2:]))
            matrices = self.scale.view(torch.uint8).reshape(*self.shape[:-2], size)
            flat = matrices[indices[:-1]].flatten().view(self.scale.dtype)
            parts = data, flat, self.format, global_scale
            return _derived(self, assemble(*parts, self.scale_layout, self._padding))
        scale = linear_scale(self)
        bits = scale if self.format.scale == "fp32" else scale.view(torch.uint8)
        picked = bits[
            (*indices[:-1], indexing.scale_rows(self.format, self.shape[-2], indices[-1]))
        ].view(scale.dtype)
        return _like(self, data, picked, global_scale, self._padding)


Operand = ScaledTensor | Tensor
Context = tuple[Format, str, int]


def assemble(
    data: Tensor,
    scale: Tensor,
    format: Format,
    global_scale: Tensor | None,
    scale_layout: str,
    padding: int,
) -> ScaledTensor:
    """Builds an operand from parts that are known to fit, without checks."""
    operand = object.__new__(ScaledTensor)
    _fill(operand, data, scale, format, global_scale, scale_layout, padding)
    return operand


def mark_rows_decided_scale(operand: ScaledTensor) -> ScaledTensor:
    object.__setattr__(operand, "_rows_decided_scale", True)
    return operand


def tensors_of(operand: ScaledTensor) -> list[Tensor]:
    if operand.global_scale is None:
        return [operand.data, operand.scale]
    return [operand.data, operand.scale, operand.global_scale]


def require_parts(argument: str, operand: ScaledTensor) -> None:
    """The parts were checked when it was built, but their storage may have been freed since."""
    # A graph gives the parts only to our operators, or reads them by `with_readable_parts`. Both
    # check them, and a guard on each weight would delay every replay of a CUDA graph.
    if is_dynamo_compiling():
        return
    require_memory(f"{argument}.data", operand.data)
    require_memory(f"{argument}.scale", operand.scale)
    if operand.global_scale is not None:
        require_memory(f"{argument}.global_scale", operand.global_scale)


def named_parts(argument: str, operand: ScaledTensor) -> dict[str, Tensor]:
    names = [f"{argument}.{part}" for part in ("data", "scale", "global_scale")]
    return dict(zip(names, tensors_of(operand), strict=False))


def with_readable_parts(argument: str, operand: ScaledTensor) -> ScaledTensor:
    """`require_parts` for code that reads the parts itself, and that may be compiled."""
    if not torch.compiler.is_compiling():
        require_parts(argument, operand)
        return operand
    parts = readable(named_parts(argument, operand))
    return _derived(operand, from_tensors(parts, context_of(operand)))


def check_parts_fit(argument: str, operand: ScaledTensor) -> None:
    """Repeats the constructor's checks, since `part.data = ...` can cast or resize any part."""
    global_scale = operand.global_scale
    try:
        codec.check_packed("data", operand.data, element_of(operand.format))
        _check_scale(operand)
        if global_scale is not None:
            require_tensor("global_scale", global_scale, (torch.float32,))
            as_global_scale("global_scale", global_scale, operand.shape, operand.device)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{argument}.{error}") from None


def context_of(operand: ScaledTensor) -> Context:
    return operand.format, operand.scale_layout, operand._padding


def from_tensors(tensors: Iterable[Tensor], context: Context) -> ScaledTensor:
    data, scale, *rest = tensors
    format, scale_layout, padding = context
    return assemble(data, scale, format, rest[0] if rest else None, scale_layout, padding)


def linear_scale_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """[..., scale rows, scale columns]. A vector counts as one row."""
    return (*shape[:-2], *scale_grid(format, shape[-2] if len(shape) > 1 else 1, shape[-1]))


def linear_scale(operand: ScaledTensor) -> Tensor:
    """The stored scales, with every axis of `linear_scale_shape`."""
    shape = linear_scale_shape(operand.format, operand.shape)
    if operand.scale_layout == ScaleLayout.linear:
        return operand.scale.reshape(shape)
    return layouts.unswizzle(operand.scale.view(torch.uint8), shape).view(operand.scale.dtype)


def broadcastable(global_scale: Tensor, ndim: int) -> Tensor:
    """Appends unit axes: a global scale has the leading axes, and broadcasting aligns the last."""
    return global_scale.reshape((*global_scale.shape, *[1] * (ndim - global_scale.ndim)))


def as_global_scale(
    argument: str, value: Tensor | float | None, shape: Sequence[int], device: torch.device
) -> Tensor | None:
    """An fp32 tensor: a scalar, one per matrix of `shape`, or one per row."""
    if value is None:
        return None
    if isinstance(value, int | float):
        return torch.full((), value, dtype=torch.float32, device=device)
    require_tensor(argument, value, WIDE_DTYPES, "a number or a tensor")
    if value.device != device:
        raise ValueError(f"{argument} is on {value.device}; expected {device}, like the data")
    matrices, rows = tuple(shape[:-2]), tuple(shape[:-1])
    if tuple(value.shape) in ((), matrices, rows):
        return value.float()
    if value.numel() == 1:
        return value.float().reshape(())
    raise ValueError(
        f"{argument} has shape {tuple(value.shape)}; expected a scalar, "
        f"one per matrix {matrices} or one per row {rows}"
    )


def _fill(
    operand: ScaledTensor,
    data: Tensor,
    scale: Tensor,
    format: Format,
    global_scale: Tensor | None,
    scale_layout: str,
    padding: int,
) -> None:
    """Sets the fields of the frozen class. A packed module does so at every call."""
    set_field = object.__setattr__
    set_field(operand, "data", data)
    set_field(operand, "scale", scale)
    set_field(operand, "format", format)
    set_field(operand, "global_scale", global_scale)
    set_field(operand, "scale_layout", scale_layout)
    set_field(operand, "_padding", padding)


def _like(
    source: ScaledTensor, data: Tensor, scale: Tensor, global_scale: Tensor | None, padding: int
) -> ScaledTensor:
    """New data and linear scales, in the format and scale layout of `source`."""
    if data.ndim == 1:
        scale = scale.flatten()
    linear = assemble(data, scale, source.format, global_scale, ScaleLayout.linear.value, padding)
    return _derived(source, linear.with_scale_layout(source.scale_layout))


def _derived(source: ScaledTensor, result: ScaledTensor) -> ScaledTensor:
    return mark_rows_decided_scale(result) if source._rows_decided_scale else result


def _moved(source: ScaledTensor, result: ScaledTensor) -> ScaledTensor:
    """`result` is still the same weight."""
    pass_companions(source, result)
    return _derived(source, result)


def _padding_for(shape: Sequence[int], data: Tensor, format: Format) -> int:
    if not isinstance(shape, tuple | list):
        raise wrong_type("shape", shape, "a tuple of sizes")
    element = element_of(format)
    packed = (*shape[:-1], element.row_bytes(shape[-1])) if len(shape) and shape[-1] >= 0 else ()
    if tuple(data.shape) != packed:
        raise ValueError(
            f"shape is {tuple(shape)}, for which {format} data has shape {packed}; "
            f"data has shape {tuple(data.shape)}"
        )
    return -shape[-1] % element.pack_codes


def _check_scale(operand: ScaledTensor) -> None:
    scale, format = operand.scale, operand.format
    require_tensor("scale", scale)
    if scale.dtype not in SCALE_DTYPES[format.scale]:
        raise wrong_dtype(f"scale, for {format},", scale.dtype, SCALE_DTYPES[format.scale])
    if scale.device != operand.device:
        raise ValueError(f"scale is on {scale.device}; expected {operand.device}, like data")
    *leading, rows, columns = linear_scale_shape(format, operand.shape)
    allowed: list[tuple[int, ...]]
    if operand.scale_layout == ScaleLayout.swizzled:
        tall, wide = layouts.padded_grid(rows, columns)
        allowed = [(math.prod(leading) * tall * wide,), (*leading, tall * wide)]
        allowed.append((*leading, tall, wide))
    else:
        allowed = [(*leading, rows, columns)]
        if operand.ndim == 1:
            allowed.append((columns,))
        if isinstance(format.block, str):
            allowed += [(*leading, rows), tuple(size for size in allowed[0] if size != 1)]
        if format.block == "tensor":
            allowed.append(tuple(leading))
    if tuple(scale.shape) not in allowed:
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}; expected {allowed[0]} for {format} of shape "
            f"{tuple(operand.shape)} with {operand.scale_layout} scales"
        )


pytree.register_pytree_node(
    ScaledTensor,
    lambda operand: (tensors_of(operand), context_of(operand)),
    from_tensors,
    serialized_type_name="narrowgemm.ScaledTensor",
    to_dumpable_context=lambda context: [context[0]._spelling, *context[1:]],
    from_dumpable_context=lambda dumped: (from_spelling(dumped[0]), *dumped[1:]),
    flatten_with_keys_fn=lambda operand: (
        list(
            zip(
                map(pytree.GetAttrKey, ("data", "scale", "global_scale")),
                tensors_of(operand),
                strict=False,
            )
        ),
        context_of(operand),
    ),
)
