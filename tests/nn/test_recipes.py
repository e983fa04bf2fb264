"""Each of a recipe's three products, against float64 on operands quantised as it describes."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, assert_same, gaussian, ints, on_each_device

import narrowgemm as ng
from narrowgemm.nn.recipes import Recipe, RecipeProduct, as_recipe
from narrowgemm.nn.recipes.recipe import NAMED_RECIPES

each_recipe = pytest.mark.parametrize("recipe", NAMED_RECIPES)
# Without its noise, so that the expected operands are known.
STEADY = {
    name: dataclasses.replace(recipe, stochastic_gradients=False)
    for name, recipe in NAMED_RECIPES.items()
}
STEADY["custom"] = Recipe(ng.Format("e2m3", "row", "e4m3"), "mxfp4", "mxfp8_e5m2", hadamard=True)
SIGNS = torch.tensor([-1.0 if sign == "-" else 1.0 for sign in "+++-+------+-+--"])
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])


def three_products(product, x, weight, dy, bias=None, groups=None, gather=None, device="cpu"):
    """y, and the gradients of x, the weight and any bias."""
    leaves = [t.detach().to(device).requires_grad_() for t in (x, weight, bias) if t is not None]
    placed = [None if each is None else each.to(device) for each in (groups, gather)]
    y = product.to(device)(*[*leaves, None][:3], *placed)
    return [t.detach().cpu() for t in (y, *torch.autograd.grad(y, leaves, dy.to(y)))]


def described(recipe, x, weight, dy):
    def product(a, a_format, b, b_format):
        return ng.reference.gemm(ng.quantize(a, a_format), ng.quantize(b, b_format))

    def by_token(values):
        if not recipe.hadamard:
            return values.T
        runs = F.pad(values.T.double(), (0, -len(values) % 16)).unflatten(1, (-1, 16))
        return ((runs * SIGNS) @ HADAMARD.double() / 4).flatten(1).float()

    return (
        product(x, recipe.input, weight, recipe.weight),
        product(dy, recipe.gradient, weight.T, recipe.weight),
        product(by_token(dy), recipe.gradient, by_token(x), recipe.input),
    )


def miss(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def bound(device):
    """The contract's. An operand that was quantised otherwise, or not at all, misses by 2e-2."""
    return 2e-5 if device == "cpu" else 1e-3


def values(*shape):
    """Few enough bits that the Hadamard transform is exact, in any order."""
    return gaussian(BF16, *shape).float().mul(512).round().div(512)


@on_each_device
@pytest.mark.parametrize("tokens", [1, 37, 300])
@pytest.mark.parametrize("recipe", STEADY)
def test_all_three_products_run_on_quantised_operands(recipe, tokens, device):
    x, weight, dy = values(tokens, 160), values(136, 160), values(tokens, 136)
    found = three_products(RecipeProduct(STEADY[recipe]), x, weight, dy, device=device)
    for actual, expected in zip(found, described(STEADY[recipe], x, weight, dy), strict=True):
        assert miss(actual, expected) < bound(device)


