"""What a packed module offers as `.weight`, to code that expects a float matrix there."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgemm.torch_internals import (
    make_wrapper_subclass,
    pytree,
    schema_of,
    without_subclass_torch_function,
)

READ_ONLY = (
    "a packed weight is read-only: rounding it again would lose a small update, such as a merged "
    "LoRA adapter. Unpack the model first, with narrowgemm.dequantize_model, or merge into the "
    "float checkpoint, with `narrowgemm quantize BASE --adapter DIR`"
)
# These read a tensor's memory without going through an operator.
_DIRECT_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__reduce_ex__)


class ReadOnlyWeight(Tensor):
    """Has a weight's shape, dtype and device, and no memory. A read dequantises; a write raises."""

    _dequantize: Callable[[], Tensor]
    # For an embedding, this dequantises some rows alone. Models read rows from `.weight` at each
    # step, as Gemma 4 does its padding token's.
    rows: Callable[[Tensor], Tensor] | None = None

    def __new__(cls, like: Tensor, device: torch.device, dequantize: Callable[[], Tensor]) -> Any:
        # A view may be an inference tensor only if its base is one. This may be a view of another
        # `ReadOnlyWeight`, so we never make one an inference tensor.
        with torch.inference_mode(False):
            weight = make_wrapper_subclass(
                cls, like.shape, like.stride(), dtype=like.dtype, device=device
            )
        weight._dequantize = dequantize
        return weight

    def is_weight_of(self, layer: object) -> bool:
        return getattr(self._dequantize, "__self__", None) is layer

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assigned = func.__self__.__name__ if func.__name__ == "__set__" else None
        wants_gradient = assigned == "requires_grad" or func is Tensor.requires_grad_
        if assigned == "data" or (wants_gradient and all((*args[1:], *(kwargs or {}).values()))):
            raise RuntimeError(READ_ONLY)
        if func is Tensor.data_ptr:
            raise RuntimeError("a packed weight has no float memory; take the address of a clone()")
        if func is F.embedding and getattr(args[1], "rows", None) and kwargs["max_norm"] is None:
            return args[1].rows(args[0])
        if func is Tensor.__getitem__ and getattr(table := args[0], "rows", None):
            first, *rest = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
            if type(first) is int:
                row = table.rows(torch.tensor(range(len(table))[first], device=table.device))
                return cls(row, row.device, lambda: row)[tuple(rest)]
        if func in _DIRECT_READS:
            args = _dequantized(args)
        with without_subclass_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for i, argument in enumerate(schema_of(func).arguments):
            value = args[i] if i < len(args) else kwargs.get(argument.name)
            if argument.is_write and pytree.tree_any(lambda leaf: isinstance(leaf, cls), value):
                raise RuntimeError(READ_ONLY)
        if func is torch.ops.aten.detach.default:
            return cls(args[0], args[0].device, args[0]._dequantize)
        result = func(*_dequantized(args), **_dequantized(kwargs))
        if not (func.is_view and isinstance(args[0], cls)):
            return result
        # A write through a view would change a temporary, and be lost.
        return pytree.tree_map_only(
            Tensor, lambda view: cls(view, view.device, lambda: view), result
        )


def _dequantized(values: Any) -> Any:
    return pytree.tree_map_only(ReadOnlyWeight, lambda weight: weight._dequantize(), values)
