"""`Recipe`: how the operands of a layer's three products are quantised."""

from dataclasses import KW_ONLY, dataclass

from narrowgemm.errors import require_one_of, wrong_type
from narrowgemm.formats.format import Format, as_format
from narrowgemm.operands.call import PRECISIONS


@dataclass(frozen=True)
class Recipe:
    """The formats of a layer's input, its weight and the gradient of its output.

    Each is quantised afresh from wide values, with blocks along the axis that a product sums over.

    Args:
        input, weight, gradient: each a `Format` or its name.
        amax_history: delays the scales: each comes from the largest amax of this many earlier
            steps. 0 takes the tensor's own amax. It needs formats with one fp32 scale.
        hadamard: spreads outliers over 16 tokens, in both inputs of the weight's gradient.
        stochastic_gradients: rounds gradients stochastically, from torch's seed.
        precision: of the three products, as in `gemm`.
    """

    input: Format | str
    weight: Format | str
    gradient: Format | str
    _: KW_ONLY
    amax_history: int = 0
    hadamard: bool = False
    stochastic_gradients: bool = False
    precision: str = "high"

    def __post_init__(self) -> None:
        for name in ("input", "weight", "gradient"):
            object.__setattr__(self, name, as_format(getattr(self, name), name))
        require_one_of("precision", self.precision, PRECISIONS)

    def __str__(self) -> str:
        names = [name for name, known in NAMED_RECIPES.items() if known == self]
        return names[0] if names else repr(self)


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
    require_one_of("recipe", recipe.lower(), NAMED_RECIPES)
    return NAMED_RECIPES[recipe.lower()]
