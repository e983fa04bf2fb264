"""`Embedding`."""

import functools
from typing import Any, Self

import torch
from torch import Tensor

from narrowgemm.errors import require_tensor, wrong_type
from narrowgemm.formats.dequantizing import dequantized
from narrowgemm.formats.format import Format, block_sides
from narrowgemm.formats.readable import zero_once_checked
from narrowgemm.nn.float_tools import refuse_float_tools
from narrowgemm.nn.read_only import ReadOnlyWeight
from narrowgemm.nn.stored import GLOBAL_SCALE, IN_FEATURES
from narrowgemm.nn.weighted import Weighted, packed_holder
from narrowgemm.operands.scaled_tensor import (
    ScaledTensor,
    linear_scale,
    named_parts,
    with_readable_parts,
)


class Embedding(Weighted, torch.nn.Embedding):
    """A `torch.nn.Embedding` whose table is packed. A call dequantises only the rows that it needs.

    The result has the module's dtype. The table is frozen, and is stored as a `Linear`'s weight is.

    Args:
        weights: the table's format: "nvfp4" by default.

    Example:
        >>> table = ng.nn.Embedding(100, 64, weights="fp8")
        >>> table(torch.tensor([[3, 99, 0]])).shape
        torch.Size([1, 3, 64])
    """

    _AXES = ("N", "K")
    # What other libraries read of torch's class. A table that was packed in place keeps its own.
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False
    # The subclass of torch's whose methods come first, if there is one. See `packed_class`.
    _subclass: type[torch.nn.Embedding] = torch.nn.Embedding

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        weights: Format | str | None = None,
    ) -> None:
        table = torch.randn(num_embeddings, embedding_dim, device=device, dtype=dtype)
        packing = {"weights": weights, "activations": None, "input_scale": None}
        self._set_up(table, None, recipe=None, dtype=dtype, **packing)

    @classmethod
    def from_float(
        cls,
        embedding: torch.nn.Embedding,
        weights: Format | str | None = None,
        *,
        scale_rule: str | None = None,
    ) -> Self:
        """A packed copy of `embedding`. `quantize_model` also takes a subclass, such as Gemma's.

        Example:
            >>> print(ng.nn.Embedding.from_float(torch.nn.Embedding(100, 64), "mxfp4"))
            Embedding(100, 64, weights=mxfp4)
        """
        if type(embedding) is not torch.nn.Embedding:
            raise wrong_type("embedding", embedding, "a torch.nn.Embedding, and no subclass")
        if embedding.max_norm is not None:
            raise ValueError("embedding has a max_norm, which rewrites its rows; expected None")
        table = cls.from_weight(embedding.weight, weights=weights, scale_rule=scale_rule)
        table.padding_idx = embedding.padding_idx
        return table.train(embedding.training)

    @property
    def weight(self) -> Tensor:
        """A read-only stand-in for the packed table."""
        refuse_float_tools("weight", "a packed table")
        weight = self._holder.weight(self)
        if isinstance(weight, ReadOnlyWeight):
            weight.rows = self._rows
        return weight

    @weight.setter
    def weight(self, value: Tensor) -> None:
        self._holder.set_weight(self, value)

    def forward(self, input: Tensor) -> Tensor:
        """Indices [...] to rows [..., K]."""
        return self._rows(input)

    def reset_parameters(self) -> None:
        """Draws the table as `torch.nn.Embedding` does."""

        def draw(table: Tensor) -> Tensor:
            table.normal_()
            if self.padding_idx is not None:
                table[self.padding_idx] = 0
            return table

        with torch.no_grad():
            self._holder.redraw(self, draw)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, weights={self.format}"

    def _beside_table(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The Parameters and the buffers that a subclass of torch's class brought."""
        keys = packed_holder(self).keys
        ours = (keys.data, keys.scale, GLOBAL_SCALE, f"{IN_FEATURES}{self.in_features}", "bias")
        parameters, buffers = [
            {name: tensor for name, tensor in held.items() if name not in ours}
            for held in (self._parameters, self._buffers)
        ]
        return parameters, buffers

    def _rows(self, indices: Tensor) -> Tensor:
        holder = packed_holder(self)
        require_tensor("input", indices, (torch.int64, torch.int32))
        if not torch.compiler.is_compiling():
            holder.check(self)
        table, flat = holder.operand(self), indices.reshape(-1)
        if torch.compiler.is_compiling():
            zero = zero_once_checked(named_parts("weight", table))
            if zero is None:
                table = with_readable_parts("weight", table)
            else:  # only the rows that are looked up need wait for the check
                flat = flat + zero
        rows = dequantized(*_gather(table, flat), self._row_format, holder.padding, holder.dtype)
        return rows.reshape(*indices.shape, self.embedding_dim)

    def _set_up(self, weight: ScaledTensor | Tensor, bias: Tensor | None, **options: Any) -> None:
        unfit = {"bias": bias} | {name: options[name] for name in ("recipe", "activations")}
        for name in (name for name, value in unfit.items() if value is not None):
            raise ValueError(f"{name} is given for an Embedding; expected None")
        super()._set_up(weight, None, **options)
        self.num_embeddings, self.embedding_dim = weight.shape
        format = packed_holder(self).format
        self._row_format = Format(format.element, block_sides(format)[1] or "row", format.scale)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._subclass is torch.nn.Embedding:
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        return new_packed, (self._subclass,), self.__getstate__()


@functools.cache
def packed_class(kind: type) -> type[Embedding]:
    """The class that a table of class `kind` has once it is packed.

    A subclass scales or normalises what `super().forward` gives it. So it goes before `Embedding`,
    keeps its own `forward`, and gets the rows of the packed table from that same call.
    """
    if kind is torch.nn.Embedding:
        return Embedding
    members = {"_subclass": kind, "__module__": __name__}
    return type(f"Packed{kind.__name__}", (kind, Embedding), members)


def new_packed(kind: type) -> Embedding:
    """Pickles name this function, since they cannot name a class that `packed_class` made."""
    return Embedding.__new__(packed_class(kind))


def standing_in(table: Embedding, original: torch.nn.Embedding) -> Embedding:
    """Gives `table` the methods of `original`, and the tensors that it holds beside its weight."""
    kind: type = type(original)
    table.__class__ = packed_class(kind)
    table._parameters |= {k: v for k, v in original._parameters.items() if k != "weight"}
    table._buffers |= original._buffers
    table._non_persistent_buffers_set |= original._non_persistent_buffers_set
    return table


def _gather(table: ScaledTensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and global scales. Each row gets its own copy of any that it shares."""
    data = table.data.index_select(0, indices)  # which refuses an index that is out of range
    height = block_sides(table.format)[0] or len(table)
    scale = linear_scale(table).index_select(0, indices // height)
    global_scale = table.global_scale
    if global_scale is not None and global_scale.ndim:
        global_scale = global_scale.index_select(0, indices)[:, None]
    return data, scale, global_scale
