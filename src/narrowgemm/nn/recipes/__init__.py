"""Training on quantised operands: recipes as data, and the product that follows one."""

from narrowgemm.nn.recipes.product import RecipeProduct
from narrowgemm.nn.recipes.recipe import Recipe, as_recipe

__all__ = ["Recipe", "RecipeProduct", "as_recipe"]
