"""Quantises the transpose of a matrix, for a product whose K is the matrix's rows.

A weight's gradient is such a product: it sums over the tokens.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.enums import GroupKind, ScaleType
from narrowgemm.formats import hadamard
from narrowgemm.formats.elements import ceil_div
from narrowgemm.formats.format import NAMED_FORMATS, Format, block_sides
from narrowgemm.formats.rules import as_rule, divide, global_range, stretch_to
from narrowgemm.hardware.target import runs_triton
from narrowgemm.operands.groups import Groups, groups_ended_by, spans
from narrowgemm.operands.normal_form import empty_scaled
from narrowgemm.operands.scaled_tensor import ScaledTensor, assemble
from narrowgemm.passes import quantize
from narrowgemm.passes.amax import amax_by_owner, amax_of_rows
from narrowgemm.passes.route import take_rows


class Padding(NamedTuple):
    """Groups of rows, each padded with zeros to whole chunks, so that no block spans two."""

    rows: Tensor  # [chunks, rows of a chunk]: where each comes from, or -1
    owners: Tensor  # [chunks]: each one's group, or len(groups) after the last
    groups: Groups  # along K of the transpose


def pad_groups(groups: Groups, height: int, chunk: int) -> Padding:
    """Over a matrix of `height` rows. For masked groups, over a stack of those as one matrix."""
    starts, ends = spans(groups, height)
    count, device = len(groups), ends.device
    most = (height + min(count, height) * (chunk - 1)) // chunk
    if groups.kind == GroupKind.counts:
        starts = torch.arange(count, device=device) * height
        ends, most = starts + ends, count * ceil_div(height, chunk)
    padded = (ends - starts + (chunk - 1)) & -chunk
    padded_ends = padded.cumsum(0)
    at = torch.arange(most * chunk, device=device).view(most, chunk)
    owners = groups_ended_by(at[:, 0].contiguous(), padded_ends)
    own = owners.clamp(max=count - 1)[:, None]
    rows = at + (starts + padded - padded_ends)[own]
    rows.masked_fill_(rows >= ends[own], -1)
    return Padding(rows, owners, Groups.from_ends(padded_ends, "k"))


def quantize_transposed(
    x: Tensor,
    format: Format,
    *,
    multiple: int = 1,
    rotates: bool = False,
    amax: Tensor | None = None,
    seed: Tensor | None = None,
    fused: bool | None = None,
) -> ScaledTensor:
    """`quantize(x.mT)`, for a matrix or a stack that is not empty.

    Args:
        multiple: the result's K is padded with zeros to a multiple of this.
        rotates: applies the Hadamard transform along that K first.
        amax: as in `quantize`.
    """
    *leading, height, width = x.shape
    length = ceil_div(height, multiple) * multiple
    stack = x.reshape(math.prod(leading), height, width)
    source = _source(stack, None, length, rotates, format, fused)
    dynamic = format.scale == ScaleType.e4m3
    out = allocate_transposed(x, format, multiple)
    by_row = shared = None if amax is None else amax.view(-1, 1, 1)
    if amax is None and quantize.needs_amax(format):
        by_row = source.amax()
        shared = by_row if format.block == "row" and not dynamic else by_row.amax(1, keepdim=True)
    source.quantize(quantize.as_stack(out, (len(stack), width, length)), by_row, shared, seed)
    return out


def allocate_transposed(x: Tensor, format: Format, multiple: int) -> ScaledTensor:
    """What `quantize_transposed` returns, unfilled."""
    *leading, height, width = x.shape
    dynamic = format.scale == ScaleType.e4m3
    global_scale = x.new_empty(leading, dtype=torch.float32) if dynamic else None
    shape = (*leading, width, ceil_div(height, multiple) * multiple)
    out = empty_scaled(format, shape, x.device, global_scale, "linear")
    if x.is_cuda and format == NAMED_FORMATS["fp8_1x128"] and multiple > 1:
        # Only cuBLAS multiplies two such operands well, and it reads their scales by column.
        by_column = out.scale.view(out.scale.mT.shape).mT
        return assemble(out.data, by_column, format, None, "linear", 0)
    return out


def quantize_transposed_groups(
    x: Tensor,
    format: Format,
    padding: Padding,
    *,
    rotates: bool = False,
    amax: Tensor | None = None,
    seed: Tensor | None = None,
    fused: bool | None = None,
) -> tuple[ScaledTensor, Tensor | None]:
    """The padded transpose of [M, K], each group as if it were quantised alone.

    A group's row or tensor scale is stored once for each of its chunks. Global scales cannot vary
    along K, so they are returned beside it, for the product's alpha.
    """
    (chunks, chunk), width, count = padding.rows.shape, x.shape[1], len(padding.groups)
    source = _source(x[None], padding.rows, chunk, rotates, format, fused)
    by_row = shared = global_scales = None
    if quantize.needs_amax(format):
        if amax is None:
            table = amax_by_owner(source.amax()[..., 0], padding.owners, count + 1)
            amax = table.amax(1)
        else:
            amax = F.pad(amax, (0, 1))
            table = amax[:, None]
        shared = amax[padding.owners, None, None]
        by_row = table[padding.owners, :, None] if format.block == "row" else shared
        if format.scale == ScaleType.e4m3:
            limit = global_range(format, as_rule(None, format))
            global_scales = divide(1.0, stretch_to(limit, amax[:count]))
    spans_rows = isinstance(format.block, str)
    stored_as = Format(format.element, chunk, format.scale) if spans_rows else format
    out = empty_scaled(stored_as, (width, chunks * chunk), x.device, None, "linear")
    # Each chunk is written as a matrix of its own.
    as_chunks = assemble(
        out.data.unflatten(1, (chunks, -1)).transpose(0, 1),
        out.scale.unflatten(1, (chunks, -1)).transpose(0, 1),
        Format(format.element, "row", format.scale) if spans_rows else format,
        None if global_scales is None else global_scales.new_empty(chunks),
        "linear",
        0,
    )
    source.quantize(as_chunks, by_row, shared, seed)
    return out, global_scales


def _task(
    x: Tensor, out: ScaledTensor, by_row: Tensor | None, shared: Tensor | None, seed: Tensor | None
) -> quantize.QuantizeTask:
    format = out.format
    amax = by_row if format.block == "row" else shared if format.block == "tensor" else None
    global_amax = None if out.global_scale is None else shared
    return quantize.QuantizeTask(
        x=x,
        out=out,
        rule=as_rule(None, format),
        amax=amax,
        global_amax=global_amax,
        live=None,
        seed=seed,
    )


class _Plain:
    """Gathers, pads and rotates in PyTorch, and hands the transpose to the plain quantiser."""

    def __init__(self, x: Tensor, rows: Tensor | None, length: int, rotates: bool) -> None:
        if rows is not None:
            x = take_rows(x[0], rows.flatten()).unflatten(0, rows.shape)
        elif length > x.shape[1]:
            x = F.pad(x, (0, 0, 0, length - x.shape[1]))
        self._values = (hadamard.transform_columns(x) if rotates else x).mT

    def amax(self) -> Tensor:
        return amax_of_rows(self._values)

    def quantize(
        self, out: ScaledTensor, by_row: Tensor | None, shared: Tensor | None, seed: Tensor | None
    ) -> None:
        quantize.quantize_plainly(_task(self._values, out, by_row, shared, seed))


class _Fused:
    """Triton kernels that make no copy: `x` is read once for any amax, and once for the codes."""

    def __init__(self, x: Tensor, rows: Tensor | None, length: int, rotates: bool) -> None:
        from narrowgemm.kernels.triton.transposing import TransposedInput

        self._source = TransposedInput(x, rows, length, rotates)

    def amax(self) -> Tensor:
        amax = self._source.amaxes(by_row=True, straight=False, transposed=True)[1]
        assert amax is not None
        return amax

    def quantize(
        self, out: ScaledTensor, by_row: Tensor | None, shared: Tensor | None, seed: Tensor | None
    ) -> None:
        from narrowgemm.kernels.triton.transposing import Form

        task = _task(self._source.x, out, by_row, shared, seed)
        self._source.quantize(None, Form(out, task.amax, task.global_amax, seed))


def _source(
    x: Tensor, rows: Tensor | None, length: int, rotates: bool, format: Format, fused: bool | None
) -> _Plain | _Fused:
    fits = math.prod(block_sides(format)) <= quantize.LARGEST_FUSED_BLOCK
    kind = _Fused if fits and (runs_triton(x.device) if fused is None else fused) else _Plain
    return kind(x, rows, length, rotates)
