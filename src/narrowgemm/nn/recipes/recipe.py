"""`Recipe`: how the operands of a layer's three products are quantised."""

import functools
from dataclasses import KW_ONLY, dataclass, field

from narrowgemm.enums import PRECISIONS
from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.formats.format import Format, as_format, from_spelling, full_name


@dataclass(frozen=True)
class Recipe:
    """The formats of a layer's input, its weight and the gradient of its output.

    Each product quantises its operands afresh, with blocks along the axis that it sums over.

    Args:
        input, weight, gradient: each a `Format` or its name.
        amax_history: delays the scales: each comes from the largest amax of this many earlier
            steps. 0 takes the tensor's own amax. It needs formats with one fp32 scale.
        hadamard: spreads outliers over 16 tokens, in both inputs of the weight's gradient.
        stochastic_gradients: rounds gradients stochastically, from torch's seed.
        precision: of the three products, as in `gemm`. Only "fast" reaches every fast kernel.

    Example:
        >>> recipe = ng.nn.Recipe("mxfp8", "mxfp4", "mxfp8", stochastic_gradients=True)
        >>> layer = ng.nn.Linear(64, 32, recipe=recipe)
        >>> layer(torch.randn(4, 64)).sum().backward()
        >>> layer.weight.grad.shape
        torch.Size([32, 64])
    """

    input: Format | str
    weight: Format | str
    gradient: Format | str
    _: KW_ONLY
    amax_history: int = 0
    hadamard: bool = False
    stochastic_gradients: bool = False
    precision: str = "fast"
    # All that the products depend on, as text, which torch.compile keeps constant.
    _spelling: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("input", "weight", "gradient"):
            object.__setattr__(self, name, as_format(getattr(self, name), name))
        for name in ("hadamard", "stochastic_gradients"):
            if not isinstance(getattr(self, name), bool):
                raise wrong_type(name, getattr(self, name), "True or False")
        require_one_of("precision", self.precision, PRECISIONS)
        if type(self.amax_history) is not int:
            raise wrong_type("amax_history", self.amax_history, "a number of steps")
        if self.amax_history < 0:
            raise ValueError(f"amax_history is {self.amax_history}; expected 0 or more steps")
        if self.amax_history and not has_tensor_scales(self):
            raise ValueError(
                f"amax_history is {self.amax_history}; expected 0, unless all three formats have "
                "one fp32 scale for the tensor, and hadamard is False"
            )
        words = [format._spelling for format in formats_of(self)]
        words += [str(self.hadamard), str(self.stochastic_gradients), self.precision]
        object.__setattr__(self, "_spelling", " ".join(words))

    @staticmethod
    def named(name: str) -> "Recipe":
        """One of the recipes that have a name, to read or to vary with `dataclasses.replace`."""
        return as_recipe(name)

    def __str__(self) -> str:
        names = [name for name, known in NAMED_RECIPES.items() if known == self]
        return names[0] if names else repr(self)


def formats_of(recipe: Recipe) -> tuple[Format, Format, Format]:
    return as_format(recipe.input), as_format(recipe.weight), as_format(recipe.gradient)


def has_tensor_scales(recipe: Recipe) -> bool:
    """Whether one amax serves each tensor and its transpose."""
    kinds = [(format.block, format.scale) for format in formats_of(recipe)]
    return kinds == [("tensor", "fp32")] * 3 and not recipe.hadamard


@functools.cache
def recipe_from_spelling(spelling: str) -> Recipe:
    """Without its `amax_history`, which is the module's concern."""
    *formats, hadamard, stochastic, precision = spelling.split()
    return Recipe(
        *map(from_spelling, formats),
        hadamard=hadamard == "True",
        stochastic_gradients=stochastic == "True",
        precision=precision,
    )


_E5M2_TENSOR = Format("e5m2", "tensor", "fp32")
NAMED_RECIPES = {
    "fp8_tensor": Recipe("fp8_tensor", "fp8_tensor", _E5M2_TENSOR),
    "fp8_delayed": Recipe("fp8_tensor", "fp8_tensor", _E5M2_TENSOR, amax_history=1024),
    "fp8_row": Recipe("fp8_row", "fp8_row", "fp8_row"),
    "fp8_block": Recipe("fp8_1x128", "fp8_128x128", "fp8_1x128"),
    "mxfp8": Recipe("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": Recipe(
        "nvfp4", Format("e2m1", (16, 16), "e4m3"), "nvfp4", hadamard=True, stochastic_gradients=True
    ),
}


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise wrong_type("recipe", recipe, "a Recipe or a name such as 'mxfp8'")
    require_one_of("recipe", name := full_name(recipe), NAMED_RECIPES)
    return NAMED_RECIPES[name]