@on_each_device
@pytest.mark.parametrize("layout", ["rows", "gather", "masked"])
@pytest.mark.parametrize("recipe", STEADY)
def test_each_expert_trains_as_a_layer_of_its_own_would(recipe, layout, device):
    """Neighbours differ a millionfold, which a shared block or scale would turn into zeros."""
    sizes, spare = [5, 0, 131, 20], torch.full((3, 1), torch.nan)
    xs, dys = [
        [values(size, width) * 2.0 ** (20 * (size == 131)) for size in sizes] for width in (48, 40)
    ]
    weight, bias, gather = values(4, 40, 48), torch.randn(4, 40), None
    if layout == "masked":
        groups, spans = ng.Groups.masked(ints(*sizes)), [(e, slice(n)) for e, n in enumerate(sizes)]
        x, dy = [torch.nn.utils.rnn.pad_sequence(each, True, torch.nan) for each in (xs, dys)]
    else:
        edges = list(itertools.accumulate(sizes, initial=3))
        groups = ng.Groups.from_starts(ints(*edges[:-1]), edges[-1])
        spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        x, dy = [
            torch.cat([spare + 0 * each[0][0], *each, spare + 0 * each[0][0]]) for each in (xs, dys)
        ]
    if layout == "gather":
        gather = torch.randperm(len(x))
        x = x[gather.argsort()]
    product = RecipeProduct(STEADY[recipe], matrices=4)
    y, dx, dw, dbias = three_products(product, x, weight, dy, bias, groups, gather, device)
    dx = dx if gather is None else dx[gather]
    for e in (0, 2, 3):
        expected = described(STEADY[recipe], xs[e], weight[e], dys[e])
        assert miss(y[spans[e]], expected[0] + bias[e]) < bound(device)
        assert miss(dx[spans[e]], expected[1]) < bound(device)
        assert miss(dw[e], expected[2]) < bound(device)
        assert miss(dbias[e], dys[e].double().sum(0)) < 2e-5
    assert not dw[1].any() and not dbias[1].any()
    assert not y[dy.isnan()].any() and not dx[dy.isnan()[..., 0]].any()


@each_recipe
def test_a_gather_that_repeats_tokens_and_leaves_the_range(recipe):
    x, weight, dy = values(6, 32), values(2, 16, 32), values(9, 16)
    gather, groups = ints(0, 5, 5, -1, 2, 0, 6, 5, 1), ng.Groups.from_sizes(ints(4, 5))
    picks = (gather[:, None] == torch.arange(6)).float()
    y, dx, dw = three_products(RecipeProduct(STEADY[recipe]), x, weight, dy, None, groups, gather)
    expected = three_products(RecipeProduct(STEADY[recipe]), picks @ x, weight, dy, None, groups)
    torch.testing.assert_close([y, dx, dw], [expected[0], picks.T @ expected[1], expected[2]])


@each_recipe
@pytest.mark.parametrize("shape", [(0, 32), (2, 0, 32), (32,), (2, 3, 32)], ids=str)
def test_any_leading_axes(recipe, shape):
    x, weight, dy = values(*shape), values(16, 32), values(*shape[:-1], 16)
    y, dx, dw, dbias = three_products(RecipeProduct(STEADY[recipe]), x, weight, dy, torch.zeros(16))
    flat = three_products(RecipeProduct(STEADY[recipe]), x.view(-1, 32), weight, dy.view(-1, 16))
    assert torch.equal(y, flat[0].view(dy.shape)) and torch.equal(dx, flat[1].view(shape))
    assert torch.equal(dw, flat[2]) and dw.any() == bool(x.numel())
    torch.testing.assert_close(dbias, dy.view(-1, 16).sum(0))


@each_recipe
@pytest.mark.parametrize("tokens", [0, 7])
def test_experts_that_all_lack_tokens(recipe, tokens):
    given = values(tokens, 32), values(2, 16, 32), values(tokens, 16), torch.ones(2, 16)
    found = three_products(RecipeProduct(recipe), *given, ng.Groups.from_sizes(ints(0, 0)))
    assert not any(each.any() for each in found)


@each_recipe
def test_a_weight_that_is_stored_transposed(recipe):
    x, weight, dy = values(9, 48), values(40, 48), values(9, 40)
    found, expected = [
        three_products(RecipeProduct(STEADY[recipe]), x, each, dy)
        for each in (weight.T.contiguous().T, weight)
    ]
    assert all(map(torch.equal, found, expected))


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_autocast_sets_the_results_dtype_and_leaves_the_gradients(dtype, device):
    x, weight, dy = values(9, 64), values(32, 64), values(9, 32).to(dtype)
    with torch.autocast(device, dtype):
        y, dx, dw = three_products(RecipeProduct("mxfp8"), x, weight, dy, device=device)
    expected = described(as_recipe("mxfp8"), x, weight, dy)
    assert (y.dtype, dx.dtype, dw.dtype) == (dtype, FP32, FP32)
    assert miss(y, expected[0]) < torch.finfo(dtype).eps + bound(device)
    assert max(miss(dx, expected[1]), miss(dw, expected[2])) < bound(device)


