"""Modules that hold packed weights, or that train under a recipe."""

from narrowgemm.nn.configuring import configure
from narrowgemm.nn.embedding import Embedding
from narrowgemm.nn.experts import Experts
from narrowgemm.nn.linear import GroupedLinear, Linear
from narrowgemm.nn.recipes import Recipe
from narrowgemm.nn.walking import Report

__all__ = ["Embedding", "Experts", "GroupedLinear", "Linear", "Recipe", "Report", "configure"]
