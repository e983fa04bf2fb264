"""What a dense layer keeps from its forward pass, and that keeping it changes no bit."""

import pytest
import torch
from support import BF16, gaussian, on_each_device

import narrowgemm as ng
from narrowgemm.nn.recipes import RecipeProduct, operators
from narrowgemm.nn.recipes.recipe import NAMED_RECIPES

each_recipe = pytest.mark.parametrize("recipe", NAMED_RECIPES)


def leaves(tokens, n=48, k=64, device="cpu"):
    return [gaussian(BF16, rows, k).to(device).requires_grad_() for rows in (tokens, n)]


def saved_by(product, *operands):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: None):
        product(*operands)
    return saved


@on_each_device
@each_recipe
def test_kept_transposes_give_the_bits_of_fresh_ones(recipe, device, monkeypatch):
    """An odd N leaves padding in a row of FP4. The second step has a history."""

    def steps():
        torch.manual_seed(1)
        product, found = RecipeProduct(recipe, device), []
        for size in (1, 3):
            y = product(x * size, weight)
            found += [y, *torch.autograd.grad(y, (x, weight), y.detach())]
        return [*found, *product.buffers()]

    x, weight = leaves(150, n=47, device=device)
    kept = steps()
    monkeypatch.setattr(operators, "_worth_keeping", lambda layer: ())
    assert all(map(torch.equal, kept, steps()))


@each_recipe
def test_the_transposes_are_saved_in_place_of_the_tensors(recipe):
    x, weight = leaves(256, n=256, k=128)
    saved = saved_by(RecipeProduct(recipe), x, weight)
    assert all(tensor.dtype != BF16 for tensor in saved)
    assert sum(tensor.nbytes for tensor in saved) < 1.05 * x.nbytes


def test_a_weight_that_outgrows_the_input_or_is_frozen_is_not_copied():
    product, (x, weight) = RecipeProduct("fp8_row"), leaves(47)
    assert any(tensor is weight for tensor in saved_by(product, x, weight))
    frozen = weight.detach()
    assert [tensor is frozen for tensor in saved_by(product, leaves(200)[0], frozen)] == [True]


@each_recipe
def test_a_gradient_penalty_raises_though_neither_tensor_is_saved(recipe):
    x, weight = leaves(64)
    (dx,) = torch.autograd.grad(RecipeProduct(recipe)(x, weight).sum(), x, create_graph=True)
    with pytest.raises(ng.UnsupportedError, match="no gradient"):
        (dx.square().sum() + weight.sum()).backward()


def test_a_result_that_gets_no_gradient_passes_none_on():
    class Blocks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, dy: None)

    x, weight = leaves(64)
    Blocks.apply(RecipeProduct("fp8_row")(x, weight)).sum().backward()
    assert x.grad is None and weight.grad is None


@on_each_device
@pytest.mark.parametrize(("recipe", "tokens"), [("mxfp8", 70), ("nvfp4", 70), ("fp8_tensor", 0)])
def test_compiled_code_keeps_both_transposes(recipe, tokens, device):
    def step(product):
        torch.manual_seed(1)
        y = product(x, weight)
        return y, *torch.autograd.grad(y, (x, weight), y.detach())

    torch.compiler.reset()
    product, (x, weight) = RecipeProduct(recipe), leaves(tokens, device=device)
    compiled = torch.compile(product, fullgraph=True, dynamic=False, backend="aot_eager")
    assert all(map(torch.equal, step(compiled), step(product)))
    if tokens:
        assert all(tensor.dtype != BF16 for tensor in saved_by(compiled, x, weight))
