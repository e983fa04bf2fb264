"""Amax histories, and recipes under activation checkpointing, compilation and CUDA graphs."""

import copy
import dataclasses

import pytest
import torch
from support import BF16, FP16, gaussian, ints, on_each_device
from torch.utils.checkpoint import checkpoint

import narrowgemm as ng
from narrowgemm.nn.recipes import RecipeProduct, as_recipe
from narrowgemm.nn.recipes.recipe import NAMED_RECIPES

SHORT_MEMORY = dataclasses.replace(as_recipe("fp8_delayed"), amax_history=2)


def step(product, x_size, dy_size=1.0, **options):
    """A step on constant tensors, with a weight of 0.5. Returns y and dx over their true values."""
    x = torch.full((4, 16), float(x_size), requires_grad=True)
    y = product(x, torch.full((*[2] * bool(options), 16, 16), 0.5), **options)
    y.backward(torch.full_like(y, dy_size))
    return y[0, 0].item() / (8 * x_size), x.grad[0, 0].item() / (8 * dy_size)


def test_scales_come_from_the_largest_amax_of_the_last_steps():
    product = RecipeProduct(SHORT_MEMORY)
    assert step(product, 3, 5) == pytest.approx((1, 1))  # its own amaxes, for want of a history
    assert step(product, 12, 10) == pytest.approx((3 / 12, 5 / 10))  # outliers saturate
    assert step(product, 6, 5) == pytest.approx((1, 1))
    assert product.amax_history[:, 0].tolist() == [[6, 12], [0.5, 0.5], [5, 10]]
    step(product, 1, 1)
    assert step(product, 12, 10) == pytest.approx((6 / 12, 5 / 10))


def test_each_expert_has_a_history_of_its_own_tokens():
    product = RecipeProduct(SHORT_MEMORY, matrices=2)
    step(product, 3, 5, groups=ng.Groups.from_sizes(ints(4, 0)))
    assert product.amax_history[..., 0].tolist() == [[3, 0], [0.5, 0.5], [5, 0]]


def test_only_a_backward_pass_in_training_adds_to_the_history():
    product, x = RecipeProduct(SHORT_MEMORY), torch.ones(16, 16, requires_grad=True)
    product(x, x)
    with torch.inference_mode():
        product(x, x)
    step(product.eval(), 3)
    assert not product.amax_history.any()


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
def test_an_amax_that_is_not_finite_never_enters_the_history(fault):
    product = RecipeProduct(SHORT_MEMORY)
    step(product, 3, 5)
    step(product, 2, fault)
    assert product.amax_history[2, 0].tolist() == [5, 0]
    y, _ = step(product, fault, 5)
    assert y != y and product.amax_history[0, 0].tolist() == [2, 3]


