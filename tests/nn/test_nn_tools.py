"""Packed and recipe layers under code that rewrites a model's tensors: right, or a clear error."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from model_support import assert_near, tiny_model
from support import BF16, assert_same, ints
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils

import narrowgemm as ng

IDS = torch.arange(3, 19).view(2, 8)
STATIC = {"activations": "nvfp4", "input_scale": 0.01}


def experts(**options):
    layers = [ng.nn.GroupedLinear(2, 64, rows, **options) for rows in (128, 64)]
    return ng.nn.Experts(*layers)


MODULES = {
    "nvfp4": lambda: ng.nn.Linear(64, 64),
    "fp8_row": lambda: ng.nn.Linear(64, 64, weights="fp8_row"),
    "input scale": lambda: ng.nn.Linear(64, 64, **STATIC),
    "grouped": lambda: ng.nn.GroupedLinear(2, 64, 64, **STATIC),
    "experts": experts,
    "experts with input scales": lambda: experts(**STATIC),
}
each_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)


def inputs_for(module):
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    if isinstance(module, ng.nn.Experts):
        return x, torch.tensor([[0], [1], [1]]), torch.ones(3, 1)
    return (
        (x, ng.Groups.from_sizes(ints(1, 2))) if isinstance(module, ng.nn.GroupedLinear) else (x,)
    )


def run(module):
    return module(*inputs_for(module))


def stored_tensors(module):
    return [t for t in (*module.parameters(), *module.buffers()) if not t.is_floating_point()]


# Casts, and freed storage.


@each_module
@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.int64, torch.float8_e4m3fn])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_cast_of_any_stored_tensor_is_an_error(build, dtype, mode):
    module = build()
    with mode():
        right = [run(module), run(module)][1]  # a CPU repeats a call that it has seen
        for tensor in stored_tensors(module):
            bits, tensor.data = tensor.data, tensor.data.to(dtype)
            for use in (run, torch.nn.Module.state_dict, copy.deepcopy):
                with pytest.raises(TypeError, match=f"cast to {dtype}"):
                    use(module)
            tensor.data = bits
        assert_same(run(module), right)


@pytest.mark.parametrize("copied", [False, True])
def test_a_layer_and_the_tensors_of_its_state_compile_with_inductor(copied):
    """A deep copy's Parameters are a subclass, and a state's tensors carry their own methods."""
    layer = MODULES["input scale"]()
    layer = copy.deepcopy(layer) if copied else layer
    (x,), state = inputs_for(layer), layer.state_dict()

    def both(x, state):
        return layer(x), torch.func.functional_call(layer, state, (x,))

    for y in torch.compile(both, fullgraph=True)(x, state):
        assert_near(y, layer(x))


@pytest.mark.parametrize("name", ["nvfp4", "fp8_row", "experts with input scales"])
def test_a_cast_is_an_error_in_compiled_and_exported_code(name):
    torch.compiler.reset()
    module = MODULES[name]().requires_grad_(False)
    compiled, inputs = torch.compile(module, backend="aot_eager"), inputs_for(module)
    exported = torch.export.export(copy.deepcopy(module), inputs).module()
    assert_same(compiled(*inputs), exported(*inputs))
    for tensor, exported_tensor in zip(*map(stored_tensors, (module, exported)), strict=True):
        bits = tensor.data
        tensor.data = exported_tensor.data = bits.float()
        with pytest.raises(TypeError, match=r"cast to torch\.float32"):
            torch.export.export(module, inputs)
        # A graph that is not traced again refuses the tensor as it runs.
        for graph in (compiled, exported):
            with pytest.raises((TypeError, RuntimeError), match=r"(cast to|dtype).*float"):
                graph(*inputs)
        tensor.data = exported_tensor.data = bits


READS = {
    "weight": lambda layer: layer.weight + 0,
    "packed": lambda layer: layer.packed,
    "state_dict": torch.nn.Module.state_dict,
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "reset": lambda layer: layer.reset_parameters(),
    "load": lambda layer: layer.load_state_dict(ng.nn.Linear(64, 64, **STATIC).state_dict()),
}


@pytest.mark.parametrize("use", READS.values(), ids=READS)
@pytest.mark.parametrize("name", list(ng.nn.Linear(16, 1, **STATIC).state_dict()))
def test_freed_storage_is_an_error(name, use):
    layer = ng.nn.Linear(64, 64, **STATIC)
    getattr(layer, name).untyped_storage().resize_(0)
    assert layer.weight.shape == (64, 64)
    with pytest.raises((ValueError, RuntimeError), match=f"{name} has a storage of 0 bytes"):
        use(layer)


def test_freed_storage_is_not_taken_in():
    source, layer = ng.nn.Linear(64, 8, **STATIC), ng.nn.Linear(64, 8, **STATIC)
    state, weight = source.state_dict(), source.packed
    for tensor in stored_tensors(source):
        tensor.untyped_storage().resize_(0)
    for use in (
        lambda: layer.load_state_dict(state),
        lambda: ng.nn.Linear.from_weight(weight),
        lambda: source.input_scale,
    ):
        with pytest.raises((ValueError, RuntimeError), match="storage of 0 bytes"):
            use()


@each_module
@pytest.mark.parametrize("autocast", [False, True])
def test_a_call_names_an_input_or_a_tensor_whose_storage_was_freed(build, autocast):
    module = build()
    inputs = inputs_for(module)
    with torch.autocast("cpu", enabled=autocast):
        module(*inputs)
        for tensor in (*filter(torch.is_tensor, inputs), *tensors_of(module)):
            whole, tensor.data = tensor.data, tensor.clone()
            tensor.untyped_storage().resize_(0)
            with pytest.raises(ValueError, match="storage of 0 bytes"):
                module(*inputs)
            tensor.data = whole


# Moving averages.

AVERAGES = {
    "swa": {},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.9999)},
    "multi ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
}


def assert_same_stored(module, expected):
    for pair in zip(stored_tensors(module), stored_tensors(expected), strict=True):
        assert torch.equal(*pair)


@each_module
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("options", AVERAGES.values(), ids=AVERAGES)
def test_averaging_leaves_a_frozen_weight_and_averages_the_bias(build, options, use_buffers):
    module = build()
    averaged = swa_utils.AveragedModel(module, use_buffers=use_buffers, **options)
    bias, mean = [next(p for p in m.parameters() if p.requires_grad) for m in (module, averaged)]
    for step in range(5):
        bias.data.fill_(step)
        averaged.update_parameters(module)
    assert_same_stored(averaged.module, module)
    assert mean.mean().item() == pytest.approx(1e-3 if options else 2.0, rel=1e-2)


def tensors_of(module):
    return [*module.parameters(), *module.buffers()]


def blend(mean, new):
    return 0.9999 * mean + (1 - 0.9999) * new


LOOPS = {
    "copy_": (tensors_of, lambda mean, new: mean.copy_(blend(mean, new))),
    "data": (
        lambda m: m.parameters(),
        lambda mean, new: mean.data.copy_(blend(mean.data, new.data)),
    ),
    "detach": (tensors_of, lambda mean, new: mean.detach().copy_(blend(mean, new))),
    "state_dict": (
        lambda m: m.state_dict().values(),
        lambda mean, new: mean.copy_(blend(mean, new)),
    ),
}


def after_assign(layer):
    layer.load_state_dict(
        safetensors.torch.load(safetensors.torch.save(layer.state_dict())), assign=True
    )
    return layer


def after_meta(layer):
    state = layer.state_dict()
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    return layer


@torch.no_grad()
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "history",
    [lambda m: m.half(), lambda m: pickle.loads(pickle.dumps(m)), after_assign, after_meta],
)
def test_a_hand_written_average_changes_nothing_or_raises(loop, history):
    (tensors, update), layer = LOOPS[loop], MODULES["input scale"]()
    averaged = history(copy.deepcopy(layer))
    if loop == "data":  # which only a deep copy's own Parameters can refuse
        averaged = copy.deepcopy(averaged).half()
    for _ in range(3):
        for pair in zip(tensors(averaged), tensors(layer), strict=True):
            update(*pair)
    assert_same_stored(averaged, layer)
    with pytest.raises(RuntimeError, match="Average only the floating-point tensors"):
        for pair in zip(tensors(averaged), tensors(ng.nn.Linear(64, 64, **STATIC)), strict=True):
            update(*pair)
    assert_same_stored(averaged, layer)


@torch.no_grad()
@pytest.mark.parametrize(
    "update",
    [
        lambda mean, new: mean.mul_(0.99).add_(new, alpha=0.01),
        lambda mean, new: mean.data.lerp_(new, 0.01),
        lambda mean, new: torch._foreach_lerp_([mean], [new], 0.01),
    ],
)
def test_an_average_in_place_raises(update):
    layer = MODULES["input scale"]()
    averaged = copy.deepcopy(layer)
    for pair in zip(stored_tensors(averaged), stored_tensors(layer), strict=True):
        with pytest.raises(RuntimeError):
            update(*pair)
    assert_same_stored(averaged, layer)


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_state_dict_is_saved_as_plain_tensors(keep_vars):
    layer, file = MODULES["input scale"](), io.BytesIO()
    torch.save(layer.state_dict(keep_vars=keep_vars), file)
    assert b"narrowgemm" not in file.getvalue()
    for key, value in torch.load(io.BytesIO(file.getvalue()), weights_only=True).items():
        assert type(value) in (torch.Tensor, torch.nn.Parameter)
        assert torch.equal(value, getattr(layer, key))


def test_multiprocessing_shares_a_layers_memory():
    layer = MODULES["input scale"]().share_memory()
    received = pickle.loads(ForkingPickler.dumps(layer))
    for tensor in layer.state_dict().values():
        tensor.copy_(tensor.roll(1))
    assert_same(run(received), run(layer))


def test_the_future_way_of_swapping_tensors_loads_and_moves():
    layer, source = copy.deepcopy(MODULES["input scale"]()), MODULES["input scale"]()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for assign in (False, True):
            layer.load_state_dict(source.state_dict(), assign=assign)
            assert_same(run(layer.to("cpu")), run(source))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert all(isinstance(each, torch.nn.Parameter) for each in layer.parameters())


# Pruning, norms and parametrisations: how to apply each to a tensor, and how to make it permanent.

TOOLS = {
    "prune": (lambda m, name: prune.l1_unstructured(m, name, 0.5), prune.remove),
    "weight_norm": (torch.nn.utils.weight_norm, torch.nn.utils.remove_weight_norm),
    "parametrised norm": (parametrizations.weight_norm, parametrize.remove_parametrizations),
    "spectral_norm": (parametrizations.spectral_norm, parametrize.remove_parametrizations),
    "old spectral_norm": (torch.nn.utils.spectral_norm, torch.nn.utils.remove_spectral_norm),
    "parametrisation": (
        lambda m, name: parametrize.register_parametrization(m, name, torch.nn.Tanh()),
        parametrize.remove_parametrizations,
    ),
}
each_tool = pytest.mark.parametrize("tool", TOOLS)
old_weight_norm = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")


@each_tool
@old_weight_norm
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("groups", [(), (2,)])
def test_a_recipe_trains_a_computed_tensor(groups, name, tool):
    (apply, remove), kind = TOOLS[tool], ng.nn.GroupedLinear if groups else ng.nn.Linear
    layer = kind(*groups, 64, 32, recipe="mxfp8").eval()
    apply(layer, name)
    for parameter in layer.parameters():
        parameter.data.mul_(1.5)
    y = run(layer)
    plain = kind.from_weight(layer.weight.detach(), layer.bias.detach(), recipe="mxfp8")
    assert_same(y, run(plain))
    actual = torch.autograd.grad(y.sum(), list(layer.parameters()), retain_graph=True)
    run(plain).sum().backward()
    tensors, gradients = (layer.weight, layer.bias), (plain.weight.grad, plain.bias.grad)
    torch.testing.assert_close(
        actual, torch.autograd.grad(tensors, list(layer.parameters()), gradients)
    )
    assert "in_features=64" in repr(layer)
    remove(layer, name)
    assert type(layer) is kind and layer.state_dict().keys() == {"weight", "bias"}
    assert_same(run(layer), y)


@old_weight_norm
@pytest.mark.parametrize("tool", [tool for tool in TOOLS if tool != "old spectral_norm"])
def test_a_packed_weight_refuses_to_be_computed_and_stays_whole(tool):
    layer = ng.nn.Linear(64, 32)
    before, keys = run(layer), layer.state_dict().keys()
    with pytest.raises((RuntimeError, ValueError), match=r"read-only|nvfp4.*does not have"):
        TOOLS[tool][0](layer, "weight")
    assert_same(run(layer), before)
    assert layer.state_dict().keys() == keys


@each_tool
@old_weight_norm
@torch.no_grad()
def test_a_packed_layer_adds_a_computed_bias(tool):
    layer = ng.nn.Linear(64, 32).eval()
    TOOLS[tool][0](layer, "bias")
    for _ in range(3):
        y, (x,) = run(layer), inputs_for(layer)
        assert_same(y, ng.gemm(x, layer.packed, bias=layer.bias))


@pytest.mark.parametrize("tool", ["prune", "parametrised norm"])
def test_a_computed_weight_compiles(tool):
    layer = ng.nn.Linear(64, 32, recipe="mxfp8")
    TOOLS[tool][0](layer, "weight")
    assert_same(torch.compile(layer, backend="aot_eager")(*inputs_for(layer)), run(layer))


def test_pruned_biases_of_experts_follow_their_parameters():
    module = experts()
    prune.l1_unstructured(module.down, "bias", 0.5)
    module.down.bias_orig.data.mul_(3)
    y = run(module)
    prune.remove(module.down, "bias")
    assert_same(y, run(module))


# Rows whose last byte is padded.


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("format", "saved", "k"),
    [("nvfp4", 128, 127), ("mxfp6_e2m3", 126, 125), ("mxfp6_e3m2", 128, 127)],
)
def test_a_state_of_another_k_is_refused(format, saved, k, assign):
    longer, shorter = [ng.nn.Linear(size, 8, weights=format) for size in (saved, k)]
    before = [layer.weight.clone() for layer in (longer, shorter)]
    for layer, state, message in (
        (shorter, longer.state_dict(), f"saved with in_features={saved}; expected {k}"),
        (longer, shorter.state_dict(), f"saved with in_features={k}; expected {saved}"),
        (shorter, dict(longer.state_dict()), f"more than {k} codes in a row"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state, assign=assign)
    torch.testing.assert_close(
        [longer.weight.clone(), shorter.weight.clone()], before, rtol=0, atol=0
    )
    shorter.load_state_dict(dict(ng.nn.Linear(k, 8, weights=format).state_dict()), assign=assign)


# accelerate.


def offloaded(model, way, folder):
    accelerate = pytest.importorskip("accelerate")
    if way == "cpu":
        return accelerate.cpu_offload(model, "cpu")
    if way == "cpu, with buffers":
        return accelerate.cpu_offload(model, "cpu", offload_buffers=True)
    if way == "cpu, experts at once":
        return accelerate.cpu_offload(model, "cpu", preload_module_classes=["Experts"])
    if way == "disk":
        return accelerate.disk_offload(model, folder, "cpu", offload_buffers=True)
    places = {name: "cpu" for name, _ in model.model.named_children()} | {"layers": "disk"}
    places = {f"model.{name}": place for name, place in places.items()} | {"lm_head": "cpu"}
    return accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=folder)


each_way = pytest.mark.parametrize(
    "way", ["cpu", "cpu, with buffers", "cpu, experts at once", "disk", "dispatch"]
)


@each_way
@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_an_offloaded_mixture_gives_the_same_bits(kind, static, way, tmp_path):
    model = tiny_model(kind).to(BF16)
    ng.quantize_model(model, activations="nvfp4" if static else None)
    held = model.model.layers[0].mlp.experts
    if static:
        state = {
            f"{n}.input_scale_e2m1_16_e4m3": 0.01 + torch.rand(4) / 99 for n in ("gate_up", "down")
        }
        held.load_state_dict(held.state_dict() | state)
    right = model(IDS).logits
    offloaded(model, way, tmp_path)
    for _ in range(2):
        assert_same(model(IDS).logits, right)
        assert held.down.weight.is_meta


@each_way
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_converting_an_offloaded_model_for_training(kind, way, tmp_path):
    model = tiny_model(kind)
    twin = copy.deepcopy(model)
    ng.convert_for_training(twin, "fp8_delayed")
    offloaded(model, way, tmp_path)
    before = model(IDS).logits
    with pytest.raises(ValueError, match="offloaded"):
        ng.convert_for_training(model, "fp8_delayed")
    assert_same(model(IDS).logits, before)
    right = twin(IDS).logits
    assert_near(offloaded(twin, way, tmp_path / "twin")(IDS).logits, right)


@pytest.mark.parametrize("options", [{}, {"recipe": "mxfp8"}])
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracing_is_refused_by_name(options):
    with pytest.raises(ng.UnsupportedError, match="jit"):
        torch.jit.trace(ng.nn.Linear(64, 8, **options), torch.ones(2, 64))


@pytest.mark.gpu
@torch.no_grad()
def test_experts_offloaded_from_a_gpu_give_the_same_bits():
    accelerate, module = pytest.importorskip("accelerate"), experts(**STATIC)
    inputs = [each.cuda() for each in inputs_for(module)]
    right = copy.deepcopy(module).cuda()(*inputs)
    accelerate.cpu_offload(module, "cuda", offload_buffers=True)
    for _ in range(2):
        assert_same(module(*inputs), right)


@pytest.mark.gpu
@torch.no_grad()
def test_an_average_on_a_gpu_keeps_its_codes_and_runs_in_compiled_cuda_graphs():
    layer, x = ng.nn.Linear(64, 64, False, "cuda"), torch.randn(3, 64, device="cuda")
    averaged = swa_utils.AveragedModel(layer, use_buffers=True, **AVERAGES["multi ema"])
    compiled = torch.compile(averaged, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        averaged.update_parameters(layer)
        assert_same(compiled(x), layer(x))