@on_each_device
def test_stochastic_rounding_is_fresh_at_each_backward_pass_and_follows_torchs_seed(device):
    x, weight = [values(*shape).to(device).requires_grad_() for shape in ((32, 32), (48, 32))]
    y, dy = RecipeProduct("nvfp4")(x, weight), values(32, 48).to(device)

    def backward():
        return torch.autograd.grad(y, (x, weight), dy, retain_graph=True)

    torch.manual_seed(1)
    draws = [backward() for _ in range(32)]
    torch.manual_seed(1)
    assert all(map(torch.equal, backward(), draws[0]))
    assert not any(map(torch.equal, draws[0], draws[1]))
    # It is unbiased, but for what saturates under a scale that was rounded down.
    exact = dy.double() @ ng.reference.dequantize(ng.quantize(weight, as_recipe("nvfp4").weight))
    mean = torch.stack([dx for dx, _ in draws]).mean(0)
    assert miss(mean, exact) < miss(draws[0][0], exact) / 4


@on_each_device
@each_recipe
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_stays_so(recipe, grouped, fault, device):
    x, weight, dy = values(40, 32), values(*[2] * grouped, 16, 32), values(40, 16)
    groups = ng.Groups.from_sizes(ints(9, 31)) if grouped else None
    product = RecipeProduct(recipe)
    three_products(product, x, weight, dy, None, groups, device=device)
    dy[20, 3] = fault
    _, dx, dw = three_products(product, x, weight, dy, None, groups, device=device)
    assert not dx[20].isfinite().any() and not dw.isfinite().all()
    assert all(history.isfinite().all() for history in product.state_dict().values())


def test_recipes_are_frozen_data_with_names():
    recipe = Recipe.named("MXFP8")
    assert recipe == Recipe("mxfp8", "mxfp8", ng.Format("e4m3", 32, "e8m0"))
    assert [str(each) for each in NAMED_RECIPES.values()] == list(NAMED_RECIPES)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.hadamard = True


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: as_recipe("fp4"), ValueError, ", ".join(map(repr, NAMED_RECIPES))),
        (lambda: as_recipe(None), TypeError, "recipe is a NoneType"),
        (lambda: Recipe("mxfp8", "int4", "mxfp8"), ValueError, "weight is 'int4'"),
        (lambda: Recipe(*["mxfp8"] * 3, amax_history=4), ValueError, "one fp32 scale"),
        (lambda: Recipe(*["fp8_tensor"] * 3, amax_history=-1), ValueError, "0 or more"),
        (lambda: Recipe(*["fp8_tensor"] * 3, amax_history=True), TypeError, "number of steps"),
        (lambda: Recipe(*["mxfp8"] * 3, hadamard="no"), TypeError, "True or False"),
        (lambda: Recipe(*["mxfp8"] * 3, precision="low"), ValueError, "precision is 'low'"),
    ],
)
def test_a_bad_recipe(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_bad_arguments():
    product, x, weights = RecipeProduct("mxfp8"), values(4, 32), values(2, 8, 32)
    with pytest.raises(TypeError, match="x has dtype"):
        product(x.double(), weights[0])
    with pytest.raises(ValueError, match="the same K"):
        product(x[:, :16], weights[0])
    with pytest.raises(ValueError, match="groups is None"):
        product(x, weights)
    with pytest.raises(ValueError, match="groups of rows"):
        product(x, weights[0], None, ng.Groups.from_sizes(ints(1, 3), "k"))


def test_a_weight_and_its_transpose_have_the_same_values_under_square_tiles():
    weight, identity = values(144, 160), torch.eye(160)
    for recipe in ("fp8_tensor", "fp8_block", "nvfp4"):
        y, dx, _ = three_products(
            RecipeProduct(STEADY[recipe]), identity, weight, identity[:, :144]
        )
        torch.testing.assert_close(y.T, dx[:144], rtol=1e-6, atol=0)
        assert_same(dx[144:], torch.zeros(16, 160))