@on_each_device
@pytest.mark.parametrize("recipe", NAMED_RECIPES)
def test_the_loss_scaler_sees_an_overflow(recipe, device):
    layer = ng.nn.Linear(32, 16, bias=False, device=device, recipe=recipe)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler(device, 4)
    for size, is_skipped in ((1.0, False), (1e5, True), (1.0, False)):
        before = layer.weight.detach().clone()
        with torch.autocast(device, FP16):
            y = layer(torch.randn(8, 32, device=device))
        scaler.scale(size * y.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert torch.equal(layer.weight, before) == is_skipped
    assert scaler.get_scale() == 2


def test_the_history_is_saved_never_cast_and_optional_on_loading():
    product = RecipeProduct(SHORT_MEMORY)
    step(product, 1.001, 1e6)
    saved = copy.deepcopy(product.state_dict())
    assert torch.equal(product.half().amax_history, saved["amax_history"])
    with torch.device("meta"):
        resumed = RecipeProduct(SHORT_MEMORY)
    assert not resumed.to_empty(device="cpu").amax_history.any()
    resumed.load_state_dict(saved)
    assert step(resumed, 4, 4e6) == step(product, 4, 4e6)
    resumed.load_state_dict({})
    assert not resumed.amax_history.any()


class Network(torch.nn.Module):
    """It uses one layer twice, as tied blocks do."""

    def __init__(self, recipe):
        super().__init__()
        self.dense = ng.nn.Linear(32, 32, recipe=recipe)
        self.grouped = ng.nn.GroupedLinear(2, 32, 32, recipe=recipe)
        self.register_buffer("sizes", ints(2, 3))

    def block(self, x):
        return self.grouped(self.dense(x).relu(), ng.Groups.from_sizes(self.sizes)).relu()

    def forward(self, x, repeats=1, reentrant=None):
        for _ in range(repeats):
            if reentrant is None:
                x = self.block(x)
            else:
                x = checkpoint(self.block, x, use_reentrant=reentrant)
        return x


def trained(network, run, device="cpu", token_counts=(9, 9, 9)):
    """Every result, gradient and history. Inputs grow, so that each step's scales differ."""
    torch.manual_seed(1)
    found = []
    for size, tokens in enumerate(token_counts, 1):
        x = (size * gaussian(BF16, tokens, 32)).to(device).requires_grad_()
        network.zero_grad()
        y = run(x)
        y.backward(size * torch.ones_like(y))
        found += [y, x.grad, *(weight.grad for weight in network.parameters())]
    return [*found, *network.buffers()]


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["fp8_delayed", "nvfp4"])
def test_checkpointing_changes_no_bit(recipe, reentrant, device):
    plain = Network(recipe).to(device)
    twin = copy.deepcopy(plain)
    expected = trained(plain, lambda x: plain(x, 2), device)
    assert all(map(torch.equal, trained(twin, lambda x: twin(x, 2, reentrant), device), expected))


@on_each_device
@pytest.mark.parametrize(
    ("recipe", "backend", "options"),
    [
        ("fp8_delayed", "inductor", {}),
        ("fp8_delayed", "aot_eager", {"repeats": 2, "reentrant": False}),
        ("nvfp4", "aot_eager", {}),
    ],
)
def test_compiling_changes_no_bit_at_any_token_count(recipe, backend, options, device):
    torch.compiler.reset()
    plain = Network(recipe).to(device)
    twin = copy.deepcopy(plain)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = trained(twin, lambda x: compiled(x, **options), device, (9, 70, 5))
    expected = trained(plain, lambda x: plain(x, **options), device, (9, 70, 5))
    assert all(map(torch.equal, found, expected))


def test_inductor_keeps_the_history_while_backward_passes_wait_for_each_other():
    """As the microbatches of a pipeline do."""
    torch.compiler.reset()
    plain = ng.nn.Linear(16, 16, recipe=SHORT_MEMORY)
    twin = copy.deepcopy(plain)
    for layer in (plain, torch.compile(twin, fullgraph=True)):
        for sizes in ((1.0, 2.0), (3.0,)):
            for y in [layer(torch.full((4, 16), size)) for size in sizes]:
                y.sum().backward()
    assert twin.product.amax_history[0, 0].tolist() == [3, 2]
    assert torch.equal(twin.weight.grad, plain.weight.grad)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "fp8_block", "mxfp8"])
def test_a_graph_replays_a_step_with_new_group_sizes(recipe):
    product, sizes = RecipeProduct(recipe), ints(100, 0, 200).cuda()
    x, weight = gaussian(BF16, 300, 128).cuda(), gaussian(BF16, 3, 256, 128).cuda()

    def both_passes():
        leaves = [each.detach().requires_grad_() for each in (x, weight)]
        y = product(*leaves, None, ng.Groups.from_sizes(sizes))
        return torch.autograd.grad(y, leaves, y.detach())

    both_passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = both_passes()
    sizes.copy_(ints(0, 299, 1))
    graph.replay()
    assert all(map(torch.equal, found, both_passes()))
