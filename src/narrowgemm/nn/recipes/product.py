"""`RecipeProduct`: x @ weight.T and both its gradients, on quantised operands."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowgemm.enums import Layout
from narrowgemm.errors import require_memory
from narrowgemm.nn.inputs import autocast_dtype, shaped_like
from narrowgemm.nn.recipes import operators
from narrowgemm.nn.recipes.history import Record
from narrowgemm.nn.recipes.recipe import Recipe, as_recipe
from narrowgemm.operands.call import Call, check, check_wide, layout_of
from narrowgemm.operands.epilogue import NO_EPILOGUE
from narrowgemm.operands.groups import Groups
from narrowgemm.torch_internals import in_backward_pass, is_traced


class RecipeProduct(torch.nn.Module):
    """The product of a layer that trains under a recipe. It holds any amax history.

    Args:
        matrices: how many histories a stack of weights gets: one for each matrix, or one for all.
    """

    amax_history: Tensor | None
    process_group: str | None = None  # the name of the one over which the layer is sharded

    def __init__(
        self, recipe: Recipe | str, device: torch.device | str | None = None, matrices: int = 1
    ) -> None:
        super().__init__()
        self.recipe = as_recipe(recipe)
        shape = (3, matrices, self.recipe.amax_history)
        history = torch.zeros(shape, dtype=torch.float32, device=device) if shape[2] else None
        self.register_buffer("amax_history", history)
        self._last_delayed: Tensor | None = None

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        groups: Groups | None = None,
        gather: Tensor | None = None,
    ) -> Tensor:
        """`weight` is [N, K], or [E, N, K] with groups of rows. The rest is as in `grouped_gemm`.

        The result has the dtype of `x`, or autocast's.
        """
        check_wide("x", x)
        check_wide("weight", weight)
        layer = _layer_call(x, weight, bias, groups, gather)
        if groups is None and weight.ndim == 3:
            raise ValueError(f"groups is None; expected Groups, for {len(weight)} weights")
        check(layer)
        if layout_of(layer) == Layout.k_grouped:
            raise ValueError("groups divide K; expected groups of rows")
        if groups is None and x.ndim != 2:
            rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
            layer = _layer_call(rows, weight, bias, groups, gather)
        y = operators.multiply(self.recipe._spelling, layer, self._delayed(), self._record())
        return y if groups is not None or x.ndim == 2 else shaped_like(x, y)

    def reset_parameters(self) -> None:
        """Forgets the amax history."""
        if self.amax_history is not None:
            self.amax_history.zero_()

    def extra_repr(self) -> str:
        return str(self.recipe)

    def _record(self) -> Record | None:
        history, group = self.amax_history, self.process_group
        if history is None or not self.training:
            return None
        return history if group is None else (history, group)

    def _delayed(self) -> Tensor | None:
        if self.amax_history is None:
            return None
        require_memory("amax_history", self.amax_history)
        if is_traced():
            return self.amax_history.amax(-1)
        # A forward pass inside a backward pass is checkpointing's. By then another use of this
        # layer may have added to the history, so it takes what the first pass took.
        if self._last_delayed is None or not in_backward_pass():
            self._last_delayed = self.amax_history.amax(-1)
        return self._last_delayed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The history moves, but is never cast, nor left unwritten by `to_empty`."""
        history, self._last_delayed = self.amax_history, None
        super()._apply(fn, recurse)
        if history is not None and self.amax_history is not None:
            device = self.amax_history.device
            fresh = history.is_meta
            self.amax_history = (
                torch.zeros_like(history, device=device) if fresh else history.to(device)
            )
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Weights that were saved without a history start a new one."""
        key, history = f"{prefix}amax_history", self.amax_history
        if history is not None:
            saved = state_dict.get(key)
            if saved is None:
                saved = torch.zeros_like(history, device="cpu" if history.is_meta else None)
            state_dict = state_dict | {key: saved.float()}
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _layer_call(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups | None, gather: Tensor | None
) -> Call:
    return Call(
        a=x,
        b=weight,
        groups=groups,
        gather=gather,
        bias=bias,
        epilogue=NO_EPILOGUE,  # torch 2.11 cannot compile this as a default
        out_dtype=autocast_dtype(x),
    )
