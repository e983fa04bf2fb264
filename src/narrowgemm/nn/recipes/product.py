"""`RecipeProduct`: x @ weight.T and both its gradients, on quantised operands."""

from typing import Any

import torch
from torch import Tensor

from narrowgemm.nn.recipes.recipe import Recipe, as_recipe
from narrowgemm.operands.groups import Groups, group_of_rows
from narrowgemm.ops.products import gemm, grouped_gemm
from narrowgemm.ops.quantization import quantize


class RecipeProduct(torch.nn.Module):
    """The product of a layer that trains under a recipe. It holds any amax history."""

    def __init__(self, recipe: Recipe | str, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.recipe = as_recipe(recipe)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        groups: Groups | None = None,
        gather: Tensor | None = None,
    ) -> Tensor:
        """`weight` is [N, K], or [E, N, K] with groups of rows."""
        if gather is not None:
            x = x[gather]
        y: Tensor = _Product.apply(x.reshape(-1, x.shape[-1]), weight, self.recipe, groups)
        if bias is not None and groups is not None:
            rows = torch.cat([bias.expand(len(groups), -1), bias.new_zeros(1, y.shape[1])])
            bias = rows[group_of_rows(groups, len(y))]
        y = y if bias is None else y + bias.to(y.dtype)
        return y.reshape(*x.shape[:-1], weight.shape[-2])

    def extra_repr(self) -> str:
        return str(self.recipe)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: Recipe, groups: Groups | None) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.recipe, ctx.groups = recipe, groups
        a, b = quantize(x, recipe.input, groups=groups), quantize(weight, recipe.weight)
        return _multiply(a, b, groups, x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, weight), recipe, groups = ctx.saved_tensors, ctx.recipe, ctx.groups
        a, b = quantize(dy, recipe.gradient, groups=groups), quantize(weight.mT, recipe.weight)
        dx = _multiply(a, b, groups, x.dtype)
        depth = groups and Groups(groups.kind, groups.values, "k", groups.total)
        a, b = quantize(dy.T, recipe.gradient), quantize(x.T, recipe.input)
        return dx, _multiply(a, b, depth, weight.dtype), None, None


def _multiply(a: Any, b: Any, groups: Groups | None, dtype: torch.dtype) -> Any:
    if groups is None:
        return gemm(a, b, out_dtype=dtype)
    return grouped_gemm(a, b, groups, out_dtype=dtype)
